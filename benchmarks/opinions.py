"""How good the answers are when some hosts are broken, without second opinions and with them.

    python benchmarks/opinions.py gfx942130.HIP.fdb.txt.bz2

The times in that MIOpen find-db stand for the truth. The simulation is seeded.
"""

import random
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from convcache._core.entry import record
from convcache._core.sources import summarize_sources, wants_second_opinion
from convcache.v1 import cache_pb2 as pb
from stability import HOSTS, NOISE, SLOW_FACTOR, SLOW_SHARE, Times, true_times

BROKEN = {f"host-{number}" for number in range(0, HOSTS, 10)}
ABSURD_SHARE, ABSURD_SECONDS = 0.2, 1.9e-9


class Outcome(NamedTuple):
    slowdown: float
    """The served time over the true best, in the geometric mean."""
    tunings: float
    """For each problem, in the mean."""
    suspects: list[str]
    """The sources, as `convcache sources` orders them."""


def measure(seconds: float, host: str, chance: random.Random, absurd_share: float) -> float:
    if host not in BROKEN:
        is_slow = chance.random() < SLOW_SHARE
        return seconds * chance.lognormvariate(0, NOISE) * (SLOW_FACTOR if is_slow else 1)
    # From 1 us to 100 ms, whatever the truth.
    return ABSURD_SECONDS if chance.random() < absurd_share else 10 ** chance.uniform(-6, -1)


def simulate(truths: list[Times], *, opinions: bool, absurd_share: float = ABSURD_SHARE) -> Outcome:
    """One host tunes each problem under its lease. Then others do, while the entry is wanted."""
    entries, slowdowns, tunings = [], [], 0
    for number, truth in enumerate(truths):
        chance, entry = random.Random(number), pb.Entry()
        for host in (f"host-{each}" for each in chance.sample(range(HOSTS), HOSTS)):
            if entry.candidates and not (opinions and wants_second_opinion(entry, host)):
                break
            runs = [
                pb.Measurement(
                    name=name, seconds=measure(s, host, chance, absurd_share), outcome=pb.OUTCOME_OK
                )
                for name, s in truth.items()
            ]
            record(entry, runs, source=host, max_workspace=None, now=Timestamp(), tuning_seconds=1)
            tunings += 1
        entries.append(entry)
        slowdowns.append(truth[entry.candidates[0].name] / min(truth.values()))
    suspects = [source.name for source in summarize_sources(entries, ())]
    return Outcome(statistics.geometric_mean(slowdowns), tunings / len(truths), suspects)


if __name__ == "__main__":
    problems = true_times(Path(sys.argv[1]))
    print(f"{len(problems):,} problems: slowdown, tunings of each, and broken hosts listed first")
    for title, asks, share in (
        ("tuned once", False, ABSURD_SHARE),
        ("second opinions", True, ABSURD_SHARE),
        ("the same, with no absurd times", True, 0),
    ):
        outcome = simulate(problems, opinions=asks, absurd_share=share)
        first = len(BROKEN.intersection(outcome.suspects[: len(BROKEN)]))
        print(
            f"  {title:32} {outcome.slowdown - 1:8.2%} {outcome.tunings:6.2f}"
            f"  {first} of {len(BROKEN)}"
        )
