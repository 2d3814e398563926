"""When `tuning` looks a shape up, tunes it, and changes its algorithm. The races are rigged."""

import signal
import threading
import time
import weakref
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch")

from torch import nn

import convcache
from convcache import Measurement, Problem
from convcache.torch import _layouts, _race, _shape, _tuner, environment, tune, tuning
from convcache.torch._algorithms.candidates import CANDIDATES
from convcache.torch._conv import Conv
from convcache.torch._faults import HostBusyError
from convcache.torch._race import Comparison
from support.processes import Server, new_token

IM2COL = [Measurement(name="im2col", seconds=1, workspace=0)]


def image(side=8):
    return torch.randn(1, 4, side, side)


def problem(side=8):
    return Problem.convolution((1, 4, side, side), (4, 4, 3, 3), padding=1, variant="bias")


def column(report, name):
    return [getattr(row, name) for row in report.layers]


@pytest.fixture
def layer():
    return nn.Conv2d(4, 4, 3, padding=1).requires_grad_(False)


@pytest.fixture
def clock(monkeypatch):
    """The tuner's clock, which moves only when told to. A call costs its own CPU time."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(_tuner, "time", clock)
    monkeypatch.setattr(_shape, "time", SimpleNamespace(perf_counter=time.thread_time))
    return clock


@pytest.fixture
def raced(monkeypatch, clock):
    """The sides of the images that were raced. A race takes 10 seconds, and im2col wins it."""
    sides = []

    def race(conv, _limit):
        sides.append(conv.input[2])
        clock.now += 10
        return IM2COL

    monkeypatch.setattr(_tuner, "race", race)
    return sides


def test_a_shape_changes_once_and_the_report_says_when(cache, layer, raced, runs, clock):
    with tuning(cache=cache, budget=1) as report:
        layer(image()), layer(image())
        assert (raced, runs) == ([8], [])
        cache.block(environment(), "im2col")
        clock.now += 1000
        layer(image()), layer(image())
    assert (raced, runs) == ([8], ["im2col"] * 2)
    [row] = report.layers
    assert (row.changed_at, row.note) == (10, "it ran default until 10.0 s, for 2 calls")


def test_a_shape_is_settled_once_though_another_thread_was_running_it(
    cache, layer, raced, monkeypatch
):
    def held_up(*arguments):
        if threading.current_thread() is slow:
            is_running.set(), is_settled.wait()
        return run_default(*arguments)

    run_default, is_running, is_settled = Conv.run_default, threading.Event(), threading.Event()
    monkeypatch.setattr(Conv, "run_default", held_up)
    slow = threading.Thread(target=layer, args=[image()], daemon=True)
    with tuning(cache=cache, budget=1) as report:
        layer(image()), slow.start()
        assert is_running.wait(60)
        layer(image()), is_settled.set(), slow.join()
    assert (raced, column(report, "status")) == ([8], ["tuned"])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("casts", [False, True])
def test_shapes_that_never_recur_cost_one_call_each_though_twin_layers_share_them(
    cache, raced, sent, mode, casts
):
    model = nn.Sequential(*(nn.Conv2d(4, 4, 3, padding=1) for _ in range(9)))
    with tuning(cache=cache, budget=1) as report:
        for side in range(4, 24):
            with mode(), torch.autocast("cpu", enabled=casts):
                model(image(side))
    assert (raced, len(sent)) == ([], 20)
    assert set(column(report, "note")) == {"it has not recurred"}


def test_once_misses_have_cost_too_much_a_shape_is_looked_up_when_it_recurs(
    cache, layer, raced, runs, clock, sent, monkeypatch
):
    def slow(*arguments):
        clock.now += 0.1
        return look_up(*arguments)

    cache.record(environment(), problem(50), IM2COL)
    look_up = _tuner.Tuner._look_up
    monkeypatch.setattr(_tuner.Tuner, "_look_up", slow)
    with tuning(cache=cache):
        for side in (*range(4, 51), 50, 50):
            layer(image(side))
    assert (round(clock.now, 1), raced, runs) == (0.3, [], ["im2col"])


@pytest.fixture(params=[RuntimeError, TimeoutError])
def raised(request):
    return request.param


@pytest.fixture(params=["takes any", "deletes its arguments", "uninstalls itself", "is an object"])
def interrupt(request, raised):
    """Has a signal's handler raise, as PyTorch's does when a DataLoader's worker is killed."""

    def takes_any(*_):
        raise raised("a worker was killed")

    def deletes(number, frame, *, uninstalls=False):
        if uninstalls:
            signal.signal(number, signal.SIG_IGN)
        del number, frame
        takes_any()

    class Handler:
        def __call__(self, *arguments):
            del arguments
            takes_any()

    handlers = {
        "takes any": takes_any,
        "deletes its arguments": deletes,
        "uninstalls itself": partial(deletes, uninstalls=True),
        "is an object": Handler(),
    }
    before = signal.signal(signal.SIGUSR1, handlers[request.param])
    yield lambda *_: signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("during", ["the look-up", "the race", "the algorithm"])
def test_what_a_signal_handler_raises_reaches_the_job_and_blames_no_algorithm(
    cache, layer, monkeypatch, caplog, interrupt, raised, during
):
    if during == "the look-up":
        monkeypatch.setattr(_tuner, "environment", interrupt)
    if during == "the algorithm":
        cache.record(environment(), problem(), IM2COL)
    monkeypatch.setattr(CANDIDATES["forward"]["im2col"], "run", interrupt)
    with tuning(cache=cache), pytest.raises(raised, match="a worker was killed"):
        layer(image()), layer(image())
    assert not caplog.records
    assert len(list(cache.entries(environment()))) == (during == "the algorithm")


@pytest.mark.parametrize("options", [{}, {"race_layouts": True}])
def test_it_also_reaches_the_caller_of_tune(cache, layer, monkeypatch, interrupt, raised, options):
    monkeypatch.setattr(CANDIDATES["forward"]["im2col"], "run", interrupt)
    with pytest.raises(raised, match="a worker was killed"):
        tune(layer, image(), cache=cache, **options)
    assert cache.environments() == []


def test_a_shape_recurs_even_if_its_weight_is_new_each_time(cache, raced):
    weights = torch.randn(100, 4, 4, 3, 3)
    with tuning(cache=cache):
        for weight in weights:
            torch.conv2d(image(), weight)
    assert raced == [8]


def test_the_budget_limits_tuning_and_the_costliest_shape_goes_first(cache, layer, raced, clock):
    def epoch():
        for side in (4, 5, 400, 6):
            layer(image(side))

    with tuning(cache=cache, budget=0.1) as report:
        epoch(), epoch()
        clock.now = 99
        epoch()
        assert raced == [4]
        assert "queued" in report.layers[1].note
        clock.now = 100
        epoch()
        assert raced == [4, 400]
        clock.now = 1000
        epoch(), epoch()
    assert sorted(raced) == [4, 5, 6, 400]


def test_a_budget_of_0_and_a_snapshot_only_look_up(cache, cli, layer, raced, runs):
    cache.record(environment(), problem(), IM2COL)
    cli("export", "--output", "saved.jsonl")
    for options in ({"cache": cache, "budget": 0}, {"cache": convcache.load("saved.jsonl")}):
        with tuning(**options) as report:
            for side in (8, 9) * 2:
                layer(image(side))
        assert column(report, "status") == ["cached", "not tuned"]
    assert (raced, runs) == ([], ["im2col"] * 4)


@pytest.fixture(params=["algorithms", "cudnn", "mkldnn"])
def reproducible(request, monkeypatch):
    """Asks PyTorch for the same results in every run, in one of its three ways."""
    if request.param == "algorithms":
        torch.use_deterministic_algorithms(True)
    else:
        monkeypatch.setattr(getattr(torch.backends, request.param), "deterministic", True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("options", [{"budget": 1}, {"budget": 0}, {"suggest": True}])
def test_a_reproducible_job_gets_only_pins_and_neither_tunes_nor_wants(
    cache, layer, raced, runs, reproducible, options
):
    cache.record(environment(), problem(8), IM2COL)
    cache.record(environment(), problem(9), [*IM2COL, Measurement(name="channels_last", seconds=2)])
    cache.pin(environment(), problem(9), "channels_last")
    with tuning(cache=cache, **options) as report:
        for side in (8, 9, 10) * 3:
            layer(image(side))
    assert (raced, runs) == ([], ["channels_last"] * 3)
    assert column(report, "algorithm") == ["default", "channels_last", "default"]
    assert "reproducible" in report.layers[0].note
    assert problem(10) not in [Problem(each.problem) for each in cache.wanted(environment())]


def test_a_reproducible_job_gets_all_of_a_frozen_namespace_or_a_snapshot(
    cache, connect, cli, layer, raced, runs, reproducible
):
    cache.record(environment(), problem(), IM2COL)
    cache.freeze(frozen := f"{cache.namespace}-frozen")
    cli("export", "--output", "saved.jsonl")
    for fixed in (connect(namespace=frozen), convcache.load("saved.jsonl"), cache):
        with tuning(cache=fixed, budget=1):
            for side in (8, 9) * 2:
                layer(image(side))
    assert (raced, runs) == ([], ["im2col"] * 4)


def test_a_job_is_reproducible_only_while_its_flags_say_so(cache, layer, runs, monkeypatch):
    cache.record(environment(), problem(), IM2COL)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    with tuning(cache=cache):
        for benchmark, expected in [(True, ["im2col"]), (False, []), (True, ["im2col"])]:
            monkeypatch.setattr(torch.backends.cudnn, "benchmark", benchmark)
            runs.clear()
            layer(image())
            assert runs == expected


def test_a_setting_that_changes_mid_job_makes_another_environment(cache, layer, runs):
    cache.record(environment(), problem(), IM2COL)
    with tuning(cache=cache) as report:
        layer(image())
        torch.set_num_threads(2)
        layer(image())
    assert (column(report, "status"), runs) == (["cached", "not tuned"], ["im2col"])


def test_a_rank_never_waits_for_a_lease(cache, connect, layer, raced, runs, clock, sent):
    """The holder is stuck until this rank goes on, as if in a collective."""
    has_lease, has_joined = threading.Event(), threading.Event()

    def stuck(_):
        has_lease.set()
        has_joined.wait()
        return IM2COL

    hold = partial(connect().get_or_tune, environment(), problem(), stuck)
    holder = threading.Thread(target=hold, daemon=True)  # A failure leaves it stuck.
    holder.start()
    has_lease.wait()
    with tuning(cache=cache, budget=1) as report:
        for side in (8, 9) * 2:
            layer(image(side))
        clock.now += 1
        layer(image())
        sent.clear()
        for _ in range(50):
            layer(image())
        assert (raced, runs, sent) == ([9], [], [])

        has_joined.set()
        holder.join()
        clock.now += 1
        layer(image()), layer(image())
    assert (raced, runs) == ([9], ["im2col"])
    assert column(report, "status") == ["cached", "tuned"]


def test_a_job_with_no_budget_left_still_takes_what_others_tune(
    cache, connect, layer, raced, clock
):
    with tuning(cache=cache, budget=0.001) as report:
        for side in (8, 9) * 2:
            layer(image(side))
        connect().get_or_tune(environment(), problem(9), lambda _: IM2COL)
        clock.now += 5
        layer(image(9))
    assert (raced, column(report, "algorithm")) == ([8], ["im2col"] * 2)


def test_a_new_shape_may_run_a_suggestion_until_it_is_tuned(cache, layer, raced, runs):
    names = "winograd", "onednn_packed", "channels_last", "default"
    known = [Measurement(name=name, seconds=n) for n, name in enumerate(names, 1)]
    cache.record(environment(), problem(16), known)
    with tuning(cache=cache, suggest=True) as report:
        for _ in range(3):
            layer(image(18))
    assert runs == ["channels_last", "channels_last", "im2col"]
    assert "it ran channels_last until" in report.layers[0].note


@pytest.mark.parametrize("compiled", [False, True])
def test_training_skips_an_algorithm_whose_packing_eats_its_gain(cache, runs, compiled):
    native = Comparison(2, suits_training=False).to_native()
    slow_to_pack = Measurement(name="onednn_packed", seconds=1, native=native)
    cache.record(environment(), problem(), [slow_to_pack])
    layer = nn.Conv2d(4, 4, 3, padding=1)
    model = torch.compile(layer, backend="aot_eager") if compiled else layer
    with tuning(cache=cache, budget=0) as report:
        model(image())
        assert runs == []
        for mode in (torch.no_grad, torch.inference_mode):
            mode()(layer)(image())
    assert runs == ["onednn_packed"] * 2
    assert column(report, "algorithm") == ["default", "onednn_packed"]


def test_with_no_server_it_tunes_here_and_warns_once(connect, nobody, layer, raced, runs, caplog):
    with tuning(cache=connect(nobody, strict=False), budget=1):
        for side in (8, 9) * 3:
            layer(image(side))
    assert (raced, runs, len(caplog.records)) == ([8, 9], ["im2col"] * 2, 1)
    with pytest.raises(convcache.UnavailableError), tuning(cache=connect(nobody, timeout=1)):
        layer(image())


def test_with_a_readers_token_it_tunes_here_within_its_budget(connect, sqlite_url, layer, raced):
    token = new_token(sqlite_url, "read")
    with (
        Server(sqlite_url) as guarded,
        tuning(cache=connect(guarded.address, token=token)) as report,
    ):
        for side in (8, 9) * 3:
            layer(image(side))
    assert (raced, column(report, "algorithm")) == ([8], ["im2col", "default"])


def run_out_of_memory(*_):
    """Raises what the CPU's allocator does, which is no `torch.OutOfMemoryError`."""
    torch.empty(2**60)


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    ("fail", "note"),
    [
        (raising(HostBusyError()), "too busy"),
        (run_out_of_memory, "no room"),
        (raising(ZeroDivisionError()), "ZeroDivisionError"),
    ],
)
def test_a_race_that_ends_early_stores_nothing_and_frees_its_lease(
    cache, layer, clock, monkeypatch, caplog, fail, note
):
    attempts = []
    monkeypatch.setattr(_tuner, "race", lambda *_: fail(attempts.append(1)))
    with tuning(cache=cache, budget=1) as report:
        for clock.now in range(10):
            layer(image())
    assert (len(attempts), len(caplog.records)) == (3, 1)
    assert note in report.layers[0].note
    assert cache.get_or_tune(environment(), problem(), lambda _: IM2COL).name == "im2col"


def test_tune_leaves_a_layer_untuned_if_its_race_has_no_room(cache, layer, monkeypatch):
    monkeypatch.setattr(_race, "run_rounds", run_out_of_memory)
    monkeypatch.setattr(_layouts, "run_rounds", run_out_of_memory)
    report = tune(layer, image(), cache=cache, race_layouts=True)
    assert (column(report, "status"), report.layout) == (["not tuned"], "")
    assert column(report, "note") == ["there is no room for a race"]
    assert cache.environments() == []


@pytest.fixture(params=["tuning", "tune"])
def serve_im2col(request, cache, layer):
    """Returns a context in which `layer` is served im2col, by one of the two ways in."""
    cache.record(environment(), problem(), IM2COL)
    if request.param == "tuning":
        return tuning(cache=cache)
    tune(layer, image(), cache=cache)
    return nullcontext()


@pytest.mark.parametrize(
    ("fail", "is_final"),
    [
        (run_out_of_memory, False),
        (raising(torch.OutOfMemoryError()), False),
        (raising(MemoryError()), False),
        (raising(IndexError()), True),
    ],
)
def test_an_algorithm_that_raises_gives_way_to_the_default(
    serve_im2col, layer, runs, monkeypatch, caplog, fail, is_final
):
    monkeypatch.setattr(CANDIDATES["forward"]["im2col"], "run", fail)
    expected = torch.conv2d(x := image(), layer.weight, layer.bias, padding=1)
    with serve_im2col:
        assert all(torch.equal(layer(x), expected) for _ in range(2))
    assert (len(runs), len(caplog.records)) == ((1, 1) if is_final else (2, 0))


def test_what_a_failed_algorithm_allocated_is_free_when_the_default_runs(
    serve_im2col, layer, monkeypatch
):
    def fail(*_):
        allocated.add(scratch := torch.empty(1))
        run_out_of_memory(scratch)

    allocated, left = weakref.WeakSet(), []
    monkeypatch.setattr(CANDIDATES["forward"]["im2col"], "run", fail)
    monkeypatch.setattr(Conv, "run_default", lambda _, x, *__: left.append(len(allocated)) or x + 0)
    with serve_im2col:
        layer(image())
    assert left == [0]


def test_what_a_signal_handler_raises_reaches_a_job_whose_algorithm_is_running(
    serve_im2col, layer, monkeypatch, interrupt, raised, runs
):
    with serve_im2col:
        with monkeypatch.context() as patch:
            patch.setattr(CANDIDATES["forward"]["im2col"], "run", interrupt)
            with pytest.raises(raised, match="a worker was killed"):
                layer(image())
        layer(image())
    assert runs == ["im2col"] * 2


def test_a_fault_of_ours_leaves_a_convolution_to_pytorch(cache, layer, monkeypatch, caplog):
    monkeypatch.setattr(_tuner, "environment", None)
    with tuning(cache=cache):
        assert layer(image()).shape == layer(image(8)).shape
        layer(image(9))
    assert caplog.text.count("runs without the cache") == 1


@pytest.mark.parametrize("budget", [0, 1])
def test_only_so_many_shapes_are_kept_and_those_that_recur_stay(
    cache, layer, raced, monkeypatch, budget
):
    monkeypatch.setattr(_tuner, "_MAX_SHAPES", 6)
    with tuning(cache=cache, budget=budget) as report:
        for side in (8, 8, *range(9, 40), 8):
            layer(image(side))
    assert len(report.layers) <= 6
    assert (report.layers[0].problem, report.layers[-1].problem) == (problem(8), problem(39))
