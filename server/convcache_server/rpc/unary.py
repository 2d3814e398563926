"""Admits each unary call, and passes it to the service."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import Message

from convcache._core.checks import InvalidInputError
from convcache._core.environment import environment_from_proto
from convcache._core.summary import describe_selector
from convcache.v1 import service_pb2 as rpc
from convcache_server import access
from convcache_server.errors import InterruptedCallError
from convcache_server.rpc.calls import Context, Method, authorization_of, peer_host
from convcache_server.service import events
from convcache_server.store import Grant, Role

log = logging.getLogger(__name__)

# gRPC itself waits for ever, so a few hosts that froze in mid-call would take every turn.
UPLOAD_SECONDS = 10

_MEASURING = rpc.RecordRequest, rpc.RecordTuningRequest, rpc.LeaseWantedRequest


class Unary:
    def __init__(self, method: Method, answer: Callable[[Any], Awaitable[Message | bytes]]) -> None:
        self._method, self._answer = method, answer
        self._request_type: type[Message] = getattr(rpc, f"{method.name}Request")
        # A request stream looks the same on the wire as a unary call. That way a call can be
        # refused, or queued, before its request has arrived.
        self.handler: Any = grpc.stream_unary_rpc_method_handler(self._handle)

    async def _handle(self, _requests: object, context: Context) -> bytes:
        method = self._method
        try:
            with method.pool:
                async with method.pool.turns:
                    began = time.perf_counter()
                    response = await self._call(context)
        except Exception as error:
            await method.fail(context, error)
        method.succeed(began)
        return response if isinstance(response, bytes) else response.SerializeToString()

    async def _call(self, context: Context) -> Message | bytes:
        grant = await self._method.authorize(authorization_of(context))
        request = self._method.parse(self._request_type, await receive(context), grant)
        # Only writes are logged, so a read saves the time of finding its address.
        address = peer_host(context) if self._method.role > Role.READ else ""
        events.caller.set(events.Caller(grant, address))
        if isinstance(request, _MEASURING) and not request.source:
            request.source = address

        response = await self._answer(request)
        if self._method.role == Role.ADMIN:
            self._audit(request, grant, context)
        return response

    def _audit(self, request: Message, grant: Grant, context: Context) -> None:
        what = self._method.name
        if hasattr(request, "selector"):
            what += f" {describe_selector(request.selector)!r}"
        if hasattr(request, "source"):
            what += f" {request.source!r}"
        places = [*access.namespaces_in(request)]
        if hasattr(request, "environment") and request.HasField("environment"):
            places.append(str(environment_from_proto(request.environment)))
        log.info("%s in %s by %r from %s", what, places, grant.name, peer_host(context))


async def receive(context: Context) -> bytes:
    """Returns a call's only request."""
    try:
        request = await asyncio.wait_for(context.read(), UPLOAD_SECONDS)
    except asyncio.TimeoutError:
        raise InterruptedCallError("the request did not arrive in time") from None
    if not isinstance(request, bytes):
        raise InvalidInputError("the call has no request")
    return request
