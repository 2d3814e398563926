"""The rules behind two derived columns of `entries`, as they have been since schema 0004.

This is a frozen copy: a migration must do the same in every release, and the live rules in
`convcache._core` may change or move. When they change, add a new copy and a new migration.
"""

import math

from convcache.v1.cache_pb2 import OUTCOME_FAILED, OUTCOME_OK, WITHHELD_FAILING, Candidate, Entry

_MAX_SOURCES = 5
_TIE, _ROUGHLY_EQUAL = 1.05, 1.5
_IMPOSSIBLE_SECONDS = 1e-7


def is_overridden(entry: Entry) -> bool:
    """Returns whether a pin, a block or failures keep the first candidate from being served."""
    return bool(entry.candidates) and _served(entry) != entry.candidates[0]


def is_settled(entry: Entry) -> bool:
    """Returns whether the entry wants no second opinion."""
    served = _served(entry)
    asked = {
        _origin(sample.source)
        for candidate in entry.candidates
        for sample in candidate.samples
        if sample.seconds or sample.outcome == OUTCOME_FAILED
    }
    if len(asked) >= _MAX_SOURCES or (served is not None and (served.pinned or not served.seconds)):
        return True
    if served is not None and len(asked) < 2:
        return False
    if any(_rests_on_one_failure(candidate, served) for candidate in entry.candidates):
        return False
    return served is None or _is_backed(entry, served)


def _served(entry: Entry) -> Candidate | None:
    usable = [candidate for candidate in entry.candidates if not candidate.withheld]
    pinned = [candidate for candidate in usable if candidate.pinned]
    return pinned[-1] if pinned else next(iter(usable), None)


def _rests_on_one_failure(candidate: Candidate, served: Candidate | None) -> bool:
    return (
        candidate.withheld == WITHHELD_FAILING
        and [sample.outcome for sample in candidate.samples].count(OUTCOME_FAILED) == 1
        and 0 < candidate.seconds < (served.seconds if served else math.inf)
    )


def _is_backed(entry: Entry, served: Candidate) -> bool:
    """Returns whether two sources with sound clocks back the answer, and none disputes it."""
    best: dict[str, float] = {}
    for candidate in entry.candidates:
        for name, seconds in ({} if candidate.withheld else _times(candidate)).items():
            best[name] = min(seconds, best.get(name, seconds))
    backs = [
        seconds <= best[name] * _TIE
        for name, seconds in _times(served).items()
        if 1 / _ROUGHLY_EQUAL <= seconds / served.seconds <= _ROUGHLY_EQUAL
        and best[name] >= _IMPOSSIBLE_SECONDS
    ]
    return len(backs) >= 2 and all(backs)


def _times(candidate: Candidate) -> dict[str, float]:
    timed = (each for each in candidate.samples if each.seconds and each.outcome == OUTCOME_OK)
    return {_origin(sample.source): sample.seconds for sample in timed}


def _origin(source: str) -> str:
    return source.partition("@")[2] or source if source.startswith("sha256:") else source
