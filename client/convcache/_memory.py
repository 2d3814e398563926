"""The answers that a client has given, so that a job never changes algorithm by surprise."""

import threading
from collections.abc import Collection, Iterable
from itertools import chain

from convcache import _forks
from convcache._core.answer import Answer
from convcache._core.environment import Environment

CAPACITY = 100_000

Scope = tuple[Environment, int | None]
"""An environment, and a workspace limit."""
Table = dict[bytes, Answer]


class Memory:
    """Answers by scope and fingerprint: at least the `capacity` last used. Thread-safe.

    It has two generations, since keeping an exact order would cost more than a look-up does. What
    is used moves to the young one. When that is full it becomes the old one, and the old one goes.
    """

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._capacity = capacity
        self._young: dict[Scope, Table] = {}
        self._old: dict[Scope, Table] = {}
        self._added = 0
        self.after_fork()
        _forks.watch(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._fetches: set[Fetch] = set()

    def peek(self, scope: Scope, key: bytes) -> Answer | None:
        """Takes no lock, and so may overlook what `recall` would find."""
        table = self._young.get(scope)
        return table.get(key) if table else None

    def recall(self, scope: Scope, keys: Collection[bytes]) -> Table:
        with self._lock:
            self._renew(scope, keys)
            table = self._young.get(scope)
            known = {key: table[key] for key in table.keys() & keys} if table else {}
            self._age_if_full()
        return known

    def fetching(self, scope: Scope) -> "Fetch":
        """Goes round a call to the server, and remembers its results."""
        return Fetch(self, scope)

    def drop(self, environment: Environment, keys: Iterable[bytes]) -> None:
        dropped = set(keys)
        with self._lock:
            for fetch in self._fetches:
                if fetch.scope[0] == environment:
                    fetch.overtaken |= dropped
            for (where, _), table in chain(self._young.items(), self._old.items()):
                if where == environment:
                    for key in table.keys() & dropped:
                        del table[key]

    def clear(self, environment: Environment | None = None) -> None:
        with self._lock:
            self._fetches = {f for f in self._fetches if environment not in (None, f.scope[0])}
            self._young, self._old = (
                {scope: t for scope, t in tables.items() if environment not in (None, scope[0])}
                for tables in (self._young, self._old)
            )
            self._added = sum(map(len, self._young.values()))

    def _keep(self, scope: Scope, found: Table) -> Table:
        self._renew(scope, found)
        table = self._young.setdefault(scope, {})
        earlier = {
            key: table[key]
            for key in table.keys() & found.keys()
            if table[key]._wants_tuning <= found[key]._wants_tuning
        }
        kept = found | earlier if earlier else found
        self._add(table, kept)
        self._age_if_full()
        return kept

    def _renew(self, scope: Scope, keys: Iterable[bytes]) -> None:
        if (old := self._old.get(scope)) and (used := old.keys() & keys):
            self._add(self._young.setdefault(scope, {}), {key: old.pop(key) for key in used})

    def _add(self, table: Table, answers: Table) -> None:
        self._added -= len(table)
        table.update(answers)
        self._added += len(table)

    def _age_if_full(self) -> None:
        if self._added >= self._capacity:
            self._young, self._old, self._added = {}, self._young, 0


class Fetch:
    """One call to the server, from before it is sent until its answers are kept."""

    def __init__(self, memory: Memory, scope: Scope) -> None:
        self._memory = memory
        self.scope = scope
        self.overtaken: set[bytes] = set()

    def keep(self, found: Table) -> Table:
        """Returns the answers to give: where another thread got one first, that one.

        It does not remember one that was dropped meanwhile, which may predate the write that
        dropped it.
        """
        memory = self._memory
        with memory._lock:
            if not found or self not in memory._fetches:
                return found
            if not self.overtaken:
                return memory._keep(self.scope, found)
            current = {key: found[key] for key in found.keys() - self.overtaken}
            return found | memory._keep(self.scope, current) if current else found

    def __enter__(self) -> "Fetch":
        with self._memory._lock:
            self._memory._fetches.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        with self._memory._lock:
            self._memory._fetches.discard(self)
