"""Second opinions: whether enough sources agree on an entry's answer."""

import math

from convcache._core.answer import has_new_block, served_candidate
from convcache._core.ranking import IMPOSSIBLE_SECONDS
from convcache._core.sources import ROUGHLY_EQUAL, origin, times_by_origin
from convcache._core.withholding import failures
from convcache.v1 import cache_pb2 as pb

MAX_SOURCES = 5
# A source backs an answer only if it found nothing this much faster.
_TIE = 1.05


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
        if 1 / ROUGHLY_EQUAL <= seconds / served.seconds <= ROUGHLY_EQUAL
        and best[name] >= IMPOSSIBLE_SECONDS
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
