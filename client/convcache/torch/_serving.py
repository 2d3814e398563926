"""Finds each convolution's algorithm: in the cache, or by a race whose results it records."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from convcache._client import Client
from convcache._core.answer import Answer
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._core.measurement import Measurement
from convcache._core.problem import Problem
from convcache.torch._algorithms.candidate import DEFAULT, Runner
from convcache.torch._algorithms.candidates import CANDIDATES
from convcache.torch._conv import Conv
from convcache.torch._environment import environment, usable_device
from convcache.torch._race import Comparison, is_out_of_memory, race
from convcache.torch._report import LayerReport


class Served(NamedTuple):
    """The cache's answer for one convolution."""

    conv: Conv
    answer: Answer | None
    was_tuned: bool

    def runner(self) -> Runner | None:
        """Returns a new runner for the answer, or None to run PyTorch's default."""
        if self.answer is None or self.answer.name not in CANDIDATES:
            return None
        trains = suits_training(self.answer)
        runner = Runner(CANDIDATES[self.answer.name], self.conv, suits_training=trains)
        return runner if runner.applies() else None

    def report(self, layer: str) -> LayerReport:
        answer, problem = self.answer, self.conv.to_problem()
        status = "tuned" if self.was_tuned else "cached"
        if answer is None:
            return LayerReport(layer, status, problem, note="nothing that may be served fits")
        if answer.name != DEFAULT and self.runner() is None:
            note = f"the cache serves {answer.name!r}, which cannot run here"
            return LayerReport(layer, status, problem, note=note)
        speedup = Comparison.from_native(answer.native).speedup
        return LayerReport(layer, status, problem, answer.name, answer.seconds, speedup)


def suits_training(answer: Answer) -> bool:
    return answer.pinned or Comparison.from_native(answer.native).suits_training


def known_runners(cache: Client, max_workspace: int | None) -> Callable[[Conv], Runner | None]:
    """Returns a function that looks up a convolution's runner, and stops after the first miss."""
    is_warm = True

    def known_runner(conv: Conv) -> Runner | None:
        nonlocal is_warm
        if not is_warm:
            return None
        where = environment(conv.device)
        answer = cache.lookup(where, conv.to_problem(), max_workspace=max_workspace)
        is_warm = answer is not None
        return Served(conv, answer, was_tuned=False).runner()

    return known_runner


def serve(
    convs: Iterable[Conv], cache: Client, max_workspace: int | None, *, retune: bool, progress: bool
) -> dict[Conv, Served]:
    """Returns the answer for each convolution, tuning those that the cache lacks."""
    by_device: defaultdict[torch.device, dict[Problem, Conv]] = defaultdict(dict)
    for conv in convs:
        by_device[conv.device][conv.to_problem()] = conv
    served, tuned = {}, set()

    for device, problems in by_device.items():

        def tune(problem: Problem, convs: dict[Problem, Conv] = problems) -> list[Measurement]:
            tuned.add(convs[problem])
            return race(convs[problem], max_workspace)

        answers = cache.get_or_tune_many(
            environment(device),
            problems,
            tune,
            max_workspace=max_workspace,
            retune=retune,
            progress=progress,
        )
        for conv, answer in zip(problems.values(), answers, strict=True):
            served[conv] = Served(conv, answer, conv in tuned)
    return served


def serve_problems(
    problems: Iterable[Problem],
    device_name: str | None,
    cache: Client,
    max_workspace: int | None,
    *,
    retune: bool,
    progress: bool,
) -> tuple[Environment, list[LayerReport]]:
    """Like `serve`, for problems instead of a model. Skips those that torch cannot run."""
    device = usable_device(device_name or ("cuda" if torch.cuda.is_available() else "cpu"))
    convs = filter(None, (Conv.from_problem(problem, device) for problem in problems))
    try:
        served = serve(convs, cache, max_workspace, retune=retune, progress=progress)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise InvalidInputError(
                f"a shape does not fit in the memory of {device}; try --batch"
            ) from None
        raise
    return environment(device), [each.report("") for each in served.values()]
