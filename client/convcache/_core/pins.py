"""Pins: an operator's choice of the candidate that an entry serves."""

from google.protobuf.timestamp_pb2 import Timestamp

from convcache._core.checks import InvalidInputError
from convcache._core.measurement import algorithm_identity, normalize_measurement
from convcache._core.ranking import rank
from convcache._core.spellings import read_selector
from convcache._core.summary import describe_candidate, describe_selector
from convcache._core.withholding import check_numbered, is_blocked
from convcache.v1 import cache_pb2 as pb

# A candidate that a pin adds gets one sample from this source, which holds its workspace.
PIN_SOURCE = "pin"


def pin(entry: pb.Entry, selector: pb.Selector, now: Timestamp) -> None:
    """Pins the one candidate that matches `selector`, adding it if the entry lacks it."""
    found = matching(entry, selector)
    if len(found) > 1:
        names = ", ".join(map(describe_candidate, found[:8]))
        raise InvalidInputError(
            f"selector {describe_selector(selector)} matches several candidates; pin one of {names}"
        )
    chosen = found[0] if found else _add(entry, selector, now)
    chosen.pin_reason = selector.reason or chosen.pin_reason
    _move_pin(entry, chosen)


def unpin(entry: pb.Entry) -> None:
    """Removes the pin, and the candidate too if nobody has recorded it since the pin added it."""
    _move_pin(entry, None)


def is_only_pinned(candidate: pb.Candidate) -> bool:
    """Returns whether a pin added the candidate, and no source has recorded it."""
    return len(candidate.samples) == 1 and is_from_pin(candidate.samples[0])


def is_pinned(entry: pb.Entry) -> bool:
    return any(candidate.pinned for candidate in entry.candidates[:])


def _move_pin(entry: pb.Entry, chosen: pb.Candidate | None) -> None:
    kept = [c for c in entry.candidates if c == chosen or not is_only_pinned(c)]
    for candidate, is_chosen in [(c, c == chosen) for c in kept]:
        candidate.pinned = is_chosen
        if not is_chosen:
            candidate.pin_reason = ""
            for sample in list(filter(is_from_pin, candidate.samples)):
                candidate.samples.remove(sample)
    del entry.candidates[:]
    entry.candidates.extend(kept)
    rank(entry, ranked_before=len(kept))


def is_from_pin(sample: pb.Sample) -> bool:
    return sample.source == PIN_SOURCE and sample.outcome == pb.OUTCOME_OK and not sample.seconds


def matching(entry: pb.Entry, selector: pb.Selector) -> list[pb.Candidate]:
    """Returns the candidates that a selector names exactly, or else those that it would block."""
    if selector.name:
        if named := [each for each in entry.candidates if each.name == selector.name]:
            return named
        selector = read_selector(selector.name)
    same = [c for c in entry.candidates if algorithm_identity(c) == algorithm_identity(selector)]
    if not selector.name and (same or selector.algorithm.HasField("workspace_size")):
        # Prefer an unnamed candidate, since it cannot be selected any other way.
        return [candidate for candidate in same if not candidate.name] or same
    alike = [each for each in entry.candidates if is_blocked(each, selector)]
    return [
        each for each in alike if describe_candidate(each) == describe_selector(selector)
    ] or alike


def _add(entry: pb.Entry, selector: pb.Selector, now: Timestamp) -> pb.Candidate:
    check_numbered(selector)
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
