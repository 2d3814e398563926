"""Busy hosts, warm starts, snapshots, compiled models and GPUs' quirks."""

import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch")

from torch import nn

import convcache
import convcache.torch
from convcache._core import limits
from convcache.torch import _environment, _faults, _measuring, _race, _serving
from convcache.torch._measuring import workspace_in

CPU = torch.device("cpu")


def column(report, name):
    return [getattr(row, name) for row in report.layers]


def stack(count):
    return nn.Sequential(*(nn.Conv2d(n + 1, n + 2, 3, padding=1) for n in range(count))).eval()


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


@pytest.fixture
def busy_core():
    """Shares one core between this thread and a process that never sleeps."""
    if not os.path.exists("/proc/self/schedstat"):  # noqa: PTH110
        pytest.skip("needs Linux's scheduler statistics")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    program = "import time\nprint(flush=True)\nwhile time.process_time() < 30: pass"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as rival:
        rival.stdout.readline()
        yield
        rival.kill()
    os.sched_setaffinity(0, cores)


def test_on_a_busy_core_one_thread_is_timed_by_its_cpu_time_and_several_are_disturbed(busy_core):
    timing = _measuring.time_calls(lambda: spin(0.1), CPU)
    assert timing == (pytest.approx(0.1, rel=0.2), False)
    torch.set_num_threads(2)
    assert _measuring.time_calls(lambda: spin(0.1), CPU).is_disturbed


def test_a_disturbed_lap_is_repeated(monkeypatch):
    timings = iter([_measuring.Timing(9.0, is_disturbed=True), _measuring.Timing(1.0)])
    monkeypatch.setattr(_race, "time_calls", lambda *_: next(timings))
    _race._run_lap(entrant := _race.Entrant("any", None), CPU)
    assert entrant.laps == [1.0]


@pytest.mark.parametrize("busy", [{1}, {0, 1, 2, 3}])
def test_a_race_that_stays_disturbed_is_not_shared(cache, monkeypatch, busy):
    def race(conv, limit):
        with monkeypatch.context() as patch:
            if conv.input[1] - 1 in busy:
                patch.setattr(
                    _race, "time_calls", lambda *_: _measuring.Timing(1.0, is_disturbed=True)
                )
            return _race.race(conv, limit)

    monkeypatch.setattr(_serving, "race", race)
    report = convcache.torch.tune(stack(4), torch.randn(1, 1, 4, 4), cache=cache)
    assert column(report, "status") == ["not tuned" if n in busy else "tuned" for n in range(4)]
    assert "too busy" in report.layers[1].note
    stored = {convcache.Problem(e.problem) for e in cache.entries(convcache.torch.environment())}
    assert stored == {row.problem for row in report.layers if row.status == "tuned"}


@pytest.mark.parametrize(("page", "calls"), [(1000, 2), (4, 7)])
def test_a_warm_start_makes_two_calls_and_runs_no_default(
    serving, connect, runs, sent, monkeypatch, page, calls
):
    model, image = stack(10), torch.randn(1, 1, 4, 4)
    serving("im2col", stack(10), image)
    monkeypatch.setattr(limits, "PAGE_ITEMS", page)
    runs.clear()
    sent.clear()
    report = convcache.torch.tune(model, image, cache=connect())
    assert (column(report, "status"), runs) == (["cached"] * 10, ["im2col"] * 10)
    assert len(sent) == calls + (page < 10)  # Beyond one page, each other shape is looked up.


def test_a_model_runs_from_a_snapshot(serving, cli, runs, tmp_path):
    image = torch.randn(1, 1, 4, 4)
    serving("im2col", stack(2), image)
    cli("export", "--output", "saved.jsonl")
    snapshot, model = convcache.Snapshot(str(tmp_path / "saved.jsonl")), stack(3)
    report = convcache.torch.tune(model, image, cache=snapshot)
    assert column(report, "status") == ["cached", "cached", "not tuned"]
    runs.clear()
    model(image)
    assert runs == ["im2col"] * 2
    with pytest.raises(ValueError, match="need a server"):
        convcache.torch.tune(model, image, cache=snapshot, suggest=True)


def test_a_transposed_layer_has_one_row(serving):
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ConvTranspose2d(2, 1, 3))
    assert column(serving("im2col", model, torch.randn(1, 1, 4, 4)), "layer") == ["0", "1"]
    assert "forward" not in vars(model[1])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("how", ["wrapped", "in place", "forward"])
def test_a_compiled_part_is_not_reported_as_tuned(serving, how):
    model = nn.Sequential(stack(1), nn.Conv2d(2, 2, 1))
    if how == "wrapped":
        model[0] = torch.compile(model[0], backend="eager")
    elif how == "in place":
        model[0].compile(backend="eager")
    else:
        model[0].forward = torch.compile(model[0].forward, backend="eager")
    plain, compiled = serving("im2col", model, torch.randn(1, 1, 4, 4)).layers
    assert (plain.algorithm, compiled.status, compiled.speedup) == ("im2col", "not tuned", None)
    assert "compiled" in compiled.note


@pytest.mark.parametrize(
    ("message", "is_memory"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuFFT error: CUFFT_ALLOC_FAILED", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("CUDA error: out of memory", True),
        ("miopenStatusAllocFailed", True),
        ("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", False),
    ],
)
def test_a_librarys_allocation_error_is_no_failure_of_the_algorithm(message, is_memory):
    assert _faults.is_out_of_memory(RuntimeError(message)) == is_memory


def test_the_allocators_rounding_of_the_output_is_no_workspace():
    assert workspace_in([1024], output_bytes=600, block=512) == 0
    assert workspace_in([512, 1024, -512], output_bytes=600, block=512) == 512


@pytest.fixture
def gpu(monkeypatch):
    """Made-up properties of a GPU. Nothing runs on it."""
    properties = SimpleNamespace(major=9, gcnArchName="gfx90a:xnack-", multi_processor_count=104)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "AMD Radeon Graphics")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    return properties


def test_an_amd_gpu_goes_by_its_architecture_and_size(gpu, monkeypatch):
    assert "arch" not in convcache.torch.environment("cuda").tags
    monkeypatch.setattr(torch.version, "hip", "7.0")
    tags = convcache.torch.environment("cuda").tags
    assert (tags["arch"], tags["compute_units"]) == ("gfx90a:xnack-", "104")


def test_float32_is_checked_loosely_only_where_tf32_can_run(gpu, monkeypatch):
    conv = torch.float32, torch.device("cuda")
    assert _race.tolerance(*conv) == 1e-2
    for owner, name, value in (
        (gpu, "major", 7),
        (torch.version, "hip", "7.0"),
        (_environment.backends.cudnn, "enabled", False),
        (_environment.backends.cudnn.conv, "fp32_precision", "ieee"),
    ):
        before = getattr(owner, name)
        setattr(owner, name, value)
        try:
            assert _race.tolerance(*conv) == 1e-4, name
        finally:
            setattr(owner, name, before)
