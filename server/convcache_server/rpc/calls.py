"""The course of a call: its thread pool, its token, its metrics, and the status of its error."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NoReturn, TypeVar
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError, Message

from convcache._core.checks import InvalidInputError
from convcache._core.environment import environment_from_proto
from convcache._core.summary import describe_selector
from convcache.v1 import service_pb2 as rpc
from convcache_server import access, errors, metrics
from convcache_server.service import events
from convcache_server.store import Grant, Role

T = TypeVar("T")

# Each pool has its own threads, so that writers waiting for a lock cannot starve look-ups. Searches
# and diffs keep a connection and a core busy, so they get few. The names appear in metrics.
THREADS = {"read": 16, "search": 2, "survey": 1, "lease": 16, "write": 16}

log = logging.getLogger(__name__)

M = TypeVar("M", bound=Message)
Context = grpc.aio.ServicerContext[Any, Any]

SERVICE = rpc.DESCRIPTOR.services_by_name["ConvCacheService"]

_CODES: dict[type[Exception], grpc.StatusCode] = {
    InvalidInputError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.PreconditionError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.EntryFullError: grpc.StatusCode.OUT_OF_RANGE,
    errors.UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
    errors.ForbiddenError: grpc.StatusCode.PERMISSION_DENIED,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.DatabaseUnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.InterruptedCallError: grpc.StatusCode.UNAVAILABLE,
}

# gRPC itself waits for ever, so a few hosts that froze in mid-call would take every turn.
UPLOAD_SECONDS = 10

_MEASURING = rpc.RecordRequest, rpc.RecordTuningRequest, rpc.LeaseWantedRequest


class CallPool:
    """Runs one kind of call. As a context manager, it admits a call and counts it as in flight."""

    def __init__(self, name: str, max_calls: int) -> None:
        self._name, self._max_calls = name, max_calls
        self._threads = ThreadPoolExecutor(THREADS[name], name)
        self.turns = asyncio.Semaphore(THREADS[name])
        """Taken before a request is received, so that queued calls hold none in memory."""
        self._calls = 0
        metrics.calls_in_flight.labels(name).set_function(lambda: self._calls)

    def __enter__(self) -> None:
        if self._calls >= self._max_calls:
            raise errors.OverloadedError(
                f"overloaded: {self._max_calls:,} {self._name} calls are in flight (--max-calls)"
            )
        self._calls += 1

    def __exit__(self, *_: object) -> None:
        self._calls -= 1

    def run(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    async def finish(self, work: Callable[..., T], *arguments: Any) -> T:
        """Runs work to its end even if the caller gives up, so that it is counted and audited."""
        running: asyncio.Future[T] = self.run(contextvars.copy_context().run, work, *arguments)
        while not running.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([running])
        return running.result()


class Method:
    """Checks who may call one RPC, and counts how its calls end."""

    def __init__(
        self, name: str, role: Role, authenticator: access.Authenticator, pool: CallPool
    ) -> None:
        self.name, self.role, self.pool = name, role, pool
        self._authenticator = authenticator
        self._seconds = metrics.call_seconds.labels(name)
        self._successes = metrics.calls.labels(name, "OK")

    async def authorize(self, authorization: str) -> Grant:
        grant = self._authenticator.recall(authorization) or await self.pool.run(
            self._authenticator.identify, authorization
        )
        access.check_role(grant, self.name, self.role)
        return grant

    async def receive(self, kind: type[M], context: Context) -> tuple[M, Grant]:
        """Checks the token of a call with one request, and then reads that request."""
        grant = await self.authorize(authorization_of(context))
        try:
            serialized = await asyncio.wait_for(context.read(), UPLOAD_SECONDS)
        except asyncio.TimeoutError:
            raise errors.InterruptedCallError("the request did not arrive in time") from None
        if not isinstance(serialized, bytes):
            raise InvalidInputError("the call has no request")
        return self.parse(kind, serialized, grant), grant

    def parse(self, kind: type[M], serialized: bytes, grant: Grant) -> M:
        try:
            request = kind.FromString(serialized)
        except DecodeError:
            raise InvalidInputError(f"the request is not a {kind.__name__}") from None
        access.check_namespaces(grant, request)
        return request

    def succeed(self, began: float) -> None:
        self._seconds.observe(time.perf_counter() - began)
        self._successes.inc()

    async def fail(self, context: Context, error: Exception) -> NoReturn:
        code, cause = status_of(self.name, error)
        if not isinstance(error, errors.InterruptedCallError):
            metrics.calls.labels(self.name, code.name).inc()
        await context.abort(code, cause)


def status_of(method: str, error: Exception) -> tuple[grpc.StatusCode, str]:
    """Returns the status code and message for an error, and logs the server's own faults."""
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), None)
    if code is None:
        # By default gRPC would send the exception's text, which may hold SQL or paths.
        log.error("%s failed", method, exc_info=error)
        return grpc.StatusCode.INTERNAL, "internal error; the server's log has the details"
    if isinstance(error, errors.DatabaseUnavailableError):
        log.error("%s failed: %s", method, error.__cause__ or error)
    # gRPC drops a status of more than 8 kB, and one character can take 12 bytes in it.
    return code, str(error)[:500]


def authorization_of(context: Context) -> str:
    metadata: Any = context.invocation_metadata() or ()
    return next((str(value) for key, value in metadata if key == "authorization"), "")


def _peer_host(context: Context) -> str:
    """Returns the caller's IP address: `10.0.0.7` for `ipv4:10.0.0.7:53012`."""
    address = unquote(context.peer()).partition(":")[2]
    return address.rpartition(":")[0] or address or "local"


def unary_handler(method: Method, answer: Callable[[Any], Awaitable[Message | bytes]]) -> Any:
    """Returns the handler that admits a unary call, and passes its request to `answer`."""
    request_type: type[Message] = getattr(rpc, f"{method.name}Request")

    async def call(context: Context) -> Message | bytes:
        request, grant = await method.receive(request_type, context)
        # Only writes are logged, so a read saves the time of finding its address.
        address = _peer_host(context) if method.role > Role.READ else ""
        events.caller.set(events.Caller(grant, address))
        if isinstance(request, _MEASURING) and not request.source:
            request.source = address
        response = await answer(request)
        if method.role == Role.ADMIN:
            _audit(method.name, request, grant, address)
        return response

    async def handle(_requests: object, context: Context) -> bytes:
        try:
            with method.pool:
                async with method.pool.turns:
                    began = time.perf_counter()
                    response = await call(context)
        except Exception as error:
            await method.fail(context, error)
        method.succeed(began)
        return response if isinstance(response, bytes) else response.SerializeToString()

    # A request stream looks the same on the wire as a unary call. That way a call can be refused,
    # or queued, before its request has arrived.
    return grpc.stream_unary_rpc_method_handler(handle)


def _audit(what: str, request: Message, grant: Grant, address: str) -> None:
    if hasattr(request, "selector"):
        what += f" {describe_selector(request.selector)!r}"
    if hasattr(request, "source"):
        what += f" {request.source!r}"
    places = [*access.namespaces_in(request)]
    if hasattr(request, "environment") and request.HasField("environment"):
        places.append(str(environment_from_proto(request.environment)))
    log.info("%s in %s by %r from %s", what, places, grant.name, address)
