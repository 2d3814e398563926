"""Turns what the cache serves into the lines of one of the job's user databases."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from convcache._core import limits
from convcache._core.answer import is_overridden
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment, unrestricted
from convcache._core.withholding import withhold
from convcache._formats.miopen import names, records
from convcache._formats.miopen.keys import format_key
from convcache._formats.miopen.seed import join, pairs
from convcache._formats.miopen.solvers import SOLVER_NAMES
from convcache._formats.miopen.switches import SWITCHES
from convcache._run.host_copy.mirror import Mirror
from convcache._run.miopen import settings
from convcache._run.miopen.database import Database
from convcache._run.processes import is_alive
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import EntryFilter

log = logging.getLogger("convcache")

_line_of = partial(records.format_find_line, is_for_a_job=True)


@dataclass
class Key:
    """How one key of the find-db stands. All the job's processes share its one line."""

    line: str = ""
    """The line that they are served. While they run, only a search of their own changes it."""
    entry: pb.Entry | None = None
    """The entry that the line came from."""
    made_up: str = ""
    """What stands in the file for want of a `line`. It is never recorded."""
    is_guess: bool = False
    """Whether that comes from suggestions, and so takes the place of a search too."""
    is_used: bool = False
    pids: set[int] = field(default_factory=set)
    """The processes that have asked about it."""
    inherited: str = ""
    """What stood in the file before the first of them asked."""
    searches: list[object] = field(default_factory=list)
    """The conditions of each search that is under way."""
    calls: int = 0
    """How many calls of Find are under way."""
    lock: threading.Condition = field(default_factory=threading.Condition)


class Lines:
    """Writes the find-db and the perf-db of one environment. Its methods raise `OSError`."""

    def __init__(self, mirror: Mirror, database: Database, environment: Environment) -> None:
        self._mirror, self._database, self.environment = mirror, database, environment
        self.name, self.perf_name = names.file_names(environment)
        self.keys: dict[str, Key] = {}
        """Those that the job has asked about."""
        self.unsteered: set[int] = set()
        """The processes that read the files past the hook, and so may use any line."""
        self.pulled: dict[str, str] = {}
        """For each key that `pull` wrote, the solver of the line's first item."""
        self._marks: dict[Environment, int] = {}
        """For each environment that was pulled, how far its changes have been added."""
        self._perf_mark: int | None = None
        self._system: dict[str, str] | None = None
        self._lock = threading.RLock()

    def state_of(self, key: str) -> Key:
        return self.keys.get(key) or self.keys.setdefault(key, Key())

    def admit(self, key: str, pid: int) -> bool:
        """Notes that a process asks about a key. Returns whether all earlier users have ended.

        The line is then forgotten, so that a worker which is restarted within one `run` gets the
        pins and blocks that were made meanwhile. The caller holds the key's lock.
        """
        state = self.state_of(key)
        if not state.pids:
            state.inherited = self._database.line(self.name, key)
        users = *state.pids, *self.unsteered.copy()
        is_fresh = not (pid in users or state.calls or any(map(is_alive, users)))
        if is_fresh:
            state.line, state.entry, state.is_guess, state.is_used = "", None, False, False
            state.pids.clear()
        state.pids.add(pid)
        return is_fresh

    def choose(
        self,
        key: str,
        entries: Sequence[pb.Entry],
        built_in: Callable[[], str] = str,
        own: str | None = None,
    ) -> tuple[str, pb.Entry | None]:
        """Returns the line that a key should have, and the entry that it comes from, if any.

        The first of `entries` that serves a solver wins. Then comes the job's `own` line, which by
        default is the one in the file, and then the system database's, if a solver in it must not
        run. Withheld solvers are left out.
        """
        withheld = self.withheld(entries)
        offered = [(_line_of(entry), entry) for entry in entries]
        own = self._database.line(self.name, key) if own is None else own
        others = own, self._system_lines().get(key)
        for line, entry in (*offered, *((each, None) for each in others)):
            if kept := _without(line or "", withheld):
                return kept, entry
        whole = built_in() if withheld else ""
        return "" if (kept := _without(whole, withheld)) == whole else kept, None

    def withheld(self, entries: Iterable[pb.Entry]) -> set[str]:
        """Returns the solvers that must not run for the problem of some entries."""
        return self._blocked().union(*map(_withheld_in, entries))

    def pull(self, environment: Environment, seconds: float = limits.DAY, **how: bool) -> None:
        """Writes every line of this environment, or of a restricted twin and then of this one.

        That is for callers which the preloaded library cannot follow problem by problem.
        """
        with self._lock:
            if environment in self._marks:
                return
            lines, withheld = dict[str, str](), defaultdict[str, set[str]](set)
            for each in dict.fromkeys([environment, self.environment]):
                if each in self._marks:
                    continue  # Its lines must not replace those of an earlier pull, now in use.
                # A deterministic job gets no ordinary result that can change, now or as it runs.
                is_fixed = each != environment and settings.is_deterministic(environment)
                for entry in self._mirror.pull(each, seconds, is_reproducible=is_fixed):
                    if key := format_key(entry.problem):
                        withheld[key] |= _withheld_in(entry)
                        lines[key] = lines.get(key) or _line_of(entry) or ""
                if not is_fixed:
                    self._marks[each] = self._mirror.mark()
            served, blocked = {key: line for key, line in lines.items() if line}, self._blocked()
            lines = self._system_lines() | self._database.lines(self.name) | served
            kept = {
                key: _without(line, blocked | withheld.get(key, set()))
                for key, line in lines.items()
                if key not in self.keys
            }
            self._database.put(self.name, kept, **how)
            self.pulled |= {
                k: _first_solver(kept.get(k, "")) for k in (*served, *self._system_lines())
            }
            self.add_parameters()

    def add_changes(self) -> None:
        """Adds what other hosts have tuned since a pull, for the keys that the job lacks."""
        with self._lock:
            for environment, mark in self._marks.copy().items():
                self._mirror.feed.follow(environment)
                entries, next_mark = self._mirror.changed(environment, mark)
                lines = {format_key(e.problem) or "": _line_of(e) for e in entries}
                new = {
                    key: line
                    for key, line in lines.items()
                    if line and key not in self.keys and not self._database.line(self.name, key)
                }
                self._database.put(self.name, new)
                self._marks[environment] = next_mark
            self.add_parameters()

    def add_parameters(self) -> None:
        """Writes the parameters that solvers were tuned to. Only the first call replaces any."""
        with self._lock:
            if is_first := self._perf_mark is None:
                entries = self._mirror.select(self.environment, EntryFilter(kind="opaque"))
                mark = self._mirror.mark()
            else:
                after = self._perf_mark or 0
                entries, mark = self._mirror.changed(self.environment, after, only_opaque=True)
            lines: dict[str, str] = {}
            for entry in entries:
                if records.is_perf_problem(entry.problem) and (
                    line := records.format_perf_line(entry)
                ):
                    key = entry.problem.variant
                    present = lines.get(key) or self._database.line(self.perf_name, key)
                    lines[key] = _merge(line, present) if is_first else _merge(present, line)
            self._database.put(self.perf_name, lines)
            self._perf_mark = mark
            self.pulled |= dict.fromkeys(lines, "") if is_first and self._marks else {}

    def _blocked(self) -> set[str]:
        return blocked_solvers(self._mirror.blocks(self.environment))

    def _system_lines(self) -> dict[str, str]:
        """Returns lines in place of those of the system database whose winner must not run."""
        system, mirror = replace(self.environment, version=""), self._mirror
        if self._system is None and system in mirror.environments:
            lines, blocks = {}, [*mirror.blocks(system), *mirror.blocks(self.environment)]
            winners = [EntryFilter(algorithm=name) for name in sorted(self._blocked())]
            for where in (EntryFilter(overridden=True), *winners):
                for entry in mirror.select(system, where):
                    withhold(entry, blocks)
                    if is_overridden(entry) and (key := format_key(entry.problem)):
                        lines[key] = _line_of(entry)
            if not all(lines.values()):
                log.warning(
                    f"MIOpen may still run a blocked or failing solver: {system} has a problem"
                    " with no other. `convcache list` shows it"
                )
            self._system = {key: line for key, line in lines.items() if line}
        return self._system or {}


def user_environment(file_name: str) -> Environment | None:
    environment = names.environment_of(file_name, None, None)
    return environment if environment and environment.version else None


def has_user_database(environment: Environment) -> bool:
    with suppress(InvalidInputError):
        return user_environment(names.file_names(environment)[0]) == unrestricted(environment)
    return False


def blocked_solvers(blocks: Iterable[pb.Selector]) -> set[str]:
    return {
        name
        for block in blocks
        if not block.algorithm.tuning_knobs
        and (name := block.name or SOLVER_NAMES.get(block.algorithm.algo_id))
    }


def switchable(blocks: Iterable[pb.Selector]) -> set[str]:
    """Returns the blocked solvers that a variable can keep out of MIOpen's searches."""
    # For some problems only a naive solver applies, and without it the job would fail.
    return {name for name in blocked_solvers(blocks) & SWITCHES.keys() if "Naive" not in name}


def _withheld_in(entry: pb.Entry) -> set[str]:
    return {candidate.name for candidate in entry.candidates if candidate.withheld}


def _first_solver(line: str) -> str:
    return records.solver_of(line.partition("=")[2].partition(";")[0])


def _without(line: str, solvers: Collection[str]) -> str:
    """Returns a line without some solvers, or an empty string if none is left."""
    if not solvers:
        return line
    items = [item for _, item in pairs(line) if records.solver_of(item) not in solvers]
    if len(items) == len(list(pairs(line))):
        return line
    return join(line.partition("=")[0], items) if items else ""


def _merge(first: str, second: str) -> str:
    """Joins two perf-db lines of one key. A solver that is in both keeps its item in the first."""
    items: dict[str, str] = {}
    for _, item in (*pairs(first), *pairs(second)):
        items.setdefault(item.partition(":")[0], item)
    return join((first or second).partition("=")[0], items.values())
