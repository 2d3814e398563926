"""Tracks whether the server should receive calls, for gRPC's health service and `/readyz`."""

import logging
import threading
import time

from convcache_server import metrics
from convcache_server.store import Store

log = logging.getLogger(__name__)

_PROBE_EVERY_SECONDS = 1
# A probe of an unresponsive database hangs and never fails, so the last success must expire.
_FRESH_SECONDS = 10


class Readiness:
    """Probes the database on a thread, so that health checks never wait for it or load it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._answered_at: float | None = time.monotonic()
        self._stopping = threading.Event()
        metrics.ready.set_function(lambda: not self.why_not_ready)
        threading.Thread(target=self._keep_probing, daemon=True).start()

    @property
    def why_not_ready(self) -> str:
        """The reason that the server is not ready, or an empty string if it is."""
        if self._stopping.is_set():
            return "the server is stopping"
        answered_at = self._answered_at
        if answered_at is None or time.monotonic() - answered_at > _FRESH_SECONDS:
            return "the server cannot use its database"
        return ""

    def stop(self) -> None:
        self._stopping.set()

    def _keep_probing(self) -> None:
        while not self._stopping.wait(_PROBE_EVERY_SECONDS):
            try:
                self._store.is_frozen("")  # Any query would do.
            except Exception as error:
                if self._answered_at is not None:
                    log.error("not ready: %s", error.__cause__ or error)
                self._answered_at = None
            else:
                if self._answered_at is None:
                    log.info("ready: the database is back")
                self._answered_at = time.monotonic()
