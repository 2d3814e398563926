"""Whatever the job, its folder or its neighbours do, it runs, and the fleet gets nothing wrong."""

import os
import re
import stat
from pathlib import Path

import pytest

from convcache import Problem
from convcache._run.miopen import calls
from convcache._session import Session
from support import hip
from support.samples import eventually

KEY = "64-28-28-3x3-64-28-28-8-1x1-1x1-1x1-0-NCHW-FP32-F"
QUICK_TUNING = {"MIOPEN_DEBUG_TUNING_ITERATIONS_MAX": 1}
either_way = pytest.mark.parametrize("preload", [1, 0])


def restrictions(cache):
    return [each.tags.get("restricted") for each in cache.environments()]


def test_immediate_mode_gets_at_most_ten_solvers_with_those_that_it_may_need(job, host, stored):
    job("find(direction='W', benchmark=True)")
    assert len(stored.entry.candidates) > 10
    offered = "[[solver_name(s.id), s.workspace] for s in conv.solutions()]"
    done = job("(conv := Conv(direction='W')).immediate()", f"say({offered})", **host(1))
    [solvers] = map(dict, done.said)
    assert (len(solvers), next(iter(solvers))) == (10, stored.entry.candidates[0].name)
    assert solvers["ConvDirectNaiveConvWrw"] == 0


@either_way
def test_a_child_that_outlives_run_gives_the_next_job_nothing(start, job, cache, tmp_path, preload):
    child = (
        "find(1), os.closerange(10, 99), open('begun', 'w')",
        "while not os.path.exists('go'): __import__('time').sleep(0.05)",
        "find(), open('done', 'w')",
    )
    in_background = "sh", "-c", '"$@" >/dev/null & until [ -e begun ]; do sleep 0.1; done', "-"
    only_one = {"MIOPEN_DEBUG_FIND_ONLY_SOLVER": "GemmFwdRest", "CONVCACHE_PRELOAD": preload}
    try:
        assert "outlives the job" in job(*child, under=in_background, **only_one).stderr
        ordinary = start("wait()", CONVCACHE_PRELOAD=preload)
        ordinary.until_it_waits()
    finally:
        (tmp_path / "go").touch()
    eventually((tmp_path / "done").exists)
    ordinary.finish()
    assert restrictions(cache) == ["MIOPEN_DEBUG_FIND_ONLY_SOLVER=GemmFwdRest"]


@either_way
def test_a_job_that_drops_root_hits_and_stores(job, host, stored, variables, tmp_path, preload):
    if os.geteuid():
        pytest.skip("needs root")
    if not all(each.stat().st_mode & stat.S_IXOTH for each in hip.find_library().parents):
        pytest.skip("needs the frameworks in a folder that other users can enter")
    job("find()", **host(1))
    Path(variables["CONVCACHE_FOLDER"]).chmod(0o700)
    (temporary := tmp_path / "tmp").mkdir()
    temporary.chmod(0o777)
    script = (
        "import time; os.setgid(65534), os.setuid(65534)",
        "find(), time.sleep(0 if os.environ.get('LD_PRELOAD') else 3), find(9)",
        "os.system('true')",
    )
    done = job(*script, TMPDIR=temporary, HOME=temporary, CONVCACHE_PRELOAD=preload)
    assert [how for how, _ in done.said] == ["hit", "searched"]
    assert len(done.stderr.splitlines()) == 1
    assert len(stored.entries) == 2
    assert Path(variables["CONVCACHE_FOLDER"]).stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("setup", ["", "by_dlsym = True"])
def test_a_folder_that_fills_for_a_while_harms_no_hit(start, job, host, small_disk, cache, setup):
    many = "for batch in range(2, 26): find(batch)"
    running = start(
        setup, "find(1)", "wait()", "find(2)", "wait()", many, CONVCACHE_FOLDER=small_disk.path
    )
    running.until_it_waits()
    small_disk.fill()
    tuned = job(many, **host(1)).said
    running.resume()
    running.until_it_waits()
    small_disk.free()
    [database] = small_disk.path.glob("*/slot-0/miopen/*.ufdb.txt")
    if setup:
        eventually(lambda: KEY.replace("-8-", "-25-") in database.read_text())
    running.resume()
    assert running.finish().said[1:] == [["hit", solver] for _, solver in tuned[1:]]
    [ours] = (each for each in cache.sources() if each.name == "host-0")
    assert ours.samples <= 2 * 5  # Those of the problems that it may have searched itself.


@pytest.mark.parametrize("setup", ["", "by_dlsym = True"])
def test_a_folder_that_fills_loses_no_search(start, small_disk, stored, setup):
    script = setup, "find(1)", "wait()", "for batch in range(2, 20): find(batch)"
    running = start(*script, CONVCACHE_FOLDER=small_disk.path)
    running.until_it_waits()
    small_disk.fill()
    running.resume()
    assert len(running.finish().said) == 18
    assert [bool(entry.candidates) for entry in stored.entries] == [True] * 19


def test_a_search_that_a_full_folder_loses_is_not_recorded_as_empty(start, small_disk, cache):
    running = start("wait()", "find(1), find(2)", CONVCACHE_FOLDER=small_disk.path)
    running.until_it_waits()
    small_disk.fill()
    running.resume()
    assert len(running.finish().said) == 2
    assert "is lost while" in running.stderr
    assert cache.environments() == []


def test_ranks_that_may_not_wait_still_agree(job):
    ranks = "[os.waitpid(p, 0) for p in [os.fork() or (rank(n), os._exit(0)) for n in range(4)]]"
    script = (
        "def rank(n):",
        "    runtime.setenv(b'STAND_IN_SEED', b'%d' % n, 1)",
        "    for batch in range(1, 41): Conv(batch).find(), say(batch, picked[0])",
        ranks,
    )
    done = job(*script, options=["--max-wait", "0"])
    picks = {batch: {kernel for n, kernel in done.said if n == batch} for batch in range(1, 41)}
    assert [kernels for kernels in picks.values() if len(kernels) != 1] == []
    assert re.fullmatch(r"MIOpen: \d+ hits?, \d+ searches", done.summary)


def test_a_search_that_was_stored_without_workspace_is_kept_apart(job, host):
    shape = 'batch=1, x=(80,1,2500), w=(80,80,1,5), padding=[0,2], dtype="bf16"'
    allowed = {"MIOPEN_FIND_CONV_INSUFFICIENT_WORKSPACE_ALLOW_FINDDB_UPDATE": 1}
    job(f"find({shape}, workspace=0)", **allowed)
    assert job(f"find({shape})", **host(1)).said[0][0] == "searched"


def test_an_unrelated_process_with_a_restriction_hides_nothing(job, cache):
    beside = "sh", "-c", 'MIOPEN_DEBUG_CONV_WINOGRAD=0 sleep 2 & "$@"; wait', "-"
    job(
        "Conv(1).immediate(), __import__('time').sleep(2)",
        "find()",
        under=beside,
        CONVCACHE_PRELOAD=0,
    )
    assert restrictions(cache) == [None]


@pytest.mark.parametrize(
    "children",
    ["os.system('env -u LD_PRELOAD sleep 2')", "for _ in range(1000): os.system('/bin/true')"],
)
def test_a_child_that_only_inherits_miopens_lock_is_no_caller(job, children):
    """MIOpen itself starts an assembler, which lacks our library as it starts and as it ends."""
    assert job("find()", children).only_summary == "MIOpen: 0 hits, 1 search"


@pytest.mark.parametrize("mode", [3, "HYBRID"])
def test_a_hit_in_hybrid_mode_counts_as_one(job, cache, mode):
    job("find(9)")
    done = job("find(9)", MIOPEN_FIND_MODE=mode)
    assert (done.said[0][0], done.summary) == ("hit", "MIOpen: 1 hit, 0 searches")
    assert cache.namespace_stats().environments[0].hits == 1


def test_only_an_exhaustive_search_serves_an_exhaustive_one(job, host):
    script = "find(2, (8, 9, 9), (8, 8, 3, 3), benchmark=True, exhaustive={})"
    said = [
        job(script.format(is_exhaustive), **host(number), **QUICK_TUNING).said[0][0]
        for number, is_exhaustive in enumerate([False, False, True, True, False])
    ]
    assert said == ["searched", "hit", "searched", "hit", "hit"]


def test_a_block_never_switches_off_the_last_solver(job, cli):
    only_naive = "find(2, (4, 5, 5, 5), (4, 4, 3, 3, 3), nhwc=True)"
    [[_, solver]] = job(only_naive).said
    cli("block", "--name", solver)
    done = job(only_naive)
    assert done.said == [["searched", solver]]
    assert f"picked {solver}, which is blocked" in done.stderr


def test_a_switch_for_another_gpus_block_counts_as_a_restriction(job, cli, cache):
    job("find()")
    cli("block", "--name", "ConvBinWinogradRxSf3x2")
    job("find()", STAND_IN_ARCH="gfx908")
    assert sorted(map(str, restrictions(cache))) == ["MIOPEN_DEBUG_AMD_WINOGRAD_RXS_F3X2=0", "None"]
    job("find()", STAND_IN_ARCH="gfx908")
    assert restrictions(cache).count(None) == 2


@pytest.mark.parametrize(("setup", "preload"), [("by_dlsym = True", 1), ("", 0)])
def test_a_reproducible_guess_from_the_files_gets_only_pins_and_frozen_answers(
    job, cli, host, namespace, setup, preload
):
    def guesses(**more):
        script = "for batch in 8, 9: say(Conv(batch).immediate())"
        variables = {"MIOPEN_DEBUG_CONVOLUTION_DETERMINISTIC": 1, "CONVCACHE_PRELOAD": preload}
        return job(setup, script, **variables, **more).said

    [[_, found], _] = job("find(8), find(9)", **host(1)).said
    cli("pin", KEY, "--name", found)
    assert guesses() == [found, "GemmFwdRest"] != [found, found]
    cli("freeze", frozen := f"{namespace}-frozen")
    assert guesses(CONVCACHE_NAMESPACE=frozen) == [found, found]


def test_a_reproducible_guess_changes_only_by_a_pin(job, cli, cache, host):
    script = "say(Conv(deterministic=True).immediate())"
    [guessed] = job(script).said
    assert Session.of(cache).bulk().environments_with_misses() == []
    found = job("find(deterministic=True), find(9)", **host(1)).said[0][1]
    cli("record", KEY, "--name", "GemmFwdRest", "--workspace", "2MiB", "--time", "1us")
    assert job(script).said == [guessed] != [found]
    cli("pin", KEY, "--name", "GemmFwdRest")
    assert job(script).said == ["GemmFwdRest"]


def test_a_script_that_replaces_the_preloaded_library_gets_the_files(job, host):
    job("find()", **host(1))
    assert job("find()", under=["env", "LD_PRELOAD=libm.so.6"]).said[0][0] == "hit"


def test_a_float32_problem_that_may_use_tf32_has_a_key_of_its_own():
    tensor = {"type": 1, "sizes": [8, 64, 28, 28], "strides": [50176, 784, 28, 1]}
    call = {
        "x": tensor,
        "y": tensor,
        "w": {"type": 1, "sizes": [64, 64, 3, 3], "strides": [576, 9, 3, 1]},
    }
    call |= {"direction": 0, "transposed": 0, "groups": 1, "allows_tf32": 1}
    call |= dict.fromkeys(["padding", "stride", "dilation"], (1, 1))
    assert list(calls.problems_of(call, "gfx942130.HIP")) == [f"{KEY}_cxTF32", KEY]
    assert list(calls.problems_of(call, "gfx90a68.HIP")) == [KEY, f"{KEY}_cxTF32"]
    assert list(calls.problems_of(call | {"allows_tf32": 0}, "gfx942130.HIP")) == [KEY]


def test_a_search_under_another_key_than_was_leased_is_recorded_under_its_own(
    job, host, stored, server, tmp_path
):
    """This MIOpen has no TF32, so it stores the plain key where a newer one says that it has."""
    newer = hip.compile_c(tmp_path / "newer.so", "-shared", "-fPIC", hip.SOURCES / "newer.c")
    settings = {"LD_PRELOAD": newer, "STAND_IN_ARCH": "gfx942"}
    assert job("find()", **settings).said[0][0] == "searched"
    assert (Problem(stored.entry.problem).variant, bool(stored.entry.candidates)) == ("", True)
    assert job("find()", **settings, **host(1)).said[0][0] == "hit"
