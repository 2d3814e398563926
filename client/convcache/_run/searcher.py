"""The interface of a library that an idle machine can tune with."""

from typing import Protocol

from convcache import Environment, Measurement, Problem
from convcache._core.answer import workspace_of
from convcache.v1 import cache_pb2 as pb

PROBE = Problem.convolution((1, 8, 8, 8), (8, 8, 3, 3))
"""A search for this tells which environment the machine is."""


class Searcher(Protocol):
    environment: Environment

    def search(self, problem: Problem) -> list[Measurement]:
        """Times the problem's candidates, whatever the cache serves. Raises `CannotTuneError`."""


def as_measurement(run: pb.Measurement) -> Measurement:
    return Measurement(
        run.algorithm if run.HasField("algorithm") else None,
        name=run.name,
        native=run.native,
        seconds=run.seconds or None,
        workspace=workspace_of(run),
        failed=run.outcome == pb.OUTCOME_FAILED,
    )


def last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2][:300]
