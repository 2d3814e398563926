"""Admits each gRPC call, passes it to the service, and turns errors into status codes."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_reflection.v1alpha.reflection import ReflectionServicer

from convcache._core.checks import InvalidInputError
from convcache._core.environment import environment_from_proto
from convcache._core.summary import describe_selector
from convcache.v1 import service_pb2 as rpc
from convcache_server import access, errors, metrics
from convcache_server.rpc.pools import CallPool
from convcache_server.rpc.routes import POOL_THREADS, Route
from convcache_server.rpc.uploads import Uploads
from convcache_server.store import Grant, Role

log = logging.getLogger(__name__)

SERVICE_NAME = rpc.DESCRIPTOR.services_by_name["ConvCacheService"].full_name

_CODES: dict[type[Exception], grpc.StatusCode] = {
    InvalidInputError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.PreconditionError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.EntryFullError: grpc.StatusCode.OUT_OF_RANGE,
    errors.UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
    errors.ForbiddenError: grpc.StatusCode.PERMISSION_DENIED,
    errors.DatabaseUnavailableError: grpc.StatusCode.UNAVAILABLE,
}


class RpcHandler(grpc.GenericRpcHandler):
    """Dispatches the RPCs of ConvCacheService to their endpoints."""

    def __init__(
        self, routes: dict[str, Route], authenticator: access.Authenticator, max_calls: int
    ) -> None:
        uploads = Uploads()
        pools = {name: CallPool(name, n, max_calls) for name, n in POOL_THREADS.items()}
        self._endpoints = {
            f"/{SERVICE_NAME}/{name}": _Endpoint(
                name, route, pools[route.pool], authenticator, uploads
            )
            for name, route in routes.items()
        }

    def service(self, details: grpc.HandlerCallDetails) -> Any:
        """Returns the handler for a call. Runs on gRPC's only dispatch thread, so never blocks."""
        endpoint = self._endpoints.get(details.method)
        return endpoint and endpoint.handler()


class Reflection(ReflectionServicer):
    """Serves gRPC reflection to any caller with a valid token."""

    authenticator: access.Authenticator

    def ServerReflectionInfo(self, requests: Any, context: Any) -> Iterator[Any]:  # noqa: N802
        try:
            self.authenticator.identify(_authorization(context))
        except Exception as error:
            context.abort(*_status("reflection", error))
        yield from super().ServerReflectionInfo(requests, context)

    # Clients can keep these streams open for ever, which must not starve health checks.
    ServerReflectionInfo.experimental_thread_pool = ThreadPoolExecutor(16)  # type: ignore[attr-defined]


class _Endpoint:
    """Handles one RPC method: overload, authorization, metrics and the audit log."""

    def __init__(
        self,
        name: str,
        route: Route,
        pool: CallPool,
        authenticator: access.Authenticator,
        uploads: Uploads,
    ) -> None:
        self._name = name
        self._route = route
        self._pool = pool
        self._authenticator = authenticator
        self._uploads = uploads
        self._request_type: type[Message] = getattr(rpc, f"{name}Request")
        self._seconds = metrics.call_seconds.labels(name)
        self._successes = metrics.calls.labels(name, "OK")

        def admit(requests: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
            return self._answer(requests, context)

        admit.experimental_thread_pool = pool  # type: ignore[attr-defined]
        # Registered as request streams, which look the same on the wire as unary calls. That way a
        # call can be refused before its request has arrived.
        self._handler: object = grpc.stream_unary_rpc_method_handler(admit)
        self._overloaded_handler: object = grpc.stream_unary_rpc_method_handler(
            self._refuse_overload
        )

    def handler(self) -> object:
        return self._overloaded_handler if self._pool.is_full else self._handler

    def _refuse_overload(self, _requests: object, context: grpc.ServicerContext) -> None:
        pool = self._pool
        cause = f"overloaded: {pool.max_calls:,} {pool.name} calls are in flight (--max-calls)"
        self._refuse(context, grpc.StatusCode.RESOURCE_EXHAUSTED, cause)

    def _answer(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        start = time.perf_counter()
        try:
            response = self._call(requests, context)
        except Exception as error:
            self._refuse(context, *_status(self._name, error))
        finally:
            self._seconds.observe(time.perf_counter() - start)
        self._successes.inc()
        return response if isinstance(response, bytes) else response.SerializeToString()

    def _call(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Message | bytes:
        grant = self._authenticator.identify(_authorization(context))
        access.check_role(grant, self._name, self._route.role)
        try:
            request = self._request_type.FromString(self._uploads.receive(requests, context))
        except DecodeError:
            raise InvalidInputError(f"the request is not a {self._name}Request") from None
        access.check_namespaces(grant, request)
        if isinstance(request, rpc.RecordRequest | rpc.RecordTuningRequest) and not request.source:
            request.source = _peer_host(context)

        response = self._route.method(request)
        if isinstance(response, rpc.ListNamespacesResponse):
            covered = [each for each in response.namespaces if grant.covers(each.name)]
            del response.namespaces[:]
            response.namespaces.extend(covered)
        if self._route.role == Role.ADMIN:
            self._audit(request, grant, context)
        return response

    def _audit(self, request: Message, grant: Grant, context: grpc.ServicerContext) -> None:
        what = self._name
        if hasattr(request, "selector"):
            what += f" {describe_selector(request.selector)!r}"
        places = [*access.namespaces_in(request)]
        if hasattr(request, "environment"):
            places.append(str(environment_from_proto(request.environment)))
        log.info("%s in %s by %r from %s", what, places, grant.name, _peer_host(context))

    def _refuse(self, context: grpc.ServicerContext, code: grpc.StatusCode, cause: str) -> NoReturn:
        metrics.calls.labels(self._name, code.name).inc()
        context.abort(code, cause)


def _status(method: str, error: Exception) -> tuple[grpc.StatusCode, str]:
    """Returns the status code and message for an error, and logs the server's own faults."""
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), None)
    if code is None:
        # By default gRPC would send the exception's text, which may hold SQL or paths.
        log.error("%s failed", method, exc_info=error)
        return grpc.StatusCode.INTERNAL, "internal error; the server's log has the details"
    if code == grpc.StatusCode.UNAVAILABLE:
        log.error("%s failed: %s", method, error.__cause__)
    # gRPC drops a status of more than 8 kB, and one character can take 12 bytes in it.
    return code, str(error)[:500]


def _authorization(context: grpc.ServicerContext) -> str:
    return next((str(v) for key, v in context.invocation_metadata() if key == "authorization"), "")


def _peer_host(context: grpc.ServicerContext) -> str:
    """Returns the caller's IP address: `10.0.0.7` for `ipv4:10.0.0.7:53012`."""
    address = unquote(context.peer()).partition(":")[2]
    return address.rpartition(":")[0] or address or "unknown"
