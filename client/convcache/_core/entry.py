"""The writes that change an entry. Each works in place, and is idempotent.

Call `withhold` after any of them: what is withheld also depends on the environment's blocks.
"""

from collections.abc import Iterable, Mapping, Sequence

from google.protobuf.timestamp_pb2 import Timestamp

from convcache._core import checks, limits
from convcache._core.answer import fits, workspace_of
from convcache._core.checks import InvalidInputError
from convcache._core.fingerprint import normalize_problem
from convcache._core.measurement import (
    Identity,
    algorithm_identity,
    check_description,
    check_run,
    identity,
)
from convcache._core.pins import is_only_pinned, is_pinned
from convcache._core.ranking import rank
from convcache._core.sources import FILE_SOURCE
from convcache._core.summary import NO_ALGO_ID
from convcache._core.tuning_limits import note_tuned_under, tuned_under
from convcache._core.withholding import failures, is_blocked, is_failing
from convcache.v1 import cache_pb2 as pb
from convcache.v1.dnn_pb2 import AlgorithmProto

_NO_NUMBER = algorithm_identity(pb.Measurement(algorithm=AlgorithmProto(algo_id=NO_ALGO_ID)))
_END_OF_YEAR_9999 = 253_402_300_799


def record(
    entry: pb.Entry,
    measurements: Sequence[pb.Measurement],
    *,
    source: str,
    max_workspace: int | None,
    now: Timestamp,
    tuning_seconds: float | None = None,
    could_not_run: bool = False,
) -> None:
    """Adds one source's normalized measurements to an entry, and ranks its candidates again.

    Pass `tuning_seconds` if the measurements come from a complete tuning, which took that long.
    A report on a single candidate tells of a wrong result, unless the source `could_not_run` it.
    """
    stored = {identity(candidate): candidate for candidate in entry.candidates[:]}
    latest = _latest_by_candidate(measurements, stored)
    if measurements and not latest:
        return  # Every run lacked memory, which says nothing about the problem.
    # A job that only reports a crash has not searched for anything better.
    outcomes = {measurement.outcome for measurement in latest.values()}
    only_fails = tuning_seconds is None and outcomes == {pb.OUTCOME_FAILED}
    is_report = only_fails and (max_workspace is None or latest.keys() <= stored.keys())
    is_vote = len(latest) > 1 or could_not_run or source.startswith(FILE_SOURCE)
    is_wrong = only_fails and not is_vote
    answered = _limits_with_an_answer(entry) if is_report else set()
    untuned = entry.SerializeToString() if _awaits_tuning(entry) else None

    for key, measurement in latest.items():
        candidate = stored.get(key)
        if is_wrong and (accused := _accused(measurement, candidate, stored.values())):
            for each in accused:  # Their samples stay as they are, for when the report is cleared.
                each.wrong_result_from = each.wrong_result_from or source
            continue
        if candidate is None:
            candidate = entry.candidates.add(wrong_result_from=source if is_wrong else "")
        elif _is_retuned(measurement, source, candidate):
            candidate.native = measurement.native
        elif _is_copy(measurement, source, candidate) or (
            _is_untimed_success(measurement) and not is_only_pinned(candidate)
        ):
            continue
        if _add_sample(candidate, measurement, source, now):
            _copy_description(measurement, candidate)
    rank(entry, ranked_before=len(stored))

    if is_report:
        if answered - _limits_with_an_answer(entry):
            entry.ClearField("tuned_under")  # One worker tunes it again.
    elif not (latest and tuning_seconds is None and entry.SerializeToString() == untuned):
        # Repeating what was known before a failure, as an import may, is not that tuning.
        note_tuned_under(entry, max_workspace)
        if not source.startswith(FILE_SOURCE):  # A file may be older than a block.
            for candidate in entry.candidates[:]:
                candidate.tuned_since_block = True  # `withhold` keeps it only on blocked ones.
    if tuning_seconds:
        entry.tuning_seconds = tuning_seconds


def clear_reports(entry: pb.Entry) -> None:
    """Takes back the reports of wrong results, with any candidate that only a report has added."""
    for candidate in entry.candidates[:]:
        if candidate.wrong_result_from:
            candidate.wrong_result_from = ""
            if failures(candidate) == len(candidate.samples):
                entry.candidates.remove(candidate)


def merge(entry: pb.Entry, other: pb.Entry) -> None:
    """Merges `other`, a normalized entry for the same problem, into `entry`."""
    stored = {identity(candidate): candidate for candidate in entry.candidates}
    has_own_pin, awaited_tuning = is_pinned(entry), _awaits_tuning(entry)
    for theirs in other.candidates:
        ours = stored.get(identity(theirs))
        if theirs.pinned and has_own_pin and is_only_pinned(theirs):
            continue  # Its pin loses, and nothing else vouches for it.
        if ours is None:
            ours = entry.candidates.add()
            ours.CopyFrom(theirs)
            ours.pinned, ours.pin_reason = False, ""
        else:
            _merge_samples(ours, theirs)
        ours.wrong_result_from = ours.wrong_result_from or theirs.wrong_result_from
        if theirs.pinned and not has_own_pin:
            ours.pinned, ours.pin_reason = True, theirs.pin_reason
    # An entry with no candidates of its own keeps the order of `other`.
    rank(entry, ranked_before=len(stored) or len(entry.candidates))

    if other.HasField("tuned_under") and not (awaited_tuning and _awaits_tuning(entry)):
        for limit in tuned_under(other):
            note_tuned_under(entry, limit)
    entry.tuning_seconds = entry.tuning_seconds or other.tuning_seconds


def keep_last_runs(items: Sequence[Sequence[pb.Measurement]]) -> None:
    """Makes several items for one problem agree on each candidate: its last run counts.

    Otherwise each item would undo the one before it, and a retry would change the entry again.
    """
    runs = [run for item in items for run in item if run.outcome != pb.OUTCOME_OUT_OF_MEMORY]
    worked = {identity(run): run for run in runs if run.outcome != pb.OUTCOME_FAILED}
    for run in runs:
        if (key := _candidate_key(run, worked)) != identity(run):
            run.name = worked[key].name  # A failure that was reported by its config.
    last = _latest_by_candidate(runs, {})
    for run in runs:
        if run != (final := last[identity(run)]):
            run.CopyFrom(final)


def check_tuning_seconds(seconds: float) -> float:
    if checks.duration("tuning_seconds", seconds) > limits.TUNING_SECONDS:
        raise InvalidInputError(f"tuning_seconds must be at most {limits.TUNING_SECONDS:,}")
    return seconds


def check_size(entry: pb.Entry) -> None:
    checks.at_most("entry", entry.ByteSize(), limits.ENTRY_BYTES, "bytes")
    checks.at_most("entry", len(entry.candidates), limits.CANDIDATES, "candidates")


def normalize_entry(entry: pb.Entry) -> None:
    """Checks and normalizes, in place, an entry that came from a file or a request."""
    check_size(entry)
    entry.DiscardUnknownFields()
    with checks.within("problem"):
        normalize_problem(entry.problem)
    checks.integer("tuned_under.widest", entry.tuned_under.widest)
    checks.integer("tuned_under.narrowest", entry.tuned_under.narrowest)
    check_tuning_seconds(entry.tuning_seconds)
    if sum(candidate.pinned for candidate in entry.candidates) > 1:
        raise InvalidInputError("candidates holds more than one pin")
    if len(set(map(identity, entry.candidates))) < len(entry.candidates):
        raise InvalidInputError("candidates holds one candidate twice")
    checks.each("candidates", entry.candidates, _normalize_candidate)


def _normalize_candidate(candidate: pb.Candidate) -> None:
    check_description(candidate)
    for field in ("pin_reason", "wrong_result_from"):
        checks.text(field, getattr(candidate, field))
    if candidate.algorithm.HasField("workspace_size"):
        raise InvalidInputError("algorithm.workspace_size belongs in the samples")
    checks.at_most("samples", len(candidate.samples), limits.SAMPLES)
    if len({sample.source for sample in candidate.samples}) < len(candidate.samples):
        raise InvalidInputError("samples holds one source twice")
    checks.each("samples", candidate.samples, _normalize_sample)
    candidate.samples.sort(key=_recorded_at)


def _normalize_sample(sample: pb.Sample) -> None:
    checks.required_text("source", sample.source)
    checks.integer("recorded_at.seconds", sample.recorded_at.seconds, 0, _END_OF_YEAR_9999)
    checks.integer("recorded_at.nanos", sample.recorded_at.nanos, 0, 10**9 - 1)
    check_run(sample)
    if sample.outcome == pb.OUTCOME_OUT_OF_MEMORY:
        raise InvalidInputError("outcome cannot be OUTCOME_OUT_OF_MEMORY")


def _accused(
    report: pb.Measurement, named: pb.Candidate | None, candidates: Iterable[pb.Candidate]
) -> list[pb.Candidate]:
    """Returns the candidates that a report withholds. As in a block, a missing knob matches any."""
    if report.name or not report.HasField("algorithm") or report.algorithm.algo_id == NO_ALGO_ID:
        return [named] if named else []
    selector, math_type = pb.Selector(algorithm=report.algorithm), report.algorithm.math_type
    return [
        each
        for each in candidates
        if each is named or (is_blocked(each, selector) and each.algorithm.math_type == math_type)
    ]


def _limits_with_an_answer(entry: pb.Entry) -> set[int | None]:
    """Returns those of the limits that were tuned for under which a tuned candidate is served."""
    usable = [
        candidate
        for candidate in entry.candidates
        if candidate.withheld != pb.WITHHELD_BLOCKED
        and not (is_failing(candidate) or is_only_pinned(candidate))
    ]
    return {limit for limit in tuned_under(entry) if any(fits(c, limit) for c in usable)}


def _awaits_tuning(entry: pb.Entry) -> bool:
    """Returns whether failures have left an entry with no answer, and nobody has tuned it since."""
    if entry.HasField("tuned_under") or not any(map(is_failing, entry.candidates)):
        return False
    return not _limits_with_an_answer(entry)


def _latest_by_candidate(
    measurements: Iterable[pb.Measurement], stored: Mapping[Identity, pb.Candidate]
) -> dict[Identity, pb.Measurement]:
    """Returns the measurement that counts for each candidate: normally the last one given."""
    latest: dict[Identity, pb.Measurement] = {}
    for measurement in measurements:
        if measurement.outcome == pb.OUTCOME_OUT_OF_MEMORY:
            continue
        key = identity(measurement)
        if measurement.outcome == pb.OUTCOME_FAILED and key not in stored:
            key = _candidate_key(measurement, stored)
            if key in stored and algorithm_identity(measurement) == _NO_NUMBER:
                measurement.ClearField("algorithm")
        earlier = latest.get(key)
        if earlier is None or _is_untimed_success(earlier) or not _is_untimed_success(measurement):
            latest[key] = measurement
    return latest


def _candidate_key(
    run: pb.Measurement, known: Mapping[Identity, pb.Candidate | pb.Measurement]
) -> Identity:
    """Returns the identity of the candidate that a run belongs to."""
    key = identity(run)
    if run.outcome != pb.OUTCOME_FAILED or key in known:
        return key
    # A candidate with only native bytes is served as algo_id -1, which identifies nothing.
    if run.native in known and run.algorithm.algo_id == NO_ALGO_ID:
        return run.native
    # A job reports a failure by the config that it ran. A config has no name, so find the one
    # candidate with that algorithm.
    same = [k for k, each in known.items() if (algorithm_identity(each) or _NO_NUMBER) == key]
    return same[0] if len(same) == 1 else key


def _is_retuned(measurement: pb.Measurement, source: str, candidate: pb.Candidate) -> bool:
    """Returns whether a job has found new parameters for an algorithm that has a name and no time.

    Such a record is all that MIOpen keeps of tuning a solver. An imported file may be older than
    it.
    """
    is_untimed = _is_untimed_success(measurement) and not candidate.seconds
    is_new = bool(measurement.name) and measurement.native not in (b"", candidate.native)
    return is_untimed and is_new and not source.startswith(FILE_SOURCE)


def _is_copy(measurement: pb.Measurement, source: str, candidate: pb.Candidate) -> bool:
    """Returns whether an imported measurement repeats one from another imported file.

    A file that has grown is a new source, but its old lines must not vote twice.
    """
    return source.startswith(FILE_SOURCE) and any(
        sample.source.startswith(FILE_SOURCE) and _reading(sample) == _reading(measurement)
        for sample in candidate.samples
    )


def _add_sample(
    candidate: pb.Candidate, measurement: pb.Measurement, source: str, now: Timestamp
) -> bool:
    """Adds or replaces the source's sample. Returns whether that sample is now the newest."""
    samples = candidate.samples
    for index, sample in enumerate(samples[:]):
        if sample.source == source:
            if _reading(sample) == _reading(measurement):
                return index == len(samples) - 1
            del samples[index]
            break
    # Samples stay in order of time even where the servers' clocks disagree.
    if samples and _recorded_at(samples[-1]) > (now.seconds, now.nanos):
        now = samples[-1].recorded_at
    seconds, workspace, outcome = _reading(measurement)
    new = samples.add(source=source, seconds=seconds, workspace=workspace, outcome=outcome)
    new.recorded_at.CopyFrom(now)
    if len(samples) > limits.SAMPLES:
        del samples[0]
    return True


def _merge_samples(ours: pb.Candidate, theirs: pb.Candidate) -> None:
    offered = [sample for sample in theirs.samples if not _is_untimed_success(sample)]
    latest: dict[str, pb.Sample] = {}
    # The sort is stable, so on a tie the stored sample counts as the later one.
    for sample in sorted([*offered, *ours.samples], key=_recorded_at):
        latest.pop(sample.source, None)
        latest[sample.source] = sample
    kept = list(latest.values())[-limits.SAMPLES :]
    if kept and kept[-1] not in ours.samples:
        _copy_description(theirs, ours)
    del ours.samples[:]
    ours.samples.extend(kept)


def _copy_description(given: pb.Measurement | pb.Candidate, candidate: pb.Candidate) -> None:
    """Overwrites a candidate's name, algorithm and native bytes with those that are given."""
    if name := given.name:
        candidate.name = name
    if given.HasField("algorithm"):
        candidate.algorithm.CopyFrom(given.algorithm)
    if native := given.native:
        candidate.native = native


def _reading(run: pb.Measurement | pb.Sample) -> tuple[float, int | None, pb.Outcome.ValueType]:
    return run.seconds, workspace_of(run), run.outcome


def _is_untimed_success(run: pb.Measurement | pb.Sample) -> bool:
    return run.outcome == pb.OUTCOME_OK and not run.seconds


def _recorded_at(sample: pb.Sample) -> tuple[int, int]:
    return sample.recorded_at.seconds, sample.recorded_at.nanos
