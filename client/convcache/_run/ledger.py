"""Keeps account of the problems that a job asked about: what became of each, and what that cost."""

import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

from convcache._core.counts import OUTCOMES, add
from convcache._core.environment import Environment
from convcache._core.measurement import Identity, identity
from convcache._core.problem import Problem
from convcache.v1 import cache_pb2 as pb

unserved = logging.getLogger("convcache.unserved")
"""Hears of whatever a job runs, or may run, that is no hit. `--require-hits` fails on any of it.

The user sees its warnings like any others, and the rest only with that option.
"""

# Past this, a problem only adds to the totals.
_MAX_ACCOUNTS = 50_000

Place = tuple[str, Environment]
"""A library's name, and one of its environments."""


class Outcome(Enum):
    """Each value is a field of `Counts`. A problem with several has the one listed first."""

    SEARCH = "searches"
    FALLBACK = "fallbacks"
    GUESS = "guesses"
    MISS = "misses"
    HIT = "hits"

    def __str__(self) -> str:
        return OUTCOMES[self.value]

    def counted(self, count: int = 1, **seconds: float) -> pb.Counts:
        return pb.Counts(**{self.value: count}, **seconds)  # type: ignore[arg-type]


@dataclass(eq=False)
class Account:
    """What became of one problem, in all of the job's processes."""

    library: str
    environment: Environment
    problem: Problem
    counts: pb.Counts = field(default_factory=pb.Counts)
    algorithm: pb.Candidate | None = None
    """What the job runs, if that is known."""
    cause: str = ""
    """Why it was no hit, if that is known."""

    @property
    def outcome(self) -> Outcome:
        return next((each for each in Outcome if getattr(self.counts, each.value)), Outcome.HIT)


class Ledger:
    """Counts what one job has got from the cache. Hold `lock` to read its attributes."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.accounts: dict[tuple[Environment, bytes], Account] = {}
        self.totals: defaultdict[Place, pb.Counts] = defaultdict(pb.Counts)
        self.algorithms: defaultdict[Environment, dict[Identity, pb.Candidate]] = defaultdict(dict)
        self.causes = Counter[str]()
        """How many problems have each known cause."""
        self.pulled: dict[Place, int] = {}
        """How many entries the job has read from files, where its hits do not show."""
        self._changed: dict[Account, None] = {}

    def add(
        self,
        place: Place,
        problem: Problem,
        counts: pb.Counts,
        algorithm: pb.Candidate | None = None,
        cause: str = "",
    ) -> None:
        """Counts a look-up. A negative count takes an earlier one back."""
        library, environment = place
        key = environment, problem.fingerprint
        with self.lock:
            add(self.totals[place], counts)
            if algorithm is not None:
                self.add_algorithm(place, algorithm := _briefly(algorithm))
            if key not in self.accounts and len(self.accounts) >= _MAX_ACCOUNTS:
                return
            account = self.accounts.setdefault(key, Account(library, environment, problem))
            add(account.counts, counts)
            account.algorithm = algorithm or account.algorithm
            self.explain(account, account.cause or cause)
            self._changed[account] = None

    def explain(self, account: Account, cause: str) -> None:
        with self.lock:
            cause = "" if account.outcome is Outcome.HIT else cause
            if cause != account.cause:
                self.causes[account.cause] -= bool(account.cause)
                self.causes[cause] += bool(cause)
                account.cause = cause

    def add_algorithm(self, place: Place, algorithm: pb.Candidate) -> None:
        """Notes that the job runs an algorithm, so that a later block can name the job."""
        with self.lock:
            if name := identity(brief := _briefly(algorithm)):  # An opaque pick has none.
                self.algorithms[place[1]].setdefault(name, brief)
            self.totals.setdefault(place, pb.Counts())

    def add_pull(self, place: Place, entries: int, served: Iterable[pb.Candidate] = ()) -> None:
        """Notes that the job has read a file with all of an environment's entries."""
        with self.lock:
            for algorithm in served:
                self.add_algorithm(place, algorithm)
            self.pulled[place] = entries
            self.totals.setdefault(place, pb.Counts())

    def take_changed(self) -> list[Account]:
        """Returns the accounts that were added to since the last call."""
        with self.lock:
            changed, self._changed = self._changed, {}
        return list(changed)

    def counts_of(self, library: str | None = None) -> pb.Counts:
        """Returns the sum for one library, or else for all."""
        counts = pb.Counts()
        with self.lock:
            for (its_library, _), more in self.totals.items():
                add(counts, more, factor=library in (None, its_library))
        return counts


def _briefly(candidate: pb.Candidate) -> pb.Candidate:
    algorithm = candidate.algorithm if candidate.HasField("algorithm") else None
    return pb.Candidate(name=candidate.name, algorithm=algorithm, seconds=candidate.seconds)
