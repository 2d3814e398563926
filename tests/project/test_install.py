"""Installs as users do, into clean environments outside the checkout."""

import os
import shutil
import stat
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.docs import code_blocks, run_sdk_example
from support.miopen import KEY, WINNER, write_database
from support.processes import Server, run
from support.samples import ROOT

pytestmark = pytest.mark.slow


def pip(programs):
    """Returns our own pip, aimed at an environment. Installing another pip is slow."""
    return sys.executable, "-m", "pip", "--python", programs / "python"


def install(folder, *requirements, cwd=None):
    programs = folder / "venv" / "bin"
    run(sys.executable, "-m", "venv", "--without-pip", programs.parent, check=True)
    done = run(*pip(programs), "install", "--no-compile", *requirements, cwd=cwd or folder)
    assert done.returncode == 0, done.stderr
    return programs


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT, check=True)
    return next(folder.glob("*.whl"))


def import_and_look_up(programs, server, folder):
    convcache = [programs / "convcache", "--server", server.address, "--namespace", folder.name]
    run(*convcache, "import", write_database(folder), cwd=folder, check=True)
    run(*convcache, "export", "--output", "all.jsonl", cwd=folder, check=True)
    run(*convcache, "import", "all.jsonl", cwd=folder, check=True)
    for command in (["lookup", KEY], ["show", KEY], ["list"]):
        assert WINNER in run(*convcache, *command, cwd=folder, check=True).stdout


def test_the_readme_installs_as_written_and_that_serves(tmp_path, sqlite_url):
    command = code_blocks("README.md", "Quick start")[0][1].splitlines()[0]
    assert command == "pip install '.[server]'"
    programs = install(tmp_path, ".[server]", cwd=ROOT)
    (tmp_path / "readme").mkdir()
    assert "28 26214400" in run_sdk_example(programs, tmp_path / "readme")

    # The same dependencies then serve the package as a git URL installs it. Older pips refuse a
    # file URL with no host.
    repository = ROOT.as_uri().replace("file://", "git+file://localhost")
    again = "--force-reinstall", "--no-deps", "--no-compile", f"convcache[server] @ {repository}"
    run(*pip(programs), "install", *again, check=True)
    with Server(sqlite_url, command=[programs / "convcache-server"]) as server:
        import_and_look_up(programs, server, tmp_path)
        assert WINNER in server.get("/environments/1")[1]
        assert server.get("/static/style.css")[0] == 200
    assert list(programs.parent.glob("lib/*/site-packages/convcache/py.typed"))
    without_driver = run(programs / "convcache-server", "migrate", "--database", "postgresql:///x")
    assert "the extra 'postgres'" in without_driver.stderr


TRAIN = """
import torch
torch.set_num_threads(1)  # With more, the tuner stores nothing while other tests use the cores.
layer = torch.nn.Conv2d(8, 8, 15, padding=7, groups=8)
for _ in range(3):
    layer(torch.randn(2, 8, 24, 24)).sum().backward()
"""
# A new network has no interface but a loopback that is down.
NO_NETWORK = "unshare", "--net"
# As `docker run --read-only --user 12345`, under which only /dev/shm is writable. The user may
# read any file, since Python may lie in root's home.
READ_ONLY = """
for each in / $(findmnt -no TARGET -T /tmp); do mount -o remount,bind,ro $each; done
mount -t tmpfs -o noexec tmpfs /dev/shm
reads=+dac_read_search
exec setpriv --reuid 12345 --regid 12345 --clear-groups --inh-caps $reads --ambient-caps $reads "$@"
"""


def test_with_no_network_a_job_runs_cold_then_warm_and_so_does_a_read_only_image(wheel):
    if not (torch := find_spec("torch")) or run(*NO_NETWORK, "true").returncode:
        pytest.skip("needs PyTorch, and root to make a network")
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        programs = install(folder, f"{wheel}[server]")
        [packages] = programs.parent.glob("lib/*/site-packages")
        (packages / "with_torch.pth").write_text(str(Path(torch.origin).parents[1]))
        (folder / "train.py").write_text(TRAIN)
        variables = {"PATH": f"{programs}:{os.environ['PATH']}", "HOME": str(folder / "home")}

        def convcache(*arguments, under=()):
            return run(*NO_NETWORK, *under, "convcache", *arguments, env=variables, cwd=folder)

        job = "--tune-torch", "--tune-budget", 1, "--", "python", "train.py"
        cold, warm = (convcache("run", *job) for _ in range(2))
        assert "PyTorch: 0 hits, 2 searches" in cold.stderr
        assert warm.stderr.startswith("convcache: PyTorch: 2 hits, 0 searches.")

        assert convcache("export", "--output", "tuned.jsonl.gz").returncode == 0
        assert convcache("build-preload").returncode == 0
        for path in (folder / "tuned.jsonl.gz", *packages.glob("convcache/**/*.so")):
            assert path.stat().st_mode & stat.S_IROTH
        image = "--mount", "sh", "-ec", READ_ONLY, "sh"
        offline = "run", "--snapshot", "tuned.jsonl.gz", "--require-hits", *job
        variables["TORCHINDUCTOR_CACHE_DIR"] = "/dev/shm"
        served = convcache(*offline, under=image)
        assert (served.returncode, served.stderr) == (0, warm.stderr)
        (folder / "train.py").write_text(TRAIN.replace("24", "25"))
        assert convcache(*offline, under=image).returncode == 90


def test_the_client_runs_on_the_oldest_versions_that_it_allows(wheel, server, tmp_path):
    declared = next(x for x in (ROOT / "pyproject.toml").read_text().splitlines() if "click>=" in x)
    floors = [floor.replace(">=", "==") for floor in declared.split('"')[1::2]]
    programs = install(tmp_path, wheel, *floors)
    assert "protobuf==4.25.1" in run(*pip(programs), "freeze").stdout
    import_and_look_up(programs, server, tmp_path)

    if shutil.which("cc"):  # The wheel holds the library's source.
        assert run(programs / "convcache", "build-preload").stdout.count("libconvcache-") == 2

    refusal = run(programs / "convcache-server", "serve")
    assert refusal.returncode == 1
    assert refusal.stderr.startswith("Error: convcache-server needs the extra 'server'")
