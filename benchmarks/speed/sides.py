"""The two clients. Each starts from ready keys, and ends with a parsed config for each."""

import secrets
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import redis

import convcache
from convcache import Measurement, Problem
from convcache._session import Session
from convcache.v1.dnn_pb2 import AlgorithmConfigProto, AlgorithmProto
from convcache.v1.service_pb2 import GetStatsRequest
from convcache_server.store import open_database
from speed.data import ENVIRONMENT

_parse = AlgorithmConfigProto.FromString


class Ours:
    """The convcache client. A miss raises, as it does for Redis."""

    def __init__(self, address: str, database_url: str = "") -> None:
        self._database_url = database_url
        self.cache: Any = convcache.connect(address, strict=True)
        self.forget = self.cache.refresh

    def each(self, problems: Sequence[Problem]) -> list[AlgorithmConfigProto]:
        return [self.cache.lookup(ENVIRONMENT, problem).config for problem in problems]

    def many(self, problems: Sequence[Problem]) -> list[AlgorithmConfigProto]:
        return [answer.config for answer in self.cache.lookup_many(ENVIRONMENT, problems)]

    def write(self, problem: Problem, seconds: float) -> None:
        run = Measurement(AlgorithmProto(algo_id=1000), seconds=seconds, workspace=0)
        self.cache.record(ENVIRONMENT, problem, [run])

    def empty_server(self) -> None:
        """Makes the server forget its results, by a revision that its log does not explain."""
        with closing(open_database(self._database_url)) as database, database.write() as connection:
            connection.exec_driver_sql(f"UPDATE environments SET revision = {secrets.randbits(63)}")
        self.forget()
        self.cache.lookup(ENVIRONMENT, Problem.opaque("makes the server notice"))

    def warm_server(self, problems: Sequence[Problem]) -> None:
        self.forget()
        self.cache.lookup_many(ENVIRONMENT, problems)
        self.wait_for_statistics()

    def wait_for_statistics(self) -> None:
        """Waits until the server has marked that many entries as used."""
        Session.of(self.cache).server.send_long(GetStatsRequest())


class Redis:
    """The Redis client. A key is a fingerprint, and a value the config that convcache serves."""

    def __init__(self, address: str) -> None:
        self.redis: Any = redis.Redis.from_url(f"redis://{address}")

    def forget(self) -> None:
        """Does nothing, since this client has no memory."""

    def each(self, problems: Sequence[Problem]) -> list[AlgorithmConfigProto]:
        return [_parse(self.redis.get(problem.fingerprint)) for problem in problems]

    def many(self, problems: Sequence[Problem]) -> list[AlgorithmConfigProto]:
        return list(map(_parse, self.redis.mget([problem.fingerprint for problem in problems])))

    def write(self, problem: Problem, seconds: float) -> None:
        config = AlgorithmConfigProto(algorithm=AlgorithmProto(algo_id=1000), scratch_size=0)
        self.redis.set(problem.fingerprint, config.SerializeToString())

    def fill(self, source: Ours, problems: Sequence[Problem]) -> None:
        for start in range(0, len(problems), 10_000):
            some = problems[start : start + 10_000]
            pairs = zip(some, source.many(some), strict=True)
            self.redis.mset({p.fingerprint: config.SerializeToString() for p, config in pairs})
        source.wait_for_statistics()
