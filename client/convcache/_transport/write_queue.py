"""The queue of writes that wait for the server to return."""

from collections import deque

from convcache._core import limits
from convcache._stats import Counters
from convcache.v1 import service_pb2 as rpc

Write = rpc.RecordRequest | rpc.RecordTuningRequest

MAX_RESULTS = 10_000
MAX_BYTES = 32 * limits.MiB


class WriteQueue:
    """A queue limited in results and in bytes. Not thread-safe: its owner holds a lock."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._queue: deque[Write] = deque()
        self._bytes = 0
        self.results = 0

    def __bool__(self) -> bool:
        return bool(self._queue)

    @property
    def oldest(self) -> Write:
        return self._queue[0]

    def add(self, request: Write) -> bool:
        """Queues a write. Returns False, and queues nothing, if it would exceed a limit."""
        results, size = results_in(request), request.ByteSize()
        if self.results + results > MAX_RESULTS or self._bytes + size > MAX_BYTES:
            return False
        self._queue.append(request)
        self._account(results, size)
        return True

    def remove_oldest(self) -> None:
        request = self._queue.popleft()
        self._account(-results_in(request), -request.ByteSize())

    def _account(self, results: int, size: int) -> None:
        self.results += results
        self._bytes += size
        self._counters.add(held=results)


def results_in(request: Write) -> int:
    return len(request.items) if isinstance(request, rpc.RecordRequest) else 1
