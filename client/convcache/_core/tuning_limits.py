"""The workspace limits that an entry was tuned under. Here, no limit is an infinite one."""

import math

from convcache.v1 import cache_pb2 as pb

# Limits come from free memory, which differs a little between ranks. That is no cause to retune.
_MARGIN = 2


def note_tuned_under(entry: pb.Entry, max_workspace: int | None) -> None:
    limits = [_or_infinite(max_workspace)]
    if entry.HasField("tuned_under"):
        limits += map(_or_infinite, tuned_under(entry))
    widest, narrowest = (None if x == math.inf else int(x) for x in (max(limits), min(limits)))
    entry.tuned_under.CopyFrom(pb.TuningLimits(widest=widest, narrowest=narrowest))


def tuned_under(entry: pb.Entry) -> tuple[int | None, int | None]:
    """The widest and the narrowest limit of an entry that has been tuned."""
    limits = entry.tuned_under
    return (
        limits.widest if limits.HasField("widest") else None,
        limits.narrowest if limits.HasField("narrowest") else None,
    )


def wants_tuning(entry: pb.Entry, max_workspace: int | None, *, has_answer: bool) -> bool:
    if not entry.HasField("tuned_under"):
        return True
    limit = _or_infinite(max_workspace)
    widest, narrowest = map(_or_infinite, tuned_under(entry))
    return limit > widest * _MARGIN or (not has_answer and limit * _MARGIN < narrowest)


def _or_infinite(limit: int | None) -> float:
    return math.inf if limit is None else limit
