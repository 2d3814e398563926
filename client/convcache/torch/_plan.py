"""Finds the algorithms for a model's layers, and for `race_layouts` the layout to run them in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from convcache._client import Client
from convcache._core.answer import Answer
from convcache._core.measurement import Measurement
from convcache._core.problem import Problem
from convcache._snapshot import Snapshot
from convcache.torch import _layouts
from convcache.torch._algorithms.candidate import Runner
from convcache.torch._conv import Conv
from convcache.torch._environment import environment
from convcache.torch._faults import FAULTS, HostBusyError, why_host_cannot_race
from convcache.torch._hooks.layer import Layer
from convcache.torch._hooks.module import set_runner
from convcache.torch._hooks.tracing import Example, Trace, trace
from convcache.torch._layouts import LAYOUTS, Layout
from convcache.torch._serving import Served, known_runners, serve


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
class Planner:
    model: nn.Module
    layers: list[Layer]
    example: Example
    cache: Client | Snapshot
    max_workspace: int | None
    retune: bool
    progress: bool

    def as_it_is(self) -> Plan:
        """Returns the plan for the model's present layout."""
        cache, limit = self.cache, self.max_workspace
        filters = [(m.out_channels, m.in_channels // m.groups, *m.kernel_size) for m in self.layers]
        found = trace(self.model, self.layers, self.example, known_runners(cache, filters, limit))
        calls = [(layer, conv) for layer, conv in found.calls if conv is not None]
        convs = (conv for _, conv in calls)
        served = serve(convs, cache, limit, retune=self.retune, progress=self.progress)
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
