"""`tune(..., suggest=True)`."""

import copy
import gc
import pickle

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch")

from torch import nn

from convcache import Measurement, Problem
from convcache._session import Session
from convcache.torch import environment, restore, tune
from convcache.torch._algorithms.candidates import CANDIDATES
from convcache.torch._race import Comparison
from convcache.torch._unseen import _GuessRunner


def image(side):
    return torch.randn(1, 16, side, side)


def teach(cache, side, *names, packing_pays=True):
    problem = Problem.convolution((1, 16, side, side), (16, 16, 3, 3), variant="bias")
    native = Comparison(2, suits_training=packing_pays).to_native()
    runs = [
        Measurement(name=name, seconds=n, workspace=n * 100, native=native)
        for n, name in enumerate(names, 1)
    ]
    cache.record(environment(), problem, runs)


@pytest.fixture
def layer():
    return nn.Conv2d(16, 16, 3).eval()


@pytest.fixture
def ran(runs):
    def ran(layer, side):
        stock, input = copy.deepcopy(layer), image(side)
        restore(stock)
        runs.clear()
        torch.testing.assert_close(layer(input), stock(input), atol=1e-4, rtol=0)
        return runs[:]

    return ran


def test_an_unseen_shape_runs_the_first_suggestion_that_applies(cache, layer, ran):
    teach(cache, 16, "from_a_later_release", "matmul", "im2col", "default")
    tune(layer, image(16), cache=cache)
    assert ran(layer, 20) == []

    tune(layer, image(16), cache=cache, suggest=True)
    assert ran(layer, 20) == ran(copy.deepcopy(layer), 24) == ["im2col"]
    assert ran(pickle.loads(pickle.dumps(layer)), 20) == []
    assert (cache.stats.tuned, len([*cache.entries(environment())])) == (0, 1)

    tune(layer, image(16), cache=cache)
    assert ran(layer, 20) == []


def test_an_answer_beats_a_guess_and_the_default_can_be_either(cache, layer, ran):
    teach(cache, 16, "default", "im2col")
    teach(cache, 200, "im2col", "default")
    teach(cache, 201, "channels_last")
    tune(layer, image(16), cache=cache, suggest=True)
    assert [ran(layer, side) for side in (16, 18, 208, 201)] == [
        [],
        [],
        ["im2col"],
        ["channels_last"],
    ]


def test_a_shape_keeps_its_algorithm_and_few_keep_a_packed_weight(cache, layer, ran):
    teach(cache, 16, "winograd")
    tune(layer, image(16), cache=cache, suggest=True)
    sides = range(17, 37)
    assert [ran(layer, side) for side in sides] == [["winograd"]] * len(sides)
    cache.block(environment(), "winograd")
    assert (ran(layer, 17), ran(layer, 40)) == (["winograd"], [])
    gc.collect()
    packed = [x for x in gc.get_objects() if type(x) is _GuessRunner and x._packed]
    assert len(packed) <= 9


def test_the_limit_holds_for_guesses(cache, layer, ran):
    teach(cache, 16, "im2col")
    tune(layer, image(16), cache=cache, max_workspace=150, suggest=True)
    assert (ran(layer, 17), ran(layer, 32)) == (["im2col"], [])


def test_a_guess_that_raises_gives_way_to_the_default(cache, layer, ran, monkeypatch):
    def refuse(*_):
        raise RuntimeError("not for this shape")

    teach(cache, 16, "im2col")
    tune(layer, image(16), cache=cache, suggest=True)
    monkeypatch.setattr(CANDIDATES["forward"]["im2col"], "run", refuse)
    assert (ran(layer, 20), ran(layer, 20)) == (["im2col"], [])


@pytest.mark.parametrize("packing_pays", [False, True])
def test_a_guess_that_packs_waits_for_a_shape_to_repeat(cache, layer, ran, packing_pays):
    teach(cache, 16, "winograd", packing_pays=packing_pays)
    tune(layer, image(16), cache=cache, suggest=True)
    at_once = ["winograd"] * packing_pays
    assert (ran(layer, 20), ran(layer, 20)) == (at_once, ["winograd"])
    assert ran(layer.train(), 20) == at_once


@pytest.mark.parametrize("side", [20, 17], ids=["a guess", "an answer"])
def test_until_then_the_next_guess_stands_in(cache, layer, ran, side):
    for tuned in (16, 17):
        teach(cache, tuned, "winograd", "fft", "im2col", "default", packing_pays=False)
    tune(layer, image(16), cache=cache, suggest=True)
    assert (ran(layer, side), ran(layer, side)) == (["im2col"], ["winograd"])


@pytest.mark.parametrize(("wait", "then"), [(0, ["im2col"]), (3600, [])])
def test_a_shape_that_came_in_an_outage_is_asked_about_later(
    cache, layer, ran, monkeypatch, wait, then
):
    monkeypatch.setattr("convcache.torch._unseen._ASK_AGAIN_SECONDS", wait)
    teach(cache, 16, "im2col")
    tune(layer, image(16), cache=cache, suggest=True)
    with monkeypatch.context() as outage:
        outage.setattr(Session.of(cache).fail_open, "_can_read", False)
        assert ran(layer, 20) == []
    assert ran(layer, 20) == then


def test_a_shape_with_no_guess_keeps_to_the_default(cache, layer, ran, monkeypatch):
    monkeypatch.setattr("convcache.torch._unseen._ASK_AGAIN_SECONDS", 0)
    teach(cache, 16, "default")
    tune(layer, image(16), cache=cache, suggest=True)
    assert ran(layer, 20) == []
    teach(cache, 20, "im2col")
    assert ran(layer, 20) == []


def test_a_shape_that_was_tuned_gets_no_guess(cache, layer, ran):
    teach(cache, 16, "default")
    teach(cache, 17, "im2col")
    report = tune(layer, image(16), cache=cache, suggest=True)
    cache.forget(environment(), [report.layers[0].problem])
    assert (ran(layer, 16), ran(layer, 18)) == ([], ["im2col"])


def test_with_no_server_or_a_bad_shape_it_is_an_ordinary_layer(connect, nobody, layer, ran):
    tune(layer, image(8), cache=connect(nobody, strict=False), suggest=True)
    assert ran(layer, 20) == []
    with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
        layer(image(2))
