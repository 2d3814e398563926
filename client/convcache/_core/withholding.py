"""Withholds the candidates that must not be served: failing ones and blocked ones."""

from collections.abc import Sequence

from convcache._core import checks, limits
from convcache._core.checks import InvalidInputError
from convcache._core.summary import NO_ALGO_ID
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn


def withhold(entry: pb.Entry, blocks: Sequence[pb.Selector]) -> bool:
    """Sets each candidate's `withheld`, and returns whether any changed."""
    changed = False
    for candidate in entry.candidates[:]:
        if blocks and any(is_blocked(candidate, block) for block in blocks):
            reason = pb.WITHHELD_BLOCKED
        elif is_failing(candidate):
            reason = pb.WITHHELD_FAILING
        else:
            reason = pb.WITHHELD_UNSPECIFIED
        if candidate.withheld != reason:
            candidate.withheld, changed = reason, True
        if reason != pb.WITHHELD_BLOCKED:
            candidate.tuned_since_block = False
    return changed


def is_failing(candidate: pb.Candidate) -> bool:
    """Returns whether at least half of a candidate's sources report a failure."""
    return 0 < len(candidate.samples) <= 2 * failures(candidate)


def failures(candidate: pb.Candidate) -> int:
    return [sample.outcome for sample in candidate.samples[:]].count(pb.OUTCOME_FAILED)


def is_blocked(candidate: pb.Candidate, block: pb.Selector) -> bool:
    if block.name:
        return candidate.name == block.name
    knobs = candidate.algorithm.tuning_knobs
    return (
        candidate.HasField("algorithm")
        and candidate.algorithm.algo_id == block.algorithm.algo_id
        and all(knobs.get(knob) == value for knob, value in block.algorithm.tuning_knobs.items())
    )


def check_selector(selector: pb.Selector) -> None:
    selector.DiscardUnknownFields()
    if not (checks.text("name", selector.name) or selector.HasField("algorithm")):
        raise InvalidInputError("name or algorithm is required")
    checks.at_most("algorithm.tuning_knobs", len(selector.algorithm.tuning_knobs), limits.KNOBS)
    checks.integer("algorithm.workspace_size", selector.algorithm.workspace_size.value)


def check_numbered(selector: pb.Selector) -> None:
    """Raises for the `algo_id` that stands in an answer whose candidate has no number."""
    if selector.algorithm.algo_id == NO_ALGO_ID:
        raise InvalidInputError(
            f"algorithm has algo_id {NO_ALGO_ID}, which means that the candidate has no number."
            " Select it by name instead, as in `answer.name`"
        )


def as_block(selector: pb.Selector) -> pb.Selector:
    """Strips a selector to the fields that a block matches on, so equal blocks compare equal."""
    check_selector(selector)
    if selector.name:
        return pb.Selector(name=selector.name)
    given = selector.algorithm
    algorithm = dnn.AlgorithmProto(algo_id=given.algo_id, tuning_knobs=given.tuning_knobs)
    return pb.Selector(algorithm=algorithm)
