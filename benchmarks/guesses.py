"""What `run --suggest` loses and costs, on sizes of a MIOpen find-db that the host has never seen.

Usage: python benchmarks/guesses.py gfx90a68.HIP.fdb.txt.bz2 [--split validation]
"""

import argparse
import hashlib
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from operator import itemgetter
from pathlib import Path

from google.protobuf.timestamp_pb2 import Timestamp

from convcache import Environment, Problem
from convcache._core.entry import record
from convcache._core.guessing import CONFIDENT, Guesser
from convcache._core.measurement import normalize_item
from convcache._core.position import position
from convcache._formats import files
from convcache._formats.miopen import records
from convcache._run.host_copy.database import Database
from convcache._run.host_copy.entries import Entries
from convcache._run.host_copy.guesses import Guesses
from convcache._run.host_copy.usage import Usage
from convcache._session import Session
from convcache._transport.rpc_client import RpcClient
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import FollowResponse
from suggestions import SPLITS

_ENVIRONMENT = Environment("any", "miopen")
_FOLDS, _ENTRIES_FOR_COST = 5, 10_000
_THRESHOLDS = sorted({0, 0.7, 0.9, CONFIDENT})


def read_entries(path: Path) -> Iterator[pb.Entry]:
    for line in records.read(files.read_lines(path)):
        if isinstance(line, files.RecordLine) and line.item.problem.kind:
            normalize_item(line.item)
            entry = pb.Entry(problem=line.item.problem)
            record(entry, line.item.measurements, source="amd", max_workspace=None, now=Timestamp())
            yield entry


def fold_of(entry: pb.Entry) -> int:
    """Returns an entry's fold. All layers and batch sizes with one spatial size share a fold."""
    size = repr(entry.problem.input.dimensions[2:])
    return hashlib.sha256(size.encode()).digest()[0] % _FOLDS


@contextmanager
def host_copy(stored: Sequence[pb.Entry]) -> Iterator[tuple[Entries, Guesses]]:
    with tempfile.TemporaryDirectory() as folder, closing(Database(Path(folder))) as database:
        entries = Entries(database, "origin")
        entries.apply(_ENVIRONMENT, "", FollowResponse(entries=stored, cursor="end"), began=0)
        # A guess only notes on the host that its problem is wanted, so this is never called.
        server = RpcClient(f"unix:{folder}/none", "default", timeout=1)
        usage = Usage(database, "origin", Session(server, "host", strict=False).fail_open)
        yield entries, Guesses(database, entries, usage, "origin", time.time())


def print_quality(entries: Entries, cases: Sequence[pb.Entry]) -> None:
    """Takes the first guess that AMD has timed on the problem, and so that applies to it."""
    slowdowns: dict[float, list[float]] = {least: [] for least in _THRESHOLDS}
    for case in cases:
        times = {each.name: each.seconds for each in case.candidates if each.seconds}
        nearest = entries.nearest(_ENVIRONMENT, where) if (where := position(case.problem)) else []
        for least, found in slowdowns.items():
            guesses = Guesser(case.problem, None).confident(nearest, least)
            if name := next((each.name for each in guesses if each.name in times), None):
                found.append(times[name] / min(times.values()))
    for least, found in filter(itemgetter(1), slowdowns.items()):
        shares = (sum(each > factor for each in found) / len(found) for factor in (1.05, 2))
        print(
            f"  from a confidence of {least:.2f}{'*' if least == CONFIDENT else ' '}"
            f" guesses {len(found) / len(cases):.1%};"
            f" geometric-mean slowdown {statistics.geometric_mean(found):.4f};"
            " {:.1%} over 1.05x, {:.2%} over 2x".format(*shares)
        )


def print_cost(guesses: Guesses, cases: Sequence[pb.Entry]) -> None:
    problems, began = [Problem(each.problem) for each in cases], time.process_time()
    for problem in problems:
        if guesses.recall(_ENVIRONMENT, problem, []) is None:
            guesses.make(_ENVIRONMENT, problem, [])
    print(f"  CPU for one guess: {(time.process_time() - began) / len(problems) * 1e3:.2f} ms")


def evaluate(path: Path, fold: int, sample: int) -> None:
    entries, chance = list(read_entries(path)), random.Random(0)
    stored = [each for each in entries if fold_of(each) > fold]
    cases = [each for each in entries if fold_of(each) == fold]
    sizes = len({tuple(each.problem.input.dimensions[2:]) for each in cases})
    print(f"{path.name}: {len(stored):,} stored; {len(cases):,} of {sizes:,} sizes held out")
    cases = chance.sample(cases, min(sample, len(cases)))
    with host_copy(stored) as (copy, _):
        print_quality(copy, cases)
    some = chance.sample(stored, min(_ENTRIES_FOR_COST, len(stored)))
    print(f"With {len(some):,} entries")
    with host_copy(some) as (_, guesses):
        print_cost(guesses, cases[:2000])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--split", choices=list(SPLITS), default="test")
    parser.add_argument("--sample", type=int, default=5000, help="ask about only so many")
    options = parser.parse_args()
    evaluate(options.path, SPLITS[options.split], options.sample)
