"""Counts misses in memory and saves them periodically, so that no look-up waits for the list."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress

from convcache._core import limits
from convcache._core.checks import InvalidInputError
from convcache.v1 import cache_pb2 as pb
from convcache_server.service.requests import key_of
from convcache_server.store import EnvironmentKey, Miss, Store

_MAX_WAITING, _MAX_ENVIRONMENTS = limits.WANTED_PROBLEMS, 100

Asks = Iterable[tuple[pb.Problem, int]]


class MissCounter:
    """Thread-safe. A whole fleet reports the same problems, so each is checked only when saved."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsaved: defaultdict[EnvironmentKey, Counter[bytes]] = defaultdict(Counter)
        self._waiting = 0
        self._counting, self._saving = threading.Lock(), threading.Lock()

    def add(self, env_key: EnvironmentKey, asks: Asks) -> None:
        """Counts misses. Past its limits it drops new problems, which will be asked for again."""
        counted = _count(asks)
        with self._counting:
            if env_key in self._unsaved or len(self._unsaved) < _MAX_ENVIRONMENTS:
                unsaved = self._unsaved[env_key]
                for problem, count in counted.items():
                    if problem in unsaved or self._waiting < _MAX_WAITING:
                        self._waiting += problem not in unsaved
                        unsaved[problem] += count

    def commit(self, env_key: EnvironmentKey, asks: Asks) -> None:
        self._write(env_key, _count(asks))

    def save(self) -> None:
        with self._saving:
            with self._counting:
                batch, self._unsaved, self._waiting = self._unsaved, defaultdict(Counter), 0
            for env_key, counted in batch.items():
                self._write(env_key, counted)

    def _write(self, env_key: EnvironmentKey, counted: Mapping[bytes, int]) -> None:
        misses: dict[bytes, Miss] = {}
        for serialized, asks in counted.items():
            with suppress(InvalidInputError):
                key = key_of(problem := pb.Problem.FromString(serialized))
                earlier = misses[key].asks if key in misses else 0
                misses[key] = Miss(problem.SerializeToString(), earlier + asks)
        if misses:
            with self._store.write(env_key.namespace) as tables:
                tables.wanted(env_key.namespace).add(env_key.environment, misses)


def _count(asks: Asks) -> Counter[bytes]:
    counted = Counter[bytes]()
    for problem, count in asks:
        if len(serialized := problem.SerializeToString()) <= limits.WANTED_BYTES:
            counted[serialized] += count
    return counted
