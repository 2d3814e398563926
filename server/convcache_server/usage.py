"""Counts look-ups in memory and saves them now and then, so that no look-up pays for a write."""

import logging
import math
import threading
import time
from collections import defaultdict, deque

from convcache._core.fingerprint import FINGERPRINT_BYTES
from convcache_server import metrics
from convcache_server.errors import DatabaseUnavailableError
from convcache_server.store import Scope, Store, Usage

log = logging.getLogger(__name__)

SAVE_EVERY_SECONDS = 5
_LAST_SAVE_SECONDS = 10


# Once so many entries of a scope wait to be marked as used, their fingerprints are packed, which
# takes a sixth of the memory. If the database cannot keep up even so, the oldest packs are lost.
_PACK_FROM, _MOST_PACKS = 100_000, 40
# Other writers wait for each transaction.
_MARKS_AT_ONCE = 2000


class UsageCounter:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsaved: defaultdict[Scope, Usage] = defaultdict(Usage)
        self._packs: deque[tuple[Scope, bytes]] = deque(maxlen=_MOST_PACKS)
        self._give_up_at = math.inf
        self._counting = threading.Lock()
        self._saving = threading.Lock()

    def add(self, scope: Scope, usage: Usage) -> None:
        misses = usage.misses + usage.unknown_environment_misses
        if not (usage.hits or misses):
            return
        for metric, amount in (
            (metrics.hits, usage.hits),
            (metrics.misses, misses),
            (metrics.seconds_saved, usage.seconds_saved),
        ):
            if amount:
                metric.inc(amount)
        self._keep(scope, usage)

    def save(self) -> None:
        """On return, all that was counted before the call is saved, unless the database is down."""
        with self._saving:
            with self._counting:
                batch, self._unsaved = self._unsaved, defaultdict(Usage)
            try:
                for scope, usage in list(batch.items()):
                    self._mark_used(scope, b"".join(usage.used))
                    self._store.add_usage(scope, usage)
                    del batch[scope]
                for _ in range(len(self._packs)):
                    self._save_oldest_pack()
            except DatabaseUnavailableError as error:
                log.warning("could not save statistics: %s", error.__cause__)
                for scope, usage in batch.items():
                    self._keep(scope, usage)

    def hurry(self) -> None:
        """The server is stopping, and marking a long sweep's entries as used can take minutes."""
        self._give_up_at = time.monotonic() + _LAST_SAVE_SECONDS

    def save_until(self, stop: threading.Event) -> None:
        while not stop.wait(SAVE_EVERY_SECONDS):
            try:
                self.save()
            except Exception:
                log.exception("could not save statistics")

    def _keep(self, scope: Scope, usage: Usage) -> None:
        with self._counting:
            unsaved = self._unsaved[scope]
            unsaved.add(usage)
            if len(unsaved.used) >= _PACK_FROM:
                if len(self._packs) == _MOST_PACKS:
                    _warn_of_loss(self._packs[0][1])
                self._packs.append((scope, b"".join(unsaved.used)))
                unsaved.used = set()

    def _save_oldest_pack(self) -> None:
        pack = self._packs.popleft()
        try:
            self._mark_used(*pack)
        except DatabaseUnavailableError:
            self._packs.append(pack)
            raise

    def _mark_used(self, scope: Scope, packed: bytes) -> None:
        size = FINGERPRINT_BYTES
        for start in range(0, len(packed), _MARKS_AT_ONCE * size):
            if time.monotonic() > self._give_up_at:
                _warn_of_loss(packed[start:])
                return
            some = packed[start : start + _MARKS_AT_ONCE * size]
            self._store.mark_used(scope, [some[i : i + size] for i in range(0, len(some), size)])


def _warn_of_loss(packed: bytes) -> None:
    count = len(packed) // FINGERPRINT_BYTES
    log.warning("could not mark %d entries as used in time; a prune may take them for idle", count)
