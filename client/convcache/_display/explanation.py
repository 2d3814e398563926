"""Short explanations for the commands and the pages: of answers, differences and events."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from google.protobuf.message import Message

from convcache._core.answer import fits, scratch_size_of, workspace_of
from convcache._core.environment import Environment, environment_from_proto
from convcache._core.fingerprint import ID_DIGITS, fingerprint
from convcache._core.summary import describe_answer, describe_selector
from convcache._core.tuning_limits import DEFAULT_PARAMETERS, DYNAMIC_ONLY, tuned_under
from convcache._core.withholding import failures, holds_everywhere
from convcache._display.units import (
    format_exact_size,
    format_ratio,
    format_seconds,
    format_size,
    plural,
)
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache.v1.service_pb2 import Event, Removal, Wanted

REASONS = {
    Wanted.REASON_MISSED: "missed",
    Wanted.REASON_SECOND_OPINION: "second opinion",
    Wanted.REASON_OTHER_VERSION: "other version",
}


def describe_miss(
    miss: rpc.Miss.ValueType, environment: Environment, entry: pb.Entry, limit: int | None
) -> str:
    """Returns why a look-up of `entry` under the workspace limit found nothing to serve."""
    match miss:
        case rpc.MISS_UNKNOWN_ENVIRONMENT:
            return f"unknown environment: nothing is recorded for {environment}"
        case rpc.MISS_ALL_WITHHELD:
            blocked = sum(c.withheld == pb.WITHHELD_BLOCKED for c in entry.candidates)
            return f"all withheld: {len(entry.candidates) - blocked:,} failing, {blocked:,} blocked"
        case rpc.MISS_NOTHING_FITS if not entry.candidates:
            return "nothing fits: it was tuned, but no algorithm could run"
        case rpc.MISS_NOTHING_FITS:
            sizes = [workspace_of(c) for c in entry.candidates if not c.withheld]
            least = min((size for size in sizes if size is not None), default=None)
            return (
                f"nothing fits in {format_exact_size(limit)}:"
                f" the smallest workspace is {format_exact_size(least)}"
            )
    return f"not tuned in {environment}"


def describe_nearest(problem: pb.Problem, stored: Iterable[pb.Problem]) -> str:
    """Returns a sentence to append to a miss: the fields in which the nearest problem differs."""
    differences = {fingerprint(p): list(_differences(problem, p)) for p in stored if p != problem}
    if not differences:
        return ""
    # Another pass of the same layer is usually there too, and explains nothing.
    key, fields = min(
        differences.items(), key=lambda item: (item[1][0].startswith("kind"), len(item[1]))
    )
    return f". The nearest entry, {key.hex()[:ID_DIGITS]}, differs in {', '.join(fields)}"


def _differences(ours: Message, theirs: Message, prefix: str = "") -> Iterator[str]:
    for field in ours.DESCRIPTOR.fields:
        if field.message_type:
            parts = getattr(ours, field.name), getattr(theirs, field.name)
            yield from _differences(*parts, f"{prefix}{field.name}.")
        elif (here := _value(ours, field)) != (there := _value(theirs, field)):
            yield f"{prefix}{field.name} ({there[:60]} there, {here[:60]} here)"


def _value(message: Message, field: Any) -> str:
    value = getattr(message, field.name)
    if field.has_presence and not message.HasField(field.name):
        return "unset"
    if field.enum_type and value in field.enum_type.values_by_number:
        return str(field.enum_type.values_by_number[value].name)
    return repr(value)


def status_of(candidate: pb.Candidate, served: pb.Candidate | None, limit: int | None) -> str:
    """Returns "served", or the reason why `candidate` is not."""
    if candidate == served:
        return f"served: {describe_pin(candidate)}" if candidate.pinned else "served"
    pin = f"{describe_pin(candidate)}, but " if candidate.pinned else ""
    return pin + _why_not(candidate, served, limit)


def describe_pin(pinned: pb.Candidate | pb.Answer) -> str:
    return _with_reason("pinned", pinned.pin_reason)


def describe_block(block: pb.Selector) -> str:
    """Returns a block's algorithm, where it holds if that is everywhere, and its reason."""
    scope = f" {describe_scope(block)}" if holds_everywhere(block) else ""
    return _with_reason(describe_selector(block) + scope, block.reason)


def describe_scope(block: pb.Selector) -> str:
    library, *narrower = (value for _, value in block.everywhere.ListFields())
    return f"everywhere in {' / '.join([library, *(each or repr(each) for each in narrower)])}"


def _with_reason(text: str, reason: str) -> str:
    return f"{text} ({reason})" if reason else text


def _why_not(candidate: pb.Candidate, served: pb.Candidate | None, limit: int | None) -> str:
    if candidate.withheld == pb.WITHHELD_BLOCKED:
        everywhere = " everywhere" * candidate.blocked_everywhere
        return _with_reason(f"withheld: blocked{everywhere}", candidate.block_reason)
    if candidate.wrong_result_from:
        return f"withheld: {candidate.wrong_result_from} reported a wrong result"
    if candidate.withheld:
        sources = plural(len(candidate.samples), "source")
        return f"withheld: failed for {failures(candidate)} of {sources}"
    if served is None or not fits(candidate, limit):
        return "over the limit" if candidate.HasField("workspace") else "may not fit the limit"
    if served.pinned:
        return "behind the pin"
    if not candidate.seconds:
        return "untimed" if served.seconds else "recorded later"
    if candidate.seconds <= served.seconds:
        return "as fast, but a challenger must win by 3%"
    return f"{candidate.seconds / served.seconds:,.2f}x the time"


def describe_tuning(entry: pb.Entry, library: str) -> str:
    """Returns the workspace limits that an entry was tuned under, and how long that took."""
    if not entry.HasField("tuned_under"):
        was_tuned = any(candidate.seconds for candidate in entry.candidates)
        return "to be tuned again, after a failure" if was_tuned else "never tuned"
    limits = [_describe_limit(limit, library) for limit in tuned_under(entry)]
    took = f", in {format_seconds(entry.tuning_seconds)}" if entry.tuning_seconds else ""
    return f"tuned under {' and '.join(dict.fromkeys(limits))}{took}"


def _describe_limit(limit: int | None, library: str) -> str:
    if (library, limit) == ("miopen", DYNAMIC_ONLY):
        return "MIOpen's default find mode"
    if (library, limit) == ("miopen", DEFAULT_PARAMETERS):
        return "a search of every solver with its default parameters"
    return "no limit" if limit is None else format_size(limit)


class BlockChange(NamedTuple):
    environment: Environment
    algorithm: str
    change: str
    """It is "blocked" if only the side after has the block, and otherwise "unblocked"."""
    reason: str = ""

    def __str__(self) -> str:
        side = "after" if self.change == "blocked" else "before"
        return f"{_with_reason(self.algorithm, self.reason)} is blocked only {side}"


def block_changes(
    environment: Environment, before: Iterable[pb.Selector], after: Iterable[pb.Selector]
) -> Iterator[BlockChange]:
    old, new = ({describe_selector(x): x.reason for x in blocks} for blocks in (before, after))
    for name in sorted(old.keys() ^ new.keys()):
        change = "blocked" if name in new else "unblocked"
        yield BlockChange(environment, name, change, (old | new)[name])


def source_changes(before: Collection[str], after: Collection[str]) -> dict[str, str]:
    """Returns the sources that only one side blocks, each with that side."""
    return {name: "after" if name in after else "before" for name in sorted({*before} ^ {*after})}


def other_changes(row: rpc.Difference) -> list[str]:
    """Returns a few words for each change that a row's winners and times do not show."""
    changes = []
    if row.changed_workspace and not row.changed_winner:
        old, new = (format_exact_size(scratch_size_of(side)) for side in (row.before, row.after))
        changes.append(f"workspace {old} to {new}")
    if row.changed_pin:
        is_served = row.before.pinned or row.after.pinned
        added_or_removed = "pin added" if row.after.pinned else "pin removed"
        changes.append(added_or_removed if is_served else "a withheld pin changed")
    return changes + ["only before"] * row.only_before + ["only after"] * row.only_after


def describe_want(wanted: Wanted) -> str:
    if wanted.reason == Wanted.REASON_SECOND_OPINION:
        return "one source" if wanted.sources == 1 else f"{wanted.sources} sources disagree"
    return REASONS.get(wanted.reason, "")


def describe_deviation(deviation: float | None) -> str:
    return "-" if deviation is None else f"{format_ratio(deviation)}x"


def describe_removal(removal: Removal) -> str:
    return (
        f"{plural(removal.samples, 'sample')} of {plural(removal.entries, 'entry', 'entries')}:"
        f" {plural(removal.changed_answers, 'answer')} changed, and {removal.lost_answers:,} lost"
    )


def describe_caller(event: Event) -> str:
    return f"{event.token} at {event.address}" if event.token else "the server"


def describe_action(event: Event) -> str:
    action = _with_reason(f"{event.action} {event.argument}".strip(), event.reason)
    return action + f" from {event.source}" * bool(event.source)


def describe_subject(event: Event) -> str:
    if event.problem or not event.entries:
        return event.problem
    is_new = event.action in ("import", "record")
    return plural(event.entries, *(f"{'new ' * is_new}{word}" for word in ("entry", "entries")))


def describe_change(event: Event) -> str:
    return f"{_side(event.before)} -> {_side(event.after)}" if event.problem else ""


def describe_place(event: Event) -> str:
    return str(environment_from_proto(event.environment)) if event.HasField("environment") else ""


def _side(answer: pb.Answer) -> str:
    if not answer.HasField("config"):
        return "nothing"
    return (
        f"{describe_answer(answer)} ({format_seconds(answer.seconds)}{', pinned' * answer.pinned})"
    )
