"""Finds each convolution's algorithm: in the cache, or by a race whose results it records."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch

from convcache._client import Client
from convcache._core import checks, limits
from convcache._core.answer import Answer, answer_in, look_up
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._core.measurement import Measurement
from convcache._core.problem import Problem
from convcache._core.summary import format_shape
from convcache._errors import CannotTuneError
from convcache._session import Session
from convcache._snapshot import Snapshot
from convcache.torch._algorithms.candidate import DEFAULT, Runner
from convcache.torch._algorithms.candidates import CANDIDATES
from convcache.torch._conv import Conv
from convcache.torch._environment import device_or_default, environment
from convcache.torch._faults import (
    BUSY,
    FAULTS,
    NO_ROOM,
    HostBusyError,
    is_out_of_memory,
    why_host_cannot_race,
)
from convcache.torch._race import Comparison, race
from convcache.torch._report import NOT_TUNED, LayerReport
from convcache.v1.service_pb2 import EntryFilter, ListEntriesRequest

# After this many races that this host ended early, the remaining problems are only looked up.
_MAX_ENDED_RACES = 3


class Served(NamedTuple):
    """The cache's answer for one convolution."""

    conv: Conv
    answer: Answer | None
    was_tuned: bool = False
    why_not_tuned: str = ""
    is_overruled: bool = False
    """Whether the whole model ran faster with no layer tuned."""

    def runner(self) -> Runner | None:
        """Returns a new runner for the answer, or None to run PyTorch's default."""
        if self.answer is None or not (kind := CANDIDATES[self.conv.kind].get(self.answer.name)):
            return None
        runner = Runner(kind, self.conv, suits_training=suits_training(self.answer))
        return runner if runner.applies() else None

    def report(self, layer: str, *, is_training: bool = False) -> LayerReport:
        answer, problem = self.answer, self.conv.to_problem()
        status = "tuned" if self.was_tuned else "cached"
        if answer is None and self.why_not_tuned:
            return LayerReport(layer, NOT_TUNED, problem, note=self.why_not_tuned)
        if answer is None:
            return LayerReport(layer, status, problem, note="nothing that may be served fits")
        if self.is_overruled:
            note = f"the whole model is faster without {answer.name!r}"
            return LayerReport(layer, status, problem, note=note)
        if answer.name != DEFAULT and self.runner() is None:
            note = f"the cache serves {answer.name!r}, which cannot run here"
            return LayerReport(layer, status, problem, note=note)
        speedup = Comparison.from_native(answer.native).speedup
        is_unused = is_training and answer.name != DEFAULT and not suits_training(answer)
        note = "in training it runs the default, since packing costs more" if is_unused else ""
        return LayerReport(layer, status, problem, answer.name, answer.seconds, speedup, note)


def check_options(
    cache: Client | Snapshot | None, max_workspace: int | None, **needing_a_server: bool
) -> int | None:
    """Checks the arguments that `tune` and `tuning` share, and returns the workspace limit."""
    if isinstance(cache, Snapshot):
        if any(needing_a_server.values()):
            names = " and ".join(name for name, is_on in needing_a_server.items() if is_on)
            raise InvalidInputError(f"for {names} you need a server, and cache is a Snapshot")
    elif cache is not None:
        checks.instance("cache", cache, Client)
    return None if max_workspace is None else checks.integer("max_workspace", max_workspace)


def suits_training(answer: Answer) -> bool:
    return answer.pinned or Comparison.from_native(answer.native).suits_training


@dataclass
class Finder:
    """Finds algorithms in a cache, under the options that `tune` was given."""

    cache: Client | Snapshot
    max_workspace: int | None
    retune: bool
    progress: bool

    def known_runners(self, filters: Iterable[Sequence[int]]) -> Callable[[Conv], Runner | None]:
        """Returns a function that finds a convolution's runner while the model is being traced.

        Input shapes are not known until the trace reaches them, but filter shapes are. So one
        call fetches the entries for all the `filters`, in place of one call for each convolution.
        """
        shapes = sorted(set(map(format_shape, filters)))
        where = EntryFilter(filter_shapes=shapes if len(shapes) <= limits.FILTER_SHAPES else ())
        cache, limit, is_warm = self.cache, self.max_workspace, True

        @functools.cache
        def fetched(env: Environment) -> tuple[dict[Problem, Answer | None], bool]:
            """Returns some answers, and whether they are all that the cache has."""
            if isinstance(cache, Snapshot):
                return {}, False
            session = Session.of(cache)
            fields = {"filter": where, "page_size": limits.PAGE_ITEMS}
            first_page = functools.partial(session.server.call, ListEntriesRequest, env, **fields)
            if (page := session.fail_open.call(first_page, problems=0)) is None:
                return {}, False
            answers = {Problem(e.problem): answer_in(look_up(e, limit)) for e in page.entries}
            return answers, not page.next_page_token

        def known_runner(conv: Conv) -> Runner | None:
            nonlocal is_warm
            env, problem = environment(conv.device), conv.to_problem()
            answers, is_complete = fetched(env)
            if problem not in answers and is_warm and not is_complete:
                answers[problem] = cache.lookup(env, problem, max_workspace=limit)
                is_warm = isinstance(cache, Snapshot) or answers[problem] is not None
            return Served(conv, answers.get(problem)).runner()

        return known_runner

    def serve(self, convs: Iterable[Conv]) -> dict[Conv, Served]:
        """Returns the answer for each convolution, tuning those that a server lacks."""
        by_device: defaultdict[torch.device, dict[Problem, Conv]] = defaultdict(dict)
        for conv in convs:
            by_device[conv.device][conv.to_problem()] = conv
        served: dict[Conv, Served] = {}
        for device, problems in by_device.items():
            env, why_not = environment(device), "the snapshot has nothing for it that fits"
            answers: dict[Problem, Answer | None] = {}
            races = _Races(problems, self.max_workspace)
            if isinstance(self.cache, Client):
                answers = races.share(self.cache, env, retune=self.retune, progress=self.progress)
            rest = [problem for problem in problems if problem not in answers]
            found = self.cache.lookup_many(env, rest, max_workspace=self.max_workspace)
            answers |= zip(rest, found, strict=True)
            for problem, conv in problems.items():
                reason = (races.why_not(problem) or why_not) if problem in rest else ""
                served[conv] = Served(conv, answers[problem], problem in races.finished, reason)
        return served

    def serve_problems(
        self, problems: Iterable[Problem], device_name: str | None
    ) -> tuple[Environment, list[LayerReport]]:
        """Like `serve`, for problems instead of a model. Skips those that torch cannot run."""
        device = device_or_default(device_name)
        convs = filter(None, (Conv.from_problem(problem, device) for problem in problems))
        served = self.serve(convs)
        if any(each.why_not_tuned == NO_ROOM and not each.answer for each in served.values()):
            raise InvalidInputError(f"a shape does not fit in the memory of {device}; try --batch")
        return environment(device), [each.report("") for each in served.values()]


class _Races:
    """This process's share of the races for some convolutions on one device."""

    def __init__(self, convs: dict[Problem, Conv], max_workspace: int | None) -> None:
        self.finished: set[Problem] = set()
        self._convs, self._limit = convs, max_workspace
        self._ended: dict[Problem, str] = {}

    def share(
        self, cache: Client, env: Environment, *, retune: bool, progress: bool
    ) -> dict[Problem, Answer | None]:
        """Returns the answers. It leaves out what this host was too busy or too full to race."""
        tune = functools.partial(cache.get_or_tune_many, retune=retune, progress=progress)
        while len(self._ended) < _MAX_ENDED_RACES:
            pending = [p for p in self._convs if p not in self.finished and p not in self._ended]
            with suppress(_RaceEndedError):  # Nothing is recorded, and the lease passes on.
                answers = tune(env, pending, self._race, max_workspace=self._limit)
                return dict(zip(pending, answers, strict=True))
        return {}

    def why_not(self, problem: Problem) -> str:
        """Returns why a problem's race ended early, or else why the first such race did."""
        return self._ended.get(problem) or next(iter(self._ended.values()), "")

    def _race(self, problem: Problem) -> list[Measurement]:
        try:
            results = race(self._convs[problem], self._limit)
        except (HostBusyError, *FAULTS) as error:
            if not (reason := why_host_cannot_race(error)):
                raise
            self._ended[problem] = reason
            raise _RaceEndedError from None
        self.finished.add(problem)
        return results


class _RaceEndedError(Exception):
    """This host could not finish a race, though another may."""


class TorchSearcher:
    def __init__(self, device: str | None, max_workspace: int | None) -> None:
        self._device = device_or_default(device)
        self._limit, self.environment = max_workspace, environment(self._device)

    def search(self, problem: Problem) -> list[Measurement]:
        if (conv := Conv.from_problem(problem, self._device)) is None:
            raise CannotTuneError("it is not one plain convolution in floating point")
        try:
            return race(conv, self._limit)
        except HostBusyError:
            raise CannotTuneError(BUSY) from None
        except RuntimeError as error:
            cause = "it does not fit in memory" if is_out_of_memory(error) else repr(error)
            raise CannotTuneError(cause) from None
