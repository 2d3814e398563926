"""The engines that cuDNN offers for one graph, and what PyTorch has done with each."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from convcache._core.summary import NO_ALGO_ID, describe_algorithm
from convcache._core.withholding import is_blocked
from convcache._run.preload.channel import Event
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn


class Engine(NamedTuple):
    """One of cuDNN's engines, with its knobs in order."""

    number: int
    knobs: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, algorithm: dnn.AlgorithmProto) -> "Engine":
        return cls(algorithm.algo_id, tuple(sorted(algorithm.tuning_knobs.items())))

    @property
    def algorithm(self) -> dnn.AlgorithmProto:
        return dnn.AlgorithmProto(algo_id=self.number, tuning_knobs=dict(self.knobs))

    def is_blocked(self, blocks: Iterable[pb.Selector]) -> bool:
        return any(is_blocked(pb.Candidate(algorithm=self.algorithm), block) for block in blocks)

    def __str__(self) -> str:
        return describe_algorithm(self.algorithm)


def ranked_engines(candidates: Iterable[pb.Candidate]) -> dict[Engine, pb.Candidate]:
    """Returns those of an entry's engines that it may serve, in the order in which it would."""
    ranked: dict[Engine, pb.Candidate] = {}
    for each in sorted(candidates, key=lambda candidate: not candidate.pinned):
        if (
            not each.withheld
            and each.HasField("algorithm")
            and each.algorithm.algo_id != NO_ALGO_ID
        ):
            ranked.setdefault(Engine.of(each.algorithm), each)
    return ranked


@dataclass(eq=False, slots=True)
class Slot:
    """One place in a list of engines. A status is cuDNN's: 0 for success, None before a try."""

    index: int
    engine: Engine
    notes: frozenset[int]
    workspace: int
    """Until the plan is built, cuDNN's estimate, or -1."""
    is_blocked: bool
    build_status: int | None = None
    run_status: int | None = None
    seconds: float = 0

    @classmethod
    def of(cls, index: int, config: Event, blocks: Iterable[pb.Selector]) -> "Slot":
        knobs = config["knobs"]
        engine = Engine(config["engine"], tuple(sorted(zip(knobs[::2], knobs[1::2], strict=True))))
        is_blocked = bool(blocks) and engine.is_blocked(blocks)
        return cls(index, engine, frozenset(config["notes"]), config["workspace"], is_blocked)

    def measurement(self) -> pb.Measurement:
        algorithm = self.engine.algorithm
        return pb.Measurement(algorithm=algorithm, seconds=self.seconds, workspace=self.workspace)
