"""Pins: an operator's choice of the candidate that an entry serves."""

from google.protobuf.timestamp_pb2 import Timestamp

from convcache._core.checks import InvalidInputError
from convcache._core.measurement import algorithm_identity, normalize_measurement
from convcache._core.ranking import rank
from convcache._core.summary import describe_candidate, describe_selector
from convcache.v1 import cache_pb2 as pb

# A candidate that a pin adds gets one sample from this source, which holds its workspace.
PIN_SOURCE = "pin"


def pin(entry: pb.Entry, selector: pb.Selector, now: Timestamp) -> None:
    """Pins the one candidate that matches `selector`, adding it if the entry lacks it."""
    matching = _matching(entry, selector)
    if len(matching) > 1:
        raise InvalidInputError(
            f"selector {describe_selector(selector)} matches several candidates; pin one by name"
        )
    chosen = matching[0] if matching else _add(entry, selector, now)
    unpin(entry)
    chosen.pinned = True
    rank(entry, ranked_before=len(entry.candidates))


def unpin(entry: pb.Entry) -> None:
    for candidate in entry.candidates:
        candidate.pinned = False


def is_pinned(entry: pb.Entry) -> bool:
    return any(candidate.pinned for candidate in entry.candidates[:])


def _matching(entry: pb.Entry, selector: pb.Selector) -> list[pb.Candidate]:
    if selector.name:
        return [candidate for candidate in entry.candidates if candidate.name == selector.name]
    same = [c for c in entry.candidates if algorithm_identity(c) == algorithm_identity(selector)]
    # Prefer an unnamed candidate, since it cannot be selected any other way.
    return [candidate for candidate in same if not candidate.name] or same


def _add(entry: pb.Entry, selector: pb.Selector, now: Timestamp) -> pb.Candidate:
    # With its workspace unknown it would fit no limit, and XLA would run it with none.
    if not selector.algorithm.HasField("workspace_size"):
        known = ", ".join(map(describe_candidate, entry.candidates[:8])) or "none"
        raise InvalidInputError(
            f"the entry has no candidate {describe_selector(selector)}. Record it first, or pin an"
            f" algorithm together with its workspace_size. Its best candidates: {known}"
        )
    given = pb.Measurement(algorithm=selector.algorithm)
    normalize_measurement(given)
    sample = pb.Sample(
        source=PIN_SOURCE, workspace=given.workspace, outcome=pb.OUTCOME_OK, recorded_at=now
    )
    return entry.candidates.add(algorithm=given.algorithm, samples=[sample])
