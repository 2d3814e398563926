"""gRPC's standard services: health, for anyone, and reflection, for any valid token."""

import asyncio
from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from convcache_server.errors import InterruptedCallError, OverloadedError
from convcache_server.rpc.calls import SERVICE, Context, Method, authorization_of, status_of
from convcache_server.rpc.streams import OpenStreams

MAX_STREAMS = 1000

_WATCH_SECONDS = 0.5


def add_to(server: Any, is_ready: Callable[[], bool], method: Method, streams: OpenStreams) -> None:
    health_pb2_grpc.add_HealthServicer_to_server(_Health(is_ready, streams), server)
    reflection_pb2_grpc.add_ServerReflectionServicer_to_server(_Reflection(method, streams), server)  # type: ignore[no-untyped-call]


class _Health(health_pb2_grpc.HealthServicer):
    def __init__(self, is_ready: Callable[[], bool], streams: OpenStreams) -> None:
        self._is_ready, self._streams = is_ready, streams

    async def Check(self, request: HealthCheckRequest, context: Any) -> HealthCheckResponse:  # noqa: N802
        if (response := self._status(request)).status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND)
        return response

    async def Watch(self, request: HealthCheckRequest, context: Any) -> None:  # noqa: N802
        sent = None
        try:
            with self._streams:
                while True:
                    if (status := self._status(request)) != sent:
                        await context.write(sent := status)
                    await self._streams.pause(asyncio.sleep(_WATCH_SECONDS))
        except InterruptedCallError:
            if (status := self._status(request)) != sent:
                await context.write(status)
        except OverloadedError as error:
            await context.abort(*status_of("health", error))

    def _status(self, request: HealthCheckRequest) -> HealthCheckResponse:
        if request.service not in ("", SERVICE.full_name):
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if self._is_ready() else "NOT_SERVING")


class _Reflection:
    def __init__(self, method: Method, streams: OpenStreams) -> None:
        self._method, self._streams = method, streams
        names = [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        self._answers: Any = reflection.ReflectionServicer(names)

    async def ServerReflectionInfo(self, _requests: object, context: Context) -> None:  # noqa: N802
        try:
            await self._method.authorize(authorization_of(context))
            with self._streams:
                while (request := await self._streams.pause(context.read())) is not grpc.aio.EOF:
                    [response] = self._answers.ServerReflectionInfo([request], context)
                    await context.write(response)
        except Exception as error:
            await context.abort(*status_of("reflection", error))
