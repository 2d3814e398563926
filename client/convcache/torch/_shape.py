"""One problem as a running job meets it: what it runs now, and what it has cost so far."""

import math
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache.torch._algorithms.candidate import DEFAULT, Runner
from convcache.torch._conv import Conv
from convcache.torch._report import LayerReport
from convcache.torch._serving import Served

# More layers than share a shape in one model. Beyond it, a weight is made anew for each call.
_MAX_LAYERS = 64
# A GPU's calls cannot be timed without stalling it, so their cost is estimated.
_GPU_MULTIPLICATIONS_A_SECOND = 1e14
_QUEUED = "it is queued, behind the budget or another worker's lease"


class Shape:
    """Runs its first choice of algorithm until `settle` replaces that, once."""

    def __init__(
        self,
        conv: Conv,
        environment: Environment,
        weight_is_constant: bool,
        on_recurrence: Callable[["Shape"], None],
    ) -> None:
        """`weight_is_constant` says that the weight is not being trained, so it is packed once."""
        self.conv, self.environment = conv, environment
        self.wants_tuning, self.has_recurred = True, False
        self.cost = 0.0
        """The seconds that its calls have taken while it wanted tuning."""
        self.attempts = 0
        self.on_fallback: Callable[[], None] = lambda: None
        """It is called if the served algorithm cannot run here, or fails."""
        self.changed_at: float | None = None
        self._weight_is_constant, self._on_recurrence = weight_is_constant, on_recurrence
        self._served: Served | None = None
        self._layers: set[object] = set()
        self._calls, self._note = 0, ""
        self.use(DEFAULT, None)

    @cached_property
    def problem(self) -> Problem:
        return self.conv.to_problem()

    def use(self, name: str, runner: Runner | None) -> None:
        self._copies = weakref.WeakKeyDictionary[torch.UntypedStorage, Runner]()
        self._name, self.runner = name if runner else DEFAULT, runner

    def settle(self, served: Served, now: float) -> None:
        """Takes the fleet's answer, `now` seconds into the job."""
        self._served, self.wants_tuning, runner = served, False, served.runner()
        if served.answer and served.answer.name != DEFAULT and not runner:
            self.on_fallback()
        runner = runner if runner and (self._weight_is_constant or runner.suits_training) else None
        name = served.answer.name if served.answer and runner else DEFAULT
        if name == self._name:
            return
        if self._calls:
            self.changed_at = now
            self._note = f"it ran {self._name} until {now:,.1f} s, for {self._calls:,} calls"
        self.use(name, runner)

    def give_up(self, why: str) -> None:
        self._served, self.wants_tuning = Served(self.conv, None, why_not_tuned=why), False

    def run(self, input: Tensor, weight: Tensor, extra: Tensor | None) -> Tensor:
        self._calls += 1
        if not self.wants_tuning:
            self.has_recurred = self._calls > 1
            return self._run(input, weight, extra)
        began = time.perf_counter()
        result = self._run(input, weight, extra)
        self.cost += time.perf_counter() - began if input.is_cpu else self._estimate()
        if not self.has_recurred:
            self._note_layer(weight)
        if self.has_recurred:
            self._on_recurrence(self)
        return result

    def report(self) -> LayerReport:
        why_not = _QUEUED if self.has_recurred else "it has not recurred"
        served = self._served or Served(self.conv, None, why_not_tuned=why_not)
        row = served.report(str(self.problem), is_training=not self._weight_is_constant)
        if row.algorithm != self._name:
            row = replace(row, algorithm=self._name, seconds=None, speedup=None)
        note = "; ".join(filter(None, (self._note, row.note)))
        return replace(row, note=note, changed_at=self.changed_at)

    def _note_layer(self, weight: Tensor) -> None:
        """Notes if a layer has met this shape before. Its twins in one pass do not count."""
        layer: object = weight.data_ptr()
        is_kept = self.conv.is_gradient or (weight.requires_grad and torch.is_grad_enabled())
        if not (is_kept or isinstance(weight, nn.Parameter)):
            # Made for this call, as by autocast, so the next layer's may get the same address.
            layer = weight[(0,) * weight.dim()].item() if weight.is_cpu else object()
        self.has_recurred = layer in self._layers or len(self._layers) >= _MAX_LAYERS
        self._layers = set() if self.has_recurred else self._layers | {layer}

    def _estimate(self) -> float:
        multiplications = math.prod(self.conv.output) * math.prod(self.conv.filter[1:])
        return multiplications / _GPU_MULTIPLICATIONS_A_SECOND

    def _run(self, input: Tensor, weight: Tensor, extra: Tensor | None) -> Tensor:
        if not (runner := self._runner_for(weight)):
            return self.conv.run_default(input, weight, extra)
        result = runner.run_or_default(input, weight, extra)
        if runner.failure:
            self._note = f"{self._name} failed: {runner.failure}"
            self.use(DEFAULT, None)
            self.on_fallback()
        return result

    def _runner_for(self, weight: Tensor) -> Runner | None:
        runner = self.runner
        if not (runner and runner.packs and self._weight_is_constant):
            return runner
        # Each layer keeps its own packed weight, for as long as the weight lives.
        storage = weight.untyped_storage()
        return self._copies.get(storage) or self._copies.setdefault(storage, runner.unpacked())


def is_constant(weight: Tensor) -> bool:
    """Returns whether a weight is worth packing: it is not being trained, or made for each call."""
    if not isinstance(weight, nn.Parameter):
        return False
    if not weight.requires_grad or torch.is_inference_mode_enabled():
        return True
    # A compiled step runs inside an `autograd.Function`, which turns off both modes of autograd.
    return not torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled()
