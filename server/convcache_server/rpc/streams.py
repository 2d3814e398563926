"""The three streaming RPCs. Between messages, a stream holds no thread and no transaction."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc

from convcache.v1 import service_pb2 as rpc
from convcache_server import metrics
from convcache_server.errors import InterruptedCallError, OverloadedError
from convcache_server.rpc.calls import Context, Method, authorization_of
from convcache_server.rpc.quick import QuickCalls
from convcache_server.rpc.watching import Watching
from convcache_server.service import Services
from convcache_server.service.requests import env_key_of

T = TypeVar("T")

SILENT_SECONDS = 60

# With few streams open, each hears from us every second, and a waiter sees the progress. With many,
# each gets an empty response, often enough for a proxy's default timeout.
_FEW_STREAMS = 100
_SHORTEST_SILENCE, LONGEST_SILENCE = 1.0, 15.0
# A follower rests between responses, so that all of them get about this many a second.
_RESPONSES_A_SECOND = 2000

_LEASES, _CHANGES = rpc.AcquireLeasesResponse, rpc.FollowResponse

Body = Callable[[Method, Context], Awaitable[None]]


class OpenStreams:
    """As a context manager, it admits a stream and counts it as open."""

    def __init__(self, limit: int, option: str = "") -> None:
        self.count = 0
        self._limit, self._option = limit, option
        self._paused: dict[asyncio.Task[Any] | None, float] = {}
        self._is_stopping = False
        self._sweeper = asyncio.create_task(self._end_silent())

    def __enter__(self) -> None:
        if self.count >= self._limit:
            raise OverloadedError(f"overloaded: {self._limit:,} streams are open{self._option}")
        self.count += 1

    def __exit__(self, *_: object) -> None:
        self.count -= 1

    async def pause(self, event: Awaitable[T]) -> T:
        """Waits for the peer or for news. Raises `InterruptedCallError` if the stream must end.

        Never pass it a write: after one is interrupted, gRPC cannot send the status.
        """
        task = asyncio.current_task()
        self._paused[task] = time.monotonic()
        if self._is_stopping:
            asyncio.get_running_loop().call_soon(self.stop)
        try:
            return await event
        except asyncio.CancelledError:
            if task in self._paused:
                raise  # The peer has cancelled the call.
            cause = "the server is stopping" if self._is_stopping else "the stream was idle"
            raise InterruptedCallError(cause) from None
        finally:
            self._paused.pop(task, None)

    def stop(self) -> None:
        """Ends every stream at its next pause. Otherwise each would take the whole grace period."""
        self._is_stopping = True
        self._end_paused_before(float("inf"))

    async def _end_silent(self) -> None:
        while True:
            await asyncio.sleep(SILENT_SECONDS / 10)
            self._end_paused_before(time.monotonic() - SILENT_SECONDS)

    def _end_paused_before(self, instant: float) -> None:
        for task, since in self._paused.copy().items():
            if task and since < instant:
                del self._paused[task]
                task.cancel()


class Streams:
    def __init__(self, services: Services, quick: QuickCalls, streams: OpenStreams) -> None:
        self._services, self._quick, self._streams = services, quick, streams
        self._watching = Watching(services)
        self._gate = asyncio.Lock()

    def handler(self, name: str, method: Method, body: Body) -> Any:
        gauge = metrics.streams.labels(name)

        async def handle(_requests: object, context: Context) -> None:
            try:
                with self._streams, gauge.track_inprogress():
                    await body(method, context)
            except grpc.aio.InternalError:
                pass  # gRPC raises it for a write to a peer that has gone.
            except Exception as error:
                await method.fail(context, error)

        return grpc.stream_stream_rpc_method_handler(handle)

    async def look_up(self, method: Method, context: Context) -> None:
        authorization, pause = authorization_of(context), self._streams.pause
        await method.authorize(authorization)
        while isinstance(serialized := await pause(context.read()), bytes):
            began = time.perf_counter()
            with method.pool:
                await self._yield_to_new_calls()
                grant = await method.authorize(authorization)
                request = method.parse(rpc.LookupRequest, serialized, grant)
                response = await self._quick.lookup(request)
            method.succeed(began)
            await context.write(response)

    async def await_leases(self, method: Method, context: Context) -> None:
        authorization, leases = authorization_of(context), self._services.leases
        began = time.perf_counter()
        request, _ = await method.receive(rpc.AcquireLeasesRequest, context)
        plan = await self._quick.acquire(request)
        method.succeed(began)

        query = plan.query
        while plan.must_wait:
            response = leases.respond(request, plan, is_last=False)
            with self._watching.turn(plan, request.max_leases or 1) as woken:
                del plan
                while not await self._send_then_wait(context, response, _LEASES, woken):
                    if self._streams.count <= _FEW_STREAMS:
                        break
                    await method.authorize(authorization)
                    response = b""
            await method.authorize(authorization)
            plan = await self._quick.plan(query, request.holder)
            # A free lease is for the waiter that was woken for it. Not all should rush at it.
            plan = plan if woken.done() else plan.as_if_taken()
        await context.write(leases.respond(request, plan))

    async def follow(self, method: Method, context: Context) -> None:
        authorization, began = authorization_of(context), time.perf_counter()
        request, _ = await method.receive(rpc.FollowRequest, context)
        env_key = env_key_of(request)
        with method.pool:
            response = await self._quick.list_changes(request)
        method.succeed(began)

        while True:
            rest = min(self._streams.count / _RESPONSES_A_SECOND, LONGEST_SILENCE / 2)
            with self._watching.change(env_key, cursor := response.cursor) as changed:
                is_news = await self._send_then_wait(
                    context, response.SerializeToString(), _CHANGES, changed, rest
                )
            response = changed.result() if is_news else rpc.FollowResponse(cursor=cursor)
            await method.authorize(authorization)

    async def _yield_to_new_calls(self) -> None:
        """Lets new calls in. gRPC accepts one in each loop iteration, which streams prolong."""
        if self._streams.count > 1:
            async with self._gate:
                await asyncio.sleep(0)

    async def _send_then_wait(
        self,
        context: Context,
        response: bytes,
        kind: type[rpc.AcquireLeasesResponse | rpc.FollowResponse],
        news: asyncio.Future[Any],
        at_least: float = 0,
    ) -> bool:
        """Returns whether the news came before the next response was due."""
        is_quiet = self._streams.count <= _FEW_STREAMS
        seconds = _SHORTEST_SILENCE if is_quiet else LONGEST_SILENCE
        await context.write(response + kind(next_seconds=seconds).SerializeToString())
        if at_least:
            await self._streams.pause(asyncio.sleep(at_least))
        await self._streams.pause(asyncio.wait([news], timeout=seconds - at_least))
        if news.done():
            news.result()  # Raises if the database has failed.
        return news.done()
