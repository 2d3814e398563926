"""Gives a job its own MIOpen user database, and keeps that in step with the cache."""

import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from convcache._core.environment import Environment, unrestricted
from convcache._core.tuning_limits import DYNAMIC_ONLY
from convcache._formats.files import BadLine, RecordLine
from convcache._formats.miopen import names, records
from convcache._formats.miopen.seed import pairs
from convcache._formats.miopen.switches import SWITCHES
from convcache._run.ledger import unserved
from convcache._run.library import Job, Library, Options, warn_of_blocked_picks, warn_of_unenforced
from convcache._run.miopen import calls, finding, settings
from convcache._run.miopen.database import Database
from convcache._run.miopen.home import VARIABLE, Home
from convcache._run.miopen.lines import (
    Lines,
    blocked_solvers,
    has_user_database,
    switchable,
    user_environment,
)
from convcache._run.preload.channel import Connection, Event
from convcache._run.processes import Process
from convcache._run.searcher import Searcher
from convcache._session import Session
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import RecordItem

log = logging.getLogger("convcache")

# How long a caller that goes past the hook waits for a large environment. The rest follows live.
_PULL_SECONDS = 10
_UNSTEERED = "MIOpen was called past the preloaded library, where its guesses do not show"


class Miopen(Library):
    """With the hook, it writes a problem's line when the job asks. Otherwise it writes them all."""

    name = "MIOpen"
    takes_guesses = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.database = Database(job.slot.path / "miopen")
        self.home = Home(job.variables.users, self.database)
        self._lines: dict[Environment, Lines] = {}
        self._in_use: set[Lines] = set()
        self._files: dict[tuple[int, str], list[str]] = {}
        self._switched_off: set[str] = set()
        # The restrictions of the processes that may have searched unsteered, and of all the others.
        self._suspects: defaultdict[int, set[frozenset[str]]] = defaultdict(set)
        self._bystanders: set[frozenset[str]] = set()
        self._next_look = 0.0
        self._recording = threading.Lock()

    @classmethod
    def has_hook(cls, options: Options) -> bool:
        return True

    @classmethod
    def searcher(cls, session: Session, program: list[str]) -> AbstractContextManager[Searcher]:
        from convcache._run.miopen.idle import MiopenSearcher

        return nullcontext(MiopenSearcher(session, program))

    def prepare(self) -> None:
        job = self.job
        self.home.copy()
        users = list(dict.fromkeys(map(unrestricted, filter(has_user_database, job.environments))))
        self._bystanders.add(restrictions := settings.restrictions(job.variables.users))
        if not job.is_preloaded:
            self._warn_of_unreachable_blocks(users)
            for environment in users:
                self._lines_of(environment).pull(settings.restricted(environment, restrictions))
            for environment in filter(job.is_wanted, self.home.environments):
                self.home.push(job.mirror, environment, self.parse, waits=True)
            for lines in self._lines.values():
                self.database.watch(lines.name)

        if not restrictions:
            # A variable holds for the whole job, whose GPU and version are not known yet.
            anywhere = Environment("any device", names.LIBRARY, "any version")
            each_ones = [switchable(job.mirror.blocks(each)) for each in users or [anywhere]]
            self._switched_off = set.intersection(*each_ones)
        for switch in {SWITCHES[name] for name in self._switched_off} - job.variables.users.keys():
            job.variables.set(switch, "0")
        job.variables.set(VARIABLE, str(self.database.folder), is_needed=True)

    def check(self, variables: Mapping[str, str]) -> None:
        for warning in settings.warnings(variables):
            log.warning(warning)

    def handle(self, connection: Connection, first: Event) -> None:
        process, variables = Process(connection.pid), calls.variables_of(first)
        self.job.variables.warn_of_replaced({VARIABLE: "", **variables})
        self.check(variables := self.job.variables.without_ours(variables))
        restrictions = settings.restrictions(
            variables, bool(first.get("deterministic")), first.get("mode")
        )
        if connection.uid != os.geteuid():
            self.database.hand_over(process)
        if first["event"] == "open":
            if (
                path := Path(os.fsdecode(first["path"].encode("latin-1")))
            ).parent == self.database.folder:
                self.database.opened_by(process)
                self._serve_unsteered(process, path.name, restrictions, is_locked=True)
            return

        if (handle := (process.pid, first["handle"])) not in self._files:
            connection.reply([finding.OPEN])
            next(iter(connection), None)
            self._files[handle] = self.database.opened_by(process)
        # With two kinds of GPU in one process, we cannot tell which one a later handle is for.
        opened = self._files[handle]
        if len(opened) == 1 and (problems := calls.problems_of(first, opened[0])):
            if lines := self._use(opened[0]):
                environment = self._restricted(lines.environment, restrictions)
                finding.Call(self, lines, connection, first, environment, problems).steer()
            else:
                unserved.info(
                    "MIOpen chose for itself in %s, which the options leave out", opened[0]
                )
        else:
            for name in opened:
                self._serve_unsteered(process, name, restrictions)

    def poll(self, processes: Sequence[Process]) -> None:
        looks, began = time.monotonic() >= self._next_look, time.thread_time()
        opened = [(p, name) for p in processes if looks for name in self.database.opened_by(p)]
        if looks:  # Waiting for a core is no reason to look less often.
            self._next_look = time.monotonic() + 100 * (time.thread_time() - began)
        self._bystanders.update(map(self._restrictions_of, processes))
        for process, name in opened:
            # The job's children inherit the open file, such as the assembler that MIOpen starts.
            if process.uses_without_the_hook("/libMIOpen"):
                self.database.hand_over(process)
                self._serve_unsteered(process, name, self._restrictions_of(process))

        for lines in list(self._lines.values()):
            if lines.pulled and (lines in self._in_use or self.database.was_read(lines.name)):
                served = (pb.Candidate(name=each) for each in set(lines.pulled.values()))
                self.job.ledger.add_pull((self.name, lines.environment), len(lines.pulled), served)
                unserved.info(_UNSTEERED)
        self._record_files()
        if len(self._suspects) > 1:  # An ended process has been collected, and explains no more.
            alive = {each.pid for each in processes} or self._suspects.keys()
            for pid in self._suspects.keys() - alive:
                del self._suspects[pid]
        for lines in list(self._in_use) if processes else ():
            self.database.mend(lines.name)
            lines.add_changes()
        for lines in list(self._in_use):
            self.home.push(self.job.mirror, lines.environment, self.parse, waits=False)

    def record_parameters(self, lines: Lines) -> None:
        """Records the parameters that MIOpen has tuned. They hold under any restriction."""
        with self._recording:
            items = self.parse(lines.perf_name, self.database.take(lines.perf_name))
            self.job.mirror.record(lines.environment, items)

    def parse(self, name: str, lines: Iterable[tuple[int, str]]) -> list[RecordItem]:
        parsed = list(records.read(lines))
        for line in parsed:
            if isinstance(line, BadLine):
                unserved.warning("skipped %s:%d: %s", name, line.number, line.cause)
        return [line.item for line in parsed if isinstance(line, RecordLine)]

    def _record_files(self) -> None:
        """Records what MIOpen has stored outside the calls that we steered."""
        environments = {user_environment(path.name) for path in self.database.folder.iterdir()}
        for environment in filter(None, environments):
            lines = self._lines_of(environment)
            self.record_parameters(lines)
            steered = {key for key, state in list(lines.keys.items()) if state.calls}
            news = self.database.take(lines.name, but=steered)
            found = (pair for _, line in news for pair in pairs(line))
            if any(lines.pulled.get(key) == records.solver_of(item) for key, item in found):
                log.warning(
                    "MIOpen searched again for a problem that the cache had answered. PyTorch makes"
                    " it do so in every process if torch.backends.cudnn.benchmark is on, unless the"
                    " preloaded library is there"
                )
            if not (items := self.parse(lines.name, news)):
                continue
            where = self._searched_in(environment)
            self.note_searches(where or environment, items)
            if where:
                warn_of_blocked_picks(where, items, self.job.mirror.blocks(where))
                self.job.mirror.record(where, items, DYNAMIC_ONLY)  # The find mode is unknown.

    def _searched_in(self, environment: Environment) -> Environment | None:
        """Returns the environment that an unsteered search was made in, if that is certain."""
        possible = set[frozenset[str]]().union(*list(self._suspects.values()))
        # If no process was seen using MIOpen, a restriction in any of them may have applied.
        possible = possible or set(filter(None, self._bystanders)) or {frozenset()}
        if len(possible) > 1:
            log.warning(
                "the job's processes restrict MIOpen differently, so their results are not stored"
            )
            return None
        return self._restricted(environment, possible.pop())

    def _serve_unsteered(
        self, process: Process, name: str, restrictions: frozenset[str], **how: bool
    ) -> None:
        self._suspects[process.pid].add(restrictions)
        unserved.info(_UNSTEERED)
        if lines := self._use(name):
            lines.unsteered.add(process.pid)
            lines.pull(settings.restricted(lines.environment, restrictions), _PULL_SECONDS, **how)
            blocks = self.job.mirror.blocks(lines.environment)
            warn_of_unenforced(
                (x for x in blocks if not blocked_solvers([x]) & self._switched_off),
                "it calls MIOpen past the preloaded library, where a problem that the cache lacks"
                " may get any solver",
            )
            self.database.mend(name, **how)

    def _use(self, name: str) -> Lines | None:
        """Notes that the job has opened a find-db. Returns its lines, if the options allow it."""
        if not ((environment := user_environment(name)) and self.job.is_wanted(environment)):
            return None
        self._in_use.add(lines := self._lines_of(environment))
        return lines

    def _lines_of(self, environment: Environment) -> Lines:
        known = self._lines.get(environment)
        return known or self._lines.setdefault(
            environment, Lines(self.job.mirror, self.database, environment)
        )

    def _restrictions_of(self, process: Process) -> frozenset[str]:
        return settings.restrictions(self.job.variables.without_ours(process.variables))

    def _restricted(self, environment: Environment, restrictions: frozenset[str]) -> Environment:
        """Adds the tag. Our own switches count too, for solvers that are not blocked here."""
        if self._switched_off:
            innocent = self._switched_off - blocked_solvers(self.job.mirror.blocks(environment))
            restrictions |= {f"{SWITCHES[name]}=0" for name in innocent}
        return settings.restricted(environment, restrictions)

    def _warn_of_unreachable_blocks(self, users: Iterable[Environment]) -> None:
        covered = {replace(each, version="") for each in users}
        for each in self.job.environments:
            is_system = each.library == names.LIBRARY and not each.version
            if is_system and each not in covered and self.job.mirror.blocks(each):
                log.warning(
                    f"the blocks of {each} are not applied: the cache has no user database for this"
                    " GPU. Run one job that tunes, or import a .ufdb.txt file"
                )
