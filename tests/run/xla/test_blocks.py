"""A blocked engine does not run. support/blocks.py has the table of paths."""

import re

import pytest

from convcache import Problem
from support import xla_gpu
from support.blocks import Paths, Subject, paths_of
from support.cuda.calls import number

SUBJECT = Subject("xla", search="forward({})", algorithm_in=lambda said: number(said["ran"][0]))
REPRODUCIBLE = {"XLA_FLAGS": "--xla_gpu_deterministic_ops"}


@pytest.fixture
def server(private_server):
    return private_server


@pytest.fixture
def paths(start, cli, cache, server):
    return Paths(SUBJECT, start, cli, cache, server)


@pytest.mark.parametrize(
    ("path", "release"), [(x, xla_gpu.RELEASES[n % 2]) for n, x in enumerate(paths_of("xla"))]
)
def test_a_block_holds(paths, path):
    blocked, ran = getattr(paths, path)()
    assert ran not in (blocked, None)


def test_a_block_holds_in_a_fused_convolution(paths, job, cli):
    """Fused convolutions have engines of their own, and cuDNN names each kind of graph."""
    layers = "fused({0})", "fused({0}, activation=lambda y: y)"
    blocked = {SUBJECT.algorithm_in(each) for each in job(*(x.format(8) for x in layers)).said}
    for engine in blocked:
        paths.block(engine)
    for each in job(*(x.format(9) for x in layers)).said:
        assert each["timed"]
        assert not blocked & set(map(number, each["timed"] + each["ran"]))


def test_a_block_holds_where_xla_picks_without_tuning(paths):
    assert paths.block(paths.ran(**REPRODUCIBLE)) != paths.ran(**REPRODUCIBLE)
    assert "despite the block" not in paths.done.stderr


@pytest.mark.parametrize("release", xla_gpu.RELEASES[:1])
def test_a_report_that_leaves_no_other_engine_asks_for_a_block(job, cli, cache):
    [engine] = job("forward()", options=["--no-preload"]).said[0]["ran"]
    [entry] = (x for x in cache.entries(*cache.environments()) if x.problem.kind)
    reported = cli("record", Problem(entry.problem).fingerprint.hex(), "--name", engine, "--failed")
    assert "Block that engine too" in reported.stderr


@pytest.mark.parametrize("release", xla_gpu.RELEASES[1:])
def test_a_block_on_another_gpu_leaves_a_reproducible_job_alone(paths, cli):
    engine = paths.ran(**REPRODUCIBLE)
    cli("block", "--everywhere", "--library", "xla", "--name", engine, "--device", "CUDA: 8.0*")
    assert paths.ran(**REPRODUCIBLE) == engine


@pytest.mark.parametrize(
    ("release", "how"),
    [
        (xla_gpu.RELEASES[0], {"XLA_FLAGS": "--xla_gpu_autotune_level=0"}),
        (xla_gpu.RELEASES[1], {"under": ["env", "-u", "LD_PRELOAD"], **REPRODUCIBLE}),
        (xla_gpu.RELEASES[1], {"options": ["--no-preload"]}),
    ],
)
def test_a_job_that_a_block_cannot_hold_is_warned(paths, how):
    blocked = paths.block(paths.ran(**how))
    assert paths.ran(**how, CONVCACHE_NAMESPACE="new") == blocked
    assert re.search(rf"warning: the job (may run|picked) {blocked}\b", paths.done.stderr)
