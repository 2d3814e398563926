"""Thread pools for gRPC calls, each with a limit on the calls in flight."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from convcache_server import metrics

T = TypeVar("T")


class CallPool(ThreadPoolExecutor):
    """Runs one kind of call, and counts those that are running or queued.

    The count is kept here, because gRPC never runs the handler of a call that was cancelled.
    """

    def __init__(self, name: str, threads: int, max_calls: int) -> None:
        super().__init__(threads, name)
        self.name, self.max_calls = name, max_calls
        self._calls = 0
        self._counting = threading.Lock()
        metrics.calls_in_flight.labels(name).set_function(lambda: self._calls)

    @property
    def is_full(self) -> bool:
        return self._calls >= self.max_calls

    def submit(self, task: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        self._count(1)
        future = super().submit(task, *args, **kwargs)
        future.add_done_callback(lambda _: self._count(-1))
        return future

    def _count(self, change: int) -> None:
        with self._counting:
            self._calls += change
