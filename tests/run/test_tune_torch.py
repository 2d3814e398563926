"""`convcache run --tune-torch`, around scripts that know nothing of convcache."""

import json
import os
import re
import sys
from importlib.util import find_spec

import pytest

from convcache import Measurement, Problem
from support.processes import Server
from support.samples import ROOT

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")

TUNING = "--tune-torch", "--tune-budget", "1"
MODEL = """
import json, os, time, torch
from torch import nn
torch.set_num_threads(1), torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 15, padding=7, groups=8))
images = torch.randn(2, 3, 24, 24)
def train(model, steps=3):
    for _ in range(steps):
        model.zero_grad()
        model(images).square().mean().backward()
    print(json.dumps([each.grad.norm().item() for each in model.parameters()]) + "\\n", end="")
"""


@pytest.fixture
def stand_in():
    return lambda *statements: [sys.executable, "-c", "\n".join(statements)]


def test_a_job_tunes_and_is_told_what_it_gained_and_the_next_hits(job):
    stock = job(MODEL, "train(model)", "time.sleep(1.5)")  # `run` looks once a second.
    assert stock.last_line == "no library was seen to use the cache."
    cold, warm = (job(MODEL, "train(model)", options=TUNING) for _ in range(2))
    assert cold.only_summary == "PyTorch: 0 hits, 5 searches"
    assert warm.only_summary == "PyTorch: 5 hits, 0 searches"
    assert re.search(r"where PyTorch's own take .*: a gain of \d+%", warm.last_line)
    assert "Saved" not in warm.last_line  # The job would not have raced without us.
    assert cold.said[0] == pytest.approx(stock.said[0], rel=1e-4) == warm.said[0]


def test_the_ranks_of_a_ddp_job_tune_each_problem_once_and_never_deadlock(job, cache):
    script = (
        MODEL,
        "store, rank = torch.distributed.FileStore('store', 2), int(os.environ['RANK'])",
        "torch.distributed.init_process_group('gloo', store=store, world_size=2, rank=rank)",
        "model = nn.parallel.DistributedDataParallel(model)",
        "for _ in range(4): train(model), time.sleep(0.5)",
        "torch.distributed.destroy_process_group()",
    )
    ranks = ["sh", "-c", 'RANK=0 "$@" & RANK=1 "$@" && wait $!', "-"]
    done = job(*script, under=ranks, options=TUNING, GLOO_SOCKET_IFNAME="lo")
    assert done.stderr.startswith("convcache: PyTorch: 5 hits, 5 searches")
    [environment] = cache.environments()
    assert len(list(cache.entries(environment))) == 5


def test_a_data_loaders_workers_convolve_in_silence(job):
    script = (
        MODEL,
        "train(model)",
        "blur = lambda _: [model(images[:1]).sum().item() for _ in range(3)]",
        "print(len(list(torch.utils.data.DataLoader(range(4), num_workers=1, collate_fn=blur))))",
    )
    done = job(*script, options=TUNING)
    # gRPC's C++ prints a line of its own at one fork in hundreds.
    lines = [line for line in done.stderr.splitlines() if not re.search(r"\.cc:\d+\]", line)]
    assert (done.said[1], len(lines)) == (4, 1)


def test_a_job_may_import_convcache_before_torch(job):
    script = "import convcache.torch", MODEL, "train(model, 1)"
    done = job(*script, CONVCACHE_TUNE_TORCH=1, CONVCACHE_PRELOAD=1)
    assert done.only_summary == "PyTorch: 0 hits, 0 searches, 5 misses"


@pytest.mark.parametrize(
    ("sabotage", "warning"),
    [
        ("sys.modules['convcache'] = None", "failed in the job: ModuleNotFoundError"),
        ("os.environ['TORCH_DEVICE_BACKEND_AUTOLOAD'] = '0'", "--tune-torch did nothing"),
    ],
)
def test_a_fault_of_ours_never_breaks_import_torch(job, sabotage, warning):
    done = job("import os, sys", sabotage, MODEL, "train(model)", options=TUNING)
    assert (len(done.said), done.stderr.count("warning")) == (1, 1)
    assert warning in done.stderr


def test_in_an_outage_its_results_serve_the_next_job_and_are_sent_later(job, sqlite_url, connect):
    with Server(sqlite_url) as server:
        server.kill()
        there = {"options": TUNING, "CONVCACHE_SERVER": server.address}
        cold, warm = (job(MODEL, "train(model)", **there) for _ in range(2))
        assert cold.stderr.count("warning") == 1
        assert "Kept 5 results on this host" in cold.last_line
        assert warm.summary.endswith("PyTorch: 5 hits, 0 searches")
        server.start()
        assert job("pass", CONVCACHE_SERVER=server.address).moved[1] == 5
        [stats] = connect(server.address).namespace_stats().environments
    assert (stats.entries, stats.hits, stats.searches, stats.seconds_saved) == (5, 5, 5, 0)


def test_a_job_outlives_a_killed_run(start):
    running = start(
        MODEL, "print('[\"waiting\"]', flush=True), input()", "train(model)", options=TUNING
    )
    running.until_it_waits()
    running.process.kill()
    running.resume()
    assert len(json.loads(running.process.stdout.readline())) == 4


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
@pytest.mark.parametrize(
    ("name", "problems"),
    [("microsoft/resnet-50", 46), ("openai/whisper-tiny", 2), ("facebook/wav2vec2-base-960h", 8)],
)
def test_a_pretrained_model_gives_the_same_results_and_is_tuned_once(job, tmp_path, name, problems):
    import torch

    def run(output, *options):
        command = sys.executable, ROOT / "tests/support/real_model.py", name, output
        hub = {k: v for k, v in os.environ.items() if not k.startswith("CONVCACHE_")}
        summary = job(command=command, options=options, **hub).summary
        return summary, torch.load(tmp_path / output)

    (_, expected), cold, warm = run("stock.pt"), run("cold.pt", *TUNING), run("warm.pt", *TUNING)
    assert cold[0].startswith(f"PyTorch: 0 hits, {problems} searches")
    assert warm[0] == f"PyTorch: {problems} hits, 0 searches"
    for _, found in (cold, warm):
        for ours, theirs in zip(found, expected, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 * theirs.abs().max().item())


def test_an_algorithm_that_cannot_run_here_is_no_hit(job, cache):
    job(MODEL, "train(model)", options=TUNING)
    [environment] = cache.environments()
    problem = Problem(next(cache.entries(environment)).problem)
    cache.record(environment, problem, [Measurement(name="from a later release", seconds=1e-6)])
    done = job(MODEL, "train(model)", options=[*TUNING, "--require-hits"], status=90)
    assert done.last_line.startswith(f"  fell back on {problem} in ")


def test_with_suggest_a_new_size_runs_a_guess(job, cache):
    job(MODEL, "train(model)", options=TUNING)
    [environment] = cache.environments()
    problems = [Problem(entry.problem) for entry in cache.entries(environment)]
    cache.forget(environment)
    winner = Measurement(name="channels_last", seconds=1e-6, workspace=0)
    cache.record_many(environment, [(problem, [winner]) for problem in problems])

    script = MODEL, "images = torch.randn(3, 3, 24, 24)", "train(model, steps=1)"
    done = job(*script, options=[*TUNING, "--suggest"])
    assert done.only_summary == "PyTorch: 0 hits, 0 searches, 5 guesses"
    assert done.said[0] == pytest.approx(job(*script).said[0], rel=1e-4)
    assert len(list(cache.entries(environment))) == len(problems)
