"""Sample problems and measurements, and access to real files."""

import time
from pathlib import Path

import pytest

from convcache import Environment, Measurement, Problem
from convcache.v1.dnn_pb2 import AlgorithmProto

ROOT = Path(__file__).resolve().parents[2]

ENV = Environment("NVIDIA H100 80GB HBM3", "cudnn", "9.23.0")


def conv(batch=32, **options):
    return Problem.convolution((batch, 64, 56, 56), (64, 64, 3, 3), padding=1, **options)


def timed(algo_id, seconds, workspace=0):
    return Measurement(AlgorithmProto(algo_id=algo_id), seconds=seconds, workspace=workspace)


def failed(number):
    return Measurement(AlgorithmProto(algo_id=number), failed=True)


def algo_id(answer):
    return answer and answer.config.algorithm.algo_id


def shared(name):
    """Returns the path of a real file beside the checkout, or skips the test if it is absent."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}")
    return path


class Tuner:
    """A `tune` that notes its calls."""

    def __init__(self, *results):
        self.results = results or [timed(1, 1.0), timed(2, 2.0)]
        self.calls = []

    def __call__(self, problem):
        self.calls.append(problem)
        return self.results


def eventually(condition):
    """Waits until the condition returns something true, and returns that."""
    give_up = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < give_up
        time.sleep(0.05)
    return result
