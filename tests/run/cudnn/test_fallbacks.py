"""A hit never makes a job fail that would have run without it, and the cache hears why."""

import re

import pytest

from convcache import Measurement, Problem
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn
from support.cuda.calls import chosen, names

either_mode = pytest.mark.parametrize("mode", ["cudnn.benchmark = True", "cudnn.benchmark = False"])

# Its fastest engines turn the input into NHWC, in a workspace of about 200 MB.
LARGE = "spy(lambda: forward(512))"
# Room for the input and the output, of 103 MB each, and little more.
CRAMPED = "torch.cuda.set_per_process_memory_fraction(260e6 / torch.cuda.mem_get_info()[1])"


def failures(candidate):
    return [each.source for each in candidate.samples if each.outcome == pb.OUTCOME_FAILED]


@either_mode
@pytest.mark.parametrize(
    ("fault", "why"), [("SPY_NO_BUILD", "does not build"), ("SPY_NO_RUN", "failed to run")]
)
def test_an_engine_that_fails_is_replaced_and_reported(job, searched, stored, mode, fault, why):
    done = job(mode, "spy(forward)", **{fault: searched[0]})
    assert chosen(*done.said) != searched[0]
    assert f"warning: engine {searched[0]} {why}, so the job runs another for" in done.stderr
    assert done.summary.endswith("cuDNN: 0 hits, 0 searches, 1 fallback")
    assert failures(stored.candidates()[searched[0]]) == ["this-host"]
    assert stored.served() != searched[:1]


@either_mode
@pytest.mark.parametrize(
    "algorithm", [{"algo_id": 9999}, {"algo_id": 0, "tuning_knobs": {2: 10**6, 999: -1}}]
)
def test_an_engine_or_knob_that_cudnn_lacks_is_left_out(
    job, searched, stored, cache, mode, algorithm
):
    wrong = Measurement(dnn.AlgorithmProto(**algorithm), seconds=1e-9, workspace=0)
    cache.record(stored.environment, stored.problem, [wrong])
    [served] = stored.served()
    done = job(mode, "spy(forward)")
    assert names(*done.said, "ran")
    assert f"engine {served} does not build" in done.stderr
    assert failures(stored.candidates()[served]) == ["this-host"]


@either_mode
def test_an_engine_that_pytorch_filters_out_is_replaced(job, searched, stored, cache, mode):
    key = stored.problem.to_proto()
    key.variant = "tf32=off"
    tensor_core = Measurement(stored.entry.candidates[0].algorithm, seconds=1e-9, workspace=0)
    cache.record(stored.environment, type(stored.problem)(key), [tensor_core])
    done = job(mode, "cudnn.allow_tf32 = False", "spy(forward)")
    assert searched[0] not in names(*done.said, "ran")
    assert f"engine {searched[0]} is filtered out by PyTorch" in done.stderr
    [entry] = (entry for entry in stored.entries if entry.problem.variant)
    assert [failures(c) for c in entry.candidates if failures(c)] == [["this-host"]]


def test_an_engine_that_fails_only_after_its_timing_is_replaced(job, searched, stored):
    done = job("spy(forward)", SPY_NO_REAL_RUN=searched[0])
    runs = [call for call in done.said[0]["calls"] if call[0] in ("ran", "failed")]
    assert runs == [["ran", searched[0]], ["failed", searched[0]], ["ran", searched[1]]]
    assert done.summary.endswith("1 fallback")
    assert failures(stored.candidates()[searched[0]]) == ["this-host"]


def test_an_operator_that_filters_an_engine_out_does_not_spoil_it(job, searched, stored):
    before = stored.entry
    done = job(
        "x, w = torch.randn(8, 64, 28, 28).cuda(), torch.randn(64, 64, 3, 3).cuda()",
        "spy(lambda: torch.cudnn_convolution(x, w, (1, 1), (1, 1), (1, 1), 1, True, False, False))",
    )
    assert chosen(*done.said) != searched[0]
    assert stored.entry == before


@either_mode
def test_an_engine_with_no_room_is_replaced_for_that_job_alone(job, stored, mode):
    roomy = chosen(*job(LARGE).said)
    assert stored.candidates()[roomy].workspace > 100e6
    done = job(mode, CRAMPED, LARGE)
    assert chosen(*done.said) != roomy
    assert f"engine {roomy} has no room for its workspace" in done.stderr
    assert stored.served() == [roomy]
    assert failures(stored.candidates()[roomy]) == []


def test_a_search_with_little_room_is_recorded_under_its_largest_workspace(
    job, stored, on_stand_in
):
    cramped = {"STAND_IN_MEMORY_MB": 260, **on_stand_in}
    first = job(LARGE, **cramped)
    largest = max(candidate.workspace for candidate in stored.entry.candidates)
    assert stored.entry.tuned_under == pb.TuningLimits(widest=largest, narrowest=largest)

    second = job(LARGE, SPY_SEED=2, **cramped)
    assert second.summary == "cuDNN: 1 hit, 0 searches"
    assert chosen(*second.said) == chosen(*first.said)
    assert job(LARGE, **on_stand_in).summary == "cuDNN: 0 hits, 1 search"
    assert not stored.entry.tuned_under.HasField("widest")


def test_tied_times_lose_no_plan(job, on_stand_in):
    """Every time is the same, and the engine that is served then fails in its real run."""
    untimed = ["env", "-u", "SPY_SEED"]  # The stand-in's own clock always says 1 ms.
    timed = names(*job("spy(lambda: forward(9))", under=untimed, **on_stand_in).said, "timed")
    done = job("spy(lambda: forward(10))", under=untimed, SPY_NO_REAL_RUN=timed[0], **on_stand_in)
    assert names(*done.said, "failed")[:1] == timed[:1]
    assert chosen(*done.said) != timed[0]


def test_a_hit_falls_back_on_any_plan_that_a_search_would_have_found(job, searched):
    last = searched[-1]
    done = job("spy(forward)", SPY_NO_RUN=f"!({last})")
    assert chosen(*done.said) == last


def test_a_search_is_stored_if_its_last_plans_fail_but_not_if_the_gpu_has(job, stored, cache):
    timed = names(*job("spy(forward)", CONVCACHE_CUDNN=0).said, "timed")
    job("forward()", SPY_FAULT=timed[2], status=1)
    assert not cache.environments()
    job("forward()", SPY_NO_RUN=f"!({timed[0]}|{timed[1]})")
    assert sorted(stored.engines()) == sorted(timed[:2])


def test_a_served_engine_that_pytorchs_errata_name_is_reported(job, stored, cache):
    script = "train(nn.Conv3d(64, 64, 3, padding=1), 2, 64, 16, 32, 32, dtype=torch.bfloat16)"
    built = names(*job(f"spy(lambda: {script})").said, "built")
    [entry] = (each for each in stored.entries if each.problem.kind == dnn.BACKWARD_DATA)
    knobs = re.findall(r"k(\d+)=(-?\d+)", next(name for name in built if name.startswith("23{")))
    algorithm = dnn.AlgorithmProto(algo_id=23, tuning_knobs={int(k): int(v) for k, v in knobs})
    cache.record(stored.environment, Problem(entry.problem), [Measurement(algorithm, seconds=1e-6)])
    assert "is ruled out by PyTorch's errata" in job(script).stderr
    assert job(script).only_summary == "cuDNN: 3 hits, 0 searches"


def test_a_job_in_which_no_engine_works_fails_as_it_would_alone(job, searched):
    ours, stock = (job("forward()", SPY_NO_RUN="*", CONVCACHE_CUDNN=on, status=1) for on in (1, 0))
    for each in (ours, stock):
        assert "FIND was unable to find an engine" in each.stderr
