"""Tracks the workspace limits that an entry was tuned under. No limit counts as infinity."""

import math

from convcache.v1 import cache_pb2 as pb

# Only a limit that differs by this factor causes retuning. Limits come from free memory, which
# differs a little between ranks.
_MARGIN = 2

DYNAMIC_ONLY = 2**40
"""The workspace limit that stands for a search in MIOpen's default mode, which leaves solvers out.

It excludes no workspace, and makes the entry want tuning for a job that would try every solver.
"""
DEFAULT_PARAMETERS = 2**42
"""Likewise for a search of every solver that was not exhaustive, and so tuned no parameters."""


def note_tuned_under(entry: pb.Entry, max_workspace: int | None) -> None:
    limits = [_or_infinite(max_workspace)]
    if entry.HasField("tuned_under"):
        limits += map(_or_infinite, tuned_under(entry))
    widest, narrowest = (None if x == math.inf else int(x) for x in (max(limits), min(limits)))
    entry.tuned_under.CopyFrom(pb.TuningLimits(widest=widest, narrowest=narrowest))


def tuned_under(entry: pb.Entry) -> tuple[int | None, int | None]:
    """Returns the widest and the narrowest limit that a tuned entry was tuned under."""
    limits = entry.tuned_under
    return (
        limits.widest if limits.HasField("widest") else None,
        limits.narrowest if limits.HasField("narrowest") else None,
    )


def wants_tuning(entry: pb.Entry, max_workspace: int | None, *, has_answer: bool) -> bool:
    """Returns whether tuning under this limit could find something that the entry lacks."""
    if not entry.HasField("tuned_under"):
        return True
    limit = _or_infinite(max_workspace)
    widest, narrowest = map(_or_infinite, tuned_under(entry))
    return limit > widest * _MARGIN or (not has_answer and limit * _MARGIN < narrowest)


def _or_infinite(limit: int | None) -> float:
    return math.inf if limit is None else limit
