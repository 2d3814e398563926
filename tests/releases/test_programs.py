"""Programs and pickles of each release keep working. Never change a saved file: add one."""

import gzip
import json
import pickle

import pytest

import convcache
from convcache._formats.pasted import problems_in
from releases import programs
from support.miopen import KEY

RELEASES = sorted(path.stem for path in programs.FOLDER.glob("*.pickle"))

pytestmark = pytest.mark.parametrize("release", RELEASES)


def interface(release):
    return json.loads(gzip.decompress((programs.FOLDER / f"{release}.json.gz").read_bytes()))


def unpickle(release, name):
    return pickle.loads(pickle.loads((programs.FOLDER / f"{release}.pickle").read_bytes())[name])


@pytest.mark.parametrize("module", programs.MODULES)
def test_its_functions_take_the_same_arguments(release, module):
    pytest.importorskip(module)
    today = programs.signatures(module)
    for name, released in interface(release)[module].items():
        if name == "Client":
            continue  # Its arguments are private, and only `connect` can make one.
        positional = [each for each in released if each[1] != "KEYWORD_ONLY"]
        assert today[name][: len(positional)] == positional, name
        assert all(each in today[name] for each in released), name
        assert all(each in released or each[2] is not None for each in today[name]), name


def test_its_commands_take_the_same_flags(release):
    today = {x for name, c in programs.COMMANDS.items() for x in programs.flags(name, c)}
    assert set(interface(release)["commands"]) <= today


def test_its_values_unpickle(release, cache):
    assert unpickle(release, "values") == programs.values(cache)


def test_its_errors_unpickle(release):
    kinds = (
        ValueError,
        convcache.BadRequestError,
        convcache.ForbiddenError,
        convcache.UnavailableError,
    )
    assert list(map(isinstance, unpickle(release, "errors"), kinds)) == [True] * 4


def test_its_client_and_snapshot_unpickle(release):
    with unpickle(release, "client") as cache:
        assert (cache.address, cache.namespace) == ("cache.invalid:1", "saved")
    miopen = convcache.Environment("gfx90a68", "miopen", "3_2_0_abc")
    assert unpickle(release, "snapshot").lookup(miopen, *problems_in(KEY)).name == "GemmFwdRest"


def test_its_pytorch_report_unpickles(release):
    pytest.importorskip("torch")
    report = unpickle(release, "report")
    assert [row.status for row in report.layers] == ["tuned"]
    assert report.layers[0].algorithm in str(report)
