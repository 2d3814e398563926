"""The gRPC edge: routes each call to the service, and turns errors into status codes."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any
from urllib.parse import unquote

import grpc

from convcache._core.checks import InvalidInputError
from convcache.v1 import service_pb2 as rpc
from convcache_server import service
from convcache_server.errors import DatabaseUnavailableError, EntryFullError, PreconditionError
from convcache_server.store import LeaseTerms, Store
from convcache_server.usage import UsageCounter

log = logging.getLogger(__name__)

Method = Callable[[Any], object]

_THREADS = 16


def servicer(store: Store, usage: UsageCounter, terms: LeaseTerms) -> Any:
    """An object with a handler for each RPC of ConvCacheService."""
    writes = service.Writes(store)
    tuning = service.Tuning(store, usage, terms)
    controls = service.Controls(store)
    deletions = service.Deletions(store, usage)
    catalog = service.Catalog(store, usage)
    reads: dict[str, Method] = {
        "Lookup": service.Lookups(store, usage).lookup,
        "ListNamespaces": catalog.list_namespaces,
        "ListEnvironments": catalog.list_environments,
        "ListEntries": catalog.list_entries,
        "ListBlocks": catalog.list_blocks,
    }
    leasing: dict[str, Method] = {
        "AcquireLeases": tuning.acquire_leases,
        "RenewLeases": tuning.renew_leases,
        "ReleaseLeases": tuning.release_leases,
    }
    writing: dict[str, Method] = {
        "Record": writes.record,
        "MergeEntries": writes.merge_entries,
        "RecordTuning": tuning.record_tuning,
        "Pin": controls.pin,
        "Unpin": controls.unpin,
        "Block": controls.block,
        "Unblock": controls.unblock,
        "Freeze": controls.freeze,
        "Forget": deletions.forget,
        "Prune": deletions.prune,
        "DeleteNamespace": deletions.delete_namespace,
        "GetStats": catalog.get_stats,  # It saves the counts first.
    }
    handlers = {}
    # Each group has its own threads, so that writers who wait their turn starve no look-up.
    for routes in (reads, leasing, writing):
        threads = ThreadPoolExecutor(_THREADS)
        for name, method in routes.items():
            handlers[name] = _handler(name, method)
            handlers[name].experimental_thread_pool = threads
    return SimpleNamespace(**handlers)


def _handler(name: str, method: Method) -> Any:
    def handle(request: Any, context: grpc.ServicerContext) -> object:
        if isinstance(request, rpc.RecordRequest | rpc.RecordTuningRequest) and not request.source:
            request.source = _peer_host(context)
        try:
            return method(request)
        except Exception as error:
            context.abort(*_status(name, error))

    return handle


def _status(method: str, error: Exception) -> tuple[grpc.StatusCode, str]:
    match error:
        case InvalidInputError():
            code = grpc.StatusCode.INVALID_ARGUMENT
        case PreconditionError():
            code = grpc.StatusCode.FAILED_PRECONDITION
        case EntryFullError():
            code = grpc.StatusCode.OUT_OF_RANGE
        case DatabaseUnavailableError():
            log.error("%s: %s", error, error.__cause__)
            code = grpc.StatusCode.UNAVAILABLE
        case _:
            # Left to itself, gRPC would send the exception's text, and with it SQL or paths.
            log.error("%s failed", method, exc_info=error)
            return grpc.StatusCode.INTERNAL, "internal error; the server's log has the details"
    # A status of more than 8 kB is lost on the way, and a character can take 12 bytes there.
    return code, str(error)[:500]


def _peer_host(context: grpc.ServicerContext) -> str:
    """From `ipv4:10.0.0.7:53012`, `10.0.0.7`."""
    address = unquote(context.peer()).partition(":")[2]
    return address.rpartition(":")[0] or address or "unknown"
