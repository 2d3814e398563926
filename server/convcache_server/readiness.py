"""Tracks whether the server should receive calls, for gRPC's health service and `/readyz`."""

import logging
import threading
import time
from collections.abc import Callable

from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckResponse

from convcache_server import metrics
from convcache_server.rpc.handler import SERVICE_NAME
from convcache_server.store import Store

log = logging.getLogger(__name__)

_PROBE_EVERY_SECONDS = 1
# A probe of an unresponsive database hangs and never fails, so the last success must expire.
_FRESH_SECONDS = 10


class Readiness:
    """Probes the database on a thread, so that health checks never wait for it or load it."""

    def __init__(self, store: Store) -> None:
        self.health = health.HealthServicer()
        self._store = store
        self._answered_at: float | None = time.monotonic()
        self._stopping = threading.Event()
        self._published: int | None = None
        self._publish()
        metrics.ready.set_function(lambda: not self.why_not_ready)

    @property
    def why_not_ready(self) -> str:
        """The reason that the server is not ready, or an empty string if it is."""
        if self._stopping.is_set():
            return "the server is stopping"
        answered_at = self._answered_at
        if answered_at is None or time.monotonic() - answered_at > _FRESH_SECONDS:
            return "the server cannot use its database"
        return ""

    def start(self) -> None:
        for step in (self._probe, self._publish):
            threading.Thread(target=self._repeat, args=[step], daemon=True).start()

    def stop(self) -> None:
        """Reports NOT_SERVING from now on, and ends the health watchers' streams."""
        self._stopping.set()
        self.health.enter_graceful_shutdown()
        # An open Watch stream would make the server wait out its whole grace period, and the
        # library has no public way to end one.
        for watchers in list(self.health._send_response_callbacks.values()):  # type: ignore[attr-defined]
            for send in list(watchers):
                send(None)

    def _repeat(self, step: Callable[[], None]) -> None:
        while not self._stopping.wait(_PROBE_EVERY_SECONDS):
            step()

    def _probe(self) -> None:
        try:
            self._store.probe()
        except Exception as error:
            if self._answered_at is not None:
                log.error("not ready: %s", error.__cause__ or error)
            self._answered_at = None
        else:
            if self._answered_at is None:
                log.info("ready: the database is back")
            self._answered_at = time.monotonic()

    def _publish(self) -> None:
        status = (
            HealthCheckResponse.NOT_SERVING if self.why_not_ready else HealthCheckResponse.SERVING
        )
        if status != self._published:
            self._published = status
            for service in ("", SERVICE_NAME):
                self.health.set(service, status)
