"""Finds each convolution's algorithm: in the cache, or by a race whose results it records."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from convcache._client import Client
from convcache._core import checks, limits
from convcache._core.answer import Answer, answer_in, look_up
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._core.geometry import format_shape
from convcache._core.measurement import Measurement
from convcache._core.problem import Problem
from convcache._session import Session
from convcache._snapshot import Snapshot
from convcache.torch._algorithms.candidate import DEFAULT, Runner
from convcache.torch._algorithms.candidates import CANDIDATES
from convcache.torch._conv import Conv
from convcache.torch._environment import device_or_default, environment
from convcache.torch._race import Comparison, HostBusyError, is_out_of_memory, race
from convcache.torch._report import NOT_TUNED, LayerReport
from convcache.v1.service_pb2 import EntryFilter, ListEntriesRequest

# After this many races that other processes disturbed, the remaining problems are only looked up.
_MAX_BUSY_RACES = 3
BUSY = "the host is too busy to time it. Use an idle host, or no more threads than free cores"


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


def known_runners(
    cache: Client | Snapshot, filters: Iterable[Sequence[int]], max_workspace: int | None
) -> Callable[[Conv], Runner | None]:
    """Returns a function that finds a convolution's runner while the model is being traced.

    Input shapes are not known until the trace reaches them, but filter shapes are. So one call
    fetches the entries for all the `filters`, in place of one call for each convolution.
    """
    shapes = sorted(set(map(format_shape, filters)))
    where = EntryFilter(filter_shapes=shapes if len(shapes) <= limits.FILTER_SHAPES else ())
    is_warm = True

    @functools.cache
    def fetched(env: Environment) -> tuple[dict[Problem, Answer | None], bool]:
        """Returns some answers, and whether they are all that the cache has."""
        if isinstance(cache, Snapshot):
            return {}, False
        session, fields = Session.of(cache), {"filter": where, "page_size": limits.PAGE_ITEMS}
        first_page = functools.partial(session.server.call, ListEntriesRequest, env, **fields)
        if (page := session.fail_open.call(first_page, problems=0)) is None:
            return {}, False
        answers = {Problem(e.problem): answer_in(look_up(e, max_workspace)) for e in page.entries}
        return answers, not page.next_page_token

    def known_runner(conv: Conv) -> Runner | None:
        nonlocal is_warm
        env, problem = environment(conv.device), conv.to_problem()
        answers, is_complete = fetched(env)
        if problem not in answers and is_warm and not is_complete:
            answers[problem] = cache.lookup(env, problem, max_workspace=max_workspace)
            is_warm = isinstance(cache, Snapshot) or answers[problem] is not None
        return Served(conv, answers.get(problem)).runner()

    return known_runner


def serve(
    convs: Iterable[Conv],
    cache: Client | Snapshot,
    max_workspace: int | None,
    *,
    retune: bool,
    progress: bool,
) -> dict[Conv, Served]:
    """Returns the answer for each convolution, tuning those that a server lacks."""
    by_device: defaultdict[torch.device, dict[Problem, Conv]] = defaultdict(dict)
    for conv in convs:
        by_device[conv.device][conv.to_problem()] = conv
    served = {}
    for device, problems in by_device.items():
        env, tuned, why_not = (
            environment(device),
            set[Problem](),
            "the snapshot has nothing for it that fits",
        )
        answers: dict[Problem, Answer | None] = {}
        if isinstance(cache, Client):
            answers = _share(cache, env, problems, tuned, max_workspace, retune, progress)
            why_not = BUSY
        rest = [problem for problem in problems if problem not in answers]
        found = dict(
            zip(rest, cache.lookup_many(env, rest, max_workspace=max_workspace), strict=True)
        )
        for problem, conv in problems.items():
            answer = answers.get(problem) or found.get(problem)
            served[conv] = Served(
                conv, answer, problem in tuned, why_not if problem in found else ""
            )
    return served


def _share(
    cache: Client,
    env: Environment,
    problems: dict[Problem, Conv],
    tuned: set[Problem],
    max_workspace: int | None,
    retune: bool,
    progress: bool,
) -> dict[Problem, Answer | None]:
    """Returns the answers, and fills `tuned`. It leaves out what a busy host could not race."""
    pending, last = list(problems), None

    def tune(problem: Problem) -> list[Measurement]:
        nonlocal last
        results = race(problems[last := problem], max_workspace)
        tuned.add(problem)
        return results

    for _ in range(_MAX_BUSY_RACES):
        try:
            answers = cache.get_or_tune_many(
                env, pending, tune, max_workspace=max_workspace, retune=retune, progress=progress
            )
        except HostBusyError:  # Nothing is recorded, and the lease passes to another host.
            pending = [problem for problem in pending if problem != last and problem not in tuned]
        else:
            return dict(zip(pending, answers, strict=True))
    return {}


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
    device = device_or_default(device_name)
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
