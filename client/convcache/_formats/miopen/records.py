"""Parses and formats the lines of a find-db or a perf-db: `KEY=ITEM;ITEM;...`.

    find-db item, since ROCm 5.6    solver:milliseconds,workspace,ALGORITHM
    find-db item, before            ALGORITHM:solver,milliseconds,workspace,cache_name,cache_config
    perf-db item                    solver:parameters

A candidate's native bytes are its item without the solver, the time and the workspace.
"""

import copy
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from convcache._core import checks, limits
from convcache._core.answer import served_candidate
from convcache._core.checks import InvalidInputError
from convcache._formats.files import BadLine, RecordLine
from convcache._formats.miopen.keys import FIND_KEY, PERF_KEY, direction_of, format_key, parse_key
from convcache._formats.miopen.solvers import SOLVER_IDS, algorithm_family
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn
from convcache.v1.service_pb2 import RecordItem

T = TypeVar("T")

# PyTorch's immediate mode raises if a line has more.
_MAX_SOLVERS = 10
_SOLVER = r"[A-Za-z][\w<>.+-]*"
_ALGORITHM = r"miopen\w+Algo\w*(?:GEMM|Direct|FFT|Winograd)"
_TEXT = r"[ -:<-~]"  # Printable ASCII, apart from the semicolon that ends an item.
_NUMBERS = r"(?P<time>[^,]*) , (?P<workspace>[^,]*)"
_FLAGS = re.VERBOSE | re.ASCII
_NEW_ITEM = re.compile(rf"(?P<solver>{_SOLVER}) : {_NUMBERS} , (?P<native>{_ALGORITHM})", _FLAGS)
_OLD_ITEM = re.compile(
    rf"(?P<algorithm>{_ALGORITHM}) : (?P<solver>{_SOLVER}) , {_NUMBERS} , (?P<cache>{_TEXT}*)",
    _FLAGS,
)
_PERF_ITEM = re.compile(rf"(?P<solver>{_SOLVER}) : (?P<native>{_TEXT}+)", _FLAGS)
# Narrower than Python's float(), which also reads "nan" and "1_000".
_TIME = re.compile(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_WORKSPACE = re.compile(r"\d{1,30}", re.ASCII)
# Any client can record native bytes. Only those that match this are written into a line.
_FIND_NATIVE = re.compile(rf"{_ALGORITHM}(,{_TEXT}*)?".encode())


class RepeatedKey(NamedTuple):
    """A line that MIOpen never reads, since an earlier one has its key."""

    number: int


def is_record(line: str) -> bool:
    key = line.partition("=")[0]
    return bool(FIND_KEY.fullmatch(key) or PERF_KEY.fullmatch(key))


def read(lines: Iterable[tuple[int, str]]) -> Iterator[RecordLine | RepeatedKey | BadLine]:
    seen: set[str] = set()
    for number, line in lines:
        key, _, items = line.partition("=")
        if key in seen:
            yield RepeatedKey(number)
            continue
        try:
            yield RecordLine(number, _parse_record(key, items))
            seen.add(key)
        except InvalidInputError as error:
            yield BadLine(number, str(error))


def solver_of(item: str) -> str:
    """Returns the solver that a find-db item names, in either format."""
    old = _OLD_ITEM.fullmatch(item)
    return old["solver"] if old else item.partition(":")[0]


def fastest_first(line: str) -> list[pb.Candidate]:
    """Returns the solvers of a find-db line, in the order in which MIOpen tries them."""
    found = (each.item for each in read([(0, line)]) if isinstance(each, RecordLine))
    runs = sorted((run for item in found for run in item.measurements), key=lambda x: x.seconds)
    return [pb.Candidate(name=x.name, seconds=x.seconds, workspace=x.workspace) for x in runs]


def best_solver(line: str) -> str | None:
    """Returns the solver that MIOpen picks from a find-db line, or None if two are as fast."""
    best, second, *_ = *fastest_first(line), None, None
    return best.name if best and not (second and second.seconds == best.seconds) else None


def is_perf_problem(problem: pb.Problem) -> bool:
    return problem.kind == dnn.INVALID and bool(PERF_KEY.fullmatch(problem.variant))


def format_line(entry: pb.Entry, find_db: T, perf_db: T) -> tuple[T, str | None]:
    """Returns `find_db` or `perf_db`, whichever holds the entry, and the entry's line or None."""
    if is_perf_problem(entry.problem):
        return perf_db, format_perf_line(entry)
    return find_db, format_find_line(entry)


def format_perf_line(entry: pb.Entry) -> str | None:
    """Returns an entry's perf-db line, or None if it has nothing that MIOpen can read."""
    usable = (c for c in entry.candidates if not c.withheld and _is_solver(c))
    items = (f"{c.name}:{c.native.decode('latin-1')}" for c in usable)
    line = ";".join(filter(_PERF_ITEM.fullmatch, items))
    return f"{entry.problem.variant}={line}" if line else None


def format_find_line(entry: pb.Entry, *, is_for_a_job: bool = False) -> str | None:
    """Returns a find-db line that makes MIOpen pick the served solver, or None if none can.

    MIOpen picks the lowest time that fits. So a solver that is as fast as the served one is left
    out. Behind a pin it gets a later time instead, if the line `is_for_a_job` and not to import.
    """
    # Any limit passes over a candidate whose workspace is unknown.
    key, served = format_key(entry.problem), served_candidate(entry, checks.INT64_MAX)
    if key is None or served is None or not _is_usable(served):
        return None
    bar, slower = float(_milliseconds(served)), list[pb.Candidate]()
    for each in (x for x in entry.candidates if x != served and not x.withheld and _is_usable(x)):
        if float(_milliseconds(each)) > bar:
            slower.append(each)
        elif is_for_a_job and served.pinned and each.seconds and bar:
            slower.append(later := copy.copy(each))
            later.seconds = served.seconds * (1 + len(slower) / 1000)
    if len(slower) >= _MAX_SOLVERS:
        # Some calls give no workspace, and for some deterministic ones only a naive solver applies.
        needed = [c for c in slower if not c.workspace][:1]
        needed += [c for c in slower if "Naive" in c.name][:1]
        kept = sorted(slower, key=lambda each: each not in needed)[: _MAX_SOLVERS - 1]
        slower = [each for each in slower if each in kept]
    return join_candidates(key, [served, *slower])


def join_candidates(key: str, candidates: Iterable[pb.Candidate]) -> str:
    return f"{key}=" + ";".join(_format_item(key, each) for each in candidates)


def _parse_record(key: str, items: str) -> RecordItem:
    if not (key + items).isascii() or "\0" in key:
        raise InvalidInputError("not ASCII text. Is the file UTF-16, or compressed and renamed?")
    if not items:
        raise InvalidInputError("the line is not KEY=ITEM;ITEM;...")
    checks.at_most("the line", items.count(";"), limits.CANDIDATES)
    if PERF_KEY.fullmatch(key):
        problem, parse_item = pb.Problem(variant=key), _parse_perf_item
    else:
        problem, parse_item = parse_key(key), _parse_find_item

    by_solver: dict[str, pb.Measurement] = {}
    for measurement in map(parse_item, sorted(items.removesuffix(";").split(";"), key=_guess)):
        if measurement.name in SOLVER_IDS:
            measurement.algorithm.algo_id = SOLVER_IDS[measurement.name]
        by_solver.setdefault(measurement.name, measurement)  # As in MIOpen, the first wins.
    return RecordItem(problem=problem, measurements=by_solver.values())


def _guess(item: str) -> float:
    """Returns how far an item's time is below zero. Of such items MIOpen prefers the least."""
    match = (_NEW_ITEM.fullmatch(item) or _OLD_ITEM.fullmatch(item)) if "-" in item else None
    return max(-float(match["time"]), 0) if match and _TIME.fullmatch(match["time"]) else 0


def _parse_find_item(item: str) -> pb.Measurement:
    if match := _NEW_ITEM.fullmatch(item):
        native = match["native"]
    elif match := _OLD_ITEM.fullmatch(item):
        native = f"{match['algorithm']},{match['cache']}"
    else:
        raise InvalidInputError(f"{item[:100]!r} is not SOLVER:TIME,WORKSPACE,ALGORITHM")

    solver, time, workspace = match.group("solver", "time", "workspace")
    if not _TIME.fullmatch(time):
        raise InvalidInputError(f"the time of {solver} is {time[:40]!r}, not a number")
    if not _WORKSPACE.fullmatch(workspace):
        raise InvalidInputError(
            f"the workspace of {solver} is {workspace[:40]!r}, not a number of bytes"
        )
    return pb.Measurement(
        name=solver,
        seconds=max(float(time), 0) / 1000,  # MIOpen ranks a negative time last, like no time.
        workspace=checks.integer(f"the workspace of {solver}", int(workspace)),
        native=native.encode(),
    )


def _parse_perf_item(item: str) -> pb.Measurement:
    if match := _PERF_ITEM.fullmatch(item):
        return pb.Measurement(name=match["solver"], native=match["native"].encode())
    raise InvalidInputError(f"{item[:100]!r} is not SOLVER:PARAMETERS")


def _format_item(key: str, candidate: pb.Candidate) -> str:
    numbers = f"{_milliseconds(candidate)},{candidate.workspace}"
    if _FIND_NATIVE.fullmatch(candidate.native):
        algorithm, old_format, cache = candidate.native.decode().partition(",")
        if old_format:
            return f"{algorithm}:{candidate.name},{numbers},{cache}"
    else:
        algorithm = algorithm_family(candidate.name, direction_of(key))
    return f"{candidate.name}:{numbers},{algorithm}"


def _milliseconds(candidate: pb.Candidate) -> str:
    return f"{candidate.seconds * 1000:.6g}"


def _is_usable(candidate: pb.Candidate) -> bool:
    # Immediate mode allocates the workspace that the line gives, so a guess would fail the job.
    return _is_solver(candidate) and candidate.HasField("workspace")


def _is_solver(candidate: pb.Candidate) -> bool:
    return bool(re.fullmatch(_SOLVER, candidate.name, re.ASCII))
