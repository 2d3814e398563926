"""Thousands of workers start at one instant, each with a connection of its own.

A few asyncio processes play them, and make the calls that `get_or_tune_many` makes.
"""

import asyncio
import resource
import time
import uuid
from collections.abc import Awaitable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import grpc

from convcache import Problem
from convcache._core.environment import environment_to_proto
from convcache.v1 import service_pb2 as rpc
from convcache.v1.service_pb2_grpc import ConvCacheServiceStub
from servers import Running, convcache_server
from speed.crowds import Crowd, crowd_of
from speed.data import ENVIRONMENT
from speed.lookups import MODEL
from speed.timing import cpu_seconds, megabytes

T = TypeVar("T")

_PROCESSES, _TUNE_SECONDS = 2, 1.0
_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


class Outcome(NamedTuple):
    answers: int
    """A hash of them, or 0 if a call was refused."""
    tuned: int
    calls: int
    slowest_response: float


class _Worker:
    def __init__(self, address: str, problems: Sequence[Problem]) -> None:
        self._address, self._name = address, uuid.uuid4().hex
        self._pending = {problem.fingerprint: problem for problem in problems}
        self._answers: dict[bytes, str] = {}
        self._tuned = self._calls = 0
        self._slowest = 0.0

    async def run(self) -> Outcome:
        async with grpc.aio.insecure_channel(self._address, _OPTIONS) as channel:
            stub: Any = ConvCacheServiceStub(channel)
            try:
                lookups = stub.LookupStream(iter([request := self._request()]))
                response = await self._timed(lookups.read())
                self._accept(request, response.results)
                while self._pending:
                    await self._round(stub)
            except grpc.RpcError:
                return Outcome(0, self._tuned, self._calls, self._slowest)
        answers = hash(tuple(int(name, 16) for _, name in sorted(self._answers.items())))
        return Outcome(answers, self._tuned, self._calls, self._slowest)

    async def _round(self, stub: Any) -> None:
        request = self._request()
        call = stub.AwaitLeases(rpc.AcquireLeasesRequest(lookup=request, holder=self._name))
        response = await self._timed(call.read())
        while response.next_seconds:
            response = await call.read()
        self._accept(request, [each.lookup for each in response.results])
        for key, result in zip(request.fingerprints, response.results, strict=True):
            if result.lease == rpc.LEASE_GRANTED:
                await asyncio.sleep(_TUNE_SECONDS)
                tuning = rpc.RecordTuningRequest(environment=request.environment, holder=self._name)
                tuning.item.problem.CopyFrom(self._pending.pop(key).to_proto())
                tuning.item.measurements.add(name=self._name, seconds=1e-3, workspace=0)
                recorded = await self._timed(stub.RecordTuning(tuning))
                self._answers[key], self._tuned = recorded.result.answer.name, self._tuned + 1

    def _request(self) -> rpc.LookupRequest:
        return rpc.LookupRequest(
            environment=environment_to_proto(ENVIRONMENT),
            fingerprints=self._pending,
            fingerprint_version=1,
            will_tune=True,
        )

    def _accept(self, request: rpc.LookupRequest, results: Sequence[rpc.LookupResult]) -> None:
        for key, result in zip(request.fingerprints, results, strict=True):
            if not result.wants_tuning:
                self._answers[key] = result.answer.name
                del self._pending[key]

    async def _timed(self, response: Awaitable[T]) -> T:
        began, self._calls = time.perf_counter(), self._calls + 1
        try:
            return await response
        finally:
            self._slowest = max(self._slowest, time.perf_counter() - began)


def start_together(urls: dict[str, str], problems: Sequence[Problem], workers: int) -> None:
    print(f"\n{workers:,} workers start together, and need the same {MODEL} problems")
    with crowd_of(_PROCESSES) as crowd:
        for name, url in urls.items():
            with convcache_server(url) as server:
                for state in ("cold", "warm"):
                    _measure(f"{name}, {state}", crowd, server, problems[:MODEL], workers)


def _measure(
    title: str, crowd: Crowd, server: Running, problems: Sequence[Problem], workers: int
) -> None:
    began, busy = time.perf_counter(), cpu_seconds(server.pid)
    play = partial(_play, server.address, problems, workers // crowd.size)
    outcomes = chain(*crowd.run([play] * crowd.size))
    answers, tuned, calls, slowest = zip(*outcomes, strict=True)
    seconds, busy = time.perf_counter() - began, cpu_seconds(server.pid) - busy
    print(
        f"  {title:18} {seconds:5.1f} s; tuned {sum(tuned)};"
        f" sets of answers {len({*answers} - {0})}; refused {answers.count(0)};"
        f" calls a worker {sum(calls) / workers:.2f}; slowest response {max(slowest):.1f} s;"
        f" server {busy / workers * 1000:.2f} ms a worker, peak {megabytes(server.pid)} MB",
        flush=True,
    )


def _play(address: str, problems: Sequence[Problem], count: int) -> list[Outcome]:
    async def play() -> list[Outcome]:
        return await asyncio.gather(*(_Worker(address, problems).run() for _ in range(count)))

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return asyncio.run(play())
