"""What one client has done."""

import threading
from dataclasses import asdict, dataclass

from convcache import _forks


@dataclass(frozen=True)
class Stats:
    """Counts of problems, since the client was made."""

    hits: int = 0
    """Answered by the server, or from the client's memory."""
    misses: int = 0
    """The server had no answer, or asked for tuning."""
    errors: int = 0
    """Look-ups and writes that the server failed or refused, or that skipped it in an outage."""
    tuned: int = 0
    """Calls of `tune`."""
    held: int = 0
    """Results that are now waiting for the server to come back."""
    lost: int = 0
    """Results that will never be stored: refused, past the queue's bound, or held at `close`."""


class Counters:
    """Thread-safe."""

    def __init__(self) -> None:
        self.after_fork()
        _forks.watch(self)

    def add(self, **counts: int) -> None:
        with self._lock:
            for name, count in counts.items():
                self._counts[name] += count

    def add_hit(self) -> None:
        """As `add(hits=1)`, which would take as long as the rest of a remembered look-up."""
        with self._lock:
            self._counts["hits"] += 1

    def snapshot(self) -> Stats:
        with self._lock:
            return Stats(**self._counts)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[str, int] = asdict(Stats())
