"""`tune` and `restore`, which work on a whole model."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from convcache._client import Client, connect
from convcache._core import checks
from convcache._core.answer import Answer
from convcache._core.checks import InvalidInputError
from convcache._core.measurement import Measurement
from convcache._core.problem import Problem
from convcache._snapshot import Snapshot
from convcache.torch import _layouts, _override
from convcache.torch._algorithms.candidate import Runner
from convcache.torch._conv import Conv
from convcache.torch._environment import environment
from convcache.torch._faults import FAULTS, HostBusyError, why_host_cannot_race
from convcache.torch._hooks.layer import HOOK, Layer, clear_runners, set_advisor, set_runner
from convcache.torch._hooks.tracing import (
    Example,
    Trace,
    compiled_modules,
    is_convolution_module,
    trace,
)
from convcache.torch._layouts import LAYOUTS, Layout
from convcache.torch._report import NOT_TUNED, LayerReport, Report
from convcache.torch._serving import Finder, Served, check_options
from convcache.torch._unseen import Advisor

_STOCK_HOOKS = {getattr(kind, HOOK) for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d)}


def tune(
    model: nn.Module,
    *example_inputs: Any,
    example_kwargs: Mapping[str, Any] | None = None,
    cache: Client | Snapshot | None = None,
    max_workspace: int | None = None,
    retune: bool = False,
    progress: bool = False,
    suggest: bool = False,
    race_layouts: bool = False,
) -> Report:
    """Makes each convolution layer of a model run its fastest algorithm.

    Convolutions that the cache lacks are tuned first, each by one worker of the fleet. Call it with
    the thread count, autocast and layout that the model will run with, and again for each other
    input shape.

    Args:
        model: The model to change in place.
        example_inputs: The arguments of one call of `model`. Only the layers that it reaches are
            tuned.
        example_kwargs: The keyword arguments of that call.
        cache: The client to use. Defaults to `convcache.connect()`. With a snapshot from
            `convcache.load`, nothing is tuned, and what it lacks runs PyTorch's default.
        max_workspace: The limit on the bytes that an algorithm may allocate beyond its output.
        retune: Measure in this process and record the results, even on a hit.
        progress: Draw a progress bar on standard error.
        suggest: When the model later meets another shape, run the cache's answer or else its
            suggestion, instead of PyTorch's default. The model queries `cache` once per new shape.
        race_layouts: Also time the whole model in channels-first and channels-last, and convert it
            to the faster. That changes the strides of its weights and outputs, so do it before
            you create an optimizer.

    Returns:
        What each layer now runs, and how fast that is.

    Raises:
        ValueError: An argument is invalid, or the model has uninitialized lazy modules.
        convcache.Error: The server failed, and `cache` is strict.
    """
    names = {m: name for name, m in checks.instance("model", model, nn.Module).named_modules()}
    limit = check_options(cache, max_workspace, retune=retune, suggest=suggest)
    kwargs = {} if example_kwargs is None else example_kwargs
    if not isinstance(kwargs, Mapping):
        raise InvalidInputError(f"example_kwargs must be a mapping, not {type(kwargs).__name__}")
    example = Example(example_inputs, dict(kwargs))
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise InvalidInputError("model has lazy modules; run it once, so that it has its weights")

    layers = [m for m in names if isinstance(m, Layer) and getattr(type(m), HOOK) in _STOCK_HOOKS]
    compiled = compiled_modules(model)
    layers = [layer for layer in layers if layer not in compiled]
    with connect() if cache is None else nullcontext(cache) as client, _override.suspended():
        planner = Planner(client, limit, retune, progress, model, layers, example)
        plan = planner.in_best_layout() if race_layouts else planner.as_it_is()

    advisor = Advisor(client, limit) if suggest and isinstance(client, Client) else None
    for layer in layers:
        set_advisor(layer, advisor)
    plan.apply()
    rows = (c.served.report(names[c.layer], is_training=c.layer.training) for c in plan.calls)
    return Report((*rows, *_untuned(names, compiled, plan.trace)), str(plan.layout or ""))


def restore(model: nn.Module) -> None:
    """Undoes `tune`, so that every layer of `model` runs PyTorch's default, in its old layout.

    Raises:
        ValueError: `model` is not an `nn.Module`.
    """
    for module in checks.instance("model", model, nn.Module).modules():
        clear_runners(module)
    _layouts.convert_back(model)


def _untuned(
    names: dict[nn.Module, str], compiled: set[nn.Module], found: Trace
) -> Iterator[LayerReport]:
    reached = {layer for layer, _ in found.calls}
    for module, name in names.items():
        if isinstance(module, Layer):
            if module in compiled:
                note = "it is compiled, and torch.compile chooses its own algorithms"
                yield LayerReport(name, NOT_TUNED, note=note)
            elif (module, None) in found.calls:
                yield LayerReport(name, NOT_TUNED, note="its tensors' type or device has no tuner")
            elif module not in reached:
                note = "the example inputs do not reach it, or its class convolves in its own way"
                yield LayerReport(name, NOT_TUNED, note=note)
        elif is_convolution_module(module):
            yield LayerReport(name, NOT_TUNED, note="it is transposed or quantized")
        elif isinstance(module, torch.jit.ScriptModule) and module.original_name.startswith("Conv"):
            yield LayerReport(name, NOT_TUNED, note="it is TorchScript")
    if found.other_calls:
        note = f"{found.other_calls} of its convolutions ran outside any layer that can be tuned"
        yield LayerReport("", NOT_TUNED, note=note)


class Call(NamedTuple):
    layer: Layer
    conv: Conv
    served: Served
    runner: Runner | None


class Plan(NamedTuple):
    trace: Trace
    calls: list[Call]
    layout: Layout | None = None

    def in_layout(self, layout: Layout) -> "Plan":
        """Returns the plan as that layout runs it. An untuned one keeps only the pins."""

        def overrule(call: Call) -> Call:
            answer = call.served.answer
            if layout.is_tuned or not (answer and call.runner) or answer.pinned:
                return call
            return call._replace(served=call.served._replace(is_overruled=True), runner=None)

        return Plan(self.trace, list(map(overrule, self.calls)), layout)

    def apply(self) -> None:
        for call in self.calls:
            set_runner(call.layer, call.conv, call.runner)


@dataclass
class Planner(Finder):
    """Finds the algorithms for a model's layers, and the layout to run them in."""

    model: nn.Module
    layers: list[Layer]
    example: Example

    def as_it_is(self) -> Plan:
        """Returns the plan for the model's present layout."""
        filters = [(m.out_channels, m.in_channels // m.groups, *m.kernel_size) for m in self.layers]
        found = trace(self.model, self.layers, self.example, self.known_runners(filters))
        calls = [(layer, conv) for layer, conv in found.calls if conv is not None]
        served = self.serve(conv for _, conv in calls)
        return Plan(found, [Call(m, c, served[c], served[c].runner()) for m, c in calls])

    def in_best_layout(self) -> Plan:
        """Converts the model to the fastest layout, and returns the plan for that."""
        _layouts.convert_back(self.model)
        plans: dict[bool, Plan] = {}
        answer = self._best_layout(plans) if _layouts.has_layout(self.model) else None
        if layout := LAYOUTS.get(answer.name if answer else ""):
            with self._trying(layout.is_last):
                return (plans.get(layout.is_last) or self.as_it_is()).in_layout(layout)
        return self.as_it_is()

    def _best_layout(self, plans: dict[bool, Plan]) -> Answer | None:
        """Returns the cache's answer. If that takes a race, it fills `plans` for each layout."""
        where = environment(_layouts.device_of(self.model))
        problem = _layouts.problem_of(self.model, self.example, self.max_workspace)
        answer = None if self.retune else self.cache.lookup(where, problem)
        if answer or isinstance(self.cache, Snapshot):
            return answer

        # Before the model's own lease, so that all workers share the tuning of the layers.
        for is_last in (False, True):
            with self._trying(is_last):
                plans[is_last] = self.as_it_is()
                _layouts.convert_back(self.model)
        entered = {x: plans[x.is_last].in_layout(x) for x in LAYOUTS.values() if x.is_last in plans}

        def race(_: Problem) -> list[Measurement]:
            hooks = {layout: plan.apply for layout, plan in entered.items()}
            return _layouts.race_layouts(self.model, self.example, hooks)

        try:
            return self.cache.get_or_tune(where, problem, race, retune=self.retune)
        except (HostBusyError, *FAULTS) as error:
            if not why_host_cannot_race(error):
                raise
            return None

    @contextmanager
    def _trying(self, is_last: bool) -> Iterator[None]:
        """Converts the model. If it cannot run so, converts it back and carries on."""
        _layouts.convert(self.model, is_last=is_last)
        with _layouts.tolerating_failure(), ExitStack() as undo:
            undo.callback(_layouts.convert_back, self.model)
            yield
            undo.pop_all()
