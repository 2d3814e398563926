"""One client's look-ups. Each round draws new problems from the whole file."""

import random
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import grpc

from convcache import Problem
from servers import announcing
from speed import empty_server
from speed.sides import Ours, Redis
from speed.timing import Way, Work, interleave, report

MODEL = 160

Read = Callable[[Sequence[Problem]], object]


def cold(side: Ours | Redis, read: Read, problems: Sequence[Problem], count: int) -> Way:
    def prepare() -> Work:
        side.forget()
        return partial(read, random.sample(problems, count))

    return prepare


def run(ours: Mapping[str, Ours], redis: Redis, problems: Sequence[Problem], rounds: int) -> None:
    def each(count: int) -> dict[str, Way]:
        return {name: cold(side, side.each, problems, count) for name, side in ours.items()}

    def many(count: int) -> dict[str, Way]:
        ways = {name: cold(side, side.many, problems, count) for name, side in ours.items()}
        return ways | {"MGET": cold(redis, redis.many, problems, count)}

    model, first = random.sample(problems, MODEL), next(iter(ours.values()))
    repeated: dict[str, Way] = {
        "convcache": lambda: partial(first.each, model * 5),
        "GET": lambda: partial(redis.each, model * 5),
    }
    report("A repeated look-up", interleave(repeated, rounds), "GET", calls=5 * MODEL)

    with (
        announcing(sys.executable, empty_server.__file__) as server,
        grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        call: Callable[[bytes], bytes] = channel.unary_unary(empty_server.METHOD)
        ways = each(50) | {
            "an empty call": lambda: lambda: [call(b"") for _ in range(50)],
            "GET": cold(redis, redis.each, problems, 50),
        }
        report("One remote look-up", interleave(ways, rounds), "an empty call", "GET", calls=50)

    ways = many(MODEL) | {"GETs": cold(redis, redis.each, problems, MODEL)}
    report(f"A model of {MODEL} problems", interleave(ways, 3 * rounds), "GETs", "MGET")

    count = min(10_000, len(problems))
    report(f"{count:,} problems", interleave(many(count), rounds // 3 + 1), "MGET")
