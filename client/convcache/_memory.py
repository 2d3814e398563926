"""What a client remembers, so that a job's algorithms stay stable: answers, and local tunings."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from weakref import WeakValueDictionary

from google.protobuf.timestamp_pb2 import Timestamp

from convcache._core.answer import Answer, is_provisional
from convcache._core.entry import record
from convcache._core.entry_set import EntrySet, Key
from convcache._core.environment import Environment
from convcache._forks import ForkAware
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc

CAPACITY = 100_000

MemoryKey = tuple[Environment, int | None]
"""An environment and a workspace limit."""
Table = dict[bytes, Answer]
Keep = Callable[[Table], Table]

_record = partial(record, now=Timestamp())


class Memory(ForkAware):
    """A thread-safe cache of answers that keeps at least the `capacity` most recently used.

    It has two generations, since an exact LRU order would cost more than a look-up does. An answer
    that is used moves to the young generation. When that is full it replaces the old one.
    """

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._capacity = capacity
        self._young, self._old = _Generation(), _Generation()
        super().__init__()

    def reset_for_process(self) -> None:
        self._lock = threading.Lock()
        # For each call in flight: its environment, and the keys that writes have dropped since it
        # began.
        self._fetches: dict[object, tuple[Environment, set[bytes]]] = {}

    def peek(self, memory_key: MemoryKey, key: bytes) -> Answer | None:
        """Returns an answer from the young generation, without locking. On None, try `recall`."""
        table = self._young.tables.get(memory_key)
        return table.get(key) if table else None

    def recall(self, memory_key: MemoryKey, keys: Collection[bytes]) -> Table:
        """Returns the answers in memory for `keys`, and marks them as recently used."""
        with self._lock:
            known = self._recall(memory_key, keys)
            self._age_if_full()
        return known

    @contextmanager
    def fetching(self, memory_key: MemoryKey) -> Iterator[Keep]:
        """Wraps a call to the server, and yields a function that stores the call's answers.

        That function returns the answers for the caller to use: where another thread stored one
        first, it returns that one. It does not store an answer that was dropped during the call,
        since the answer may predate the write that dropped it.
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
        """Removes the answers for `keys`, under every workspace limit."""
        dropped = set(keys)
        with self._lock:
            for where, overtaken in self._fetches.values():
                if where == environment:
                    overtaken |= dropped
            self._young.drop(environment, dropped)
            self._old.drop(environment, dropped)

    def clear(self, environment: Environment | None = None) -> None:
        """Removes all answers of one environment, or with None of every environment."""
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
        # The limits under which each key is stored. A job that derives its limit from free memory
        # creates a table per call, too many for `drop` to search.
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
        """Removes the answers for `keys`, under every workspace limit."""
        self.remove((environment, None), keys)
        for key in keys:
            for limit in self._limits.pop((environment, key), ()):
                self.remove((environment, limit), [key])

    def without(self, environment: Environment | None) -> "_Generation":
        """Returns a copy without the answers of one environment. None drops them all."""
        rest = _Generation()
        for memory_key, table in self.tables.items():
            if environment not in (None, memory_key[0]):
                rest.add(memory_key, table)
        return rest


class LocalEntries(ForkAware):
    """Ranks, by the server's rules, what a client tuned while it could not write to the server.

    It is bounded and thread-safe. It keeps whole entries, not answers, so that a small change of
    workspace limit causes no retuning.
    """

    def __init__(self) -> None:
        self._entries = EntrySet(CAPACITY)
        self._asked: set[Key] = set()
        super().__init__()

    def reset_for_process(self) -> None:
        self._lock = threading.Lock()
        self._locks: WeakValueDictionary[Key, threading.RLock] = WeakValueDictionary()

    def lock_for(self, key: Key) -> threading.RLock:
        """Returns the lock that stops two threads from tuning this problem at once."""
        with self._lock:
            return self._locks.setdefault(key, threading.RLock())

    def note_asked(self, environment: Environment, fingerprints: Iterable[bytes]) -> bool:
        """Marks problems as requested. Returns whether any may have been requested earlier.

        A process would tune a problem only once, so only its first hit saves time.
        """
        asked = {(environment, fingerprint) for fingerprint in fingerprints}
        with self._lock:
            if len(self._asked) > CAPACITY:
                return True
            is_repeat = not asked.isdisjoint(self._asked)
            self._asked |= asked
            return is_repeat

    def look_up(
        self, key: Key, limit: int | None, blocks: Sequence[pb.Selector]
    ) -> rpc.LookupResult:
        """Returns what a server with these results and `blocks` would serve."""
        with self._lock:
            self._entries.blocks[key[0]] = blocks
            return self._entries.look_up(key, limit)

    def add_tuning(self, key: Key, runs: Sequence[pb.Measurement], limit: int | None) -> None:
        with self._lock, self._entries.editing(key) as entry:
            _record(entry, runs, source="tuning", max_workspace=limit, tuning_seconds=0)

    def add_failures(self, key: Key, runs: Iterable[pb.Measurement]) -> None:
        """Stores the failed runs, under a separate source so that later timings keep them."""
        if failures := [run for run in runs if run.outcome == pb.OUTCOME_FAILED]:
            with self._lock, self._entries.editing(key) as entry:
                _record(entry, failures, source="report", max_workspace=None, tuning_seconds=None)

    def clear(self) -> None:
        with self._lock:
            self._entries = EntrySet(CAPACITY)
