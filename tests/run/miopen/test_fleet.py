"""Cold jobs search each problem once between them, and nothing crashes or hangs one."""

import os
import re
import signal

import pytest

from convcache._run.preload import build
from support import hip
from support.faults import FaultyRelay
from support.processes import Server, build_preloaded, run
from support.samples import eventually

KEY = "64-28-28-3x3-64-28-28-8-1x1-1x1-1x1-0-NCHW-FP32-F"
MODEL = "[find(n, direction=d) for n in range(1, 11) for d in 'FBW']", "say(*Conv(20).find_2())"
RANKS = "[os.waitpid(p, 0) for p in [os.fork() or ({}, os._exit(0)) for _ in range(3)]]"
OUTLASTED = "another worker's search outlasted --max-wait"
WAITING = "convcache_streams", "AwaitLeases"


@pytest.fixture
def paused(start, host, tmp_path):
    """Starts a job, and returns once it is stuck in a search, with the lease."""

    def paused(script="find()", **options):
        (pause := tmp_path / "pause").touch()
        holder = start(script, STAND_IN_PAUSE_WHILE=pause, **host(9) | options)
        [mark] = eventually(lambda: list(tmp_path.glob("pause.*")))
        holder.go_on, holder.job = pause.unlink, int(mark.suffix[1:])
        return holder

    return paused


@pytest.fixture
def own_server(sqlite_url, variables):
    with Server(sqlite_url, "--lease-seconds", "300") as server:
        variables["CONVCACHE_SERVER"] = server.address
        yield server


def test_eight_cold_hosts_search_each_problem_once_and_agree(start, job, host):
    jobs = [start("wait()", *MODEL, **host(number)) for number in range(8)]
    for each in jobs:
        each.until_it_waits()
    for each in jobs:
        each.resume()
    by_problem = list(zip(*(each.finish().said for each in jobs), strict=True))
    assert [[how for how, _ in each].count("searched") for each in by_problem] == [1] * 31
    assert [len({solver for _, solver in each}) for each in by_problem] == [1] * 31
    assert not any("warning" in each.stderr for each in jobs)
    assert job(*MODEL, **host(8)).said == [["hit", each[0][1]] for each in by_problem]


def test_threads_forks_and_children_search_each_problem_once(job):
    done = job(
        "find(1)",
        "children = [os.fork() or (find(2), os._exit(0)) for _ in range(3)]",
        "[os.waitpid(child, 0) for child in children]",
        "in_threads(*[lambda: say(Conv(1).immediate())] * 4)",
        "os.system('true')",
    )
    assert sorted(how for how, _ in done.said[1:4]) == ["hit", "hit", "searched"]
    assert done.only_summary == "MIOpen: 2 hits, 2 searches"


def test_the_ranks_of_one_run_all_get_another_hosts_full_search(own_server, paused, start, job):
    [[_, default]] = job("find()").said
    holder = paused("find(benchmark=True)", STAND_IN_SEED=0)
    ranks = start(RANKS.format("find(benchmark=True)"))
    eventually(lambda: own_server.metrics[WAITING] == 1)
    holder.go_on()
    [[_, full]] = holder.finish().said
    assert full != default
    assert ranks.finish().said == [["hit", full]] * 3


def test_no_rank_reads_a_line_that_is_about_to_be_replaced(own_server, start, job, tmp_path, cli):
    job("find(1)")
    (tmp_path / "pause").touch()
    ranks = start(RANKS.format("find()"), STAND_IN_PAUSE_WHILE="pause")
    eventually(lambda: list(tmp_path.glob("pause.*")))
    faster = "--name", "GemmFwdRest", "--workspace", "2MiB", "--time", "1ns"
    cli("record", KEY, *faster, address=own_server.address)
    (tmp_path / "pause").unlink()
    assert [solver for _, solver in ranks.finish().said] == ["GemmFwdRest"] * 3


def test_a_search_that_stores_nothing_frees_all_its_waiters(own_server, paused, start, job, host):
    holder = paused("find(workspace=0)")
    waiters = [start("find(workspace=0)", **host(number)) for number in range(3)]
    eventually(lambda: own_server.metrics[WAITING] == 3)
    holder.go_on()
    assert [each.finish().said[0][0] for each in (holder, *waiters)] == ["searched"] * 4
    assert own_server.metrics["convcache_calls_total", "OK", "RecordTuning"] == 1
    assert job("find()").said[0][0] == "searched"
    assert job("find()", **host(1)).said[0][0] == "hit"


@pytest.mark.parametrize(
    ("script", "settings"),
    [
        ("find()", {"MIOPEN_FIND_MODE": "NORMAL"}),
        ("find()", {"MIOPEN_FIND_ENFORCE": "DB_UPDATE"}),
        ("find()", {"MIOPEN_FIND_MODE": "FAST"}),
        ("say(Conv().immediate())", {}),
        ("say(Conv(benchmark=True).find_2())", {}),
    ],
)
def test_a_job_that_cannot_gain_by_it_never_waits(paused, job, script, settings):
    paused()
    assert OUTLASTED not in job(script, options=["--max-wait", "4"], **settings).stderr


def test_a_hit_in_the_system_database_waits_for_nobody(paused, job, tmp_path):
    line = f"{KEY}=ConvDirectNaiveConvFwd:1,0,miopenConvolutionFwdAlgoDirect\n"
    (tmp_path / "gfx90a68.HIP.fdb.txt").write_text(line)
    paused()
    done = job("find()", options=["--max-wait", "4"], MIOPEN_SYSTEM_DB_PATH=tmp_path)
    assert OUTLASTED not in done.stderr  # Debian's build then searches: it reads no such database.


def test_a_holder_that_is_stuck_on_its_waiter_costs_a_bounded_wait(paused, job):
    """As when its search synchronizes with a collective that the waiter has yet to join."""
    holder = paused()
    waiter = job("find()", "os.unlink('pause')", options=["--max-wait", "2"])
    assert OUTLASTED in waiter.stderr
    assert holder.finish().said == waiter.said


def test_a_process_waits_no_longer_than_the_cap_in_all(own_server, start, job, host, tmp_path):
    (tmp_path / "pause").touch()
    for batch in range(1, 7):
        start(f"find({batch})", STAND_IN_PAUSE_WHILE="pause", **host(batch))
    eventually(lambda: len(list(tmp_path.glob("pause.*"))) == 6)
    before = own_server.metrics
    job("[find(batch) for batch in range(1, 7)]", options=["--max-wait", "1"])
    # A wait takes three calls, and a turn without one takes one.
    assert (own_server.metrics - before)[
        "convcache_calls_total", "OK", "AcquireLeases"
    ] <= 4 * 3 + 2


def test_when_a_holder_is_killed_one_waiter_takes_over(own_server, paused, start, host):
    holder = paused()
    waiters = [start("find()", **host(number)) for number in range(3)]
    eventually(lambda: own_server.metrics[WAITING] == 3)
    os.kill(holder.job, signal.SIGKILL)
    assert sorted(each.finish().said[0][0] for each in waiters) == ["hit", "hit", "searched"]


def test_a_waiter_outlives_its_killed_run(own_server, paused, start):
    paused()
    waiter = start("find()", "find(9)")
    eventually(lambda: own_server.metrics[WAITING] == 1)
    waiter.process.kill()
    with waiter.process.stdout as stdout:
        assert stdout.read().count("searched") == 2


def test_with_the_server_stalled_results_are_kept_for_the_next_run(start, job, server, host):
    with FaultyRelay(server.address) as relay:
        running = start("find(1)", "wait()", "find(2), find(3)", CONVCACHE_SERVER=relay.address)
        running.until_it_waits()
        relay.fault = "silent"
        running.resume()
        assert running.finish().stderr.count("warning") == 1
        assert "kept 2 results on this host" in running.last_line
        relay.fault = None
        assert job("pass", CONVCACHE_SERVER=relay.address).moved == (0, 2)
    assert job("find(2), find(3)", **host(1)).summary.endswith("2 hits, 0 searches")


def test_with_the_server_away_a_job_hits_its_last_pull(job, sqlite_url):
    with Server(sqlite_url) as server:
        job("find(benchmark=True)", CONVCACHE_SERVER=server.address)
        job("pass", CONVCACHE_SERVER=server.address)
    done = job("find(benchmark=True)", "find(9)", CONVCACHE_SERVER=server.address)
    assert [how for how, _ in done.said] == ["hit", "searched"]


def test_a_job_that_sets_its_own_database_is_left_alone(job, tmp_path, cache):
    done = job("find()", under=["env", f"MIOPEN_USER_DB_PATH={tmp_path}/own"])
    assert "the job sets MIOPEN_USER_DB_PATH itself" in done.stderr
    assert cache.environments() == []


def test_the_library_is_clean_under_the_sanitizers(job, cli, host, tmp_path, monkeypatch):
    runtimes = [run("cc", f"-print-file-name=lib{x}san.so").stdout.strip() for x in ("a", "ub")]
    if not all(map(os.path.isabs, runtimes)):
        pytest.skip("needs GCC's AddressSanitizer and UndefinedBehaviorSanitizer")
    monkeypatch.setenv("CC", "cc -fsanitize=address,undefined -fno-sanitize-recover=all")
    cxx = hip.find_library().with_name("libstdc++.so.6")
    preloaded = " ".join(map(str, [build_preloaded(tmp_path, with_cudnn=False), *runtimes, cxx]))
    script = "del os.environ['LD_PRELOAD']", "find(benchmark=True), find(), Conv(9).find_2()"
    script += ("in_threads(lambda: Conv(2, (4, 5, 5, 5), (4, 4, 3, 3, 3)).immediate())",)
    checked = {"under": ["env", f"LD_PRELOAD={preloaded}"], "ASAN_OPTIONS": "detect_leaks=0"}
    assert job(*script, **checked).summary == "MIOpen: 0 hits, 2 searches, 1 miss"
    assert job(*script, **checked | host(1)).summary.startswith(
        "MIOpen: 2 hits, 0 searches, 1 miss"
    )


def test_our_numbers_are_those_of_miopens_header(built, tmp_path):
    ours = re.findall(r"(\w+) = (\d+),", (build.PACKAGE.parent / "miopen/api.h").read_text())
    assert len(ours) == 5
    checks = (f'_Static_assert({name} == {value}, "{name}");\n' for name, value in ours)
    header = "typedef struct miopenTensorArgument_t miopenTensorArgument_t;\n"
    (tmp_path / "check.c").write_text(f"{header}#include <miopen/miopen.h>\n{''.join(checks)}")
    hip.compile_c(tmp_path / "check.o", "-c", "-D__HIP_PLATFORM_AMD__", tmp_path / "check.c")
