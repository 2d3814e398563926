"""Results that a client tuned while it could not write to the server."""

import threading
from collections.abc import Iterable, Sequence
from functools import partial
from weakref import WeakValueDictionary

from google.protobuf.timestamp_pb2 import Timestamp

from convcache._core.entry import record
from convcache._core.entry_set import EntrySet, Key
from convcache._core.environment import Environment
from convcache._forks import ForkAware
from convcache._memory import CAPACITY
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc

_record = partial(record, now=Timestamp())


class LocalEntries(ForkAware):
    """A bounded, thread-safe store of entries that follows the server's ranking rules.

    It keeps whole entries, not answers, so that a small change of workspace limit causes no
    retuning.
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
