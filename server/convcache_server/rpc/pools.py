"""Threads for one kind of call, with a bound on how many may wait for them."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from convcache_server import metrics

T = TypeVar("T")

_THREADS = 16
# Each of these keeps a connection and a core busy, and must leave look-ups their share of both.
_FEWER_THREADS = {"search": 2, "survey": 1}


class CallPool(ThreadPoolExecutor):
    """Counts its tasks, and not handlers, since gRPC calls none for a call that was cancelled."""

    def __init__(self, name: str, max_calls: int) -> None:
        super().__init__(_FEWER_THREADS.get(name, _THREADS), name)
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
