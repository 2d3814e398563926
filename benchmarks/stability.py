"""How often an answer flips as noisy hosts report, under our ranking and two simpler ones.

    python benchmarks/stability.py gfx942130.HIP.fdb.txt.bz2

The times in that MIOpen find-db stand for the truth. The simulation is seeded.
"""

import itertools
import math
import random
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from convcache._core.entry import record
from convcache._formats import files
from convcache._formats.miopen import records
from convcache.v1 import cache_pb2 as pb

HOSTS = 50
NOISE = 0.02
SLOW_SHARE, SLOW_FACTOR = 0.1, 5

Times = dict[str, float]
Policy = Callable[[Iterable[Times]], Iterator[str]]
"""From each host's report in turn, the answer after it."""


class Score(NamedTuple):
    flips: float
    """For each 100 problems."""
    slowdown: float
    """The served time over the true best: a geometric mean over problems and reports."""


def convcache(reports: Iterable[Times]) -> Iterator[str]:
    entry = pb.Entry()
    for host, report in enumerate(reports):
        runs = [pb.Measurement(name=n, seconds=s, outcome=pb.OUTCOME_OK) for n, s in report.items()]
        record(entry, runs, source=str(host), max_workspace=None, now=Timestamp(seconds=host))
        yield entry.candidates[0].name


def lowest_wins(reports: Iterable[Times]) -> Iterator[str]:
    lowest = (math.inf, "")
    for report in reports:
        lowest = min(lowest, *((seconds, name) for name, seconds in report.items()))
        yield lowest[1]


def last_write_wins(reports: Iterable[Times]) -> Iterator[str]:
    return (min(report, key=report.__getitem__) for report in reports)


POLICIES: list[Policy] = [convcache, lowest_wins, last_write_wins]


def true_times(path: Path) -> list[Times]:
    return [
        {run.name: run.seconds for run in line.item.measurements if run.seconds}
        for line in records.read(files.read_lines(path))
        if isinstance(line, files.RecordLine)
    ]


def noisy_reports(truth: Times, slow_hosts: bool, chance: random.Random) -> list[Times]:
    """Simulates reports where one host in ten is slow or, if not `slow_hosts`, one timing."""
    slow = set(chance.sample(range(HOSTS), round(HOSTS * SLOW_SHARE)))

    def measured(seconds: float, host: int) -> float:
        is_slow = host in slow if slow_hosts else chance.random() < SLOW_SHARE
        return seconds * chance.lognormvariate(0, NOISE) * (SLOW_FACTOR if is_slow else 1)

    return [{name: measured(s, host) for name, s in truth.items()} for host in range(HOSTS)]


def simulate(truths: list[Times], *, slow_hosts: bool) -> dict[Policy, Score]:
    chance = random.Random(0)
    flips: dict[Policy, int] = dict.fromkeys(POLICIES, 0)
    slowdowns: dict[Policy, list[float]] = {policy: [] for policy in POLICIES}
    for truth in truths:
        reports, best = noisy_reports(truth, slow_hosts, chance), min(truth.values())
        for policy in POLICIES:
            answers = list(policy(reports))
            flips[policy] += sum(old != new for old, new in itertools.pairwise(answers))
            slowdowns[policy] += (truth[answer] / best for answer in answers)
    return {
        policy: Score(
            100 * flips[policy] / len(truths), statistics.geometric_mean(slowdowns[policy])
        )
        for policy in POLICIES
    }


if __name__ == "__main__":
    problems = true_times(Path(sys.argv[1]))
    for scenario, hosts_are_slow in (("slow hosts", True), ("slow timings", False)):
        print(f"{scenario}: flips for each 100 of {len(problems):,} problems, and slowdown")
        for each, score in simulate(problems, slow_hosts=hosts_are_slow).items():
            print(f"  {each.__name__:16} {score.flips:7.1f}  {score.slowdown - 1:.3%}")
