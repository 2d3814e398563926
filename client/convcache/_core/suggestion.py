"""A guess for a problem that nobody has tuned, as the SDK gives it."""

from dataclasses import dataclass, field
from functools import cached_property

from convcache._core.environment import Environment, environment_from_proto
from convcache._core.problem import Problem
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn


@dataclass(frozen=True)
class Neighbour:
    """A tuned problem that is like the one asked about, and how the suggestion did on it."""

    problem: Problem
    distance: float
    """0 for the same shapes. Only for comparing: a release may change its scale."""
    seconds: float | None
    """None if it was not timed."""
    slowdown: float | None
    """Its time over that of the fastest there that is not withheld. None if it was not timed."""


@dataclass(frozen=True)
class Suggestion:
    """A candidate that did well on similar problems. Nothing says that it applies to this one."""

    name: str
    """Empty if it has none."""
    confidence: float
    """From 0 to 1: roughly the chance that, if it applies, it is within 5% of the best."""
    estimated_workspace: int | None
    """Bytes, scaled from the neighbours'. It may be too low. None if theirs are unknown."""
    environment: Environment
    """The neighbours': the one that was asked about, or another version of its library."""
    _serialized: bytes = field(repr=False)
    _variant: str = field(repr=False)

    @property
    def config(self) -> dnn.AlgorithmConfigProto:
        """The algorithm, with no size: ask the library for that. Each read is a new copy."""
        return pb.Suggestion.FromString(self._serialized).config

    @cached_property
    def neighbours(self) -> tuple[Neighbour, ...]:
        """Nearest first."""
        found = pb.Suggestion.FromString(self._serialized).neighbours
        for each in found:
            each.problem.variant = self._variant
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
