"""Lets a job's processes tune each problem once, with each other and with the rest of the fleet."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from convcache._core.answer import look_up
from convcache._core.environment import Environment
from convcache._core.pins import is_pinned
from convcache._core.problem import Problem
from convcache._core.sources import has_source
from convcache._run.host_copy.mirror import Found, Mirror
from convcache._run.ledger import Outcome
from convcache._run.processes import is_alive
from convcache._tuning.leases import Leases, LeasesRefusedError, Results
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc

log = logging.getLogger("convcache")

_Key = tuple[Environment, bytes]

WAITS_IN_ALL = 4
_MAX_KEPT = 50_000
# Enough for the calls to the server around one wait, each of which may run to its deadline.
_CALLS_SECONDS = 20


@dataclass(eq=False)
class _Rank:
    """One process of the job."""

    waited: float = 0
    found: dict[tuple[_Key, bool], Found] = field(default_factory=dict)
    """It keeps what it first found for each problem, so that all its threads agree."""
    guesses: dict[_Key, list[pb.Candidate]] = field(default_factory=dict)
    counted: set[_Key] = field(default_factory=set)
    searching: set[_Key] = field(default_factory=set)


class Claims:
    """Makes the claims of one job. Thread-safe."""

    def __init__(self, mirror: Mirror, max_wait: float, *, suggests: bool = False) -> None:
        self.mirror, self.max_wait, self.suggests = mirror, max_wait, suggests
        self.longest_reply = max_wait / WAITS_IN_ALL + _CALLS_SECONDS
        self.turns: dict[_Key, _Rank] = {}
        """For each problem, the one process of the job that may ask for its lease."""
        self.changed = threading.Condition()
        self._ranks: dict[int, _Rank] = {}

    def claim(
        self, pid: int, environment: Environment, problem: Problem, *, is_reproducible: bool = False
    ) -> "Claim":
        """Looks up a problem for one thread of the process `pid`. Close the claim afterwards.

        A job that `is_reproducible` runs the same algorithms every time without us. So it is served
        only what never changes by itself: a pin, or the entry of a frozen namespace.
        """
        return Claim(self, self.rank_of(pid), environment, problem, is_reproducible)

    def rank_of(self, pid: int) -> _Rank:
        with self.changed:
            if pid not in self._ranks:
                alive = {p: rank for p, rank in self._ranks.items() if is_alive(p)}
                self._ranks = alive | {pid: _Rank()}
            return self._ranks[pid]


class Claim:
    """Looks up one problem for a thread of the job, and takes its lease on a miss."""

    def __init__(
        self,
        claims: Claims,
        rank: _Rank,
        environment: Environment,
        problem: Problem,
        is_reproducible: bool,
    ) -> None:
        self.environment, self.problem, self.is_reproducible = environment, problem, is_reproducible
        self._claims, self._mirror, self._rank = claims, claims.mirror, rank
        self._key = environment, problem.fingerprint
        self._leases: Leases | None = None
        self._has_turn = self.has_waited = False
        self.waited, self._began = 0.0, time.monotonic()
        self._search_seconds: float | None = None
        self.entry = pb.Entry()
        if found := rank.found.get((self._key, is_reproducible)):
            self.entry, self.blocks = found
        else:
            self.refresh()
        self.first_entry = self.entry
        """What the cache had before any search."""

    @property
    def holds_lease(self) -> bool:
        return bool(self._leases and self._leases.granted)

    def look_up(self, limit: int | None = None) -> rpc.LookupResult:
        return look_up(self.entry, limit)

    def refresh(self, *, doubts: bool = False) -> None:
        """Reads the problem from the host copy again or, if it `doubts` that, from the server."""
        asked = self.environment, self.problem
        found = self._mirror.find(*asked, is_reproducible=self.is_reproducible, doubts=doubts)
        self.entry, self.blocks = found
        if len(self._rank.found) >= _MAX_KEPT:
            self._rank.found.clear()
        self._rank.found[self._key, self.is_reproducible] = found

    def guess(self, limit: int | None = None) -> list[pb.Candidate]:
        """Returns what to try in place of a search, best first. It is empty without `--suggest`.

        What a rank on this host already runs goes before an answer that has arrived since.
        """
        if not self._claims.suggests or self.is_reproducible or is_pinned(self.entry):
            return []
        if (known := self._rank.guesses.get(self._key)) is None:
            guesses, asked = self._mirror.guesses, (self.environment, self.problem, self.blocks)
            known = guesses.recall(*asked)
            if known is None and not (self.entry.candidates or self.entry.HasField("tuned_under")):
                known = guesses.make(*asked, limit)
            if len(self._rank.guesses) >= _MAX_KEPT:
                self._rank.guesses.clear()
            self._rank.guesses[self._key] = known = known or []
        return known

    def take_turn(
        self, limit: int | None = None, *, waits: bool = True, insists: bool = True
    ) -> bool:
        """Waits for any other search of the problem. Returns whether this thread should search.

        Otherwise `entry` has the answer. A wait ends early once `--max-wait` is spent. Without
        `waits`, the result is also False while another worker is searching. Without `insists`, it
        is so if the other worker is still searching after the wait.
        """
        is_taken = not self._queue_in_the_job(waits)
        self.refresh()
        if self.look_up(limit).wants_tuning and not is_taken:
            is_taken = self._queue_in_the_fleet(limit, waits)
        result = self.look_up(limit)
        if (result.HasField("answer") and not result.wants_tuning) or (
            is_taken and not (waits and insists)
        ):
            self.close()
            return False
        if is_taken and self._may_wait():
            log.warning("another worker's search outlasted --max-wait; searching here too")
        self._rank.searching.add(self._key)
        self._began = time.monotonic()
        return True

    def record(
        self, runs: Sequence[pb.Measurement], limit: int | None, seconds: float | None = None
    ) -> None:
        """Records a whole search, and ends the claim. `entry` is then what the fleet is served.

        The search took so many `seconds`, or else the time since its turn began.
        """
        session = self._mirror.session
        self._search_seconds = time.monotonic() - self._began if seconds is None else seconds
        request = session.server.request(
            rpc.RecordTuningRequest,
            self.environment,
            source=session.source,
            max_workspace=limit,
            item=self._item(runs),
            tuning_seconds=self._search_seconds,
        )
        # Of two searches for a problem that wanted one, the first stays. Any other is a new vote.
        if self.look_up(limit).wants_tuning:
            is_stored = self._leases_under(limit).record(request) is not None
        else:
            is_stored = session.fail_open.write(request) is not None
        if is_stored:
            self._mirror.feed.catch_up(self.environment)
        self.refresh()
        if is_stored and has_source(self.entry, session.source):
            self._mirror.stored_searches += 1
        elif is_stored and self.look_up(limit).wants_tuning and runs:
            log.warning("the source %s is blocked, so its results are not stored", session.source)
            self._mirror.keep_for_this_job(self.environment, request)
            self.refresh()
        self.close()

    def report(self, runs: Sequence[pb.Measurement], limit: int | None = None) -> None:
        """Records that served algorithms could not run here. That says nothing of their results."""
        (item := self._item(runs)).could_not_run = True
        self._mirror.record(self.environment, [item], limit)

    def is_first_use(self) -> bool:
        """Returns True the first time that it is called for a problem in a process."""
        with self._claims.changed:
            is_first = self._key not in self._rank.counted
            self._rank.counted.add(self._key)
        return is_first

    def counts(self, outcome: Outcome, *, would_search: bool) -> pb.Counts:
        """Returns what the look-up adds to the job's counts.

        A hit saves a search only if the job `would_search` without us, and did not wait for one.
        What the hit itself took comes off that.
        """
        counts, took = outcome.counted(seconds_waiting=self.waited), time.monotonic() - self._began
        if outcome is Outcome.SEARCH:
            counts.seconds_searching = (
                took if self._search_seconds is None else self._search_seconds
            )
        elif outcome is Outcome.HIT and would_search and not self.has_waited:
            counts.seconds_saved = max(self.entry.tuning_seconds - took, 0)
        return counts

    def close(self) -> None:
        """Releases the lease, and lets the job's next process take its turn."""
        if self._leases:
            self._leases.close()
        self._leases = None
        with self._claims.changed:
            self._rank.searching.discard(self._key)
            if self._has_turn:
                self._has_turn = False
                del self._claims.turns[self._key]
                self._claims.changed.notify_all()

    def _may_wait(self) -> bool:
        # Two ranks that each held a lease and waited for the other's would never finish.
        searching = self._rank.searching - {self._key}
        return not searching or (
            not self._has_turn and self._claims.turns.get(self._key) is self._rank
        )

    def _queue_in_the_job(self, waits: bool) -> bool:
        """Waits until no other thread of the job has the problem. Returns whether that came."""
        claims = self._claims
        with claims.changed:
            if not self._has_turn and self._key in claims.turns and waits:
                with self._waiting() as left:
                    claims.changed.wait_for(
                        lambda: self._key not in claims.turns or not self._may_wait(), left
                    )
            if self._key not in claims.turns:
                claims.turns[self._key], self._has_turn = self._rank, True
        return self._has_turn

    def _queue_in_the_fleet(self, limit: int | None, waits: bool) -> bool:
        """Gets the lease, or else the answer. Returns whether the lease is still taken."""
        leases, lease = self._leases_under(limit), rpc.LEASE_UNSPECIFIED

        def on_results(results: Results) -> None:
            nonlocal lease
            lease = results[self.problem.fingerprint].lease

        def ask(wait_until: Callable[[], bool] | None) -> bool:
            is_up = leases.acquire([self.problem.fingerprint], 1, on_results, wait_until)
            return is_up and lease in (rpc.LEASE_TAKEN, rpc.LEASE_AVAILABLE)

        try:
            is_taken = ask(None)
            if is_taken and waits:
                with self._waiting() as left:
                    give_up, is_closed = time.monotonic() + left, self._mirror.feed.is_closed

                    def is_over() -> bool:
                        return (
                            time.monotonic() > give_up or is_closed.is_set() or not self._may_wait()
                        )

                    while is_taken and not is_over():
                        is_taken = ask(is_over)
                        if lease == rpc.LEASE_AVAILABLE and self._is_answered_elsewhere():
                            return False
        except LeasesRefusedError as refusal:
            self._mirror.session.fail_open.warn_once(str(refusal))
            self.want()
            return False
        if lease == rpc.LEASE_NOT_NEEDED:
            self._mirror.feed.catch_up(self.environment)
            self.refresh()
            if self.look_up(limit).wants_tuning:
                self.refresh(doubts=True)
        return is_taken

    def _is_answered_elsewhere(self) -> bool:
        """Returns whether the lease's last holder has left an answer in another entry."""
        return False

    def want(self) -> None:
        self._mirror.usage.want(self.environment, self.problem)

    @contextmanager
    def _waiting(self) -> Iterator[float]:
        """Yields how long this claim may still wait, and counts the time spent."""
        began, limit = time.monotonic(), self._claims.max_wait
        self.has_waited = True
        yield max(min(limit / WAITS_IN_ALL - self.waited, limit - self._rank.waited), 0)
        self.waited += (spent := time.monotonic() - began)
        self._rank.waited += spent

    def _leases_under(self, limit: int | None) -> Leases:
        fail_open = self._mirror.session.fail_open
        self._leases = self._leases or Leases(fail_open, self.environment, limit, uncounted=True)
        return self._leases

    def _item(self, runs: Sequence[pb.Measurement]) -> rpc.RecordItem:
        return rpc.RecordItem(problem=self.problem.to_proto(), measurements=runs)
