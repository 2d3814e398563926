"""With no server, `run` and the commands share a cache that is this user's, on this host."""

import fcntl
import json
import os
import re
import shutil
import signal
import socket
import stat
import subprocess
import sys
import urllib.error
import urllib.request

import pytest

import convcache
from convcache._local.folders import DataFolder
from support.local import patched_convcache, until
from support.processes import CONVCACHE, Server, run
from support.samples import ENV, conv, timed

WITHOUT_EXTRA = patched_convcache("c._core.local_cache.SERVER_MODULES += ('not_installed',)")
USES_THE_SDK = """
import convcache, json
from support.samples import ENV, conv, timed
with convcache.connect(strict=True) as cache:
    cache.get_or_tune(ENV, conv(), lambda _: [timed(7, 1.5, 9)])
    print(json.dumps(cache.stats.tuned))
"""


@pytest.fixture(autouse=True)
def local(local_cache):
    return local_cache


@pytest.fixture
def in_this_process(monkeypatch, variables):
    monkeypatch.setenv("HOME", variables["HOME"])
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)


def test_the_second_run_hits_and_the_commands_see_the_same_cache(job, local, tmp_path):
    assert job("compile(1)", "find(1)").said == [["tuned", 5], ["tuned", "ConvFresh"]]
    local.stop()
    shutil.rmtree(tmp_path / "host")  # As after a reboot.
    assert job("compile(1, 9)", "find(1, 'Other')").said == [["hit", 5], ["hit", "ConvFresh"]]

    assert "ConvFresh" in local.command("list", "--library", "miopen")
    local.command("block", "--library", "miopen", "--name", "ConvFresh")
    [entry] = json.loads(local.command("list", "--library", "xla", "--json"))
    local.command(
        "pin", "--library", "xla", entry["fingerprint"], "--algo-id", "3", "--workspace", "0"
    )
    local.stop()
    assert job("compile(1)", "find(1)").said == [["hit", 3], ["hit", "ConvSlow"]]


def test_a_job_does_not_wait_for_the_server_to_start(start, job, local):
    def starts_while_no_server_can(*statements):
        """A `running` lock that is held looks like a server that is on its way."""
        local.command("stats")
        [socket] = local.servers().values()
        local.stop()
        with socket.with_name("running").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            said = (running := start(*statements, "wait()")).until_it_waits()
            assert running.stderr == ""
        running.finish()
        return said

    assert starts_while_no_server_can("compile(1)") == [["tuned", 5]]
    assert starts_while_no_server_can("compile(1, 9)") == [["hit", 5]]


def test_what_a_killed_server_stored_is_listed(job, local):
    job("compile(1)")
    local.stop()
    job("compile(2)", "find(1)")
    local.stop(signal.SIGKILL)
    assert "ConvFresh" in local.command("list", "--library", "miopen")


def test_jobs_that_start_together_share_one_server_and_tune_once(start, local):
    jobs = [start(command=[sys.executable, "-c", USES_THE_SDK]) for _ in range(3)]
    assert sorted(each.finish().said[0] for each in jobs) == [0, 0, 1]
    assert len(local.servers()) == 1
    assert "1.5 s" in local.command("list")


def test_a_job_outlives_the_servers_crash(start, local):
    running = start("compile(1)", "wait()", "compile(2)")
    running.until_it_waits()
    local.command("stats")
    os.kill(*local.servers(), signal.SIGKILL)
    running.resume()
    running.finish()
    assert len(json.loads(local.command("list", "--json"))) == 2


def test_the_server_stays_while_a_job_runs_and_stops_when_idle(start, local):
    running = start("wait()")
    running.until_it_waits()
    local.command("stats")
    [(pid, socket)] = local.servers().items()
    os.utime(socket.with_name("users"), (0, 0))
    with pytest.raises(subprocess.TimeoutExpired):
        running.process.wait(1)
    assert (list(local.servers()), socket.exists()) == ([pid], True)

    running.finish()
    os.utime(socket.with_name("users"), (0, 0))
    until(lambda: not local.servers())


def test_the_server_is_no_part_of_the_job_that_started_it(job, local, variables):
    job("pass", CONVCACHE_TOKEN="secret", CONVCACHE_TLS="1", CONVCACHE_DATABASE="nonsense")
    assert "is empty" in local.command("list", status=1, CONVCACHE_TLS="1")
    [pid] = local.servers()
    with open(f"/proc/{pid}/environ") as file:  # noqa: PTH123
        assert "CONVCACHE" not in file.read()
    assert os.getsid(pid) != os.getsid(0)


def test_only_this_user_can_reach_it(local):
    local.command("stats")
    [socket] = local.servers().values()
    for folder in (socket.parent, *local.folders):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_deleting_the_folder_empties_the_cache_at_once(job, local):
    job("compile(1)")
    [first] = local.servers()
    shutil.rmtree(*local.folders)
    assert job("compile(1, 9)").said == [["tuned", 9]]
    until(lambda: first not in local.servers())


def test_an_upgrade_starts_its_own_server_on_the_same_data(job, local, tmp_path, variables):
    job("find(1)")
    shutil.copytree(convcache.__path__[0], tmp_path / "new/convcache")
    upgraded = run(*CONVCACHE, "list", env=variables | {"PYTHONPATH": "new"}, cwd=tmp_path)
    assert "ConvFresh" in upgraded.stdout
    assert len(set(local.servers().values())) == 2


def test_a_server_that_cannot_start_is_an_outage_with_its_cause(job, local):
    local.command("stats")
    local.stop()
    (local.folders[0] / "convcache.db").write_text("no database" * 1000)
    runs = [job("compile(1)") for _ in range(2)]
    assert [each.said for each in runs] == [[["tuned", 5]], [["hit", 5]]]
    assert re.search("the local cache did not start.*not a database", runs[0].stderr)


def test_a_full_home_is_named_as_the_cause(local, small_disk):
    small_disk.fill()
    said = local.command("stats", status=1, HOME=str(small_disk.path))
    assert f"did not start. Make room on the disk of {small_disk.path}/.cache/convcache/" in said


def test_a_silent_server_comes_with_advice(local, in_this_process):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with (
            convcache.connect(address, timeout=0.5, strict=True) as cache,
            pytest.raises(convcache.UnavailableError, match=r"0.5 s. Check that it runs.*'local'"),
        ):
            cache.environments()

    local.command("stats")
    [pid] = local.servers()
    os.kill(pid, signal.SIGSTOP)
    try:
        with (
            convcache.connect("local", timeout=0.5, strict=True) as cache,
            pytest.raises(convcache.UnavailableError, match=r"0.5 s. If that lasts, kill"),
        ):
            cache.environments()
    finally:
        os.kill(pid, signal.SIGCONT)


def test_without_the_extra_the_second_run_hits_and_loses_nothing(stand_in, variables, local):
    command = [*WITHOUT_EXTRA, "run", "--", *stand_in("compile(1)", "find(1)")]
    cold, warm = (run(*command, env=variables, check=True) for _ in range(2))
    assert (cold.stdout.count("tuned"), warm.stdout.count("hit")) == (2, 2)
    advice, summary = warm.stderr.splitlines()
    assert advice.endswith("pip install 'convcache[server]'")
    assert summary.endswith("1 entry pulled. Kept 2 results on this host.")
    assert not local.servers()

    assert "pip install 'convcache[server]'" in run(*WITHOUT_EXTRA, "list", env=variables).stderr
    assert "ConvFresh" in local.command("list", "--library", "miopen")


def test_a_host_that_has_used_the_default_address_never_moves_to_the_local_cache(
    stand_in, variables, sqlite_url, local, tmp_path
):
    del variables["CONVCACHE_SERVER"]
    with Server(sqlite_url) as server:
        command = patched_convcache(f"c._cli.connecting.DEFAULT_ADDRESS = {server.address!r}")

        def job(statement, **more):
            return run(*command, "run", "--", *stand_in(statement), env=variables | more)

        assert "Stored 1 result" in job("compile(1)").stderr
        assert not local.servers()
        server.kill()
        away = job("compile(1, 9)")
        assert json.loads(away.stdout) == ["hit", 5]
        assert re.search("nothing listens there.*CONVCACHE_SERVER.*'local'", away.stderr)
        assert json.loads(job("compile(1, 9)", CONVCACHE_SERVER="local").stdout) == ["tuned", 9]

        first, second = (job("compile(1)", HOME=str(tmp_path / "new")) for _ in range(2))
        assert f"results are kept on this host, in {tmp_path}/new/.cache/convcache/" in first.stderr
        assert second.stderr == "convcache: XLA: 0 searches, 1 entry pulled.\n"


def test_moving_to_a_server_keeps_entries_and_controls(job, local, server):
    job("find(1)")
    local.command("block", "--name", "ConvFresh")
    local.command("--server", "local", "export", "--output", "local.jsonl")
    local.command("--server", server.address, "import", "local.jsonl")
    assert job("find(1)", CONVCACHE_SERVER=server.address).said == [["hit", "ConvSlow"]]


def test_the_pages_are_behind_a_secret(job, variables):
    job("find(1)")
    get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    pipes = {"stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*CONVCACHE, "pages"], env=variables, **pipes) as pages:
        try:
            host, path = re.search(r"(http://[\d.:]+)(/\S+)", pages.stdout.readline()).groups()
            with get(host + path) as page:
                link = re.search(r'href="([^"]*environments/[^"]*)"', page.read().decode())[1]
            with get(host + link) as page:
                assert "ConvFresh" in page.read().decode()
            for other in ("/", "/metrics", link.replace(path, "/")):
                with pytest.raises(urllib.error.HTTPError, match="404") as refusal:
                    get(host + other)
                refusal.value.close()
        finally:
            pages.terminate()
    assert pages.returncode == 0


def test_a_server_shows_its_own_pages(cli):
    assert "convcache --server local pages" in cli("pages", status=1).output


@pytest.mark.usefixtures("in_this_process")
def test_the_sdk_can_name_it_and_starts_it_again_after_it_has_stopped(local):
    with convcache.connect("local", strict=True) as cache:
        cache.record(ENV, conv(), [timed(7, 1.5, 9)])
        local.stop()
        assert cache.lookup(ENV, conv()).config.algorithm.algo_id == 7


@pytest.mark.usefixtures("in_this_process")
def test_hosts_that_share_a_home_never_share_a_folder(monkeypatch, tmp_path):
    def folder_of(name, boot):
        (tmp_path / "boot").write_text(boot)
        monkeypatch.setattr("convcache._local.folders._BOOT_ID", tmp_path / "boot")
        monkeypatch.setattr(socket, "gethostname", lambda: name)
        return DataFolder()

    held = [folder_of(*each) for each in (("a", "1"), ("a", "1"), ("../b", "2"), ("a", "3"))]
    assert [each.path.name for each in held] == ["a", "a", "..%2Fb", "a+2"]
    held.clear()
    assert folder_of("a", "after a reboot").path.name == "a"


@pytest.mark.usefixtures("in_this_process")
def test_a_user_without_a_home_gets_a_temporary_folder(monkeypatch, tmp_path):
    monkeypatch.setattr("convcache._local.folders.own_folder", lambda: tmp_path)
    monkeypatch.setenv("HOME", "/proc/nonexistent")
    assert DataFolder().path.parent == tmp_path / "local"
