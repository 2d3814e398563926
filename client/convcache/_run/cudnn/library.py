"""Serves a PyTorch job's searches in cuDNN, through the preloaded library."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from itertools import chain

from convcache._core.answer import served_candidate
from convcache._core.counts import look_ups
from convcache._core.environment import SMS, Environment, blocked_by, without_tag
from convcache._core.problem import Problem
from convcache._core.withholding import withhold
from convcache._run.claims import Claim
from convcache._run.cudnn import graphs
from convcache._run.cudnn.search import Search
from convcache._run.ledger import Outcome, unserved
from convcache._run.library import Job, Library, Options, warn_of_unenforced
from convcache._run.preload.channel import Connection, Event
from convcache._run.processes import Process
from convcache._run.searcher import Searcher
from convcache._session import Session
from convcache.v1 import cache_pb2 as pb

# cuDNN loads the second when it is first asked for engines.
_MAPPED = "/libtorch_cuda.so", "/libcudnn_heuristic.so"


_OLD_INTERFACE = "TORCH_CUDNN_V8_API_DISABLED"
_TURN_ON = "to fill the cache, run once with torch.backends.cudnn.benchmark = True"
_PASS_TRUE = (
    "the job calls an operator such as torch.cudnn_convolution, which ignores cudnn.benchmark. To"
    " fill the cache, run once with True for that operator's own benchmark argument"
)


class Cudnn(Library):
    """It needs no files: the job asks about each problem as it meets it."""

    name = "cuDNN"
    takes_guesses = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._is_used_unserved, self._advice = False, ""
        self._blocks = job.blocks_of(graphs.LIBRARY)

    @classmethod
    def has_hook(cls, options: Options) -> bool:
        return bool(options.cudnn)

    @classmethod
    def searcher(cls, session: Session, program: list[str]) -> AbstractContextManager[Searcher]:
        from convcache._run.cudnn.idle import CudnnSearcher

        return closing(CudnnSearcher(session, program))

    def check(self, variables: Mapping[str, str]) -> None:
        if self.job.options.cudnn and variables.get(_OLD_INTERFACE) == "1":
            unserved.warning(
                f"{_OLD_INTERFACE}=1 makes PyTorch use cuDNN's old interface, which the cache does"
                " not serve"
            )
            self._warn_of_blocks("cuDNN's old interface goes past the cache")

    def poll(self, processes: Sequence[Process]) -> None:
        options = self.job.options
        is_watched = options.cudnn is None or options.require_hits or self._blocks
        if self._is_used_unserved or not is_watched:
            return
        for each in processes:
            is_unhooked = not options.cudnn or each.uses_without_the_hook(*_MAPPED)
            if is_unhooked and all(map(each.has_mapped, _MAPPED)):
                self._is_used_unserved = True
                unserved.info("PyTorch uses cuDNN without the preloaded library of --cudnn")
                self._warn_of_blocks("only --cudnn keeps PyTorch from an engine")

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

    def remark(self) -> str:
        if self._is_used_unserved and self.job.options.cudnn is None:
            return "the job uses cuDNN through PyTorch; add --cudnn to cache its engines"
        counts, mirror = self.job.ledger.counts_of(self.name), self.job.mirror
        is_outage = not (mirror.is_up_to_date or mirror.is_offline)
        return self._advice if counts.misses == look_ups(counts) and not is_outage else ""

    def _begin(self, graph: Event, pid: int, cleanup: ExitStack) -> Search | None:
        if trouble := graphs.why_unreadable(graph):
            unserved.warning("cuDNN runs without the cache: %s", trouble)
            self._warn_of_blocks(trouble)
            return None
        environment, problem = graphs.environment_of(graph, pid), graphs.problem_of(graph)
        if problem is None or not self.job.is_wanted(environment):
            unserved.info("cuDNN chose for itself for %s in %s", problem or "a graph", environment)
            warn_of_unenforced(
                self.job.mirror.blocks(environment), "it has a graph that we do not serve"
            )
            return None
        settings = graphs.settings_of(graph)
        claim, blocks = self._claim(pid, environment, problem, settings.is_reproducible)
        search = Search(cleanup.enter_context(closing(claim)), settings, blocks)
        cleanup.callback(self._count, search, environment)
        return search

    def _claim(
        self, pid: int, environment: Environment, problem: Problem, is_reproducible: bool
    ) -> tuple[Claim, Sequence[pb.Selector]]:
        """Looks a problem up, and returns the claim with all that the job must not run.

        Entries from 0.2.0, and imported ones, have no number of SMs. Such an entry serves where the
        job's own environment has none, and its reports of wrong results always hold.
        """
        claim_in = partial(self.job.claims.claim, pid, is_reproducible=is_reproducible)
        own, untagged = claim_in(environment, problem), without_tag(environment, SMS)
        if untagged not in self.job.mirror.environments:
            return own, own.blocks
        older = claim_in(untagged, problem)
        blocks = [*own.blocks, *older.blocks]
        for each in (own, older):
            withhold(each.entry, blocks)
        is_older_served = not own.entry.candidates and served_candidate(older.entry)
        return older if is_older_served else own, blocks

    def _warn_of_blocks(self, why: str) -> None:
        warn_of_unenforced(self._blocks, why)

    def _count(self, search: Search, environment: Environment) -> None:
        if search.ran:
            self.job.ledger.add_algorithm((self.name, environment), search.ran)
        # After a miss PyTorch may make the same graph again, on a new connection.
        claim, outcome, settings = search.claim, search.outcome, search.settings
        if outcome and (outcome is not Outcome.MISS or claim.is_first_use()):
            self.count(claim, outcome, would_search=search.would_search, ran=search.ran)
        if outcome is Outcome.MISS and not settings.is_reproducible:
            self._advice = _PASS_TRUE if settings.benchmark else _TURN_ON


def _is_retry(search: Search | None, graph: Event, pid: int) -> bool:
    """Returns whether PyTorch, with `cudnn.benchmark` off, has made the same graph again."""
    if search is None or search.outcome or search.settings.benchmark:
        return False
    is_same_place = search.claim.environment in blocked_by(graphs.environment_of(graph, pid))
    return is_same_place and graphs.problem_of(graph) == search.claim.problem
