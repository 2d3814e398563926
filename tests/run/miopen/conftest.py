"""The real MIOpen. No kernel runs, and the kernels' times are made up."""

import shutil
from pathlib import Path

import pytest

from support import hip
from support.entries import Stored
from support.processes import build_preloaded


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    if not hip.find_library():
        pytest.skip("needs MIOpen, which `make frameworks` downloads from Debian sid")
    folder = tmp_path_factory.mktemp("built")
    return hip.build(folder), build_preloaded(folder, with_cudnn=False)


@pytest.fixture
def stand_in(built):
    return lambda *statements: [*built[0], *statements]


@pytest.fixture
def host(built, tmp_path):
    """Returns the variables of a host with its own folder, name and noise."""

    def host(number):
        (folder := tmp_path / f"host-{number}").mkdir(exist_ok=True)
        if not Path(folder, built[1].name).exists():
            shutil.copy(built[1], folder)
        names = "CONVCACHE_FOLDER", "TMPDIR", "CONVCACHE_SOURCE", "STAND_IN_SEED"
        return dict(zip(names, map(str, (folder, folder, folder.name, number)), strict=True))

    return host


@pytest.fixture
def variables(variables, host):
    return variables | host(0) | {"CONVCACHE_PRELOAD": "1", "MIOPEN_LOG_LEVEL": "3"}


@pytest.fixture
def stored(cache):
    return Stored(cache)
