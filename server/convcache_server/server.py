"""Starts and stops a server: its address, its readiness, and its threads."""

import asyncio
import errno
import logging
import socket
import threading
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import grpc

from convcache._core import limits
from convcache._core.checks import is_loopback
from convcache_server import metrics
from convcache_server.access import Authenticator
from convcache_server.errors import DatabaseUnavailableError, StartupError
from convcache_server.rpc import routes, standard
from convcache_server.rpc.calls import THREADS, CallPool, Method
from convcache_server.rpc.streams import OpenStreams
from convcache_server.service import Services, sweeping
from convcache_server.service.sweeping import keep_up
from convcache_server.service.usage import UsageCounter
from convcache_server.store import Database, LeaseTerms, Role, Store, Tokens

log = logging.getLogger(__name__)

_PROBE_EVERY_SECONDS = 1
# A probe of an unresponsive database hangs and never fails, so the last success must expire.
_FRESH_SECONDS = 10

T = TypeVar("T")

_GRACE_SECONDS = 10
_OPTIONS = [
    ("grpc.max_receive_message_length", limits.REQUEST_BYTES),
    # By default a second server would silently share the port, and take half of the calls.
    ("grpc.so_reuseport", 0),
    # Clients resolve the host name again when they reconnect, which is how they find new replicas.
    ("grpc.max_connection_age_ms", 300_000),
    # Clients ping during a call, to detect a server that has stopped responding.
    ("grpc.http2.min_ping_interval_without_data_ms", 2000),
    # By default gRPC cancels some calls of a burst of over 1,000, without saying why.
    ("grpc.server.max_pending_requests", 1_000_000),
    ("grpc.server.max_pending_requests_hard_limit", 1_000_000),
]


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        if not (host and port.isdecimal() and int(port) < 65536):
            raise ValueError("it must be HOST:PORT, as in 127.0.0.1:7411")
        return cls(host, int(port))

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    def check_free(self) -> None:
        """Raises StartupError if any address of the host name has the port in use.

        gRPC only needs one of them: it would listen on ::1 while another server has 127.0.0.1.
        """
        try:
            found = socket.getaddrinfo(self.host.strip("[]"), self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            # gRPC has its own resolver, and will report a name that it cannot resolve either.
            return
        for family, *_, address in found:
            try:
                socket.create_server(address, family=family).close()
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise self.cannot_listen() from None

    def cannot_listen(self) -> StartupError:
        return StartupError(
            f"cannot listen on {self}: the port is taken, or the host is not this machine"
        )

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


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


class Settings(NamedTuple):
    address: Address | Path
    """A path is that of a Unix socket."""
    credentials: grpc.ServerCredentials | None = None
    needs_tokens: bool = False
    terms: LeaseTerms = LeaseTerms()
    max_calls: int = 1000
    max_streams: int = 20_000


class Running(NamedTuple):
    address: Address | Path
    readiness: Readiness
    services: Services
    authenticator: Authenticator
    settings: Settings


@contextmanager
def serving(database: Database, settings: Settings) -> Iterator[Running]:
    """Serves a migrated database until the block ends, then lets calls in progress finish."""
    store = Store(database)
    usage, readiness = UsageCounter(store), Readiness(store)
    authenticator = Authenticator(Tokens(database) if settings.needs_tokens else None)
    services = Services(store, usage, settings.terms)
    unbound = Running(settings.address, readiness, services, authenticator, settings)

    with suppress(DatabaseUnavailableError):  # `keep_up` tries again.
        sweeping.resume(store)  # First, so that no call is served what a migration has blocked.
    stopping = threading.Event()
    saver = threading.Thread(target=usage.save_until, args=[stopping], name="usage")
    saver.start()
    threading.Thread(target=keep_up, args=[store, stopping], name="upkeep", daemon=True).start()
    try:
        with _on_event_loop(_listening(unbound)) as address:
            yield unbound._replace(address=address)
    finally:
        readiness.stop()
        usage.limit_final_save()
        stopping.set()
        saver.join()
        usage.save()


@asynccontextmanager
async def _listening(running: Running) -> AsyncIterator[Address | Path]:
    settings, authenticator = running.settings, running.authenticator
    lanes = {name: CallPool(name, settings.max_calls) for name in THREADS}
    ours = OpenStreams(settings.max_streams, " (--max-streams)")
    others = OpenStreams(standard.MAX_STREAMS)
    handler = routes.handler(running.services, authenticator, lanes, ours)
    server = grpc.aio.server(handlers=[handler], options=_OPTIONS)
    reflection = Method("reflection", Role.READ, authenticator, lanes["read"])
    standard.add_to(server, lambda: not running.readiness.why_not_ready, reflection, others)
    address = _bind(server, settings)
    await server.start()
    try:
        yield address
    finally:
        running.readiness.stop()
        ours.stop()
        others.stop()
        await server.stop(_GRACE_SECONDS)


@contextmanager
def _on_event_loop(manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
    """Enters `manager` on the event loop of a new thread, which leaves this one to take signals."""
    entered, leave = Future[T](), Future[None]()

    async def stay() -> None:
        async with manager as value:
            entered.set_result(value)
            await asyncio.wrap_future(leave)

    with ThreadPoolExecutor(1, "grpc") as thread:
        ended = thread.submit(asyncio.run, stay())
        try:
            wait(list[Future[Any]]([entered, ended]), return_when=FIRST_COMPLETED)
            if entered.done():
                yield entered.result()
        finally:
            leave.set_result(None)
            ended.result()


def _bind(server: grpc.aio.Server, settings: Settings) -> Address | Path:
    if isinstance(address := settings.address, Path):
        server.add_insecure_port(f"unix:{address}")
        return address
    address.check_free()
    try:
        if settings.credentials is None:
            return address._replace(port=server.add_insecure_port(str(address)))
        return address._replace(port=server.add_secure_port(str(address), settings.credentials))
    except RuntimeError:
        raise address.cannot_listen() from None
