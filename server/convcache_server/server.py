"""Starts and stops a server."""

import asyncio
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import grpc

from convcache._core import limits
from convcache_server.access import Authenticator
from convcache_server.addresses import Address
from convcache_server.errors import DatabaseUnavailableError
from convcache_server.readiness import Readiness
from convcache_server.rpc import routes, standard
from convcache_server.rpc.calls import THREADS, CallPool, Method
from convcache_server.rpc.streams import OpenStreams
from convcache_server.service import Services, sweeping
from convcache_server.service.sweeping import keep_up
from convcache_server.service.usage import UsageCounter
from convcache_server.store import Database, LeaseTerms, Role, Store, Tokens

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


class Settings(NamedTuple):
    address: Address
    credentials: grpc.ServerCredentials | None
    needs_tokens: bool
    terms: LeaseTerms
    max_calls: int
    max_streams: int


class Running(NamedTuple):
    address: Address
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
async def _listening(running: Running) -> AsyncIterator[Address]:
    settings, authenticator = running.settings, running.authenticator
    lanes = {name: CallPool(name, settings.max_calls) for name in THREADS}
    ours = OpenStreams(settings.max_streams, " (--max-streams)")
    others = OpenStreams(standard.MAX_STREAMS)
    handler = routes.handler(running.services, authenticator, lanes, ours)
    server = grpc.aio.server(handlers=[handler], options=_OPTIONS)
    reflection = Method("reflection", Role.READ, authenticator, lanes["read"])
    standard.add_to(server, running.readiness, reflection, others)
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


def _bind(server: grpc.aio.Server, settings: Settings) -> Address:
    address = settings.address
    address.check_free()
    try:
        if settings.credentials is None:
            return address._replace(port=server.add_insecure_port(str(address)))
        return address._replace(port=server.add_secure_port(str(address), settings.credentials))
    except RuntimeError:
        raise address.cannot_listen() from None
