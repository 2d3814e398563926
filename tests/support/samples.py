"""Small things to test with, and the way to the real ones."""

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


def shared(name):
    """A real file from beside the checkout. Skips the test where it is absent."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}")
    return path
