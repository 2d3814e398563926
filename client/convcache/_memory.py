"""The answers that a client has given, so that a job never changes algorithm by surprise."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from convcache import _forks
from convcache._core.answer import Answer, is_provisional
from convcache._core.environment import Environment

CAPACITY = 100_000

MemoryKey = tuple[Environment, int | None]
"""An environment, and a workspace limit."""
Table = dict[bytes, Answer]
Keep = Callable[[Table], Table]


class Memory:
    """Answers by scope and fingerprint: at least the `capacity` last used. Thread-safe.

    It has two generations, since keeping an exact order would cost more than a look-up does. What
    is used moves to the young one. When that is full it becomes the old one, and the old one goes.
    """

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._capacity = capacity
        self._young, self._old = _Generation(), _Generation()
        self.after_fork()
        _forks.watch(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        # Each call to the server that may still remember: where, and what was dropped meanwhile.
        self._fetches: dict[object, tuple[Environment, set[bytes]]] = {}

    def peek(self, memory_key: MemoryKey, key: bytes) -> Answer | None:
        """Takes no lock, and so may overlook what `recall` would find."""
        table = self._young.tables.get(memory_key)
        return table.get(key) if table else None

    def recall(self, memory_key: MemoryKey, keys: Collection[bytes]) -> Table:
        with self._lock:
            known = self._recall(memory_key, keys)
            self._age_if_full()
        return known

    @contextmanager
    def fetching(self, memory_key: MemoryKey) -> Iterator[Keep]:
        """Goes round a call to the server, and gives the function that remembers its answers.

        That returns the answers to give: where another thread got one first, that one. It does not
        remember one that was dropped meanwhile, since it may predate the write that dropped it.
        """
        fetch = object()
        with self._lock:
            self._fetches[fetch] = memory_key[0], set()
        try:
            yield partial(self._keep, fetch, memory_key)
        finally:
            with self._lock:
                self._fetches.pop(fetch, None)

    def drop(self, environment: Environment, keys: Iterable[bytes]) -> None:
        dropped = set(keys)
        with self._lock:
            for where, overtaken in self._fetches.values():
                if where == environment:
                    overtaken |= dropped
            self._young.drop(environment, dropped)
            self._old.drop(environment, dropped)

    def clear(self, environment: Environment | None = None) -> None:
        with self._lock:
            fetches = self._fetches.items()
            self._fetches = {f: on for f, on in fetches if environment not in (None, on[0])}
            self._young = self._young.without(environment)
            self._old = self._old.without(environment)

    def _keep(self, fetch: object, memory_key: MemoryKey, found: Table) -> Table:
        with self._lock:
            if fetch not in self._fetches:
                return found
            for key, earlier in self._recall(memory_key, found).items():
                if is_provisional(found[key]) or not is_provisional(earlier):
                    found[key] = earlier
            _, overtaken = self._fetches[fetch]
            current = {key: found[key] for key in found.keys() - overtaken} if overtaken else found
            self._young.add(memory_key, current)
            self._age_if_full()
        return found

    def _recall(self, memory_key: MemoryKey, keys: Collection[bytes]) -> Table:
        if renewed := self._old.get(memory_key, keys):
            self._old.remove(memory_key, renewed)
            self._young.add(memory_key, renewed)
        return self._young.get(memory_key, keys)

    def _age_if_full(self) -> None:
        if self._young.size >= self._capacity:
            self._young, self._old = _Generation(), self._young


class _Generation:
    def __init__(self) -> None:
        self.tables: dict[MemoryKey, Table] = {}
        self.size = 0
        # A limit that follows free memory makes a table at each call, too many to search.
        self._limits: dict[tuple[Environment, bytes], set[int]] = {}

    def get(self, memory_key: MemoryKey, keys: Collection[bytes]) -> Table:
        table = self.tables.get(memory_key) if self.size else None
        return {key: table[key] for key in table.keys() & keys} if table else {}

    def add(self, memory_key: MemoryKey, answers: Table) -> None:
        if not answers:
            return
        table = self.tables.setdefault(memory_key, {})
        self.size -= len(table)
        table.update(answers)
        self.size += len(table)
        if (limit := memory_key[1]) is not None:
            for key in answers:
                self._limits.setdefault((memory_key[0], key), set()).add(limit)

    def remove(self, memory_key: MemoryKey, keys: Iterable[bytes]) -> None:
        table = self.tables.get(memory_key, {})
        for key in table.keys() & keys:
            del table[key]
            self.size -= 1
        if not table:
            self.tables.pop(memory_key, None)

    def drop(self, environment: Environment, keys: set[bytes]) -> None:
        """Under every limit."""
        self.remove((environment, None), keys)
        for key in keys:
            for limit in self._limits.pop((environment, key), ()):
                self.remove((environment, limit), [key])

    def without(self, environment: Environment | None) -> "_Generation":
        """None means every one."""
        rest = _Generation()
        for memory_key, table in self.tables.items():
            if environment not in (None, memory_key[0]):
                rest.add(memory_key, table)
        return rest
