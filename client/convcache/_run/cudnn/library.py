"""Serves a PyTorch job's searches in cuDNN, through the preloaded library."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from itertools import chain
from typing import Protocol

from convcache import Environment, Problem
from convcache._run.cudnn import graphs
from convcache._run.cudnn.search import Claim, Reply, Search
from convcache._run.preload.channel import Conversation, Question
from convcache._run.tally import Outcome, Tally

_UNKNOWN_PYTORCH = (
    "cuDNN runs without the cache: the TF32 and determinism settings of this release of PyTorch"
    " cannot be read"
)
_UNKNOWN_GPU = "cuDNN runs without the cache: the GPU's name cannot be read"


class Fleet(Protocol):
    """What the hook needs of `fleet.Fleet`."""

    is_up: bool

    @property
    def warn(self) -> Callable[[str], None]: ...
    def claim(self, pid: int, environment: Environment, problem: Problem) -> Claim: ...


class Cudnn:
    """A `Hook` that needs no files: the job asks about each problem as it meets it."""

    events = ("graph",)

    def __init__(self, fleet: Fleet, is_wanted: Callable[[Environment], bool]) -> None:
        self._fleet, self._is_wanted = fleet, is_wanted
        self._tally = Tally("cuDNN")

    def summary(self) -> str:
        advice = ". To fill the cache, run once with torch.backends.cudnn.benchmark = True"
        only_missed = set(self._tally.counts) == {Outcome.MISS} and self._fleet.is_up
        return f"{self._tally}{advice if only_missed else ''}"

    def converse(self, conversation: Conversation, first: Question) -> None:
        search: Search | None = None
        with ExitStack() as current:
            for question in chain([first], conversation):
                if question["event"] == "graph" and not _is_retry(search, question):
                    current.close()
                    search = self._begin(question, conversation.pid, current)
                reply = getattr(search, question["event"])(question) if search else None
                if reply is None:
                    break
                conversation.reply(_numbers(reply))
            conversation.hang_up()  # The job need not wait while a lease is released.

    def _begin(self, graph: Question, pid: int, cleanup: ExitStack) -> Search | None:
        if "settings" not in graph or "device" not in graph:
            self._fleet.warn(_UNKNOWN_GPU if "settings" in graph else _UNKNOWN_PYTORCH)
            return None
        environment, problem = graphs.environment_of(graph), graphs.problem_of(graph)
        if problem is None or not self._is_wanted(environment):
            return None
        claim = cleanup.enter_context(closing(self._fleet.claim(pid, environment, problem)))
        search = Search(claim, graphs.settings_of(graph), self._fleet.warn)
        cleanup.callback(self._count, search)
        return search

    def _count(self, search: Search) -> None:
        if search.outcome:
            self._tally.add(search.outcome)


def _is_retry(search: Search | None, graph: Question) -> bool:
    """Returns whether PyTorch, with `cudnn.benchmark` off, has made the same graph again."""
    if search is None or search.outcome or search.settings.benchmark:
        return False
    asked = graphs.environment_of(graph), graphs.problem_of(graph)
    return asked == (search.claim.environment, search.claim.problem)


def _numbers(reply: Reply) -> list[int]:
    engines = ((e.number, len(e.knobs), *chain(*e.knobs)) for e in reply.offered)
    slots = len(reply.refused), *reply.refused, len(reply.untimed), *reply.untimed
    return [*slots, len(reply.offered), *chain(*engines)]
