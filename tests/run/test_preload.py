"""Building the preloaded library, and its effect on programs that use no GPU."""

import shutil
import sys
from pathlib import Path

import pytest

import convcache
from support.processes import build_preloaded, run

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

PRINT_PRELOADED = "say(*os.environ.get('LD_PRELOAD', '').split())"


@pytest.fixture
def variables(variables):
    return variables | {"CONVCACHE_PRELOAD": "1"}


def test_it_is_built_once_and_goes_in_front_of_the_users_own(job, tmp_path):
    [[library, own]] = job(PRINT_PRELOADED, LD_PRELOAD="libm.so.6").said
    assert (Path(library).parent, own) == (tmp_path / "host", "libm.so.6")
    assert job(PRINT_PRELOADED, CC="false").said == [[library]]


@pytest.mark.parametrize("with_cudnn", [False, True])
def test_it_compiles_with_no_warning(tmp_path, monkeypatch, with_cudnn):
    monkeypatch.setenv("CC", "cc -Wall -Wextra -Werror")
    assert build_preloaded(tmp_path, with_cudnn=with_cudnn).exists()


def test_under_another_run_a_job_gets_one_copy(job, tmp_path):
    inner = [sys.executable, "-m", "convcache", "run", "--folder", str(tmp_path / "inner"), "--"]
    [[library]] = job(PRINT_PRELOADED, under=inner).said
    assert Path(library).parent == tmp_path / "inner"


def test_ranks_can_build_it_at_the_same_time(start):
    ranks = [start(PRINT_PRELOADED) for _ in range(3)]
    [[library]] = {tuple(*rank.finish().said) for rank in ranks}
    assert Path(library).exists()


def test_other_programs_do_not_notice_it(job):
    done = job(command=["sh", "-c", "echo '[1]' | cat | sort; (exit 3)"], status=3)
    assert (done.said, done.only_summary) == ([[1]], "no library was seen to use the cache")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"CC": "no-such-compiler"}, "there is no C compiler (no-such-compiler)"),
        ({"CC": "cc --no-such-option"}, "cc failed: "),
        ({"CC": "cc -Dgetpid=no_such_function -U_GNU_SOURCE"}, "undefined symbol"),
        ({"CONVCACHE_FOLDER": "my folder"}, "give another --folder"),
    ],
)
def test_without_it_the_job_runs_on_files_alone(job, settings, cause):
    done = job(PRINT_PRELOADED, "find(1)", **settings)
    assert done.said == [[], ["tuned", "ConvFresh"]]
    [warning, summary] = done.stderr.splitlines()
    assert cause in warning
    assert summary.endswith("Stored 1 result.")


def test_one_built_with_the_image_needs_no_compiler(variables, tmp_path):
    package = shutil.copytree(Path(convcache.__file__).parent, tmp_path / "image/convcache")
    inside = {"env": variables | {"PYTHONPATH": str(package.parent)}, "cwd": tmp_path}
    built = run(sys.executable, "-m", "convcache", "build-preload", **inside).stdout.split()[0]
    assert Path(built).is_relative_to(package)

    inside["env"]["CC"] = "no-such-compiler"
    done = run(sys.executable, "-m", "convcache", "run", "--", "printenv", "LD_PRELOAD", **inside)
    assert done.stdout.strip() == built
