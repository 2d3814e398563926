"""Withholds the candidates that must not be served: failing ones and blocked ones."""

from collections.abc import Iterable, Sequence

from convcache._core import checks, limits
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._core.spellings import bare_name, number_in, read_selector
from convcache._core.summary import NO_ALGO_ID, describe_candidate
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn


def withhold(entry: pb.Entry, blocks: Sequence[pb.Selector]) -> bool:
    """Sets each candidate's `withheld`, and the block's reason. Returns whether any changed."""
    changed = False
    for candidate in entry.candidates[:]:
        before = candidate.withheld, candidate.blocked_everywhere, candidate.block_reason
        after: tuple[pb.Withheld.ValueType, bool, str] = pb.WITHHELD_UNSPECIFIED, False, ""
        if matching := [block for block in blocks if is_blocked(candidate, block)]:
            reason = next((block.reason for block in matching if block.reason), "")
            after = pb.WITHHELD_BLOCKED, all(map(holds_everywhere, matching)), reason
        else:
            after = (pb.WITHHELD_FAILING, False, "") if is_failing(candidate) else after
            candidate.tuned_since_block = False
        if after != before:
            candidate.withheld, candidate.blocked_everywhere, candidate.block_reason = after
            changed = True
    return changed


def is_failing(candidate: pb.Candidate) -> bool:
    """Returns whether a candidate gave a wrong result, or failed for half of its sources."""
    is_outvoted = 0 < len(candidate.samples) <= 2 * failures(candidate)
    return is_outvoted or bool(candidate.wrong_result_from)


def failures(candidate: pb.Candidate) -> int:
    return [sample.outcome for sample in candidate.samples[:]].count(pb.OUTCOME_FAILED)


def is_blocked(candidate: pb.Candidate, block: pb.Selector) -> bool:
    if block.name:
        return block.name in (candidate.name, bare_name(candidate.name))
    numbered = candidate.algorithm if candidate.HasField("algorithm") else None
    return _is_within(numbered, block.algorithm) or (
        bool(candidate.name) and _is_within(number_in(candidate.name), block.algorithm)
    )


def _is_within(algorithm: dnn.AlgorithmProto | None, blocked: dnn.AlgorithmProto) -> bool:
    if algorithm is None or algorithm.algo_id != blocked.algo_id:
        return False
    return all(algorithm.tuning_knobs.get(k) == value for k, value in blocked.tuning_knobs.items())


def is_spelled(candidate: pb.Candidate, text: str) -> bool:
    """Returns whether a text is a candidate's name, or one by which a block would match it."""
    return describe_candidate(candidate) == text or is_blocked(candidate, read_selector(text))


def holds_everywhere(block: pb.Selector) -> bool:
    return block.HasField("everywhere")


def covering(blocks: Iterable[pb.Selector], environment: Environment) -> list[pb.Selector]:
    """Returns those of the blocks that hold everywhere whose scope includes an environment."""
    return [
        block
        for block in blocks
        if all(getattr(environment, x.name) == value for x, value in block.everywhere.ListFields())
    ]


def has_wrong_result(entry: pb.Entry) -> bool:
    return any(each.wrong_result_from for each in entry.candidates[:])


def wrong_results_in(entry: pb.Entry) -> list[pb.Selector]:
    """Returns what a library must avoid for this problem, though no block says so."""
    return [
        pb.Selector(name=each.name) if each.name else pb.Selector(algorithm=each.algorithm)
        for each in entry.candidates[:]
        if each.wrong_result_from and (each.name or each.HasField("algorithm"))
    ]


def check_selector(selector: pb.Selector) -> None:
    selector.DiscardUnknownFields()
    if not (checks.text("name", selector.name) or selector.HasField("algorithm")):
        raise InvalidInputError("name or algorithm is required")
    checks.at_most("algorithm.tuning_knobs", len(selector.algorithm.tuning_knobs), limits.KNOBS)
    checks.integer("algorithm.workspace_size", selector.algorithm.workspace_size.value)
    checks.text("reason", selector.reason)
    if holds_everywhere(selector):
        checks.required_text("everywhere.library", selector.everywhere.library)
        checks.text("everywhere.device", selector.everywhere.device)
        checks.text("everywhere.version", selector.everywhere.version)


def check_numbered(selector: pb.Selector) -> None:
    """Raises for the `algo_id` that stands in an answer whose candidate has no number."""
    if selector.algorithm.algo_id == NO_ALGO_ID:
        raise InvalidInputError(
            f"algorithm has algo_id {NO_ALGO_ID}, which means that the candidate has no number."
            " Select it by name instead, as in `answer.name`"
        )


def as_block(selector: pb.Selector) -> pb.Selector:
    """Returns a selector in one spelling, without the fields that a block does not match on."""
    check_selector(selector)
    block = read_selector(selector.name) if selector.name else selector
    if block.name:
        block = pb.Selector(name=block.name)
    else:
        number, knobs = block.algorithm.algo_id, block.algorithm.tuning_knobs
        block = pb.Selector(algorithm=dnn.AlgorithmProto(algo_id=number, tuning_knobs=knobs))
    block.reason = selector.reason
    if holds_everywhere(selector):
        block.everywhere.CopyFrom(selector.everywhere)
    return block


def is_same_block(one: pb.Selector, other: pb.Selector) -> bool:
    """Returns whether two selectors block the same, whatever their spellings and reasons."""
    one, other = as_block(one), as_block(other)
    one.reason = other.reason
    return one == other
