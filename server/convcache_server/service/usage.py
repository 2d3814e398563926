"""Counts look-ups and misses in memory, and saves them periodically, so look-ups never write."""

import logging
import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from convcache._core import limits
from convcache._core.checks import InvalidInputError
from convcache._core.counts import add
from convcache._core.fingerprint import split_fingerprints
from convcache.v1 import cache_pb2 as pb
from convcache.v1.cache_pb2 import Counts
from convcache.v1.service_pb2 import WantRequest
from convcache_server import metrics
from convcache_server.errors import DatabaseUnavailableError
from convcache_server.service.reports import Reports
from convcache_server.service.requests import key_of
from convcache_server.store import Contents, EnvironmentKey, Miss, Store

log = logging.getLogger(__name__)

SAVE_EVERY_SECONDS = 5
_LAST_SAVE_SECONDS = 10
_MAX_WAITING_BYTES, _PACK_OVERHEAD = 48 * limits.MiB, 100
_MERGED_AT_ONCE = 100_000
# Marking is split into short transactions, since other writers wait for each. SQLite's pool is not
# fair, so without the pause this thread would take the connection straight back.
_MARKED_AT_ONCE, _PAUSE_SECONDS = 1000, 0.01

_MAX_WAITING, _MAX_ENVIRONMENTS = limits.WANTED_PROBLEMS, 100

Asks = Iterable[WantRequest.Item]
_Ask = tuple[bytes, bool]
"""A serialized problem, and whether the job ran a guess for it."""


@dataclass
class _Unsaved:
    counts: Counts = field(default_factory=Counts)
    elsewhere: Counts = field(default_factory=Counts)
    """The look-ups that found no such environment."""
    packs: Counter[bytes] = field(default_factory=Counter)
    """The fingerprints that a call read, joined, and how many calls read just those."""


class UsageCounter:
    """Buffers hit and miss counts, and which entries were used. Thread-safe."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.misses = MissCounter(store)
        self.reports = Reports(store, self.add)
        self._unsaved: defaultdict[EnvironmentKey, _Unsaved] = defaultdict(_Unsaved)
        self._waiting_bytes = 0
        self._has_lost_marks = False
        self._give_up_at = math.inf
        self._counting = threading.Lock()
        self._saving = threading.Lock()

    def add(
        self,
        env_key: EnvironmentKey,
        counts: Counts,
        used: Iterable[bytes],
        *,
        is_unknown: bool = False,
    ) -> None:
        """Counts one call's look-ups. `used` has the fingerprints of the entries that it read."""
        pack, counted = b"".join(used), counts.ListFields()
        for described, value in counted:
            if value > 0 and described.name in metrics.counts:
                metrics.counts[described.name].inc(value)
        if counted or pack:
            self._keep(env_key, counts, {pack: 1}, is_unknown=is_unknown)

    def save(self) -> None:
        """Saves everything counted so far. If the database is down, keeps it for next time."""
        with self._saving:
            self.reports.save()
            with self._counting:
                batch, self._unsaved, self._waiting_bytes = self._unsaved, defaultdict(_Unsaved), 0
            try:
                for env_key, unsaved in list(batch.items()):
                    self._mark_used(env_key, unsaved.packs)
                    if unsaved.counts.ByteSize() or unsaved.elsewhere.ByteSize():
                        with self._store.write(env_key.namespace) as tables:
                            tables.environments.count(env_key, unsaved.counts, unsaved.elsewhere)
                    del batch[env_key]
                self.misses.save()
            except DatabaseUnavailableError as error:
                log.warning("could not save statistics: %s", error.__cause__)
                for env_key, unsaved in batch.items():
                    self._keep(env_key, unsaved.counts, unsaved.packs, is_unknown=False)
                    self._keep(env_key, unsaved.elsewhere, {}, is_unknown=True)
            if self._has_lost_marks:
                self._has_lost_marks = False
                log.warning("too many entries were read to mark all as used; prune may take some")

    def save_until(self, stop: threading.Event) -> None:
        while not stop.wait(SAVE_EVERY_SECONDS):
            try:
                self.save()
            except Exception:
                log.exception("could not save statistics")

    def limit_final_save(self) -> None:
        """Sets a deadline for saving at shutdown, since marking many entries can take minutes."""
        self._give_up_at = time.monotonic() + _LAST_SAVE_SECONDS

    def _keep(
        self,
        env_key: EnvironmentKey,
        counts: Counts,
        packs: Mapping[bytes, int],
        *,
        is_unknown: bool,
    ) -> None:
        with self._counting:
            unsaved = self._unsaved[env_key]
            add(unsaved.elsewhere if is_unknown else unsaved.counts, counts)
            for pack, calls in packs.items():
                if pack not in unsaved.packs:
                    if self._waiting_bytes > _MAX_WAITING_BYTES:
                        self._has_lost_marks = True
                        continue
                    self._waiting_bytes += len(pack) + _PACK_OVERHEAD
                unsaved.packs[pack] += calls

    def _mark_used(self, env_key: EnvironmentKey, packs: Mapping[bytes, int]) -> None:
        for uses in _merged(packs):
            for start in range(0, len(uses), _MARKED_AT_ONCE):
                if time.monotonic() > self._give_up_at:
                    self._has_lost_marks = True
                    return
                time.sleep(_PAUSE_SECONDS if start else 0)
                with self._store.write(env_key.namespace) as tables:
                    entries = Contents(tables, env_key, tables.environments.lock(env_key)).entries
                    entries.mark_used(dict(uses[start : start + _MARKED_AT_ONCE]))


def _merged(packs: Mapping[bytes, int]) -> Iterator[list[tuple[bytes, int]]]:
    """Yields each fingerprint's uses in lists of limited size, in order of those."""
    uses = Counter[bytes]()
    for pack, calls in packs.items():
        keys = split_fingerprints(pack)
        uses.update(keys if calls == 1 else dict.fromkeys(keys, calls))
        if len(uses) >= _MERGED_AT_ONCE:
            yield uses.most_common()
            uses.clear()
    yield uses.most_common()


class MissCounter:
    """Counts misses in memory, for the wanted list. It is thread-safe.

    A whole fleet reports the same problems, so each is checked only when it is saved.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsaved: defaultdict[EnvironmentKey, Counter[_Ask]] = defaultdict(Counter)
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

    def _write(self, env_key: EnvironmentKey, counted: Mapping[_Ask, int]) -> None:
        misses: dict[bytes, Miss] = {}
        for (serialized, is_guess), asks in counted.items():
            with suppress(InvalidInputError):
                key = key_of(problem := pb.Problem.FromString(serialized))
                _, earlier, were_guesses = misses.get(key, Miss(b"", 0, True))
                misses[key] = Miss(
                    problem.SerializeToString(), earlier + asks, is_guess and were_guesses
                )
        if misses:
            with self._store.write(env_key.namespace) as tables:
                tables.wanted(env_key.namespace).add(env_key.environment, misses)


def _count(asks: Asks) -> Counter[_Ask]:
    counted = Counter[_Ask]()
    for item in asks:
        if len(serialized := item.problem.SerializeToString()) <= limits.WANTED_BYTES:
            counted[serialized, item.guessed] += item.asks or 1
    return counted
