"""Idle workers make the real PyTorch search in the real cuDNN."""

import json
from dataclasses import replace

import pytest

from convcache import Problem
from support.cuda.calls import chosen
from support.processes import CONVCACHE, run

OFF = "cudnn.benchmark = False"


@pytest.fixture
def work(variables, python):
    def work(source, status=0, **more):
        command = (
            *CONVCACHE,
            "tune",
            "--wanted",
            "--library",
            "cudnn",
            "--program",
            python,
            "--json",
        )
        done = run(*command, env=variables | {"CONVCACHE_SOURCE": source} | more)
        assert done.returncode == status, done.stderr
        return done.stdout and json.loads(done.stdout)["tuned"], done.stderr

    return work


def test_what_a_job_with_benchmark_off_missed_is_tuned_and_the_next_job_hits(job, work, stored):
    script = (
        OFF,
        "train(nn.ConvTranspose2d(16, 8, 4, 2, 1), 2, 16, 10, 12)",
        "train(nn.Conv1d(8, 16, 5, stride=2, groups=2), 2, 8, 50, dtype=torch.bfloat16)",
        "forward(x=torch.randn(8 * 64 * 28 * 28 + 1).cuda()[1:].view(8, 64, 28, 28))",
        "forward(x=torch.randn(8, 64, 28, 28).cuda().to(memory_format=torch.channels_last))",
        "cudnn.allow_tf32, cudnn.benchmark_limit = False, 3",
        "forward()",
    )
    assert job(*script).summary.startswith("cuDNN: 0 hits, 0 searches, 9 misses")
    assert work("idle")[0] == len(stored.entries) == 9
    assert job(*script).summary == "cuDNN: 9 hits, 0 searches"


def test_a_deterministic_problem_is_tuned_under_that_setting(job, work, searched, stored, cache):
    problem = stored.problem.to_proto()
    problem.variant = "deterministic"
    cache.want(stored.environment, [Problem(problem)])
    assert work("first-host")[0] == 1
    assert job("cudnn.deterministic = True", "forward()").summary == "cuDNN: 1 hit, 0 searches"


def test_second_opinions_are_searches_of_their_own_and_outvote_a_broken_host(
    job, work, searched, stored, cache, cli
):
    cli("block", "--name", searched[5])
    assert [work(name, SPY_SEED="2")[0] for name in "aabc"] == [1, 0, 1, 0]
    assert [each.name for each in cache.sources()] == ["first-host", "a", "b"]
    assert len(stored.candidates()[searched[5]].samples) == 1
    assert [chosen(*job("spy(forward)").said)] == stored.served() != searched[:1]


def test_a_problem_that_fails_or_lacks_room_is_skipped(work, searched, stored, cache, on_stand_in):
    fitting, cramped, huge = (
        Problem.convolution((n, 64, 28, 28), (64, 64, 3, 3), padding=1) for n in (9, 340, 9999)
    )
    cache.want(stored.environment, {huge: 4, cramped: 3, Problem.opaque("fused"): 2, fitting: 1})
    tuned, said = work("first-host", STAND_IN_MEMORY_MB="260", **on_stand_in)
    assert tuned == 1
    for cause in ("PyTorch failed: CUDA out of memory", "no room", "not one plain convolution"):
        assert cause in said


def test_a_machine_with_no_gpu_says_so(work):
    _, said = work("idle", status=1, LD_PRELOAD="", CUDA_VISIBLE_DEVICES="")
    assert said.startswith("Error: cannot tune with cuDNN: PyTorch failed: ")


def test_a_worker_names_what_waits_under_other_tags(work, searched, stored, cache):
    cache.want(replace(stored.environment, tags={"cuda": "12"}), [stored.problem])
    assert "cannot tune the 1 problem wanted in" in work("first-host")[1]
