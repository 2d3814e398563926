"""Reads the candidates that XLA timed from its autotuner's log. Its results hold only the picks."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from google.protobuf import text_format

from convcache._core.measurement import identity
from convcache._formats.xla import records
from convcache._formats.xla.records import LegacyEntry, NewEntry, XlaEntry
from convcache._xla import autotuning_pb2 as xla
from convcache.v1 import cache_pb2 as pb

_Failure = xla.AllRawConfigProfiles.Failure
# Any other failure, such as a lack of memory, says nothing about the candidate on another host.
_WRONG = _Failure.REDZONE_CHECK_FAILED, _Failure.WRONG_RESULTS
_WRONG_LEGACY = xla.AutotuneResult.REDZONE_MODIFIED, xla.AutotuneResult.WRONG_RESULT
# XLA takes the least workspace among the candidates within a few microseconds of the fastest.
_WINDOW_NS = 10_000

_RESULT_SIZES = re.compile(r"(?:\A\(|ROOT \S+ = \(*)\w+\[([\d,]*)\](?!.*\n\s*ROOT )", re.DOTALL)


class Run(NamedTuple):
    entry: XlaEntry
    """The entry that XLA would have written, had it picked this candidate."""
    seconds: float
    scratch_bytes: int
    is_wrong: bool = False


class Search(NamedTuple):
    runs: Sequence[Run] = ()
    instruction: str = ""
    """Its text, which only the new format has."""


def searches(log: bytes, picks: Sequence[XlaEntry]) -> list[Search]:
    """Returns what a log says about each of the picks that XLA made meanwhile.

    A log with an unknown field says nothing, since a candidate without that field is another.
    """
    try:
        if legacy := [each for each in picks if isinstance(each, LegacyEntry)]:
            return _legacy_searches(text_format.Merge(log, xla.AutotuningLogs()), legacy)
        profiles = text_format.Merge(log, xla.AllRawConfigProfiles())
    except text_format.ParseError:
        return [Search() for _ in picks]
    return [_new_search(profiles, each) for each in picks if isinstance(each, NewEntry)]


def measurements(runs: Iterable[Run], of: records.ToMeasurement) -> list[pb.Measurement]:
    """Returns one measurement for each candidate: its failure, or else its fastest run."""
    found: dict[object, pb.Measurement] = {}
    for run in sorted(runs, key=lambda each: (not each.is_wrong, each.seconds)):
        measured = of(run.entry)
        if run.is_wrong:
            measured.outcome = pb.OUTCOME_FAILED
        else:
            measured.seconds = run.seconds
            measured.workspace = max(measured.workspace, run.scratch_bytes)
        found.setdefault(identity(measured), measured)
    return list(found.values())


def _new_search(log: xla.AllRawConfigProfiles, pick: NewEntry) -> Search:
    def entry_for(config: xla.Config) -> Iterator[NewEntry]:
        known = xla.Backend.DESCRIPTOR.values_by_number.get(config.backend)
        if known and (version := log.per_backend_versions.get(known.name)):
            value = xla.AutotuneValue(optimal_config=config, optimal_backend_version=version)
            yield NewEntry(key=pick.key, value=value)

    for logged in log.instruction_profiles:
        if logged.hlo_fingerprint == pick.key.target.hlo_fingerprint:
            runs = [
                Run(entry, each.run_time.ToNanoseconds() / 1e9, each.scratch_bytes)
                for each in logged.config_profiles
                for entry in entry_for(each.config)
            ]
            wrong = (each.config for each in logged.failed_configs if each.kind in _WRONG)
            runs += [Run(entry, 0, 0, True) for config in wrong for entry in entry_for(config)]
            return Search(runs, logged.hlo_text)
    return Search()


def _legacy_searches(log: xla.AutotuningLogs, picks: Sequence[LegacyEntry]) -> list[Search]:
    """This log names no key and no operand's shape. So a pick gets the only one that can be its."""
    by_outline: defaultdict[object, list[int]] = defaultdict(list)
    for at, logged in enumerate(log.logs):
        by_outline[_outline(xla.HloInstruction.FromString(logged.instr.value))].append(at)
    fitting = [
        {
            at
            for at in by_outline[_outline_of_key(pick.hlo)]
            if _choice(pick.result) in map(_choice, _leaders(log.logs[at].results))
        }
        for pick in picks
    ]
    # Each log is that of one pick, so the log that one pick must have is not another's.
    while any(len(one) == 1 and one < other for one in fitting for other in fitting):
        taken = {at for each in fitting if len(each) == 1 for at in each}
        fitting = [each - taken if len(each) > 1 else each for each in fitting]
    return [
        Search(list(_legacy_runs(pick, log.logs[min(found)].results)))
        if len(found) == fitting.count(found) == 1
        else Search()
        for pick, found in zip(picks, fitting, strict=True)
    ]


def _leaders(results: Iterable[xla.AutotuneResult]) -> list[xla.AutotuneResult]:
    """Returns the candidates that XLA can have picked."""
    timed = [(x.run_time.ToNanoseconds(), x) for x in results if not x.HasField("failure")]
    fastest = min((time for time, _ in timed), default=0)
    return [each for time, each in timed if time <= fastest + _WINDOW_NS]


def _legacy_runs(pick: LegacyEntry, results: Iterable[xla.AutotuneResult]) -> Iterator[Run]:
    for result in results:
        is_wrong = result.failure.kind in _WRONG_LEGACY
        if is_wrong or not result.HasField("failure"):
            entry = LegacyEntry(result=_choice(result), version=pick.version)
            entry.device, entry.hlo = pick.device, pick.hlo
            seconds = result.run_time.ToNanoseconds() / 1e9
            yield Run(entry, seconds, result.scratch_bytes, is_wrong)


def _choice(result: xla.AutotuneResult) -> xla.AutotuneResult:
    choice = xla.AutotuneResult.FromString(result.SerializeToString())
    for measured in ("run_time", "scratch_bytes", "failure"):
        choice.ClearField(measured)
    return choice


def _outline(instruction: xla.HloInstruction) -> object:
    shape, window = instruction.shape, instruction.window.dimensions
    while shape.tuple_shapes:
        shape = shape.tuple_shapes[0]
    return (
        ",".join(map(str, shape.dimensions)),
        instruction.custom_call_target,
        "x".join(str(each.size) for each in window),
        "x".join(str(each.stride) for each in window if any(x.stride > 1 for x in window)),
    )


def _outline_of_key(key: str) -> object:
    sizes = _RESULT_SIZES.search(key)
    call = "" if key.startswith("{") else key
    patterns = 'custom_call_target="([^"]*)', r"window=\{size=(\w+)", r"window=\{[^}]*stride=(\w+)"
    return sizes and sizes[1], *("".join(re.findall(each, call)[:1]) for each in patterns)
