"""`tuning` serves whatever convolutions run inside it, and changes nothing else."""

import copy
import pickle
import random
import sys
import threading

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch")

from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from convcache import Measurement, Problem
from convcache.torch import _stock, environment, tune, tuning
from convcache.torch._algorithms.candidates import CANDIDATES
from convcache.torch._measuring import time_calls
from support.processes import run
from support.samples import eventually

X = torch.randn(2, 4, 12, 12)
KINDS = ["forward", "backward_data", "backward_filter"]


def close(ours, theirs, within=1e-4):
    torch.testing.assert_close(ours, theirs, rtol=within, atol=within)


def step(model, x=X):
    """Returns the output and every gradient."""
    x = x.clone().requires_grad_()
    y = model(x)
    weights = list(model.parameters()) if isinstance(model, nn.Module) else []
    return y, *torch.autograd.grad(y.float().sin().sum(), [x, *weights])


@pytest.fixture
def through(cache, runs):
    """Does some work with one algorithm served for all that it meets, and checks the result."""

    def through(name, work, within=1e-4):
        expected = work()
        with tuning(cache=cache, budget=0) as report:
            work()
        for row in report.layers:
            cache.record(environment(), row.problem, [Measurement(name=name, seconds=1)])
        runs.clear()
        with tuning(cache=cache, budget=0) as report:
            found = work()
        close(found, expected, within)
        assert {row.algorithm for row in report.layers} == {name}
        assert len(runs) >= len(report.layers)
        return report, found, expected

    return through


def test_one_job_tunes_all_three_passes_and_the_next_tunes_nothing(connect):
    first, second, model = connect(), connect(), nn.Conv2d(4, 4, 7, padding=3, groups=4)
    with tuning(cache=first, budget=1) as cold:
        step(model)
        assert [(row.problem.kind, row.status) for row in cold.layers] == [
            (kind, "not tuned") for kind in KINDS
        ]
        step(model)
    with tuning(cache=second) as warm:
        step(model)
    assert (first.stats.tuned, second.stats.tuned) == (3, 0)
    assert [(r.status, r.algorithm) for r in warm.layers] == [
        ("cached", row.algorithm) for row in cold.layers
    ]
    assert all(row.changed_at is None for row in warm.layers)
    assert str(warm).split()[:2] == ["problem", "algorithm"]
    assert "backward_filter f32 NCHW 2x4x12x12 * 4x1x7x7" in str(warm)
    assert pickle.loads(pickle.dumps(warm)).layers == warm.layers
    assert not any(c.withheld for entry in first.entries(environment()) for c in entry.candidates)


def test_it_shares_its_entries_with_tune(cache):
    model = nn.Sequential(nn.Conv2d(4, 8, 3, padding="same"), nn.Conv2d(8, 8, 1, bias=False))
    tuned = tune(copy.deepcopy(model), X, cache=cache)
    with tuning(cache=cache) as report, torch.no_grad():
        model(X)
    assert [(row.problem, row.algorithm, row.status) for row in report.layers] == [
        (row.problem, row.algorithm, "cached") for row in tuned.layers
    ]


def test_a_layer_that_tune_serves_gets_only_its_gradients_from_tuning(serving, cache):
    serving("channels_last", model := nn.Conv2d(4, 8, 3), X)
    with tuning(cache=cache, budget=0) as report:
        tune(nn.Conv2d(4, 2, 1), X, cache=cache)
        step(model)
    assert [row.problem.kind for row in report.layers] == KINDS[1:]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 25, padding=3), (2, 4, 40)),
        (nn.Conv2d(4, 6, 5, padding=2, groups=2, padding_mode="reflect"), (4, 9, 9)),
        (nn.Conv3d(2, 2, 3, padding=1), (2, 2, 4, 5, 6)),
        (nn.ConvTranspose2d(4, 6, 5, padding=1, groups=2), (2, 4, 7, 8)),
        (nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(4, 2, 25)), (1, 4, 9)),
    ],
    ids=lambda each: type(each).__name__,
)
def test_each_kind_of_layer_is_served_in_every_pass(through, layer, shape):
    x = torch.randn(shape)
    report, found, expected = through("fft", lambda: step(layer, x))
    assert sorted(row.problem.kind for row in report.layers) == sorted(KINDS)
    assert [each.stride() for each in found] == [each.stride() for each in expected]


def test_a_transposed_layer_is_stored_as_the_data_gradient_that_it_is(through):
    layer = nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1)
    report, *_ = through("channels_last", lambda: step(layer))
    shapes = {"input": (2, 6, 24, 24), "filter": (4, 6, 3, 3), "stride": 2, "padding": 1}
    assert [row.problem for row in report.layers] == [
        Problem.convolution(**shapes, kind="backward_data", variant="transposed bias"),
        Problem.convolution(**shapes, kind="forward", variant="transposed"),
        Problem.convolution(**shapes, kind="backward_filter", variant="transposed"),
    ]


def test_a_gradient_that_arrives_in_another_layout_is_another_problem(through):
    layer, last = nn.Conv2d(4, 4, 1), X.contiguous(memory_format=torch.channels_last)
    report, *_ = through(
        "matmul", lambda: [torch.autograd.grad(layer(X), layer.weight, g) for g in (X, last)]
    )
    assert [row.problem.kind for row in report.layers] == ["forward", *KINDS[2:] * 2]


def penalty(model):
    x = X.clone().requires_grad_()
    [slope] = torch.autograd.grad(model(x).square().mean(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), model.weight)


def in_a_thread(model):
    results = []
    thread = threading.Thread(target=lambda: results.append(step(model)))
    thread.start(), thread.join()
    return results


class Image(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "work",
    [
        lambda model: step(lambda x: functional.conv2d(x, model.weight, padding=1)),
        lambda model: step(lambda x: model(x).relu_()),
        lambda model: step(lambda x: checkpoint(model, x, use_reentrant=False)),
        lambda model: step(model, X.as_subclass(Image)),
        lambda model: torch.inference_mode()(model)(X),
        lambda model: torch.vmap(model)(X[None]),
        lambda model: torch.func.jvp(model, (X,), (X,)),
        lambda model: torch.func.grad(lambda x: model(x).square().sum())(X),
        lambda model: step(torch.jit.script(model)),
        lambda model: step(torch.export.export(model, (X,)).module()),
        lambda model: step(torch.compile(model, backend="aot_eager")),
        penalty,
        in_a_thread,
    ],
    ids=[
        *("functional", "in place", "checkpoint", "subclass", "inference", "vmap", "jvp", "grad"),
        *("script", "export", "compile", "second derivative", "thread"),
    ],
)
def test_it_serves_and_tunes_under(through, connect, work):
    model = nn.Conv2d(4, 4, 3, padding=1)
    _, _, expected = through("channels_last", lambda: work(model))
    with tuning(cache=connect(namespace=str(random.random())), budget=1) as report:
        results = [work(model) for _ in range(3)]
    close(results, [expected] * 3)
    assert report.layers[0].status == "tuned"


def test_autocast_makes_problems_in_its_own_type(through):
    model = nn.Conv2d(4, 4, 5)
    report, *_ = through("fft", lambda: step(torch.autocast("cpu")(model.forward)), within=0.1)
    assert all(" bf16 " in row.layer for row in report.layers)


def test_autocast_does_not_reach_into_a_float32_problem(through):
    layer = nn.Conv2d(4, 4, 1)

    @torch.autocast("cpu")
    def work():
        return step(torch.autocast("cpu", enabled=False)(layer.forward))

    through("matmul", work, within=1e-5)


def test_dynamo_does_not_compile_the_kernel(cache):
    def frames_compiled():
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        eager = torch.compiler.disable(lambda: torch.conv2d(X, X), recursive=False)
        torch.compile(lambda: eager(), backend="eager")()
        return torch._dynamo.utils.counters["frames"]["total"]

    stock = frames_compiled()
    with tuning(cache=cache) as report:
        assert (frames_compiled(), len(report.layers)) == (stock, 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_inductors_forward_and_backward_are_served(through):
    model = torch.compile(
        nn.Sequential(nn.Conv2d(4, 8, 5), nn.ReLU(), nn.Conv2d(8, 4, 5, groups=4))
    )
    report, *_ = through("fft", lambda: step(model))
    assert len(report.layers) == 6


def test_twin_layers_each_keep_a_packed_weight_that_never_goes_stale(through, monkeypatch):
    model = nn.Sequential(*(nn.Conv2d(4, 4, 5, padding=2) for _ in range(3)))
    packs, pack = [], CANDIDATES["forward"]["fft"].pack
    monkeypatch.setattr(
        CANDIDATES["forward"]["fft"], "pack", lambda *a: packs.append(1) or pack(*a)
    )

    @torch.no_grad()
    def work():
        results = [model(X), model(X)]
        model[1].weight.data.neg_()
        results.append(model(X))
        model[1].weight.data.neg_()
        return results

    through("fft", work)
    assert len(packs) == 3 + 1


def test_tuning_leaves_the_random_state_alone(cache):
    model = nn.Conv2d(4, 4, 5)
    before = torch.get_rng_state().tolist(), random.getstate()
    with tuning(cache=cache, budget=1):
        step(model), step(model)
    assert cache.stats.tuned == 3
    assert (torch.get_rng_state().tolist(), random.getstate()) == before


def test_what_has_no_tuner_or_is_wrong_is_left_to_pytorch(through, cache, caplog):
    layer = nn.Conv2d(4, 4, 5)
    through("fft", lambda: layer(X))
    wide = nn.ConvTranspose2d(4, 4, 2, dilation=3, output_padding=2)
    with tuning(cache=cache, budget=1) as report:
        for _ in range(2):
            assert layer(X[:0]).shape == (0, 4, 8, 8)
            assert functional.conv2d(X.long(), layer.weight.long()).dtype == torch.int64
            assert wide(X).shape == (2, 4, 17, 17)
            for wrong in (X.double(), X[:, :3], X[:, :, :2]):
                with pytest.raises(RuntimeError):
                    layer(wrong)
            with pytest.raises(RuntimeError, match="bias"):
                functional.conv2d(X, layer.weight, layer.bias[:1])
    assert (report.layers, caplog.text) == ((), "")


def test_blocks_nest_and_leave_nothing_behind(server, namespace):
    script = f"""
import torch, convcache, convcache.torch
from convcache.torch import tuning
cache = convcache.connect({server.address!r}, namespace={namespace!r})
torch.set_num_threads(1)
layer = torch.nn.Conv1d(1, 1, 1)
has = lambda: torch._C._dispatch_has_kernel_for_dispatch_key("aten::convolution", "CPU")
context = tuning(cache=cache, budget=1)
with context as outer:
    with tuning(cache=cache) as inner:
        layer(torch.ones(1, 1, 2))
    layer(torch.ones(1, 1, 3))
    print(has(), len(inner.layers), len(outer.layers))
layer(torch.ones(1, 1, 4))
print(has(), outer.layers[0].status)
with context:
    layer(torch.ones(1, 1, 3))
print(has(), outer.layers[0].status)
"""
    done = run(sys.executable, "-W", "error", "-c", script)
    assert (done.stdout, done.stderr) == ("True 1 1\nFalse not tuned\nFalse tuned\n", "")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", ["default", "im2col", "by_image"])
def test_a_model_that_is_traced_inside_it_is_the_stock_one(cache, name):
    def traced():
        graph = torch.jit.trace(model, X).inlined_graph
        return [
            (node.kind(), node.hasAttributes() and node.output().toIValue())
            for node in graph.nodes()
            if "GetAttr" not in node.kind()
        ]

    model = nn.Conv2d(4, 4, 3, padding=1)
    expected, problem = traced(), tune(copy.deepcopy(model), X, cache=cache).layers[0].problem
    cache.pin(environment(), problem, name)
    with tuning(cache=cache) as report:
        model(X)
        assert traced() == expected
    assert report.layers[0].algorithm == name


def test_batched_gradients_leave_the_race_to_a_later_call(cache, caplog):
    model = nn.Conv2d(4, 4, 3, padding=1)
    with tuning(cache=cache, budget=1) as report:
        for _ in range(5):
            y = model(X)
            torch.autograd.grad(y, model.weight, y.expand(3, *y.shape), is_grads_batched=True)
    assert not caplog.records
    assert "failed" not in str(report)


def test_threads_convolve_while_blocks_open_and_close(cache, monkeypatch):
    # These threads disturb every lap, so on a busy host the race would rightly be given up.
    monkeypatch.setattr(
        "convcache.torch._race.time_calls",
        lambda *arguments: time_calls(*arguments)._replace(is_disturbed=False),
    )
    layer, stop, results = nn.Conv2d(4, 4, 3), threading.Event(), []
    expected = layer(X)

    def convolve():
        while not stop.is_set():
            results.append(torch.allclose(layer(X), expected, atol=1e-4))

    threads = [threading.Thread(target=convolve) for _ in range(3)]
    context = tuning(cache=cache, budget=1)
    try:
        with context as report:
            for thread in threads:
                thread.start()
            eventually(lambda: [row.status for row in report.layers] == ["tuned"])
        for _ in range(50):
            with context:
                layer(X)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert (set(results), cache.stats.tuned) == ({True}, 1)


@pytest.mark.parametrize("kernel", ["convolution", "convolution_backward"])
def test_other_threads_run_while_pytorchs_own_kernel_does(kernel):
    weight, window = torch.randn(4, 4, 1, 1), ([1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    arguments = {
        "convolution": (X, weight, None, *window),
        "convolution_backward": (X, X, weight, None, *window, [True, True, False]),
    }[kernel]
    has_begun, has_run, kept = threading.Event(), threading.Event(), []
    interval = sys.getswitchinterval()
    # Now only the kernel can hand the GIL over. Freeing a tensor could too, so all are kept.
    sys.setswitchinterval(1000)
    try:
        threading.Thread(target=lambda: has_begun.wait() and has_run.set()).start()
        has_begun.set()
        while not has_run.is_set() and len(kept) < 50_000:
            kept.append(getattr(_stock, kernel)(*arguments))
        assert has_run.is_set()
    finally:
        sys.setswitchinterval(interval)


def test_bad_arguments_are_refused():
    for options in ({"budget": 2}, {"budget": "all"}, {"max_workspace": -1}, {"cache": "host:1"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            tuning(**options)
