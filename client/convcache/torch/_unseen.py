"""What a layer runs on a shape that `tune` never saw: the fleet's answer, or else a guess."""

import functools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from convcache._client import Client
from convcache._core.answer import Answer
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache.torch._algorithms.candidate import DEFAULT, Runner
from convcache.torch._algorithms.candidates import CANDIDATES
from convcache.torch._conv import Conv
from convcache.torch._environment import environment
from convcache.torch._serving import suits_training

_MAX_SHAPES = 100_000
# Not at once, or an outage would add to every forward pass.
_ASK_AGAIN_SECONDS = 30


@dataclass
class _Choice:
    runner: Runner | None = None
    ask_at: float = -math.inf


class Advisor:
    """One for a model. It takes one answer for each convolution, and holds no weights."""

    def __init__(self, cache: Client, max_workspace: int | None) -> None:
        self._cache = cache
        self._max_workspace = max_workspace
        self._choice_for = functools.lru_cache(_MAX_SHAPES)(lambda _conv: _Choice())

    def __call__(self, conv: Conv) -> Runner | None:
        """One that all layers share, and so must copy. None means the default."""
        choice = self._choice_for(conv)
        if choice.ask_at <= time.monotonic():
            errors = self._cache.stats.errors
            choice.runner = self._choose(conv)
            is_final = choice.runner or self._cache.stats.errors == errors
            choice.ask_at = math.inf if is_final else time.monotonic() + _ASK_AGAIN_SECONDS
        return choice.runner

    def _choose(self, conv: Conv) -> Runner | None:
        ranked = self._ranked(conv)
        if (best := next(ranked, None)) and not best.suits_training:
            best.fallback = next((each for each in ranked if each.suits_training), None)
        return best

    def _ranked(self, conv: Conv) -> Iterator["_GuessRunner"]:
        """Those that apply and rank above the default. It asks the server only as far as needed."""
        try:
            where, problem = environment(conv.device), conv.to_problem()
        except InvalidInputError:
            return  # PyTorch says what is wrong with it, in the words that its users know.
        if answer := self._look_up(where, problem):
            if not (runner := _applicable(answer.name, conv)):
                return
            runner.learn_from(answer.name, answer)
            yield runner
        for guess in self._cache.suggest(where, problem, max_workspace=self._max_workspace):
            if guess.name == DEFAULT:
                return
            if runner := _applicable(guess.name, conv):
                if runner.packs:
                    nearest = self._look_up(guess.environment, guess.neighbours[0].problem)
                    runner.learn_from(guess.name, nearest)
                yield runner

    def _look_up(self, where: Environment, problem: Problem) -> Answer | None:
        return self._cache.lookup(where, problem, max_workspace=self._max_workspace)


class _GuessRunner(Runner):
    """On a shape that may never come again, and on which it may raise. The default stands by."""

    fallback: "_GuessRunner | None" = None
    """For a shape's first call, if packing a weight for just one call would not pay."""
    _is_new, _has_failed = True, False

    def learn_from(self, name: str, race: Answer | None) -> None:
        """Only a race that it won can show that packing a weight for each call pays."""
        if self.packs:
            self.suits_training = bool(race and race.name == name and suits_training(race))

    def unpacked(self) -> "_GuessRunner":
        twin = _GuessRunner(type(self.candidate), self.conv, suits_training=self.suits_training)
        twin.fallback = self.fallback
        return twin

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        pays_to_pack, self._is_new = self.suits_training or not self._is_new, False
        if not pays_to_pack and self.fallback:
            return self.fallback.unpacked()(input, weight, bias)
        if pays_to_pack and not self._has_failed:
            try:
                return super().__call__(input, weight, bias)
            except RuntimeError:
                self._has_failed = True
        return self.conv.run_default(input, weight, bias).detach()


def _applicable(name: str, conv: Conv) -> _GuessRunner | None:
    runner = _GuessRunner(CANDIDATES[name], conv) if name in CANDIDATES else None
    return runner if runner and runner.applies() else None
