"""The gRPC edge: routes each call to the service, and turns errors into status codes."""

import logging
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import unquote

import grpc

from convcache._core.checks import InvalidInputError
from convcache.v1 import service_pb2 as rpc
from convcache.v1.service_pb2_grpc import ConvCacheServiceServicer
from convcache_server.errors import DatabaseUnavailableError, PreconditionError
from convcache_server.service import Catalog, Lookups, Writes
from convcache_server.store import Store
from convcache_server.usage import UsageCounter

log = logging.getLogger(__name__)

Request = TypeVar("Request")
Response = TypeVar("Response")
Context = grpc.ServicerContext


class Edge(ConvCacheServiceServicer):
    def __init__(self, store: Store, usage: UsageCounter) -> None:
        self._lookups = Lookups(store, usage)
        self._writes = Writes(store)
        self._catalog = Catalog(store, usage)

    def Lookup(self, request: rpc.LookupRequest, context: Context) -> rpc.LookupResponse:
        return _call(self._lookups.lookup, request, context)

    def Record(self, request: rpc.RecordRequest, context: Context) -> rpc.RecordResponse:
        request.source = request.source or _peer_host(context)
        return _call(self._writes.record, request, context)

    def MergeEntries(
        self, request: rpc.MergeEntriesRequest, context: Context
    ) -> rpc.MergeEntriesResponse:
        return _call(self._writes.merge_entries, request, context)

    def ListEntries(
        self, request: rpc.ListEntriesRequest, context: Context
    ) -> rpc.ListEntriesResponse:
        return _call(self._catalog.list_entries, request, context)

    def ListEnvironments(
        self, request: rpc.ListEnvironmentsRequest, context: Context
    ) -> rpc.ListEnvironmentsResponse:
        return _call(self._catalog.list_environments, request, context)

    def GetStats(self, request: rpc.GetStatsRequest, context: Context) -> rpc.GetStatsResponse:
        return _call(self._catalog.get_stats, request, context)


def _call(method: Callable[[Request], Response], request: Request, context: Context) -> Response:
    try:
        return method(request)
    except InvalidInputError as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except PreconditionError as error:
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
    except DatabaseUnavailableError as error:
        log.error("%s: %s", error, error.__cause__)
        context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
    except Exception:
        # Left to itself, gRPC would send the exception's text, and with it SQL or paths.
        log.exception("%s failed", type(request).__name__)
        context.abort(grpc.StatusCode.INTERNAL, "internal error; the server's log has the details")


def _peer_host(context: Context) -> str:
    """From `ipv4:10.0.0.7:53012`, `10.0.0.7`."""
    address = unquote(context.peer()).partition(":")[2]
    return address.rpartition(":")[0] or address or "unknown"
