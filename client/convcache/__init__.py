"""Tunes each convolution once for a whole fleet. Start with `connect`."""

from convcache._client import Client, connect
from convcache._core.answer import Answer
from convcache._core.environment import Environment
from convcache._core.measurement import Measurement
from convcache._core.problem import Problem
from convcache._core.sources import Source
from convcache._core.suggestion import Neighbour, Suggestion
from convcache._errors import BadRequestError, Error, ForbiddenError, UnavailableError
from convcache._operations import Explanation
from convcache._snapshot import Snapshot, load
from convcache._stats import Stats

__all__ = [
    "Answer",
    "BadRequestError",
    "Client",
    "Environment",
    "Error",
    "Explanation",
    "ForbiddenError",
    "Measurement",
    "Neighbour",
    "Problem",
    "Snapshot",
    "Source",
    "Stats",
    "Suggestion",
    "UnavailableError",
    "connect",
    "load",
]
