"""The result of `Client.explain`."""

from dataclasses import dataclass, field

from convcache._core.answer import Answer, answer_in
from convcache._core.environment import Environment
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc


@dataclass(frozen=True)
class Explanation:
    """What the server serves for one problem, or why it serves nothing."""

    answer: Answer | None
    """The served candidate, or None on a miss."""
    miss: str | None
    """None on a hit. Else "unknown_environment", "not_tuned", "nothing_fits" or "all_withheld"."""
    reason: str | None
    """The cause of a miss, for people to read. Its wording may change between releases."""
    wants_tuning: bool
    """Whether `get_or_tune` would tune the problem under this workspace limit."""
    entry: pb.Entry | None = field(repr=False, hash=False)
    """The stored `cache_pb2.Entry`, with every candidate and sample, or None if there is none."""


def explain(
    result: rpc.LookupResult,
    entry: pb.Entry | None,
    env: Environment,
    limit: int | None,
    problem: pb.Problem,
    alike: list[pb.Problem],
) -> Explanation:
    """Builds the explanation of a look-up's result. `alike` has stored problems of its shapes."""
    # Imported here, since every job imports this module and few format a miss.
    from convcache._display.explanation import describe_miss, describe_nearest

    if answer := answer_in(result):
        return Explanation(answer, None, None, result.wants_tuning, entry)
    miss = rpc.Miss.Name(result.miss).removeprefix("MISS_").lower()
    reason = describe_miss(result.miss, env, entry or pb.Entry(), limit) + describe_nearest(
        problem, alike
    )
    return Explanation(None, miss, reason, result.wants_tuning, entry)
