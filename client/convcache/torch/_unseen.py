"""Chooses an algorithm for a shape that `tune` never saw: the cache's answer, or a suggestion."""

import functools
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile

from torch import Tensor

from convcache._client import Client
from convcache._core.answer import Answer
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache._core.suggestion import Suggestion
from convcache.torch._algorithms.candidate import DEFAULT, Runner
from convcache.torch._algorithms.candidates import CANDIDATES
from convcache.torch._conv import Conv
from convcache.torch._environment import environment
from convcache.torch._serving import suits_training

_MAX_SHAPES = 100_000
# The wait before retrying a failed query, so that an outage does not slow every forward pass.
_ASK_AGAIN_SECONDS = 30


@dataclass
class _Choice:
    runner: Runner | None = None
    ask_at: float = -math.inf


class Advisor:
    """Chooses once per convolution for all the layers of a model. It holds no weights."""

    def __init__(self, cache: Client, max_workspace: int | None) -> None:
        self._cache = cache
        self._max_workspace = max_workspace
        self._choice_for = functools.lru_cache(_MAX_SHAPES)(lambda _conv: _Choice())

    def __call__(self, conv: Conv) -> Runner | None:
        """Returns a shared runner, which a layer must copy, or None for PyTorch's default."""
        choice = self._choice_for(conv)
        if choice.ask_at <= time.monotonic():
            errors = self._cache.stats.errors
            choice.runner = self._choose(conv)
            is_final = choice.runner or self._cache.stats.errors == errors
            choice.ask_at = math.inf if is_final else time.monotonic() + _ASK_AGAIN_SECONDS
        return choice.runner

    def guess(self, conv: Conv) -> tuple[str, Runner | None]:
        return first_usable((each.name for each, _ in self._suggested(conv)), conv)

    def _choose(self, conv: Conv) -> Runner | None:
        ranked = self._ranked(conv)
        if (best := next(ranked, None)) and not best.suits_training:
            best.fallback = next((each for each in ranked if each.suits_training), None)
        return best

    def _ranked(self, conv: Conv) -> Iterator["_GuessRunner"]:
        """Yields the answer's runner, and then the suggestions', querying the server lazily."""
        try:
            where, problem = environment(conv.device), conv.to_problem()
        except InvalidInputError:
            return  # Let PyTorch raise its own, familiar error for the invalid shape.
        if answer := self._look_up(where, problem):
            if not (runner := _applicable(answer.name, conv)):
                return
            runner.learn_from(answer.name, answer)
            yield runner
        for guess, runner in self._suggested(conv):
            if runner.packs:
                nearest = self._look_up(guess.environment, guess.neighbours[0].problem)
                runner.learn_from(guess.name, nearest)
            yield runner

    def _suggested(self, conv: Conv) -> Iterator[tuple[Suggestion, "_GuessRunner"]]:
        """Yields the suggestions that apply and rank above the default, each with its runner."""
        where, problem = environment(conv.device), conv.to_problem()
        for guess in self._cache.suggest(where, problem, max_workspace=self._max_workspace):
            if guess.name == DEFAULT:
                return
            if runner := _applicable(guess.name, conv):
                yield guess, runner

    def _look_up(self, where: Environment, problem: Problem) -> Answer | None:
        return self._cache.lookup(where, problem, max_workspace=self._max_workspace)


class _GuessRunner(Runner):
    """Runs an algorithm on a shape that it was not timed on, so packing may not pay off."""

    fallback: "_GuessRunner | None" = None
    """Runs the shape's first call, if packing a weight for a single call would not pay off."""
    _is_new = True

    def learn_from(self, name: str, race: Answer | None) -> None:
        """Allows use in training only if the algorithm won `race` with its packing time counted."""
        if self.packs:
            self.suits_training = bool(race and race.name == name and suits_training(race))

    def run_or_default(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        pays_to_pack, self._is_new = self.suits_training or not self._is_new, False
        if pays_to_pack:
            return super().run_or_default(input, weight, bias)
        if self.fallback:
            return self.fallback.unpacked().run_or_default(input, weight, bias)
        return self.conv.run_default(input, weight, bias).detach()


def first_usable(names: Iterable[str], conv: Conv) -> tuple[str, Runner | None]:
    """Returns the first guess that beats the default, applies and packs no weight."""
    runners = ((name, _applicable(name, conv)) for name in takewhile(DEFAULT.__ne__, names))
    return next(((name, x) for name, x in runners if x and not x.packs), (DEFAULT, None))


def _applicable(name: str, conv: Conv) -> _GuessRunner | None:
    kind = CANDIDATES[conv.kind].get(name)
    runner = _GuessRunner(kind, conv) if kind else None
    return runner if runner and runner.applies() else None
