"""Steers one call of MIOpen. hook.c lists the events.

MIOpen itself decides whether to search, by whether its database has the key. So to serve an answer
is to write its line, and to learn one is to read the line that MIOpen wrote.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from convcache._core.answer import look_up
from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache._core.tuning_limits import DEFAULT_PARAMETERS, DYNAMIC_ONLY
from convcache._formats.miopen import records
from convcache._formats.miopen.solvers import SOLVER_NAMES
from convcache._run.claims import Claim
from convcache._run.ledger import Outcome, unserved
from convcache._run.library import warn_of_blocked_picks
from convcache._run.miopen import calls, guessing, settings, system
from convcache._run.miopen.lines import Lines, blocked_solvers
from convcache._run.preload.channel import Connection, Event
from convcache.v1 import cache_pb2 as pb

if TYPE_CHECKING:
    from convcache._run.miopen.library import Miopen

log = logging.getLogger("convcache")

OPEN, _FIND, _LIST = 1, 2, 3
# MIOpen's find modes. The first always searches, and the second never does.
_NORMAL, _FAST, _HYBRID = 1, 2, 3
# Each other process that searches at the same time can overwrite the line once.
_MAX_FINDS = 16
_SETTLE_SECONDS = 1


class Call:
    """One call for one problem, from its first event until the hook may go on alone."""

    def __init__(
        self,
        miopen: "Miopen",
        lines: Lines,
        connection: Connection,
        call: Event,
        environment: Environment,
        problems: Mapping[str, Problem],
    ) -> None:
        """`problems` has the keys that MIOpen may use for the call, the likeliest first."""
        self._miopen, self._database, self._lines = miopen, miopen.database, lines
        self._connection, self._call = connection, call
        self._environment, self._problems = environment, problems
        self._mode, self._room = call["mode"], call.get("workspace", math.inf)
        self._system_lines: dict[str, str] = {}
        self._hit_mode = _HYBRID if self._mode == _NORMAL else self._mode
        self._may_search = call["event"] != "immediate" and self._mode != _FAST
        # By default MIOpen leaves out every solver that must be compiled for each shape, and only
        # an exhaustive search tunes the solvers' parameters.
        self._limit: int | None = DYNAMIC_ONLY
        if self._mode in (_NORMAL, _HYBRID):
            self._limit = None if call.get("exhaustive") else DEFAULT_PARAMETERS
        self._claims = {key: self._claim_for(environment, key) for key in problems}

        for key in problems:
            self._serve(key)
        likeliest = next(iter(problems.values()))
        alike = [key for key, each in problems.items() if each.variant == likeliest.variant]
        self._key = next((key for key in alike if lines.state_of(key).line), alike[0])
        self._state, self._claim = lines.state_of(self._key), self._claims[self._key]

    def steer(self) -> None:
        if self._call["event"] == "workspace":
            return
        try:
            outcome = self._find() if self._may_search else self._without_searching()
        finally:
            self._claim.close()
        self._state.is_used = True
        if own_pick := None if self._ran() else self._own_pick(outcome):
            place = self._miopen.name, self._environment
            self._miopen.job.ledger.add_algorithm(place, pb.Candidate(name=own_pick))
        if outcome and (self._claim.is_first_use() or outcome is Outcome.SEARCH):
            self._connection.hang_up()  # The job need not wait while it is counted.
            self._count(outcome)

    def _own_pick(self, outcome: Outcome | None) -> str:
        """Returns the solver that MIOpen takes from its system database, or from its heuristics."""
        if outcome is Outcome.MISS:
            return next((SOLVER_NAMES.get(x.solver, "") for x in self._solutions_with("")), "")
        built_in = records.fastest_first(self._built_in()) if outcome is None else []
        return next((each.name for each in built_in if each.workspace <= self._room), "")

    def _count(self, outcome: Outcome) -> None:
        cause = "MIOpen's settings make it search every time" if self._searches_always else ""
        would_search = self._would_search_alone()
        self._miopen.count(
            self._claim, outcome, would_search=would_search, ran=self._ran(), cause=cause
        )

    def _would_search_alone(self) -> bool:
        if self._mode == _NORMAL or not self._may_search:
            return bool(self._may_search)
        # In its other modes MIOpen keeps what it finds, and so searches once on each host.
        miopen, claim = self._miopen, self._claim
        is_first = miopen.job.mirror.usage.meet(claim.environment, claim.problem.fingerprint)
        return is_first and self._key not in miopen.home.keys and not self._is_built_in()

    @property
    def _searches_always(self) -> bool:
        can_hit = self._mode != _NORMAL or self._call["can_set_mode"]
        return self._may_search and (
            not can_hit or settings.retunes(calls.variables_of(self._call))
        )

    def _without_searching(self) -> Outcome | None:
        if self._try_guessing():
            return Outcome.GUESS
        if self._state.line:
            return Outcome.HIT
        if self._is_built_in():
            return None
        with self._state.lock:
            withheld = self._withheld() if not self._state.made_up else set()
            if withheld and not self._state.line:
                hidden = guessing.hiding(self._key) if self._built_in() else ""
                line, stays = guessing.avoiding(self._key, withheld, hidden, self._solutions_with)
                self._make_up(line)
                if stays in withheld:
                    log.warning(
                        "MIOpen offers only blocked solvers for %s, so the job runs %s",
                        self._claim.problem,
                        stays,
                    )
        return Outcome.MISS

    def _find(self) -> Outcome | None:
        if self._searches_always:
            self._search_as_alone()
            return Outcome.SEARCH
        if self._try_guessing() and self._runs_the_guess():
            return Outcome.GUESS
        if not self._has_good_line():
            if self._mode != _NORMAL and not self._state.line and self._is_built_in():
                return None
            self._claim.take_turn(self._limit)
            self._serve(self._key)
        with self._state.lock:
            is_search, line = not self._has_good_line(), self._state.line
            if not line and self._mode != _NORMAL and self._built_in():
                self._make_up(guessing.hiding(self._key))
        if not is_search:
            self._claim.close()
        has_searched = self._find_the_served(line, is_search)
        # On a hit, MIOpen searches after all if no solver in the line applies, or has room.
        is_hit = not has_searched and self._ran() is not None
        return Outcome.SEARCH if is_search else Outcome.HIT if is_hit else Outcome.FALLBACK

    def _try_guessing(self) -> bool:
        """Gives the key a line of the suggestions that apply. Returns whether it has one."""
        state, claim = self._state, self._claim
        with state.lock:
            lacks_a_line = not (state.line or state.is_guess or state.searches)
            # Another rank of this host may have guessed before the served line was stored.
            is_unused = state.entry and not (state.is_used or state.searches or state.calls)
            may_guess = self._miopen.job.claims.suggests and (lacks_a_line or is_unused)
            if may_guess and (self._mode == _NORMAL or state.line or not self._is_built_in()):
                # Without the parameters of an exhaustive search, a solver is still a fair guess.
                limit = DEFAULT_PARAMETERS if self._limit is None else self._limit
                withheld = self._withheld()
                if guesses := [x for x in claim.guess(limit) if x.name and x.name not in withheld]:
                    line = guessing.suggested(self._key, guesses, self._room, self._solutions_with)
                    if line:
                        state.line, state.entry, state.is_guess = "", None, True
                    self._make_up(line)
            return state.is_guess

    def _runs_the_guess(self) -> bool:
        """Calls Find on the guessed line. If that will not do, the key goes back to having none."""
        with self._under_way(is_search=False):
            version = self._version()
            if self._ran() and not self._call_find(self._hit_mode) and self._version() == version:
                return True
            with self._state.lock:
                self._database.take(self._lines.name, only=self._problems)
                self._state.is_guess = False
                self._make_up("")
        return False

    def _make_up(self, line: str) -> None:
        self._state.made_up = line
        with suppress(OSError):  # `_serve` has warned of that.
            self._database.put(self._lines.name, {self._key: line or self._state.line})

    def _solutions_with(self, line: str) -> list[guessing.Solution]:
        if line:
            self._make_up(line)
        self._connection.reply([_LIST])
        numbers = next(iter(self._connection), {}).get("solutions", [])
        return list(map(guessing.Solution, numbers[::3], numbers[1::3], numbers[2::3]))

    def _withheld(self) -> set[str]:
        return self._lines.withheld([self._claim.entry]) | blocked_solvers(self._claim.blocks)

    def _ran(self) -> pb.Candidate | None:
        """Returns the first solver of the key's line that has room in this call."""
        state = self._state
        solvers = records.fastest_first(state.line or state.made_up)
        ran = next((each for each in solvers if each.workspace <= self._room), None)
        return ran if state.line or not ran else pb.Candidate(name=ran.name)

    def _has_good_line(self) -> bool:
        """Returns whether the line comes from a search that tried all that this call would."""
        return bool(self._state.line) and not self._wants_wider(self._key)

    def _wants_wider(self, key: str) -> bool:
        entry = self._lines.state_of(key).entry
        return self._mode == _NORMAL and (not entry or look_up(entry, self._limit).wants_tuning)

    def _serve(self, key: str) -> None:
        """Gives a key its line, unless it has one or the job has guessed, and writes that line."""
        state, claim = self._lines.state_of(key), self._claims[key]
        with state.lock:
            was_served = state.entry is not None
            is_fresh = self._lines.admit(key, self._connection.pid)
            is_find = self._call["event"] == "find" and self._may_search
            if state.made_up and not is_fresh and (state.is_guess or state.searches or not is_find):
                return
            if state.made_up:  # A search, or a fresh choice, is better than an old guess.
                state.made_up = ""
                with suppress(OSError):
                    self._database.put(self._lines.name, {key: state.line})
            is_open = not state.line and not state.searches and (is_find or not state.is_used)
            is_wider = (
                is_find and self._wants_wider(key) and not claim.look_up(self._limit).wants_tuning
            )
            try:
                if is_open or is_wider:
                    entries = [claim.entry]
                    if self._environment != self._lines.environment:
                        entries.append(self._claim_for(self._lines.environment, key).entry)
                    self._lines.add_parameters()
                    # What an ended process was served may not suit this one's settings.
                    own = state.inherited if is_fresh and was_served else None
                    state.line, state.entry = self._lines.choose(
                        key, entries, partial(self._built_in, key), own
                    )
                if state.line or is_open:
                    self._database.put(self._lines.name, {key: state.line})
                if is_find and not state.line:
                    self._database.mend(self._lines.name)
            except OSError as error:
                unserved.warning(
                    "MIOpen gets no results while its database cannot be written: %s", error
                )
                state.line, state.entry = self._database.line(self._lines.name, key), None

    def _claim_for(self, environment: Environment, key: str) -> Claim:
        # Alone, a deterministic job guesses the same solver every time, or keeps what it first
        # found. So it gets no ordinary result, and if it will not search, none that can change.
        is_fixed = not self._may_search or (
            environment != self._environment and self._mode != _NORMAL
        )
        is_reproducible = settings.is_deterministic(self._environment) and is_fixed
        claims, problem = self._miopen.job.claims, self._problems[key]
        return claims.claim(
            self._connection.pid, environment, problem, is_reproducible=is_reproducible
        )

    def _find_the_served(self, line: str, is_search: bool) -> bool:
        """Calls Find until it has picked from the served line, which was `line` at our last look.

        Other processes of the job may be searching too, once they have run out of time to wait.
        Each overwrites the line, and only the first result counts. Returns whether this call's did.
        """
        state, has_searched = self._state, False
        mode = self._mode if is_search else self._hit_mode
        for _ in range(_MAX_FINDS):
            with state.lock:
                # Searches that began together end together. A hit on one of their lines may stick,
                # since MIOpen does not go back to a solver of the same family.
                state.lock.wait_for(lambda: not state.searches, 0 if is_search else _SETTLE_SECONDS)
                version = self._version()
            with self._under_way(is_search):
                if self._call_find(mode):
                    if mode == self._mode:
                        break
                    mode = self._mode
                    continue
                with state.lock:
                    if self._version() == version and self._line() == state.line:
                        if is_search:
                            self._record_nothing()
                        break
                    is_ours = is_search or (not state.searches and self._line() != state.line)
                    if is_ours and state.line is line:
                        has_searched = True
                        if self._record(may_keep_own=len(state.searches) <= 1):
                            break
                    elif state.line is not line:
                        self._database.take(self._lines.name, only=self._problems)
                    self._claim.close()
                    self._serve(self._key)
                    line = state.line
            is_search, mode = False, self._hit_mode
        return has_searched

    def _record(self, *, may_keep_own: bool) -> bool:
        """Records a search, and serves the answer. Returns whether MIOpen has picked that."""
        state, name = self._state, self._lines.name
        state.made_up, own = "", self._line()
        self._miopen.record_parameters(self._lines)  # A waiter must find these with the answer.
        found = self._miopen.parse(name, self._database.take(name, only=self._problems))
        for item in found if len(set(state.searches)) <= 1 else ():
            claim = next(c for c in self._claims.values() if c.problem == Problem(item.problem))
            claim.record(item.measurements, self._limit)
        self._claim.close()

        served, entry = self._lines.choose(self._key, [self._claim.entry])
        if not served:
            warn_of_blocked_picks(self._environment, found, self._claim.blocks)
        best = records.best_solver(served)
        # Another call may have put the served line back over the one that this search picked from.
        may_keep_own &= own != state.line
        is_picked = not served or (may_keep_own and bool(best) and best == records.best_solver(own))
        # Keeping MIOpen's own line spares it from reading the whole file again.
        state.line, state.entry = own if is_picked else served, entry
        return is_picked

    def _record_nothing(self) -> None:
        """Frees the waiters of a search that MIOpen did not store, as it lacked workspace."""
        if not self._database.has_room():
            log.warning("what MIOpen finds is lost while %s is full", self._database.folder)
        elif self._claim.holds_lease and not self._state.line:
            self._claim.record((), self._limit)

    def _search_as_alone(self) -> None:
        name = self._lines.name
        with self._under_way(is_search=True):
            self._call_find(self._mode)
            self._miopen.record_parameters(self._lines)
            with self._state.lock:
                found = self._miopen.parse(name, self._database.take(name, only=self._problems))
                self._state.line = self._line()
        warn_of_blocked_picks(self._environment, found, self._claim.blocks)
        self._miopen.job.mirror.record(self._environment, found, self._limit)

    @contextmanager
    def _under_way(self, is_search: bool) -> Iterator[None]:
        states = [self._lines.state_of(key) for key in self._problems]
        conditions = [(self._environment, self._limit)] if is_search else []
        for state in states:
            with state.lock:
                state.calls += 1
                state.searches += conditions
        try:
            yield
        finally:
            for state in states:
                with state.lock:
                    state.calls -= 1
                    if is_search:
                        state.searches.remove(conditions[0])
                        state.lock.notify_all()

    def _call_find(self, mode: int) -> int:
        """Has the job call Find, and returns its status."""
        self._connection.reply([_FIND, mode])
        found = next(iter(self._connection), {"status": -1})
        self._database.mend(self._lines.name)
        return int(found["status"])

    def _line(self) -> str:
        return self._database.line(self._lines.name, self._key)

    def _version(self) -> int:
        return self._database.version(self._lines.name, self._problems)

    def _built_in(self, key: str | None = None) -> str:
        """Returns a key's line in MIOpen's system database, or an empty string."""
        if (key := key or self._key) not in self._system_lines:
            variables = calls.variables_of(self._call)
            self._system_lines[key] = system.line_of(self._call, variables, self._lines.name, key)
        return self._system_lines[key]

    def _is_built_in(self) -> bool:
        """Returns whether the system database has a solver for the key that may run."""
        solvers = {each.name for each in records.fastest_first(self._built_in())}
        return bool(solvers and solvers - self._withheld())
