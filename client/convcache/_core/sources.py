"""Sources: whose sample is whose, how each compares with the rest, and whether enough agree."""

import math
import statistics
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations

from convcache._core.answer import has_new_block, served_candidate, workspace_of
from convcache._core.pins import PIN_SOURCE, is_from_pin
from convcache._core.ranking import IMPOSSIBLE_SECONDS, rank
from convcache._core.tuning_limits import tuned_under
from convcache._core.withholding import failures, is_failing
from convcache.v1 import cache_pb2 as pb

# The prefix of an imported file's source. A hash of the file follows it.
FILE_SOURCE = "sha256:"
# Two sources agree if their times are within this factor of each other.
ROUGHLY_EQUAL = 1.5

MAX_SOURCES = 5
# A source backs an answer only if it found nothing this much faster.
_TIE = 1.05


@dataclass(frozen=True)
class Source:
    """What one source has recorded, and how that compares with the others."""

    name: str
    """As in `connect`. What `convcache run` inherited on a host counts as that host's."""
    samples: int = 0
    """How many samples it has."""
    sole_answers: int = 0
    """How many answers rest on it alone: no other source has a roughly equal time for them."""
    compared: int = 0
    """How many of its times are of a candidate that others have timed too."""
    deviation: float | None = None
    """The factor between its times and those of its median peer, either way. 1 means equal.

    A peer is a source that has timed the same candidates. Outvoted peers do not count against a
    sound source, so this is None if it has no others.
    """
    fastest: float | None = None
    """Its lowest time, in seconds."""
    blocked: bool = False
    """Whether it is blocked, and so has no samples."""
    failures: int = 0
    """How many of its samples are failures of a candidate that at least as many have timed."""


def file_source(digest: str, host: str = "") -> str:
    """Returns the source of a file's measurements. With `host`, they count as that host's."""
    return FILE_SOURCE + digest[:16] + (f"@{host}" if host else "")


def origin(source: str) -> str:
    """Returns the host that a file was inherited on, or else the source itself."""
    return source.partition("@")[2] or source if source.startswith(FILE_SOURCE) else source


def is_from(source: str, names: Collection[str]) -> bool:
    """Returns whether it has one of these names. An inherited file has its hash and its host."""
    spellings = source.split("@", 1) if source.startswith(FILE_SOURCE) else []
    return source in names or any(each in names for each in spellings)


def has_source(entry: pb.Entry, name: str) -> bool:
    return any(
        each.wrong_result_from == name or any(is_from(s.source, [name]) for s in each.samples[:])
        for each in entry.candidates[:]
    )


def remove_sources(entry: pb.Entry, names: Collection[str]) -> int:
    """Removes these sources' samples, and ranks again. Returns how many there were."""
    removed = 0
    for candidate in entry.candidates[:]:
        theirs = [s for s in candidate.samples if is_from(s.source, names) and not is_from_pin(s)]
        for sample in theirs:
            candidate.samples.remove(sample)
        removed += len(theirs)
        if candidate.wrong_result_from in names:
            candidate.wrong_result_from, removed = "", removed + (not theirs)
        if theirs and candidate.pinned and not candidate.samples:  # The operator vouches for it.
            size, when = workspace_of(candidate), theirs[-1].recorded_at
            candidate.samples.add(
                source=PIN_SOURCE, workspace=size, outcome=pb.OUTCOME_OK, recorded_at=when
            )
        if theirs and candidate.wrong_result_from and not candidate.samples:  # The report stays.
            reporter, when = candidate.wrong_result_from, theirs[-1].recorded_at
            candidate.samples.add(source=reporter, outcome=pb.OUTCOME_FAILED, recorded_at=when)
        if theirs and not candidate.samples:
            entry.candidates.remove(candidate)
    if removed:
        rank(entry, ranked_before=len(entry.candidates))
        usable = (c for c in entry.candidates if c.withheld != pb.WITHHELD_BLOCKED)
        if all(is_failing(c) or all(map(is_from_pin, c.samples)) for c in usable):
            entry.ClearField("tuned_under")
            entry.ClearField("tuning_seconds")
        elif len(set(tuned_under(entry))) > 1:  # Either limit may be the removed source's alone.
            entry.ClearField("tuned_under")
    return removed


def sole_source(entry: pb.Entry) -> str:
    """Returns the one source that an entry's answer rests on, or "" if a second backs it.

    The answer's time is one source's. Another backs it only with a time that is roughly equal.
    """
    if (served := served_candidate(entry)) is None:
        return ""
    names = {origin(sample.source) for sample in served.samples[:] if not is_from_pin(sample)}
    if served.seconds:
        names = {
            name for name, seconds in times_by_origin(served).items() if _agree(seconds, served)
        }
    return names.pop() if len(names) == 1 else ""


def _agree(seconds: float, served: pb.Candidate) -> bool:
    return 1 / ROUGHLY_EQUAL <= seconds / served.seconds <= ROUGHLY_EQUAL


def times_by_origin(candidate: pb.Candidate) -> dict[str, float]:
    """Returns each source's latest time for a candidate."""
    timed = (s for s in candidate.samples[:] if s.seconds and s.outcome == pb.OUTCOME_OK)
    return {origin(sample.source): sample.seconds for sample in timed}


@dataclass
class _Tally:
    samples: int = 0
    sole_answers: int = 0
    compared: int = 0
    failures: int = 0
    fastest: float | None = None


def summarize_sources(entries: Iterable[pb.Entry], blocked: Collection[str]) -> list[Source]:
    """Returns every source, the most suspect first: impossible times, failures, then deviation."""
    tallies = defaultdict(_Tally, {name: _Tally() for name in blocked})
    distances = defaultdict[tuple[str, str], "array[float]"](lambda: array("d"))
    for entry in entries:
        if sole := sole_source(entry):
            tallies[sole].sole_answers += 1
        for candidate in entry.candidates[:]:
            times = times_by_origin(candidate)
            _count(tallies, candidate, times)
            for one, other in combinations(sorted(times), 2):
                distances[one, other].append(abs(math.log(times[one]) - math.log(times[other])))

    factors = defaultdict[str, dict[str, float]](dict)
    for (one, other), logs in distances.items():
        # Capped, since the ratio of two finite times can overflow.
        factors[one][other] = factors[other][one] = math.exp(min(statistics.median(logs), 700))
    impossible = {name for name, tally in tallies.items() if _is_impossible(tally.fastest)}
    deviations = _deviations(factors, impossible)
    found = (
        Source(name, **vars(tally), deviation=deviations.get(name), blocked=name in blocked)
        for name, tally in tallies.items()
    )
    return sorted(found, key=_suspicion)


def _count(
    tallies: Mapping[str, _Tally], candidate: pb.Candidate, times: Mapping[str, float]
) -> None:
    """Adds one candidate's samples to their sources' tallies."""
    samples = [sample for sample in candidate.samples[:] if not is_from_pin(sample)]
    names = [origin(sample.source) for sample in samples]
    for name in names:
        tallies[name].samples += 1
    for name, seconds in times.items():
        tallies[name].fastest = min(tallies[name].fastest or seconds, seconds)
        tallies[name].compared += len(times) > 1
    failed = {origin(sample.source) for sample in samples if sample.outcome == pb.OUTCOME_FAILED}
    # If most sources see the candidate fail, the fault is the candidate's and not theirs.
    for name in failed if len(failed) <= len(times) else ():
        tallies[name].failures += 1
    if times and (reporter := candidate.wrong_result_from) and reporter not in failed:
        tallies[reporter].failures += 1


def _deviations(
    factors: Mapping[str, Mapping[str, float]], impossible: set[str]
) -> dict[str, float]:
    """Returns how far each source is from its median peer, given its factor from each peer.

    Each peer has one vote, however many candidates it shares. Otherwise a busy broken host would
    make every host that it was compared with look as wrong as itself.
    """

    def is_outvoted(name: str) -> bool:
        votes = [f > ROUGHLY_EQUAL for peer, f in factors[name].items() if peer not in impossible]
        return sum(votes) > 1 + votes.count(False)  # The source votes for itself.

    outvoted = impossible | set(filter(is_outvoted, factors))
    deviations = {}
    for name, peers in factors.items():
        if counted := [f for peer, f in peers.items() if name in outvoted or peer not in outvoted]:
            # The source and the nearer half of its peers are a majority.
            deviations[name] = statistics.median_low(counted)
    return deviations


def _is_impossible(seconds: float | None) -> bool:
    return seconds is not None and seconds < IMPOSSIBLE_SECONDS


def _suspicion(source: Source) -> tuple[object, ...]:
    is_possible = not _is_impossible(source.fastest)
    mostly_works = 2 * source.failures <= source.samples
    return is_possible, mostly_works, -(source.deviation or 0), -source.sole_answers, source.name


def wants_second_opinion(entry: pb.Entry, source: str | None = None) -> bool:
    """Returns whether the answer should be timed again, by `source` if that is given."""
    served, asked = served_candidate(entry), sources_asked(entry)
    if len(asked) >= MAX_SOURCES or (source is not None and origin(source) in asked):
        return False
    if served is not None and (served.pinned or not served.seconds):
        return False
    if served is not None and len(asked) < 2:  # As for every entry of an import.
        return True
    if any(_rests_on_one_failure(each, served) for each in entry.candidates[:]):
        return True
    if served is None:
        return False
    best = _best_times(entry)
    # Only a source whose clock looks sound has a say, for the answer or against it.
    backs = [
        seconds <= best[name] * _TIE
        for name, seconds in times_by_origin(served).items()
        if _agree(seconds, served) and best[name] >= IMPOSSIBLE_SECONDS
    ]
    return len(backs) < 2 or not all(backs)


def sources_asked(entry: pb.Entry) -> set[str]:
    """Returns the sources that have timed a candidate, or seen one fail."""
    names = {
        sample.source
        for each in entry.candidates[:]
        for sample in each.samples[:]
        if sample.seconds or sample.outcome == pb.OUTCOME_FAILED
    }
    return set(map(origin, names))


def _rests_on_one_failure(candidate: pb.Candidate, served: pb.Candidate | None) -> bool:
    """Returns whether one source's failure alone withholds what would be the answer."""
    return (
        candidate.withheld == pb.WITHHELD_FAILING
        and failures(candidate) == 1
        and not candidate.wrong_result_from
        and 0 < candidate.seconds < (served.seconds if served else math.inf)
    )


def _best_times(entry: pb.Entry) -> dict[str, float]:
    """Returns each source's lowest time, among the candidates that are not withheld."""
    best: dict[str, float] = {}
    for candidate in entry.candidates[:]:
        for name, seconds in ({} if candidate.withheld else times_by_origin(candidate)).items():
            best[name] = min(seconds, best.get(name, seconds))
    return best


def is_missing(entry: pb.Entry) -> bool:
    """Returns whether an entry serves nothing, and awaits a tuning."""
    awaits_tuning = not entry.HasField("tuned_under") or has_new_block(entry)
    return awaits_tuning and served_candidate(entry) is None
