"""How good `suggest` is, on layers of a MIOpen find-db that its server has never seen.

Usage: python benchmarks/suggestions.py gfx90a68.HIP.fdb.txt.bz2 [--split validation]
"""

import argparse
import hashlib
import random
import statistics
import subprocess
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import convcache
from convcache import Client, Environment, Problem, Suggestion
from convcache._formats import files
from convcache._formats.miopen import names, records
from convcache._formats.miopen.keys import parse_key
from convcache.v1 import cache_pb2 as pb
from servers import convcache_server
from speed.imports import import_command
from speed.timing import Way, interleave, megabytes, report

# Every setting was chosen on the validation split, which stores and asks nothing of the test split.
SPLITS = {"test": 0, "validation": 1}
_FOLDS = 10
_GOOD = 1.05


class Case(NamedTuple):
    problem: Problem
    runs: dict[str, pb.Measurement]
    """The solvers that were timed, which are taken to be those that apply."""

    def slowdown(self, name: str) -> float:
        return self.runs[name].seconds / min(run.seconds for run in self.runs.values())


def fold_of(problem: pb.Problem) -> int:
    """Returns a problem's fold. A layer's batch sizes, directions, types and layouts share one."""
    conv = problem.conv
    sizes = problem.input.dimensions[1:], problem.filter.dimensions, conv.strides, conv.paddings
    layer = (*map(tuple, (*sizes, conv.dilations)), conv.group_count)
    text = repr(layer) if problem.kind else problem.variant
    return hashlib.sha256(text.encode()).digest()[0] % _FOLDS


def split(path: Path, fold: int) -> tuple[list[str], list[Case]]:
    """Returns the lines to store, and the cases to ask about."""
    stored, held_out = [], []
    for number, line in files.read_lines(path):
        place = fold_of(parse_key(line.partition("=")[0]))
        if place > fold:
            stored.append(line)
        elif place == fold:
            held_out.append(_case(number, line))
    return stored, held_out


def shape_blind_guesses(stored: Iterable[str]) -> dict[tuple[str, int, int], list[str]]:
    """Returns the baseline: the solvers that win most for a direction, type and layout."""
    wins: defaultdict[tuple[str, int, int], Counter[str]] = defaultdict(Counter)
    for case in (_case(0, line) for line in stored):
        wins[_blind_key(case.problem)].update({n: case.slowdown(n) == 1 for n in case.runs})
    return {key: [name for name, _ in counts.most_common()] for key, counts in wins.items()}


def print_quality(label: str, cases: list[Case], guesses: Iterable[Iterable[str]]) -> None:
    slowdowns = [
        case.slowdown(first)
        for case, ranked in zip(cases, guesses, strict=True)
        if (first := next((name for name in ranked if name in case.runs), None))
    ]
    good, bad = _share(s <= _GOOD for s in slowdowns), _share(s > 2 for s in slowdowns)
    print(
        f"  {label:20} answers {len(slowdowns) / len(cases):.2%}; of those, {good} within 5% and"
        f" {bad} over 2x; geometric-mean slowdown {statistics.geometric_mean(slowdowns):.4f}"
    )


def print_details(cases: list[Case], suggestions: list[list[Suggestion]]) -> None:
    taken = [
        (case, first, ranked[0] is first)
        for case, ranked in zip(cases, suggestions, strict=True)
        if (first := next((each for each in ranked if each.name in case.runs), None))
    ]
    print(f"  the very first suggestion applies for {_share(is_top for *_, is_top in taken)}")
    for low, high in ((0, 0.5), (0.5, 0.8), (0.8, 0.9), (0.9, 1)):
        good = [c.slowdown(s.name) <= _GOOD for c, s, _ in taken if low <= s.confidence < high]
        print(f"  confidence {low} to {high}: {len(good):,} guesses, {_share(good)} within 5%")
    sizes = [(s.estimated_workspace or 0, c.runs[s.name].workspace) for c, s, _ in taken]
    excess = [estimate / real for estimate, real in sizes if real] or [1]
    print(
        f"  the workspace's estimate is too low for {_share(e < real for e, real in sizes)}; where"
        f" one is needed, the median estimate is {statistics.median(excess):.2f} times the real one"
    )


def print_cost(cache: Client, env: Environment, cases: list[Case], known: list[Problem]) -> None:
    def look_up() -> None:
        cache.refresh()
        for problem in known:
            cache.lookup(env, problem)

    def suggest() -> None:
        for case in random.choices(cases, k=len(known)):
            cache.suggest(env, case.problem)

    ways: dict[str, Way] = {"suggest": lambda: suggest, "a remote look-up": lambda: look_up}
    report("One call", interleave(ways, 30), "a remote look-up", calls=len(known))


def evaluate(path: Path, fold: int, database_url: str, sample: int | None) -> None:
    name = files.plain_name(path)
    env = names.environment_of(name, None, None)
    assert env, "the file's name must say its device"
    stored, cases = split(path, fold)
    cases = random.Random(0).sample(cases, min(sample or len(cases), len(cases)))
    print(f"{name}: {len(stored):,} keys stored, {len(cases):,} held out")

    with tempfile.TemporaryDirectory() as folder, convcache_server(database_url) as server:
        (training := Path(folder, name)).write_text("\n".join(stored))
        subprocess.run(import_command(server.address, training), check=True, capture_output=True)
        with convcache.connect(server.address, namespace="default", strict=True) as cache:
            assert not any(cache.lookup_many(env, (case.problem for case in cases)))
            before = megabytes(server.pid)
            suggestions = [cache.suggest(env, case.problem) for case in cases]
            print(f"  the server's peak memory: {before} MB, then {megabytes(server.pid)} MB")

            blind = shape_blind_guesses(stored)
            guesses = (blind.get(_blind_key(case.problem), ()) for case in cases)
            print_quality("ignoring the shape", cases, guesses)
            print_quality("suggest", cases, ([s.name for s in each] for each in suggestions))
            print_details(cases, suggestions)
            print_cost(cache, env, cases, [_case(0, line).problem for line in stored[:20]])


def _case(number: int, line: str) -> Case:
    [record] = records.read([(number, line)])
    assert isinstance(record, files.RecordLine), record
    timed = {run.name: run for run in record.item.measurements if run.seconds}
    return Case(Problem(record.item.problem), timed)


def _blind_key(problem: Problem) -> tuple[str, int, int]:
    return problem.kind, problem.input.data_type, problem.input.data_layout


def _share(facts: Iterable[bool]) -> str:
    counted = list(facts)
    return f"{sum(counted) / len(counted):.1%}" if counted else "none"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--split", choices=list(SPLITS), default="test")
    parser.add_argument("--database", default="", help="an empty one; by default, SQLite")
    parser.add_argument("--sample", type=int, help="ask about only so many")
    options = parser.parse_args()
    evaluate(options.path, SPLITS[options.split], options.database, options.sample)
