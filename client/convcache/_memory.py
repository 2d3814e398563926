"""The answers that a client has given, so that a job never changes algorithm by surprise."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from convcache import _forks
from convcache._core.answer import Answer
from convcache._core.environment import Environment

CAPACITY = 100_000

Key = tuple[Environment, bytes]


class Known(NamedTuple):
    answer: Answer
    settled: bool
    """It does not want tuning."""


Keep = Callable[[bytes, Known], Answer]


class Memory:
    """Answers by problem and limit. When full, drops the problem least lately used. Thread-safe."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._capacity = capacity
        self._size = 0
        self._known: OrderedDict[Key, dict[int | None, Known]] = OrderedDict()
        self.after_fork()
        _forks.watch(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        # What each fetch under way may still remember.
        self._awaited: dict[int, set[Key]] = {}

    def recall(
        self, environment: Environment, fingerprints: Iterable[bytes], limit: int | None
    ) -> dict[bytes, Known]:
        found = {}
        with self._lock:
            for fingerprint in fingerprints:
                by_limit = self._known.get((environment, fingerprint))
                if by_limit and limit in by_limit:
                    self._known.move_to_end((environment, fingerprint))
                    found[fingerprint] = by_limit[limit]
        return found

    @contextmanager
    def fetching(
        self, environment: Environment, fingerprints: Iterable[bytes], limit: int | None
    ) -> Iterator[Keep]:
        """Goes round a call to the server, and gives the function that remembers its results.

        That returns the answer to give: if another thread got one first, that one. It does not
        remember one that was dropped meanwhile, since it may predate the write that dropped it.
        """
        awaited = {(environment, fingerprint) for fingerprint in fingerprints}

        def keep(fingerprint: bytes, known: Known) -> Answer:
            key = environment, fingerprint
            with self._lock:
                return (self._keep(key, limit, known) if key in awaited else known).answer

        with self._lock:
            self._awaited[id(awaited)] = awaited
        try:
            yield keep
        finally:
            with self._lock:
                self._awaited.pop(id(awaited), None)

    def keep(
        self, environment: Environment, fingerprint: bytes, limit: int | None, known: Known
    ) -> Answer:
        """As the function that `fetching` gives, for a result that is already at hand."""
        with self._lock:
            return self._keep((environment, fingerprint), limit, known).answer

    def drop(self, environment: Environment, fingerprints: Iterable[bytes]) -> None:
        keys = {(environment, fingerprint) for fingerprint in fingerprints}
        with self._lock:
            self._drop(keys)

    def clear(self, environment: Environment | None = None) -> None:
        with self._lock:
            keys = set(self._known).union(*self._awaited.values())
            self._drop({key for key in keys if environment in (None, key[0])})

    def _drop(self, keys: set[Key]) -> None:
        for awaited in self._awaited.values():
            awaited -= keys
        for key in keys:
            self._size -= len(self._known.pop(key, ()))

    def _keep(self, key: Key, limit: int | None, new: Known) -> Known:
        by_limit = self._known.setdefault(key, {})
        old = by_limit.get(limit)
        if old and old.settled >= new.settled:
            return old
        self._size += old is None
        by_limit[limit] = new
        while self._size > self._capacity:
            self._size -= len(self._known.popitem(last=False)[1])
        return new
