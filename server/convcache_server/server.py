"""Starts and stops a server."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from convcache._core import limits
from convcache_server.access import Authenticator
from convcache_server.addresses import Address
from convcache_server.readiness import Readiness
from convcache_server.rpc.handler import SERVICE_NAME, Reflection, RpcHandler
from convcache_server.rpc.routes import POOL_THREADS, routes
from convcache_server.service import Services
from convcache_server.service.usage import UsageCounter
from convcache_server.store import Database, LeaseTerms, Store, Tokens

_THREADS = 16  # For health checks and refusals. Each CallPool has its own threads.
_GRACE_SECONDS = 10
_OPTIONS = [
    ("grpc.max_receive_message_length", limits.REQUEST_BYTES),
    # By default a second server would silently share the port, and take half of the calls.
    ("grpc.so_reuseport", 0),
    # Clients resolve the host name again when they reconnect, which is how they find new replicas.
    ("grpc.max_connection_age_ms", 300_000),
    # Clients ping during a call, to detect a server that has stopped responding.
    ("grpc.http2.min_ping_interval_without_data_ms", 2000),
]
# Room for calls outside the pools: refusals in progress, and health watchers.
_OTHER_CALLS = 1000


class Settings(NamedTuple):
    address: Address
    credentials: grpc.ServerCredentials | None
    needs_tokens: bool
    terms: LeaseTerms
    max_calls: int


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
    handler = RpcHandler(routes(services), authenticator, settings.max_calls)

    server = grpc.server(
        ThreadPoolExecutor(_THREADS),
        handlers=[handler],
        options=_OPTIONS,
        maximum_concurrent_rpcs=len(POOL_THREADS) * settings.max_calls + _OTHER_CALLS,
    )
    health_pb2_grpc.add_HealthServicer_to_server(readiness.health, server)
    reflector = Reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME])
    reflector.authenticator = authenticator
    reflection_pb2_grpc.add_ServerReflectionServicer_to_server(reflector, server)  # type: ignore[no-untyped-call]
    address = _bind(server, settings)

    stopping = threading.Event()
    saver = threading.Thread(target=usage.save_until, args=[stopping], name="usage")
    saver.start()
    try:
        readiness.start()
        server.start()
        yield Running(address, readiness, services, authenticator, settings)
    finally:
        readiness.stop()
        server.stop(_GRACE_SECONDS).wait()
        usage.limit_final_save()
        stopping.set()
        saver.join()
        usage.save()


def _bind(server: grpc.Server, settings: Settings) -> Address:
    address = settings.address
    address.check_free()
    try:
        if settings.credentials is None:
            return address._replace(port=server.add_insecure_port(str(address)))
        return address._replace(port=server.add_secure_port(str(address), settings.credentials))
    except RuntimeError:
        raise address.cannot_listen() from None
