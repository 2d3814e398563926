"""What a layer runs on a shape that `tune` never saw: the fleet's answer, or else a guess."""

import functools

from torch import Tensor

from convcache._client import Client
from convcache._core.answer import Answer
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache.torch._candidate import DEFAULT, Runner
from convcache.torch._candidates import CANDIDATES
from convcache.torch._conv import Conv
from convcache.torch._environment import environment
from convcache.torch._serving import suits_training

_MOST_SHAPES = 100_000


class Advisor:
    """One for a model. It asks once for each convolution, and holds no weights."""

    def __init__(self, cache: Client, max_workspace: int | None) -> None:
        self._cache = cache
        self._max_workspace = max_workspace
        self._choose = functools.lru_cache(_MOST_SHAPES)(self._ask)

    def __call__(self, conv: Conv) -> Runner | None:
        """A new one. None means the default."""
        chosen = self._choose(conv)
        return chosen and chosen.unpacked()

    def _ask(self, conv: Conv) -> Runner | None:
        try:
            where, problem = environment(conv.device), conv.to_problem()
        except InvalidInputError:
            return None  # PyTorch says what is wrong with it, in the words that its users know.
        if answer := self._look_up(where, problem):
            return self._runner(answer.name, conv, answer)
        for suggestion in self._cache.suggest(where, problem, max_workspace=self._max_workspace):
            if suggestion.name == DEFAULT:
                break
            if runner := self._runner(suggestion.name, conv, None):
                if runner.suits_training:
                    return runner
                race = self._look_up(suggestion.environment, suggestion.neighbours[0].problem)
                return self._runner(suggestion.name, conv, race)
        return None

    def _look_up(self, where: Environment, problem: Problem) -> Answer | None:
        return self._cache.lookup(where, problem, max_workspace=self._max_workspace)

    @staticmethod
    def _runner(name: str, conv: Conv, race: Answer | None) -> Runner | None:
        """Only a race that it won can show that packing a weight for each call pays."""
        if name not in CANDIDATES or not (runner := _Unraced(CANDIDATES[name], conv)).applies():
            return None
        if runner.packs:
            runner.suits_training = bool(race and race.name == name and suits_training(race))
        return runner


class _Unraced(Runner):
    """On a shape that may never come again, and on which it may raise. The default stands by."""

    _is_new, _has_failed = True, False

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        pays_to_pack, self._is_new = self.suits_training or not self._is_new, False
        if pays_to_pack and not self._has_failed:
            try:
                return super().__call__(input, weight, bias)
            except RuntimeError:
                self._has_failed = True
        return self.conv.run_default(input, weight, bias).detach()
