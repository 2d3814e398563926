"""Steers a job's calls of MIOpen's Find. ../preload/miopen.c lists the events.

MIOpen itself decides whether to search, by whether its database has the key. So to serve an answer
is to write its line, and to learn one is to read the line that MIOpen wrote.
"""

import threading
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from convcache import Environment, Problem
from convcache._core.tuning_limits import DYNAMIC_ONLY
from convcache._formats.miopen import records
from convcache._run import settings
from convcache._run.fleet import Claim, Fleet
from convcache._run.miopen import calls, system
from convcache._run.miopen.feed import Feed
from convcache._run.miopen.home import VARIABLE
from convcache._run.miopen.library import Miopen
from convcache._run.miopen.pull import Places
from convcache._run.preload.channel import Conversation, Question
from convcache._run.tally import Outcome, Tally
from convcache.v1 import service_pb2 as rpc

_OPEN, _FIND = 1, 2
# MIOpen's find modes. The first always searches, and the second never does.
_NORMAL, _FAST, _HYBRID = 1, 2, 3

Steps = Generator[list[int], Question, None]
"""Yields replies, and is sent the next question."""


class Finding:
    """A `Hook`. It answers each call that the preloaded library reports."""

    events = "find", "immediate"

    def __init__(self, miopen: Miopen, fleet: Fleet, push: Callable[[], None]) -> None:
        """`push` sends whatever else the job has stored."""
        self._miopen, self._fleet, self._turns = miopen, fleet, _Turns({}, set(), push)
        self._tally = Tally("MIOpen")
        self._files: dict[tuple[int, str], list[str]] = {}

    def summary(self) -> str:
        return str(self._tally)

    def converse(self, conversation: Conversation, call: Question) -> None:
        with closing(self._steps(conversation.pid, call)) as steps, suppress(StopIteration):
            conversation.reply(next(steps))
            for question in conversation:
                conversation.reply(steps.send(question))

    def _steps(self, pid: int, call: Question) -> Steps:
        miopen, variables = self._miopen, calls.variables_of(call)
        miopen.settings.observe_inside({VARIABLE: "", **variables})
        if not (miopen.feed and (problems := calls.problems_of(call))):
            return
        if (pid, call["handle"]) not in self._files:
            yield [_OPEN]
            self._files[pid, call["handle"]] = miopen.database.opened_by(pid)
        # With two kinds of GPU in one process, we cannot tell which one a later handle is for.
        [name, *others] = self._files[pid, call["handle"]] or [""]
        if others or not (environment := miopen.serve(name, bool(call["deterministic"]))):
            return

        key = next((k for k in problems if miopen.database.line(name, k)), next(iter(problems)))
        where = _Where(environment, name, key, problems[key])
        find = _Find(miopen, miopen.feed, self._fleet, self._turns, where, call, variables)
        try:
            yield from find.steps(pid)
        finally:
            if find.outcome:
                self._tally.add(find.outcome)


class _Turns(NamedTuple):
    """What the calls of one job share."""

    locks: dict[tuple[str, str], threading.Lock]
    used: Places
    """Those for which a process has been given a solver."""
    push: Callable[[], None]


class _Where(NamedTuple):
    environment: Environment
    name: str
    key: str
    problem: Problem


class _Find:
    """One call."""

    def __init__(
        self,
        miopen: Miopen,
        feed: Feed,
        fleet: Fleet,
        turns: _Turns,
        where: _Where,
        call: Question,
        variables: dict[str, str],
    ) -> None:
        self._miopen, self._feed, self._fleet, self._turns = miopen, feed, fleet, turns
        self._where, self._call, self._variables = where, call, variables
        self._place, self._mode = (where.name, where.key), call["mode"]
        # By default MIOpen leaves out every solver that must be compiled for each shape.
        self._limit = None if self._mode in (_NORMAL, _HYBRID) else DYNAMIC_ONLY
        self._hit_mode = _HYBRID if self._mode == _NORMAL else self._mode
        self._can_hit = self._mode != _NORMAL or call["can_set_mode"]
        self._result = rpc.LookupResult()
        self.outcome: Outcome | None = None

    def steps(self, pid: int) -> Steps:
        environment, _, _, problem = self._where
        self._feed.leave_alone(self._place)
        is_first = self._fleet.is_first_use(pid, environment, problem)
        if self._call["event"] == "immediate" or self._mode == _FAST:
            self._turns.used.add(self._place)
            if is_first and not self._is_built_in():
                self.outcome = Outcome.HIT if self._line() else Outcome.MISS
                self._fleet.count(environment, problem, DYNAMIC_ONLY, would_tune=False)
                if self.outcome is Outcome.MISS:
                    self._fleet.want(environment, problem)
            return
        if settings.retunes(self._variables) or not self._can_hit:
            self.outcome = Outcome.SEARCH
            return

        # The job's processes take turns, so that none reads a line that is about to be replaced.
        with closing(self._fleet.claim(pid, environment, problem)) as claim, ExitStack() as turn:
            turn.callback(self._turns.used.add, self._place)
            lock = self._turns.locks.setdefault(self._place, threading.Lock())
            has_waited = lock.locked()
            if claim.queue_for(lock):
                turn.callback(lock.release)
            if self._has_good_line():
                if is_first:
                    self._fleet.count(environment, problem, DYNAMIC_ONLY, would_tune=not has_waited)
            elif self._mode != _NORMAL and self._is_built_in():
                return
            elif not self._await_line(claim):
                yield from self._search(claim)
                return
        yield from self._hit(is_counted=is_first)

    def _has_good_line(self) -> bool:
        is_too_narrow = self._limit is None and self._place in self._feed.wants_tuning
        return bool(self._line()) and not is_too_narrow

    def _await_line(self, claim: Claim) -> bool:
        """Waits for any other host's search. Returns whether this call can now hit."""
        is_in_use = self._line() and self._place in self._turns.used
        self._result = claim.take_turn(self._limit)
        if not self._result.HasField("answer"):
            return self._has_good_line() or bool(self._line() and not self._fleet.is_up)
        self._feed.catch_up(self._where.environment)
        if not is_in_use:
            self._serve(self._result)
        return bool(self._line())

    def _hit(self, *, is_counted: bool) -> Steps:
        before = self._line()
        if (yield [_FIND, self._hit_mode])["status"] and self._hit_mode != self._mode:
            yield [_FIND, self._mode]
        if is_counted:
            # MIOpen searches after all if no solver in the line applies.
            self.outcome = Outcome.HIT if self._line() == before else Outcome.FALLBACK

    def _search(self, claim: Claim) -> Steps:
        self.outcome = Outcome.SEARCH
        with self._miopen.searching(*self._place) as items:
            if (yield [_FIND, self._mode])["status"]:
                return
        # If MIOpen stored nothing, that is recorded too. It frees every waiter at once.
        if items or (claim.holds_lease and not self._line()):
            self._turns.push()  # The solvers' parameters, which a waiter must find.
            self._result = claim.record(items[0].measurements if items else (), self._limit)
        claim.close()

        # The job's own best may be blocked, or another host may have finished first.
        own = self._best()
        self._serve(self._result)
        if self._best() != own and (yield [_FIND, self._hit_mode])["status"]:
            yield [_FIND, self._mode]

    def _serve(self, result: rpc.LookupResult) -> None:
        """Makes the job's line pick what the fleet is served, and no withheld solver."""
        environment, name, _, problem = self._where
        line = own = self._line()
        if result.HasField("answer") and result.answer.name != self._best():
            line = self._feed.fetch(environment, problem) or own
        if line and (line := self._miopen.pulled.without_withheld(name, line)) and line != own:
            self._miopen.database.write(name, [line], replace=True)
        if self._limit is None and result.HasField("answer"):
            self._feed.wants_tuning.discard(self._place)

    def _line(self) -> str | None:
        return self._miopen.database.line(*self._place)

    def _best(self) -> str | None:
        return records.best_solver(line) if (line := self._line()) else None

    def _is_built_in(self) -> bool:
        """Returns whether the job has no line, and MIOpen's system database has one."""
        return not self._line() and system.has_key(self._call, self._variables, *self._place)
