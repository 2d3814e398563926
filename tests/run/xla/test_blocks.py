"""A blocked engine does not run. support/blocks.py has the table of paths."""

import pytest

from support import xla_gpu
from support.blocks import Paths, Subject, paths_of
from support.cuda.calls import number

SUBJECT = Subject("xla", search="forward({})", algorithm_in=lambda said: number(said["ran"][0]))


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
