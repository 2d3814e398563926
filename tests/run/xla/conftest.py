"""XLA's real autotuner and cuDNN's real planner. No kernel runs, and the times are made up."""

import shutil

import pytest

from support import cuda, xla_gpu
from support.entries import Stored
from support.processes import build_preloaded


@pytest.fixture(params=xla_gpu.RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    if not all(
        each.exists() for each in (cuda.find_python(), *map(xla_gpu.find_python, xla_gpu.RELEASES))
    ):
        pytest.skip("needs JAX and PyTorch's CUDA libraries, which `make frameworks` installs")
    folder = tmp_path_factory.mktemp("built")
    return xla_gpu.build(folder), build_preloaded(folder, with_cudnn=False)


@pytest.fixture
def stand_in(release):
    python = xla_gpu.find_python(release)
    return lambda *statements: [python, xla_gpu.SOURCES / "job.py", *statements]


@pytest.fixture
def host(built, tmp_path):
    """Returns the variables of a host with its own folder, name and noise."""

    def host(number):
        if not (folder := tmp_path / f"host-{number}").exists():
            folder.mkdir()
            shutil.copy(built[1], folder)
        names = "CONVCACHE_FOLDER", "CONVCACHE_SOURCE", "SPY_SEED"
        return dict(zip(names, map(str, (folder, folder.name, number)), strict=True))

    return host


@pytest.fixture
def variables(variables, built, host):
    return variables | built[0] | host(0) | {"CONVCACHE_PRELOAD": "1"}


@pytest.fixture
def stored(cache):
    return Stored(cache)


@pytest.fixture
def searched(job, cli, host, cache, release, _exports):
    """The engines of `forward()`, best first, after a job has searched for them."""
    if (export := _exports / f"{release}.jsonl").exists():
        cli("import", export)
    else:
        job("forward()", **host(9))
        cli("export", "--output", export)
    return xla_gpu.engines_in(cache)


@pytest.fixture(scope="session")
def _exports(tmp_path_factory):
    return tmp_path_factory.mktemp("searched")
