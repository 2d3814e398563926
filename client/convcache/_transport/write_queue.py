"""The queue of writes that wait for the server to return."""

from collections import deque
from typing import Protocol

from convcache._core import limits
from convcache._stats import Counters
from convcache.v1 import service_pb2 as rpc

Write = rpc.RecordRequest | rpc.RecordTuningRequest

MAX_RESULTS = 10_000
MAX_BYTES = 32 * limits.MiB


class WriteQueue(Protocol):
    """Where writes wait: in memory or, under `convcache run`, in the host's copy of the cache."""

    def add(self, request: Write) -> bool:
        """Queues a write. Returns False, and queues nothing, if it would exceed a limit."""

    def oldest(self) -> Write | None: ...

    def remove_oldest(self, stored: int) -> None:
        """Removes the write that `oldest` last returned. The server stored so many results."""

    def set_aside(self, request: Write) -> None:
        """Takes a write that the server refuses from this client, but may take another day."""

    def close(self) -> int:
        """Returns how many results are lost, since no later process will send them."""


class MemoryQueue:
    """A `WriteQueue` that is limited in results and in bytes. Its owner holds a lock."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._queue: deque[Write] = deque()
        self._bytes = self._results = 0

    def add(self, request: Write) -> bool:
        results, size = results_in(request), request.ByteSize()
        if self._results + results > MAX_RESULTS or self._bytes + size > MAX_BYTES:
            return False
        self._queue.append(request)
        self._account(results, size)
        return True

    def oldest(self) -> Write | None:
        return self._queue[0] if self._queue else None

    def remove_oldest(self, stored: int) -> None:
        request = self._queue.popleft()
        self._account(-results_in(request), -request.ByteSize())

    def set_aside(self, request: Write) -> None:
        """Drops the write, since this client would be refused again."""

    def close(self) -> int:
        lost = self._results
        self._queue.clear()
        self._account(-lost, -self._bytes)
        return lost

    def _account(self, results: int, size: int) -> None:
        self._results += results
        self._bytes += size
        self._counters.add(held=results)


def results_in(request: Write) -> int:
    return len(request.items) if isinstance(request, rpc.RecordRequest) else 1
