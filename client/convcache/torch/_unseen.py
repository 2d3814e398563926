"""What a layer runs on a shape that `tune` never saw: the fleet's answer, or else a guess."""

import functools

from torch import Tensor

from convcache._client import Client
from convcache._core.checks import InvalidInputError
from convcache.torch._candidate import DEFAULT, Runner
from convcache.torch._candidates import CANDIDATES
from convcache.torch._conv import Conv
from convcache.torch._environment import environment
from convcache.torch._serving import Served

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
        if answer := self._cache.lookup(where, problem, max_workspace=self._max_workspace):
            return Served(conv, answer, was_tuned=False).runner()
        for suggestion in self._cache.suggest(where, problem, max_workspace=self._max_workspace):
            if suggestion.name == DEFAULT:
                break
            if kind := CANDIDATES.get(suggestion.name):
                guess = _Guess(kind, conv)
                # No race has shown that packing a new weight at each step pays.
                guess.suits_training = not guess.packs
                if guess.applies():
                    return guess
        return None


class _Guess(Runner):
    """No race has run it on this shape, so it may raise. The default then takes over."""

    _has_failed = False

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self._has_failed:
            try:
                return super().__call__(input, weight, bias)
            except RuntimeError:
                self._has_failed = True
        return self.conv.run_default(input, weight, bias).detach()
