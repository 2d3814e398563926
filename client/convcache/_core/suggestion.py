"""The results of `Client.suggest`."""

from dataclasses import dataclass, field
from functools import cached_property

from convcache._core.environment import Environment, environment_from_proto
from convcache._core.problem import Problem
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn


@dataclass(frozen=True)
class Neighbour:
    """A tuned problem similar to the requested one, and how a suggestion performed on it."""

    problem: Problem
    """The tuned problem."""
    distance: float
    """How different the two problems are; 0 for equal shapes. A release may change its scale."""
    seconds: float | None
    """The suggested algorithm's time on this problem, or None if it was not timed."""
    slowdown: float | None
    """`seconds` over the time of the fastest candidate not withheld, or None if untimed."""


@dataclass(frozen=True)
class Suggestion:
    """An algorithm that did well on similar problems. It may not support the requested one."""

    name: str
    """The algorithm's name, or an empty string if it has none."""
    confidence: float
    """Roughly the probability that the algorithm, if it applies, is within 5% of the best."""
    estimated_workspace: int | None
    """Bytes, scaled from the neighbours' workspaces, or None if unknown. It may be too low."""
    environment: Environment
    """The neighbours' environment: the requested one, or another version of its library."""
    _serialized: bytes = field(repr=False)
    _variant: str = field(repr=False)

    @property
    def config(self) -> dnn.AlgorithmConfigProto:
        """The algorithm, without a workspace size: ask the library. Each read is a copy."""
        return pb.Suggestion.FromString(self._serialized).config

    @cached_property
    def neighbours(self) -> tuple[Neighbour, ...]:
        """The tuned problems that the suggestion is based on, nearest first."""
        found = pb.Suggestion.FromString(self._serialized).neighbours
        for each in found:
            each.problem.variant = each.problem.variant or self._variant
        return tuple(
            Neighbour(Problem(n.problem), n.distance, n.seconds or None, n.slowdown or None)
            for n in found
        )


def suggestion_from_proto(message: pb.Suggestion, problem: Problem) -> Suggestion:
    return Suggestion(
        message.name,
        message.confidence,
        message.estimated_workspace if message.HasField("estimated_workspace") else None,
        environment_from_proto(message.environment),
        message.SerializeToString(deterministic=True),
        problem.variant,
    )
