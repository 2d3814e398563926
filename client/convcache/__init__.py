"""Tune each convolution once for a whole fleet. Start with `connect`."""

from convcache._client import Client, connect
from convcache._core.answer import Answer
from convcache._core.environment import Environment
from convcache._core.measurement import Measurement
from convcache._core.problem import Problem
from convcache._core.suggestion import Neighbour, Suggestion
from convcache._errors import Error
from convcache._snapshot import Snapshot, load
from convcache._stats import Stats

__all__ = [
    "Answer",
    "Client",
    "Environment",
    "Error",
    "Measurement",
    "Neighbour",
    "Problem",
    "Snapshot",
    "Stats",
    "Suggestion",
    "connect",
    "load",
]
