"""Cold jobs search each problem once between them, and nobody waits for long."""

import os
import signal
import time

import pytest

from convcache import Measurement
from support.cuda.calls import chosen, names
from support.processes import Server

OUTLASTED = "another worker's search outlasted --max-wait"


@pytest.fixture
def paused(start, tmp_path):
    """Starts a job, and returns once it is stuck in a search, with the lease."""

    def paused(**options):
        pause = tmp_path / "pause"
        pause.touch()
        holder = start("spy(forward)", SPY_PAUSE_WHILE=pause, **options)
        while not any("timed" in log.read_text() for log in tmp_path.glob("calls-*")):
            assert holder.process.returncode is None, holder.stderr
            time.sleep(0.05)
        holder.go_on = pause.unlink
        return holder

    return paused


def together(start, *statements, count=3):
    jobs = [
        start("forward(1)", "wait()", *statements, SPY_SEED=host, CONVCACHE_SOURCE=f"host-{host}")
        for host in range(count)
    ]
    for each in jobs:
        each.until_it_waits()
    for each in jobs:
        each.resume()
    return [each.finish() for each in jobs]


def test_three_cold_resnets_search_each_problem_once_in_all(start, stored):
    jobs = together(start, "step = resnet(50, torch.bfloat16)", "step()", "spy(step)")
    assert sum(int(each.summary.split()[-2]) for each in jobs) == len(stored.entries) == 1 + 68
    assert all(len(c.samples) == 1 for entry in stored.entries for c in entry.candidates)
    assert jobs[0].said == jobs[1].said == jobs[2].said


def test_threads_search_each_problem_once(job, stored):
    done = job("spy(lambda: in_threads(*[lambda b=b: forward(b) for b in (8, 9) * 3]))")
    assert done.only_summary == "cuDNN: 4 hits, 2 searches"
    assert len(names(*done.said, "timed")) == 2 * 10


def test_the_ranks_of_a_ddp_job_agree_and_are_counted_once(job, cache):
    script = (
        "os.environ['SPY_SEED'] = rank = os.environ['RANK']",
        "store = torch.distributed.FileStore('store', 2)",
        "torch.distributed.init_process_group('gloo', store=store, world_size=2, rank=int(rank))",
        "layers = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Conv2d(16, 16, 3)).cuda()",
        "model = nn.parallel.DistributedDataParallel(layers, init_sync=False)",
        "step = lambda: model(torch.randn(4, 8, 16, 16).cuda()).sum().backward()",
        "step(), spy(step)",
        "torch.distributed.destroy_process_group()",
    )
    ranks = 'RANK=0 "$@" & RANK=1 "$@" && wait $!'
    done = job(*script, under=["sh", "-c", ranks, "-"], GLOO_SOCKET_IFNAME="lo")
    assert done.summary == "cuDNN: 5 hits, 5 searches"
    assert done.said[0] == done.said[1]
    [stats] = cache.namespace_stats().environments
    assert (stats.hits, stats.searches) == (5, 5)


def test_a_job_with_benchmark_off_never_waits(job, paused):
    paused()
    done = job("cudnn.benchmark = False", "forward()")
    assert done.summary.startswith("cuDNN: 0 hits, 0 searches, 1 miss")
    assert OUTLASTED not in done.stderr


def test_a_hung_holder_costs_a_bounded_wait_and_then_runs_the_same_engine(job, paused):
    holder = paused(SPY_SEED=2)
    waiter = job("spy(forward)", options=["--max-wait", "2"], CONVCACHE_SOURCE="other")
    assert OUTLASTED in waiter.stderr
    assert waiter.summary == "cuDNN: 0 hits, 1 search"
    holder.go_on()
    assert chosen(*holder.finish().said) == chosen(*waiter.said)


@pytest.mark.parametrize("place", [3, -1])
def test_the_answer_has_a_plan_behind_it_even_if_it_is_this_hosts_slowest(
    job, paused, searched, stored, cache, cli, place
):
    """The answer arrives during the search, and then fails in its real run."""
    environment, problem, entry = stored.environment, stored.problem, stored.entry
    cli("forget", "--all", "--yes")
    holder = paused(SPY_NO_REAL_RUN=searched[place])
    cache.record(
        environment, problem, [Measurement(entry.candidates[place].algorithm, seconds=1e-5)]
    )
    holder.go_on()
    [calls] = holder.finish().said
    assert names(calls, "failed") == [searched[place]]
    assert names(calls, "ran", "failed")[-1] != searched[place]


def test_a_faster_plan_is_not_refused_if_only_the_answer_would_be_left(
    paused, searched, stored, cache, cli
):
    """Only two plans work. The slower becomes the answer, and would fail in its real run."""
    environment, problem, entry = stored.environment, stored.problem, stored.entry
    cli("forget", "--all", "--yes")
    faster, slower = searched[:2]
    holder = paused(SPY_NO_RUN=f"!({faster}|{slower})", SPY_NO_REAL_RUN=slower)
    cache.record(environment, problem, [Measurement(entry.candidates[1].algorithm, seconds=1e-5)])
    holder.go_on()
    [calls] = holder.finish().said
    assert names(calls, "ran", "failed")[-1] == faster


def test_a_holder_that_waits_for_its_waiter_does_not_deadlock(job, paused):
    """As when its search synchronizes with a collective that the waiter has yet to join."""
    holder = paused()
    job("forward()", "os.unlink('pause')", options=["--max-wait", "2"])
    assert names(*holder.finish().said, "ran")


def test_a_killed_holder_frees_its_lease(job, paused, sqlite_url, tmp_path):
    with Server(sqlite_url, "--lease-seconds", "300") as server:
        lives_on = ["sh", "-c", '"$@"; sleep 300', "-"]
        paused(CONVCACHE_SERVER=server.address, under=lives_on)
        [log] = tmp_path.glob("calls-*")
        os.kill(int(log.name.removeprefix("calls-")), signal.SIGKILL)
        done = job("forward()", CONVCACHE_SERVER=server.address)
    assert done.only_summary == "cuDNN: 0 hits, 1 search"


def test_the_lease_of_a_killed_host_expires(job, paused, sqlite_url):
    with Server(sqlite_url, "--lease-seconds", "1") as server:
        holder = paused(CONVCACHE_SERVER=server.address)
        os.killpg(holder.process.pid, signal.SIGKILL)
        done = job("forward()", CONVCACHE_SERVER=server.address)
    assert done.only_summary == "cuDNN: 0 hits, 1 search"
