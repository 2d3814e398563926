"""Serves a PyTorch job's searches in cuDNN, through the preloaded library."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from itertools import chain

from convcache._run.cudnn import graphs
from convcache._run.cudnn.search import Search
from convcache._run.library import Job, Library, Options
from convcache._run.preload.channel import Connection, Event
from convcache._run.processes import Process
from convcache._run.searcher import Searcher
from convcache._run.tally import Outcome, unserved
from convcache._session import Session

# cuDNN loads the second when it is first asked for engines.
_MAPPED = "/libtorch_cuda.so", "/libcudnn_heuristic.so"


class Cudnn(Library):
    """It needs no files: the job asks about each problem as it meets it."""

    name = "cuDNN"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._is_used_unserved = self._could_search = False

    @classmethod
    def has_hook(cls, options: Options) -> bool:
        return bool(options.cudnn)

    @classmethod
    def searcher(cls, session: Session, program: list[str]) -> AbstractContextManager[Searcher]:
        from convcache._run.cudnn.idle import CudnnSearcher

        return closing(CudnnSearcher(session, program))

    def poll(self, processes: Sequence[Process]) -> None:
        options = self.job.options
        if self._is_used_unserved or (options.cudnn is not None and not options.require_hits):
            return
        for each in processes:
            is_hooked = options.cudnn and each.has_mapped("/libconvcache-")
            if all(map(each.has_mapped, _MAPPED)) and not is_hooked:
                self._is_used_unserved = True
                unserved.info("PyTorch uses cuDNN without the preloaded library of --cudnn")

    def handle(self, connection: Connection, first: Event) -> None:
        search: Search | None = None
        with ExitStack() as current:
            for event in chain([first], connection):
                if event["event"] == "graph" and not _is_retry(search, event, connection.pid):
                    current.close()
                    search = self._begin(event, connection.pid, current)
                if not search or (reply := search.reply_to(event)) is None:
                    break
                connection.reply(reply)
            connection.hang_up()  # The job need not wait while a lease is released.

    def summary(self) -> str:
        advice = ". To fill the cache, run once with torch.backends.cudnn.benchmark = True"
        is_outage = not (self.job.mirror.is_up_to_date or self.job.mirror.is_offline)
        only_missed = set(self.tally.counts) == {Outcome.MISS} and not is_outage
        return f"{self.tally}{advice if only_missed and self._could_search else ''}"

    def advice(self) -> str:
        advice = "the job uses cuDNN through PyTorch; add --cudnn to cache its engines"
        return advice if self._is_used_unserved and self.job.options.cudnn is None else ""

    def _begin(self, graph: Event, pid: int, cleanup: ExitStack) -> Search | None:
        if trouble := graphs.why_unreadable(graph):
            unserved.warning("cuDNN runs without the cache: %s", trouble)
            return None
        environment, problem = graphs.environment_of(graph, pid), graphs.problem_of(graph)
        if problem is None or not self.job.is_wanted(environment):
            unserved.info("cuDNN chose for itself for %s in %s", problem or "a graph", environment)
            return None
        settings = graphs.settings_of(graph)
        self._could_search |= not settings.is_reproducible
        claim = self.job.claims.claim(
            pid, environment, problem, is_reproducible=settings.is_reproducible
        )
        search = Search(cleanup.enter_context(closing(claim)), settings, claim.blocks)
        cleanup.callback(self._count, search)
        return search

    def _count(self, search: Search) -> None:
        # After a miss PyTorch may make the same graph again, on a new connection.
        if search.outcome and (search.outcome is not Outcome.MISS or search.claim.is_first_use()):
            self.count(search.claim, search.outcome, would_search=search.settings.benchmark)


def _is_retry(search: Search | None, graph: Event, pid: int) -> bool:
    """Returns whether PyTorch, with `cudnn.benchmark` off, has made the same graph again."""
    if search is None or search.outcome or search.settings.benchmark:
        return False
    asked = graphs.environment_of(graph, pid), graphs.problem_of(graph)
    return asked == (search.claim.environment, search.claim.problem)
