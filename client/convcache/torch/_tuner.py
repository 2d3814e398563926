"""Serves a running job's convolutions, and tunes those that recur, the costliest first.

It never waits for a lease: a shape that another worker is tuning keeps its algorithm, and is asked
about again later. So ranks cannot deadlock here, whatever else they wait for.
"""

import heapq
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from convcache._core.answer import Answer
from convcache._core.environment import Environment
from convcache._core.measurement import Measurement
from convcache._core.problem import Problem
from convcache._forks import ForkAware
from convcache._signals import SignalHandlers
from convcache._tuning.batch import Tune
from convcache.torch._algorithms.candidate import Runner
from convcache.torch._conv import Conv
from convcache.torch._environment import environment, is_reproducible, settings
from convcache.torch._faults import FAULTS, HostBusyError, warn_once, why_host_cannot_race
from convcache.torch._race import race
from convcache.torch._serving import Served
from convcache.torch._shape import Shape, is_constant

log = logging.getLogger("convcache")

_MAX_SHAPES = 20_000
_ASKED_AT_ONCE = 500
# What look-ups of new shapes may cost when they miss: this long, and this share of the time.
_MISS_SECONDS, _MISS_SHARE = 0.25, 0.01
_MAX_ATTEMPTS = 3
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 60.0


class TuningCache(Protocol):
    """What `Tuner` asks of a cache. No method waits for another worker.

    The defaults are those of a read-only cache, which never tunes and keeps no misses.
    """

    wants_guesses_itself: bool = False
    """Whether it puts a guessed problem on the wanted list by itself, once that recurs."""

    def is_reachable(self) -> bool:
        """Returns whether this process may call the other methods. A forked one may not."""
        return True

    def look_up(
        self, env: Environment, problem: Problem, limit: int | None, *, is_reproducible: bool
    ) -> Answer | None:
        """Returns the answer for a job that will not tune. A miss does not become wanted.

        A job that `is_reproducible` gets only what no tuning can change: a pin, or a frozen answer.
        """

    def get_or_tune_some(
        self, env: Environment, problems: list[Problem], tune: Tune | None, limit: int | None
    ) -> dict[Problem, Answer | None]:
        """Returns the answers of the problems that want no more tuning, and leaves out the rest.

        Given `tune`, it first tunes one problem: the first whose lease is free. None stands for a
        tuning that found nothing to serve. An exception from `tune` frees the lease, and is raised.
        """
        return {}

    def want(self, env: Environment, problem: Problem) -> None:
        """Puts a problem that missed on the wanted list."""
        return


class Tuner(ForkAware):
    """Picks what a call runs, and tells `on_event` how it came to each choice."""

    def __init__(
        self,
        cache: TuningCache,
        budget: float,
        max_workspace: int | None,
        guess: Callable[[Conv], tuple[str, Runner | None]] | None = None,
    ) -> None:
        self.shapes: dict[object, Shape] = {}
        self.on_event: Callable[[str, Shape], None] = lambda *_: None
        self._cache, self._budget, self._limit = cache, budget, max_workspace
        self._guess = guess
        self._by_call: dict[object, Shape | None] = {}
        self._tunes = budget > 0
        self._environments: dict[object, Environment] = {}
        self._queue: set[Shape] = set()
        self._began = self._last_news = self._ask_at = time.monotonic()
        self._spent = self._spent_on_misses = 0.0
        super().__init__()

    def reset_for_process(self) -> None:
        self._meeting, self._tuning = threading.RLock(), threading.Lock()

    def choose(
        self,
        input: Tensor,
        weight: Tensor,
        extra: Tensor | None,
        arguments: Sequence[Any],
        gradient: str | None = None,
    ) -> Shape | None:
        """Takes the arguments of `Conv.from_call`. None leaves the call to PyTorch."""
        weight_is_constant = not gradient and is_constant(weight)
        is_fixed = is_reproducible(input.is_cpu)
        place = input.device, settings(input.is_cpu)
        call = (
            (input.shape, input.stride(), input.dtype),
            (weight.shape, weight.stride(), weight.dtype),
            None if extra is None else (extra.shape, extra.stride(), extra.dtype),
            (repr(arguments), gradient, weight_is_constant, is_fixed, place),
        )
        if (shape := self._by_call.get(call)) is None and call not in self._by_call:
            with self._meeting:
                if len(self._by_call) >= _MAX_SHAPES:
                    self._forget_rare_shapes()
                handlers = SignalHandlers()
                try:
                    if conv := Conv.from_call(input, weight, extra, arguments, gradient):
                        shape = self._meet(conv, weight_is_constant, is_fixed, place)
                except FAULTS as error:
                    handlers.raise_if_theirs(error)
                    warn_once(f"a convolution on {input.device} runs without the cache: {error!r}")
                self._by_call[call] = shape
        if shape is None or shape.runner or shape.wants_tuning:
            return shape
        # A settled default is left to PyTorch, which computes both gradients in one call. A forward
        # pass is watched until it recurs, so that it is not forgotten as rare.
        return None if gradient or shape.has_recurred else shape

    def _meet(
        self, conv: Conv, weight_is_constant: bool, is_fixed: bool, place: object
    ) -> Shape | None:
        """Returns a call's shape, and looks it up if it is new. A fixed one is reproducible."""
        if place not in self._environments:
            self._environments[place] = environment(conv.device)
        key = self._environments[place], conv, weight_is_constant, is_fixed
        if key in self.shapes or len(self.shapes) >= _MAX_SHAPES:
            return self.shapes.get(key)
        if not self._cache.is_reachable():
            return None  # As in a DataLoader's worker.
        shape = Shape(conv, key[0], weight_is_constant, self._on_recurrence)
        shape.on_fallback = lambda: self.on_event("fallback", shape)
        is_hit = self._look_up_fixed(shape) if is_fixed else self._look_up_if_affordable(shape)
        self.on_event("hit" if is_hit else "guess" if shape.runner else "miss", shape)
        self.shapes[key] = shape
        return shape

    def _look_up_fixed(self, shape: Shape) -> bool:
        """Serves a reproducible job only what no tuning can change. Its misses are not wanted."""
        asked = shape.environment, shape.problem, self._limit
        if answer := self._cache.look_up(*asked, is_reproducible=True):
            shape.settle(Served(shape.conv, answer), 0)
            return True
        shape.give_up("the job is reproducible, so it gets only pins and frozen namespaces")
        return False

    def _look_up_if_affordable(self, shape: Shape) -> bool:
        """Looks a new shape up. Once misses have cost too much, that waits until it recurs."""
        began = time.monotonic()
        allowed = _MISS_SECONDS + _MISS_SHARE * (began - self._began)
        if self._tunes and not self._guess and self._spent_on_misses > allowed:
            return False
        if not (is_hit := self._look_up(shape)):
            self._spent_on_misses += time.monotonic() - began
        return is_hit

    def _look_up(self, shape: Shape) -> bool:
        cache, where, problem = self._cache, shape.environment, shape.problem
        if self._tunes:
            found = cache.get_or_tune_some(where, [problem], None, self._limit)
        else:
            answer = cache.look_up(where, problem, self._limit, is_reproducible=False)
            found = {problem: answer} if answer else {}
            shape.give_up("the cache has nothing for it, and this job tunes nothing")
        if found:
            shape.settle(Served(shape.conv, found[problem]), 0)
            return True
        if self._guess:
            shape.use(*self._guess(shape.conv))
        if not (shape.runner and cache.wants_guesses_itself):
            cache.want(where, problem)
        return False

    def _forget_rare_shapes(self) -> None:
        self._by_call = {}
        if len(self.shapes) > _MAX_SHAPES / 2:
            self.shapes = {key: shape for key, shape in self.shapes.items() if shape.has_recurred}

    def _on_recurrence(self, shape: Shape) -> None:
        if shape in self._queue and time.monotonic() < self._ask_at:
            return
        if not self._tuning.acquire(blocking=False):
            return
        try:
            if not shape.wants_tuning:  # Another thread settled it while this one ran it.
                return
            if shape not in self._queue:
                self._queue.add(shape)
                self._last_news, self._ask_at = time.monotonic(), min(self._ask_at, self._tune_at)
            is_due = time.monotonic() >= self._ask_at
            if is_due and self._cache.is_reachable() and not _cannot_race(shape.conv.device):
                self._work_off_queue(shape)
        finally:
            self._tuning.release()

    @property
    def _tune_at(self) -> float:
        """The time from which the budget allows another race."""
        return self._began + self._spent / self._budget

    def _work_off_queue(self, like: Shape) -> None:
        """Takes what others have tuned. If the budget allows, tunes one more shape."""
        began, place = time.monotonic(), (like.environment, like.conv.device)
        may_tune = began >= self._tune_at
        queued = (each for each in self._queue if (each.environment, each.conv.device) == place)
        shapes = {s.problem: s for s in heapq.nlargest(_ASKED_AT_ONCE, queued, lambda s: s.cost)}
        raced: Shape | None = None

        def tune(problem: Problem) -> list[Measurement]:
            nonlocal raced
            raced = shapes[problem]
            return race(raced.conv, self._limit)

        handlers = SignalHandlers()
        try:
            found = self._cache.get_or_tune_some(
                like.environment, list(shapes), tune if may_tune else None, self._limit
            )
            for problem, answer in found.items():
                shape = shapes[problem]
                self._settle(shape, Served(shape.conv, answer, was_tuned=shape is raced))
        except (HostBusyError, *FAULTS) as error:
            handlers.raise_if_theirs(error)
            self._set_aside(raced or like, error)
        finally:
            self._queue = {shape for shape in self._queue if shape.wants_tuning}
            now = time.monotonic()
            self._spent += now - began
            self._last_news = now if raced else self._last_news
            pause = min(max((now - self._last_news) / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            all_are_taken = may_tune and not raced
            self._ask_at = min(now + pause, math.inf if all_are_taken else self._tune_at)

    def _settle(self, shape: Shape, served: Served) -> None:
        shape.settle(served, time.monotonic() - self._began)
        self.on_event("search" if served.was_tuned else "late hit", shape)
        if shape.changed_at is not None:
            self.on_event("change", shape)
            log.info("%s now runs %s", shape.problem, shape.report().algorithm)

    def _set_aside(self, shape: Shape, error: Exception) -> None:
        """Handles a race that ended early. Nothing was recorded, and its lease is free again."""
        shape.cost, shape.attempts = 0, shape.attempts + 1
        if shape.attempts >= _MAX_ATTEMPTS:
            why = why_host_cannot_race(error) or f"its race failed: {error!r}"
            shape.give_up(why)
            warn_once(f"a convolution is not tuned, since {why}")


def _cannot_race(device: torch.device) -> bool:
    is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    # The older `vmap`, which `is_grads_batched` uses, allows no random numbers.
    is_batched = torch._C._dispatch_tls_is_dispatch_key_included("VmapMode")
    return is_capturing or is_batched
