"""One client's counts of hits, misses and errors."""

import threading
from dataclasses import asdict, dataclass

from convcache._forks import ForkAware


@dataclass(frozen=True)
class Stats:
    """A client's counts since it was created. Each counts problems, not calls."""

    hits: int = 0
    """Problems answered by the server or from the client's memory."""
    misses: int = 0
    """Problems for which the server had no answer, or asked for tuning."""
    errors: int = 0
    """Look-ups and writes that failed, were refused, or skipped the server during an outage."""
    tuned: int = 0
    """Calls of the `tune` function."""
    held: int = 0
    """Results that are queued right now, waiting for the server to return."""
    lost: int = 0
    """Results that will never be stored: refused, over the queue's limit, or queued at `close`."""


class Counters(ForkAware):
    """The thread-safe counters behind `Stats`. A forked child starts from zero."""

    def add(self, **counts: int) -> None:
        with self._lock:
            for name, count in counts.items():
                self._counts[name] += count

    def add_hit(self) -> None:
        """Counts one hit. `add(hits=1)` would double the time of a look-up from memory."""
        with self._lock:
            self._counts["hits"] += 1

    def snapshot(self) -> Stats:
        with self._lock:
            return Stats(**self._counts)

    def reset_for_process(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[str, int] = asdict(Stats())
