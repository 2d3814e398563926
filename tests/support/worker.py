"""One worker of a fleet. Says "ready", starts at a line of input, and prints its answers."""

import json
import os
import random
import sys
import time
from pathlib import Path

import convcache
from convcache import Environment, Measurement, Problem

settings = json.loads(sys.argv[1])
number, outcome = settings["number"], settings.get("outcome", "good")
noise = random.Random(number)


def tune(problem):
    with Path(settings["log"]).open("a") as log:
        log.write(f"{number} {problem.variant}\n")
    if settings.get("stall"):
        settings["stall"] = False
        os.write(1, b"stalling\n")
        sys.stdin.readline()
    time.sleep(0.01)
    if outcome == "nothing":
        return None
    # Each worker would choose a winner of its own, and the one that stalls the fastest of all.
    return [
        Measurement(
            name=f"{name}-{number}",
            seconds=noise.uniform(1, 2) * settings.get("speed", 1),
            workspace=2**40 if outcome == "too large" else 0,
            failed=outcome == "failing",
        )
        for name in "abc"
    ]


problems = [Problem.opaque(str(n)) for n in range(settings["problems"])]
with convcache.connect(
    settings["address"],
    namespace=settings["namespace"],
    source=str(number),
    strict=True,
    timeout=120,
) as cache:
    print("ready", flush=True)
    sys.stdin.readline()
    answers = cache.get_or_tune_many(
        Environment("gpu", "test"), problems, tune, max_workspace=settings.get("limit")
    )
print(json.dumps([answer and answer.name for answer in answers]))
