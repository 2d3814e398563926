"""Describes what differs between two sides of a comparison, beyond winners and times."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from convcache._core.answer import scratch_size_of
from convcache._core.environment import Environment
from convcache._core.summary import describe_selector
from convcache._display.units import format_exact_size
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc


class BlockChange(NamedTuple):
    environment: Environment
    algorithm: str
    change: str
    """Either "blocked" or "unblocked"."""


def block_changes(
    environment: Environment, before: Iterable[pb.Selector], after: Iterable[pb.Selector]
) -> Iterator[BlockChange]:
    old, new = ({*map(describe_selector, blocks)} for blocks in (before, after))
    for name in sorted(old ^ new):
        yield BlockChange(environment, name, "blocked" if name in new else "unblocked")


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
