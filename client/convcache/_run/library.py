"""The interface between `convcache run` and each library that it serves."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

from convcache._core.answer import served_candidate
from convcache._core.environment import Environment
from convcache._core.measurement import as_candidate
from convcache._core.problem import Problem
from convcache._core.summary import describe_candidate, describe_selector
from convcache._core.withholding import is_blocked
from convcache._run.causes import cause_in
from convcache._run.claims import Claim, Claims
from convcache._run.folder import Slot
from convcache._run.host_copy.mirror import Mirror
from convcache._run.ledger import Ledger, Outcome, unserved
from convcache._run.preload.channel import Connection, Event
from convcache._run.processes import Process
from convcache._run.searcher import Searcher
from convcache._run.variables import Variables
from convcache._session import Session
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc

log = logging.getLogger("convcache")


_VERBS = {
    Outcome.SEARCH: "searched",
    Outcome.FALLBACK: "fell back on",
    Outcome.GUESS: "guessed",
    Outcome.MISS: "missed",
}


class Options(NamedTuple):
    """The options of `convcache run`. None means that a flag was not given."""

    folder: Path | None = None
    shared_dump: bool | None = None
    preload: bool = True
    cudnn: bool | None = None
    tune_torch: bool | None = None
    tune_budget: float = 0.2
    max_wait: float = 120
    snapshot: Path | None = None
    require_hits: bool = False
    suggest: bool | None = None
    job: str | None = None
    report: Path | None = None


@dataclass(frozen=True)
class Job:
    """What a library may use of the job that it serves."""

    assigned: Sequence[Mapping[str, str]]
    """The variables that its command may set for itself."""
    command: Sequence[str]
    options: Options
    slot: Slot
    variables: Variables
    mirror: Mirror
    claims: Claims
    is_wanted: Callable[[Environment], bool]
    """Whether --device, --library, --version and --tag allow an environment."""
    is_preloaded: bool
    ledger: Ledger = field(default_factory=Ledger)

    @property
    def environments(self) -> list[Environment]:
        return list(filter(self.is_wanted, self.mirror.environments))

    def blocks_of(self, library: str) -> list[pb.Selector]:
        """Returns every block that may apply to the job's use of a library."""
        ours = (each for each in self.environments if each.library == library)
        return [x for each in ours for x in self.mirror.blocks(each)] + self.mirror.everywhere(
            library
        )

    def tell_the_sdk(self) -> None:
        """Sets the variables by which the SDK, in the job, uses the cache that `run` does."""
        server = self.mirror.session.server
        if not self.mirror.is_offline:
            # The job may have another installation of convcache, which could start no server.
            address = f"unix:{server.local.socket}" if server.local else server.address
            self.variables.set("CONVCACHE_SERVER", address)
            self.variables.set("CONVCACHE_NAMESPACE", server.namespace)


class Library:
    """Serves one library for one job. A subclass overrides the methods that it needs.

    A library that reads its results from files needs `prepare` and `poll`. One with a hook in the
    job needs `handle`. An exception costs the job one warning, and only this library's results.
    """

    name: ClassVar[str]
    """As people write it. In lower case, it names the library in its hook's events."""
    takes_guesses: ClassVar[bool] = False

    def __init__(self, job: Job) -> None:
        self.job = job

    @classmethod
    def has_hook(cls, options: Options) -> bool:
        """Returns whether the C files beside this class belong in the preloaded library."""
        return False

    @classmethod
    def searcher(cls, session: Session, program: list[str]) -> AbstractContextManager[Searcher]:
        """Returns what makes this library search on an idle machine, for `tune --wanted`."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Writes the job's files and sets its variables, before it starts."""

    def check(self, variables: Mapping[str, str]) -> None:
        """Warns of settings that defeat the cache. It sees those of each process and script."""

    def poll(self, processes: Sequence[Process]) -> None:
        """Records what the job has added to its files. It is called about once a second."""

    def handle(self, connection: Connection, first: Event) -> None:
        """Answers one connection from this library's hook, on a thread of its own."""

    def finish(self) -> None:
        """Records the last results, once the job has ended."""
        self.poll([])

    def remark(self) -> str:
        """Returns a sentence for the last line, such as advice, or an empty string."""
        return ""

    def count(
        self,
        claim: Claim,
        outcome: Outcome,
        *,
        would_search: bool,
        ran: pb.Candidate | None = None,
        cause: str = "",
    ) -> None:
        """Counts a look-up. A miss goes on the wanted list, unless no tuning could serve it.

        `ran` is the algorithm that the job runs, if that is not the entry's answer.
        """
        if outcome in (Outcome.HIT, Outcome.SEARCH):
            ran = ran or served_candidate(claim.entry)
        if outcome is Outcome.MISS and claim.is_reproducible:
            cause = "a reproducible job gets only pins, and the answers of a frozen namespace"
        elif outcome is Outcome.MISS:
            claim.want()
        counts = claim.counts(outcome, would_search=would_search)
        cause = cause or cause_in(claim.first_entry, outcome)
        self.note(claim.environment, claim.problem, counts, ran, cause)

    def note(
        self,
        environment: Environment,
        problem: Problem,
        counts: pb.Counts,
        ran: pb.Candidate | None = None,
        cause: str = "",
    ) -> None:
        """Writes a look-up into the ledger."""
        self.job.ledger.add((self.name, environment), problem, counts, ran, cause)
        for outcome, verb in _VERBS.items():
            if getattr(counts, outcome.value) > 0:
                unserved.info("%s %s in %s", verb, problem, environment)

    def note_searches(self, environment: Environment, items: Iterable[rpc.RecordItem]) -> None:
        """Counts the searches that the job's files show. They do not say how long those took."""
        for item in items:
            self.note(environment, Problem(item.problem), Outcome.SEARCH.counted(), _pick(item))


def warn_of_blocked_picks(
    environment: Environment, items: Iterable[rpc.RecordItem], blocks: Sequence[pb.Selector]
) -> None:
    """Warns of the results in a job's files for which its library chose a blocked algorithm."""
    picks = filter(None, map(_pick, items)) if blocks else ()
    blocked = (pick for pick in picks if any(is_blocked(pick, block) for block in blocks))
    for name, count in Counter(map(describe_candidate, blocked)).items():
        log.warning(
            f"the job picked {name}, which is blocked, for {count:,} of its problems in"
            f" {environment}. Where the cache knows no other algorithm, pin one"
        )


def warn_of_unenforced(blocks: Iterable[pb.Selector], why: str) -> None:
    """Names the blocked algorithms that the job may run all the same."""
    if names := ", ".join(dict.fromkeys(map(describe_selector, blocks))):
        log.warning("the job may run %s, despite the block: %s", names, why)


def _pick(item: rpc.RecordItem) -> pb.Candidate | None:
    """Returns the candidate that the job picked, unless the item only reports a failure."""
    if not (working := [run for run in item.measurements if run.outcome <= pb.OUTCOME_OK]):
        return None
    return as_candidate(min(working, key=lambda run: run.seconds or math.inf))
