"""Starts and stops a server."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from convcache._core import limits
from convcache.v1 import service_pb2, service_pb2_grpc
from convcache_server.edge import servicer
from convcache_server.errors import StartupError
from convcache_server.store import Database, LeaseTerms, Store
from convcache_server.usage import UsageCounter

SERVICE_NAME = service_pb2.DESCRIPTOR.services_by_name["ConvCacheService"].full_name

_THREADS = 16  # For health and reflection. The edge has its own.
_GRACE_SECONDS = 10
_OPTIONS = [
    ("grpc.max_receive_message_length", limits.REQUEST_BYTES),
    # By default a second server would share the port in silence, and take half of the calls.
    ("grpc.so_reuseport", 0),
]


@contextmanager
def serving(database: Database, host: str, port: int, terms: LeaseTerms) -> Iterator[int]:
    """Serves a migrated database, and gives the port. Calls under way may finish at the end."""
    store = Store(database)
    usage = UsageCounter(store)
    checker = health.HealthServicer()
    checker.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)

    server = grpc.server(ThreadPoolExecutor(_THREADS), options=_OPTIONS)
    service_pb2_grpc.add_ConvCacheServiceServicer_to_server(servicer(store, usage, terms), server)
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    reflection.enable_server_reflection(
        [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    try:
        port = server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise StartupError(
            f"cannot listen on {host}:{port}: the port is taken, or the host is not this machine"
        ) from None

    stopping = threading.Event()
    saver = threading.Thread(target=usage.save_until, args=[stopping], name="usage")
    saver.start()
    try:
        server.start()
        yield port
    finally:
        checker.enter_graceful_shutdown()
        server.stop(_GRACE_SECONDS).wait()
        stopping.set()
        saver.join()
        usage.save()
