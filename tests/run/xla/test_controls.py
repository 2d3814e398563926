"""A blocked engine does not run, and a pinned one does."""

import pytest

from support import xla_gpu

SHAPES = "--input", "8x16x28x30", "--filter", "32x16x3x3", "--padding", 1, "--layout", "NHWC"


def number(engine):
    return engine.partition("{")[0]


@pytest.fixture
def compilation_cache(variables, tmp_path):
    variables["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path / "programs")
    variables["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


def test_a_block_and_a_pin_hold_even_against_jaxs_compilation_cache(
    searched, compilation_cache, job, cli
):
    first, cached = (job("forward()") for _ in range(2))
    assert first.said == cached.said == [{"timed": [], "ran": searched[:1]}]
    assert "2 hits" in first.summary
    assert "XLA" not in cached.summary

    cli("block", "--algo-id", blocked := number(searched[0]))
    tuned, new = job("forward()", "forward(9)").said
    assert tuned == {"timed": [], "ran": [next(x for x in searched if number(x) != blocked)]}
    assert new["timed"]
    assert blocked not in map(number, new["timed"] + new["ran"])

    pinned = next(x for x in reversed(searched) if number(x) != blocked)
    cli("pin", *SHAPES, "--name", pinned)
    assert job("forward()").said == [{"timed": [], "ran": [pinned]}]


@pytest.mark.parametrize("release", xla_gpu.RELEASES[:1])
def test_an_upgrade_of_jax_keeps_the_convolutions_and_their_blocks(searched, job, cli):
    cli("block", "--algo-id", blocked := number(searched[0]))
    newer = [xla_gpu.find_python(xla_gpu.RELEASES[1]), xla_gpu.SOURCES / "job.py"]
    kept, new = job(command=[*newer, "forward()", "forward(9)"]).said
    assert kept["ran"] == [next(each for each in searched if number(each) != blocked)]
    assert not any(name[:1].isdigit() for name in kept["timed"])
    assert blocked not in map(number, new["timed"])
