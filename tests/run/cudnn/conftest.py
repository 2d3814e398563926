"""The real PyTorch and cuDNN. Times are made up, and without a GPU no kernel runs."""

import shutil
from pathlib import Path

import pytest

from support import cuda
from support.entries import Stored
from support.processes import build_preloaded


@pytest.fixture(scope="session")
def python():
    if not (found := cuda.find_python()).exists():
        pytest.skip("needs PyTorch's CUDA build, which `make frameworks` installs")
    return found


@pytest.fixture(scope="session")
def built(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    build_preloaded(folder, with_cudnn=True)
    build_preloaded(folder, with_cudnn=False)
    cuda.build_spy(python, folder)
    cuda.build_stand_in(python, folder)
    return folder


@pytest.fixture
def on_stand_in(built):
    """The variables of a job that runs on the stand-in even where there is a GPU."""
    return {"LD_PRELOAD": f"{built / 'spy.so'} {built / 'stand_in.so'}"}


@pytest.fixture
def variables(variables, built, on_stand_in):
    Path(variables["CONVCACHE_FOLDER"]).mkdir()
    for library in built.glob("libconvcache*"):
        shutil.copy(library, variables["CONVCACHE_FOLDER"])
    preloaded = {"LD_PRELOAD": str(built / "spy.so")} if cuda.HAS_GPU else on_stand_in
    return (
        variables
        | preloaded
        | {"CONVCACHE_PRELOAD": "1", "CONVCACHE_CUDNN": "1", "SPY_SEED": "1", "SPY_NO_COMPILE": "1"}
    )


@pytest.fixture
def stand_in(python):
    return lambda *statements: [python, cuda.SOURCES / "job.py", *statements]


@pytest.fixture
def stored(cache):
    return Stored(cache)


@pytest.fixture
def searched(job, stored, cli, _first_search):
    """The engines of `forward()`, fastest first, after a job has searched for them."""
    if _first_search.exists():
        cli("import", _first_search)
    else:
        job("forward()", CONVCACHE_SOURCE="first-host")
        cli("export", "--output", _first_search)
    return stored.engines()


@pytest.fixture(scope="session")
def _first_search(tmp_path_factory):
    return tmp_path_factory.mktemp("searched") / "export.jsonl"
