"""Counts look-ups in memory and saves them now and then, so that no look-up pays for a write."""

import logging
import threading
from collections import defaultdict

from convcache_server import metrics
from convcache_server.errors import DatabaseUnavailableError
from convcache_server.store import Scope, Store, Usage

log = logging.getLogger(__name__)

SAVE_EVERY_SECONDS = 5


class UsageCounter:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsaved: defaultdict[Scope, Usage] = defaultdict(Usage)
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
                for scope in list(batch):
                    self._store.add_usage(scope, batch[scope])
                    del batch[scope]
            except DatabaseUnavailableError as error:
                log.warning("could not save statistics: %s", error.__cause__)
                for scope, usage in batch.items():
                    self._keep(scope, usage)

    def save_until(self, stop: threading.Event) -> None:
        while not stop.wait(SAVE_EVERY_SECONDS):
            try:
                self.save()
            except Exception:
                log.exception("could not save statistics")

    def _keep(self, scope: Scope, usage: Usage) -> None:
        with self._counting:
            self._unsaved[scope].add(usage)
