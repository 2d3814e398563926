"""What one host finds is what MIOpen picks on another."""

import json
import shlex
import time
from datetime import timedelta

import pytest

from convcache import Problem
from convcache._run.miopen import settings, system
from support.samples import eventually

KEY = "64-28-28-3x3-64-28-28-8-1x1-1x1-1x1-0-NCHW-FP32-F"
KINDS = """
for direction in "FBW":
    find(direction=direction)
    find(8, (64, 28, 20), (128, 16, 3, 5), direction, groups=4, stride=[2, 1], dtype="f16")
    find(8, (64, 14, 14), (64, 32, 4, 4), direction, stride=[2, 2], transposed=1)
    say(*Conv(9, direction=direction).find_2())
find(nhwc=True, dtype="bf16")
find(2, (8, 10, 12, 14), (16, 8, 3, 3, 3), "W", nhwc=True)
find(8, (64, 14, 14), (32, 64, 1, 1), padding=[0, 0], dtype="s8")
"""
either_way = pytest.mark.parametrize("preload", [1, 0])


@pytest.fixture
def searched(job, stored, host):
    """The solvers of `find()`, fastest first, after a job has searched for them."""
    job("find()", **host(1))
    return [candidate.name for candidate in stored.entry.candidates]


@either_way
def test_cold_then_warm_on_another_host(job, host, preload):
    cold = job(KINDS, CONVCACHE_PRELOAD=preload)
    warm = job(KINDS, CONVCACHE_PRELOAD=preload, **host(1))
    assert {how for how, _ in cold.said} == {"searched"}
    assert {how for how, _ in warm.said} == {"hit"}
    # Two solvers share a kernel, and so a time. Only the library makes the searcher pick as we do.
    tie = "" if preload else "g1"
    picks = ([solver.removesuffix(tie) for _, solver in each.said] for each in (cold, warm))
    assert next(picks) == next(picks)
    assert (cold.only_summary, cold.moved[1]) == ("MIOpen: 0 hits, 15 searches", 15)
    hits = "15 hits, 0 searches" if preload else "0 searches, 15 entries pulled"
    assert warm.only_summary == f"MIOpen: {hits}"


@either_way
@pytest.mark.parametrize("control", ["pin", "block"])
def test_a_control_holds_in_find_and_immediate_mode(job, searched, cli, control, preload):
    if control == "pin":
        cli("pin", KEY, "--name", expected := searched[-1])
    else:
        cli("block", "--name", searched[0])
        expected = searched[1]
    done = job("say(Conv().immediate())", "find()", CONVCACHE_PRELOAD=preload)
    assert done.said == [expected, ["hit", expected]]


def test_a_workspace_is_what_immediate_mode_allocates_and_what_find_must_fit(job, searched, cli):
    cli("pin", KEY, "--name", "GemmFwdRest")
    needed = json.loads(cli("lookup", KEY, "--json").stdout)[0]["workspace"]
    done = job("say(Conv().immediate(), Conv().solutions()[0].workspace)")
    assert done.said == [["GemmFwdRest", needed]]
    assert job("find(workspace=0)").said[0][1] != "GemmFwdRest"


def test_a_solver_of_unknown_workspace_is_not_offered(job, searched, cli):
    cli("record", KEY.replace("-8-", "-9-"), "--name", "GemmFwdRest", "--time", "10us")
    assert job("Conv(9).immediate()").summary.endswith("1 miss")


def test_a_line_whose_solvers_do_not_apply_is_searched_again(job, searched, cli, host):
    cli("record", KEY.replace("-8-", "-9-"), "--name", "fft", "--time", "1s", "--workspace", 0)
    first, second = job("find(9)"), job("find(9)", **host(2))
    assert first.summary.endswith("MIOpen: 0 hits, 0 searches, 1 fallback")
    assert second.said == [["hit", first.said[0][1]]]


def test_a_solvers_tuned_parameters_reach_a_waiting_host(start, job, host):
    one_solver = {"MIOPEN_DEBUG_FIND_ONLY_SOLVER": "ConvBinWinogradRxSf2x3"}
    script = "find(direction='W', benchmark=True, exhaustive=True)"
    running = start("wait()", script, MIOPEN_LOG_LEVEL=6, **one_solver | host(1))
    running.until_it_waits()
    job(script, MIOPEN_DEBUG_TUNING_ITERATIONS_MAX=3, **one_solver)
    running.resume()
    assert running.finish().said == [["hit", "ConvBinWinogradRxSf2x3"]]
    assert "Perf Db: record loaded: ConvBinWinogradRxSf2x3" in running.stderr


def test_cudnn_benchmark_searches_every_solver_once_and_then_hits(job, searched, host, stored):
    first, second = (job("find(benchmark=True)", **host(number)) for number in (2, 3))
    assert first.said[0][0] == "searched"
    assert len(stored.entry.candidates) > len(searched)
    assert second.said == [["hit", stored.entry.candidates[0].name]] == [["hit", first.said[0][1]]]

    alone = job("find(benchmark=True)", CONVCACHE_PRELOAD=0)
    assert alone.said[0][0] == "searched"
    assert "torch.backends.cudnn.benchmark" in alone.stderr


def test_show_names_the_limit_that_stands_for_a_default_search(searched, stored, cli):
    shown = cli("show", Problem(stored.entry.problem).fingerprint.hex()).stdout
    assert "tuned under MIOpen's default find mode, in " in shown


def test_a_deterministic_search_is_kept_apart(job, cache, host):
    job("find(deterministic=True)")
    [environment] = cache.environments()
    assert environment.tags == {"restricted": "MIOPEN_DEBUG_CONVOLUTION_DETERMINISTIC=1"}
    assert job("find(deterministic=True)", **host(1)).said[0][0] == "hit"
    assert job("find()", **host(1)).said[0][0] == "searched"


def test_a_switch_that_the_jobs_own_code_sets_is_seen(job, cache):
    job("os.environ['MIOPEN_DEBUG_CONV_GEMM'] = '0'", "find()")
    assert [each.tags for each in cache.environments()] == [
        {"restricted": "MIOPEN_DEBUG_CONV_GEMM=0"}
    ]


def test_a_block_with_a_switch_keeps_its_solver_out_of_a_search(job, searched, cli, stored):
    cli("block", "--name", "ConvBinWinogradRxSf3x2")
    done = job("find(9)", "import time; time.sleep(0.3)")
    assert done.stderr.count("\n") == 1
    [new] = (entry for entry in stored.entries if entry.problem.input.dimensions[0] == 9)
    assert {c.name for c in new.candidates} == set(searched) - {"ConvBinWinogradRxSf3x2"}


@pytest.mark.parametrize("find", ["find", "find_2"])
def test_a_block_with_no_switch_holds_once_the_search_is_over(job, searched, cli, find):
    only_two = {"MIOPEN_DEBUG_CONV_WINOGRAD": 0, "MIOPEN_DEBUG_CONV_IMPLICIT_GEMM": 0}
    script = f"say(*Conv({{}}, (64, 7, 7), (64, 64, 1, 1), padding=[0, 0]).{find}())"
    seed = next(
        seed
        for seed in range(20)
        if "Gemm" in job(script.format(100 + seed), STAND_IN_SEED=seed, **only_two).said[0][1]
    )
    cli("block", "--name", "GemmFwd1x1_0_1")
    done = job(script.format(1), STAND_IN_SEED=seed, **only_two)
    assert done.said == [["searched", "ConvDirectNaiveConvFwd"]]


def test_stats_and_prune_count_what_jobs_asked_for(job, cache, host, stored):
    job("find(1), find(2), find(3)")
    saved = {Problem(e.problem).input.dimensions[0]: e.tuning_seconds for e in stored.entries}
    cache.namespace_stats()
    time.sleep(0.1)
    began = time.monotonic()
    done = job("find(1), find(1)", "[Conv(n).immediate() for n in (2, 2, 4)]", **host(1))
    assert done.summary.endswith("MIOpen: 2 hits, 0 searches, 1 miss")
    [stats] = cache.namespace_stats().environments
    assert (stats.hits, stats.searches, stats.misses) == (2, 3, 1)
    assert 0 < stats.seconds_saved < saved[1]  # What the hit itself took comes off.
    assert cache.prune(timedelta(seconds=time.monotonic() - began + 0.05)) == 1
    assert sorted(entry.problem.input.dimensions[0] for entry in stored.entries) == [1, 2]


def test_a_caller_that_goes_past_the_library_keeps_its_entries_from_prune(
    start, searched, cache, server
):
    time.sleep(0.1)
    began, running = time.monotonic(), start("by_dlsym = True", "find()", "wait()")
    assert running.until_it_waits()[0][0] == "hit"
    eventually(lambda: server.metrics["convcache_streams", "Follow"])
    running.finish()
    assert cache.prune(timedelta(seconds=time.monotonic() - began + 0.05)) == 0


@pytest.mark.parametrize(
    ("setup", "preload"), [("", 1), ("by_dlsym = True", 1), ("", 0)], ids=["hooked", "dlsym", "off"]
)
def test_what_another_host_tunes_reaches_a_running_job(start, job, host, tmp_path, setup, preload):
    running = start(setup, "find(1)", "wait()", "find()", CONVCACHE_PRELOAD=preload)
    running.until_it_waits()
    [[_, solver]] = job("find()", **host(1)).said
    [database] = tmp_path.glob("host-0/*/slot-0/miopen/*.ufdb.txt")
    if setup or not preload:  # With the hook, a line is written only when the job asks for it.
        eventually(lambda: KEY in database.read_text())
    running.resume()
    assert running.finish().said == [["hit", solver]]
    assert running.moved[1] == 1


def test_a_problem_that_the_job_has_used_never_changes_under_it(start, job, cli, host, tmp_path):
    script = "say(Conv().immediate())", "find(9)"
    running = start(*script, "wait()", "find(10)", *script)
    guessed, (_, found) = running.until_it_waits()
    assert job("find()", **host(1)).said[0][1] != guessed
    cli("pin", KEY.replace("-8-", "-9-"), "--name", "GemmFwdRest")
    [[_, later]] = job("find(10)", **host(1)).said
    running.resume()
    # The first hit shows that the job's host has had every change.
    assert running.finish().said == [["hit", later], guessed, ["hit", found]]


def test_a_jobs_first_call_gets_what_was_tuned_since_its_pull(start, job, host):
    running = start("wait()", "say(Conv().immediate())")
    running.until_it_waits()
    [[_, solver]] = job("find()", **host(1)).said
    running.resume()
    assert running.finish().said == [solver]


@pytest.mark.parametrize("mode", ["6", "TRUST_VERIFY", "trust_verify_full"])
def test_times_that_a_newer_miopen_takes_on_trust_are_kept_apart(mode):
    assert settings.restrictions({"MIOPEN_FIND_MODE": mode}) == {"MIOPEN_FIND_MODE=TRUST_VERIFY"}


def test_without_workspace_a_job_gets_what_lookup_says_even_behind_a_pin(job, searched, cli):
    cli("pin", KEY, "--name", "GemmFwdRest")
    [fitting] = json.loads(cli("lookup", KEY, "--max-workspace", 0, "--json").stdout)
    assert job("find(workspace=0)").said == [["hit", fitting["name"]]]


def test_the_system_database_is_the_one_with_the_nearest_number_of_units(tmp_path):
    for device in ("gfx90a68", "gfx90a6e", "gfx94220"):
        (tmp_path / f"{device}.HIP.fdb.txt").write_text(f"other=x\n{KEY}={device}\n")
    given = {"library_path": ""}, {"MIOPEN_SYSTEM_DB_PATH": str(tmp_path)}
    found = (system.line_of(*given, f"{x}.HIP.3.ufdb.txt", KEY) for x in ("gfx90a_26", "gfx908_26"))
    assert list(found) == [f"{KEY}=gfx90a68", ""]


def test_a_reproducible_process_does_not_inherit_an_earlier_ones_answer(job, stand_in):
    ordinary, reproducible = (f"say(Conv(deterministic={x}).immediate())" for x in (False, True))
    [own_guess] = job(reproducible).said
    [[_, answer]] = job("find()", STAND_IN_SEED=4).said
    assert answer != own_guess
    both = " && ".join(shlex.join(map(str, stand_in(x))) for x in (ordinary, reproducible))
    assert job(command=["sh", "-c", both]).said == [answer, own_guess]
