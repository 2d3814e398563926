"""Each of XLA's keys is tuned once, and every host runs the same engines."""

import json
import re

import pytest

from servers import free_port
from support import xla_gpu

COMPLETE = "--xla_gpu_require_complete_aot_autotune_results"
SHAPES = "--input", "8x16x28x30", "--filter", "32x16x3x3", "--padding", 1, "--layout", "NHWC"


def counts(done):
    return tuple(map(int, re.search(r"XLA: (\d+) hits?, (\d+) search", done.summary).groups()))


@pytest.mark.timeout(900)
def test_three_cold_hosts_tune_a_network_once_and_a_later_one_lacks_nothing(
    start, job, host, cache
):
    options = "--max-wait", "600"
    cold = [start("network()", options=options, **host(number)) for number in (1, 2, 3)]
    later = [each.finish() for each in cold] + [job("network()", XLA_FLAGS=COMPLETE, **host(4))]
    [environment] = cache.environments()
    entries = list(cache.entries(environment))

    assert sorted(map(counts, later)) == [(0, len(entries)), *[(len(entries), 0)] * 3]
    assert sum(bool(each.said[0]["timed"]) for each in later) == 1
    ran = later[-1].said[0]["ran"]
    assert all(each.said[0]["ran"] == ran for each in later)
    assert len(ran) == 8  # Five convolutions and three matmuls.
    assert all("warning" not in each.stderr for each in later)

    assert environment.device.startswith("CUDA: 9.0, Cores: 132, GPU clock: 1.98 GHz")
    convolutions = [each for each in entries if each.problem.kind]
    assert sorted(each.problem.kind for each in convolutions) == [1, 1, 2, 2, 3]
    assert all(len(each.candidates) > 10 and each.tuning_seconds for each in convolutions)
    [stats] = cache.namespace_stats().environments
    assert (stats.hits, stats.searches) == (3 * len(entries), len(entries))


def test_every_candidate_is_stored_and_shapes_find_it(job, cli, cache):
    [calls] = job("forward()", SPY_WRONG="67{k2=1,*").said
    [environment] = cache.environments()
    [stored] = (each for each in cache.entries(environment) if each.problem.kind)
    timed = {name for name in calls["timed"] if name[:1].isdigit()}
    assert timed <= set(xla_gpu.engines_in(cache))
    assert len(timed) > 10
    [wrong] = (each.algorithm for each in stored.candidates if each.withheld)
    assert (wrong.algo_id, wrong.tuning_knobs[2]) == (67, 1)
    assert all(x.seconds and x.HasField("workspace") for x in stored.candidates if not x.withheld)

    assert calls["ran"][0] in cli("lookup", *SHAPES).stdout
    assert calls["ran"][0] not in cli("lookup", *SHAPES, "--max-workspace", 0, status=None).stdout
    other_batch = [
        each.replace("8x16", "9x16") if isinstance(each, str) else each for each in SHAPES
    ]
    assert calls["ran"][0] in cli("suggest", *other_batch).stdout


def test_the_ranks_of_two_jobs_neither_deadlock_nor_disagree(start, host):
    ports = free_port(), free_port()
    ranks = [
        start(f"as_a_rank({rank}, {port})", options=["--max-wait", "3000"], **host(2 * at + rank))
        for at, port in enumerate(ports)
        for rank in (0, 1)
    ]
    engines = [each.finish().said[0] for each in ranks]
    assert len(engines[0]) == 2
    assert (engines[0], engines[2]) == (engines[1], engines[3])
    assert all("warning" not in each.stderr for each in ranks)


def test_files_and_the_preloaded_library_serve_each_others_results(job, host, searched, cli):
    by_files = job("forward()", "forward(9)", CONVCACHE_PRELOAD=0, **host(1))
    assert by_files.said[0] == {"timed": [], "ran": searched[:1]}
    assert by_files.said[1]["timed"]
    on_demand = job("forward(9)", XLA_FLAGS=COMPLETE, **host(2))
    assert on_demand.said[0]["ran"] == by_files.said[1]["ran"]
    assert counts(on_demand) == (2, 0)


def test_an_outage_and_a_killed_run_cost_a_job_nothing(start, job, nobody):
    cold = job("forward()", CONVCACHE_SERVER=nobody)
    warm = start("forward()", "wait()", "forward(9)", CONVCACHE_SERVER=nobody, SPY_SEED=5)
    assert warm.until_it_waits() == [{"timed": [], "ran": cold.said[0]["ran"]}]
    warm.process.kill()
    warm.resume()
    assert json.loads(warm.process.stdout.readline())["timed"]


def test_a_folder_that_is_deleted_fails_no_compile(job, searched):
    ours = "re.search(r'cache_dir=(\\S+)/keys', os.environ['XLA_FLAGS'])[1]"
    done = job(f"import shutil; shutil.rmtree({ours})", "forward(9)", "forward()")
    assert done.said[1] == {"timed": [], "ran": searched[:1]}


def test_a_job_that_makes_itself_reproducible_is_left_alone(job, searched, cache, release):
    script = "os.environ['XLA_FLAGS'] += ' --xla_gpu_deterministic_ops'", "forward()", "forward(9)"
    done = job(*script)
    assert done.said[0]["ran"] != searched[:1]
    # The later release asks for no key at all.
    assert ("makes XLA choose without tuning" in done.stderr) == (release == "0.10.2")
    assert sum(len(list(cache.entries(each))) for each in cache.environments()) == 2


@pytest.mark.parametrize("release", xla_gpu.RELEASES[:1])
def test_a_job_that_ends_leaves_the_keys_that_another_was_given(searched, start, job):
    keys = "Path(re.search('cache_dir=(\\\\S+)', os.environ['XLA_FLAGS'])[1])"
    count = f"say(len(list({keys}.iterdir())))"
    running = start("forward()", count, "wait()", count)
    _, given = running.until_it_waits()
    job("forward()")
    running.resume()
    assert running.finish().said == [given] != [0]
    assert job(count).said == [0]


@pytest.mark.parametrize("release", xla_gpu.RELEASES[:1])
def test_a_warm_job_that_is_served_through_files_is_reported(job, cli):
    for name in ("cold", "warm"):
        assert "warning" not in job("forward()", options=["--no-preload", "--job", name]).stderr
        assert name in cli("jobs").stdout
