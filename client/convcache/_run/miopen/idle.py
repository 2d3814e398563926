"""Has MIOpenDriver search, on a user database that lacks the answer."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from convcache import Measurement, Problem
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._errors import CannotTuneError
from convcache._formats import files
from convcache._formats.miopen import names, records
from convcache._formats.miopen.driver_lines import format_line
from convcache._formats.miopen.switches import SWITCHES
from convcache._run.miopen import settings
from convcache._run.miopen.home import VARIABLE
from convcache._run.miopen.lines import switchable, user_environment
from convcache._run.searcher import PROBE, as_measurement, last_line
from convcache._session import Session
from convcache.v1.service_pb2 import EntryFilter, RecordItem

# As with `cudnn.benchmark`, it tunes every solver, even if the system database has the key. Then it
# runs once, unverified.
_FIND_MODE, _OPTIONS = "NORMAL", ("--search", "1", "--verify", "0", "--iter", "1")
_LONGEST_SECONDS = 3600


class MiopenSearcher:
    def __init__(self, session: Session, program: list[str]) -> None:
        self._session, self._parameters = session, ""
        self._program = program or [shutil.which("MIOpenDriver") or "/opt/rocm/bin/MIOpenDriver"]
        self._user: Environment | None = None
        bulk = session.bulk()
        ours = (each for each in bulk.environments if each.library == names.LIBRARY)
        # The probe's times are thrown away, so it may as well go without any blocked solver.
        self._blocks = [x for each in ours for x in bulk.blocks(each)] + bulk.blocked_everywhere
        try:
            self._user, _ = self._drive(PROBE)
        except CannotTuneError as error:
            raise InvalidInputError(f"cannot tune with MIOpen: {error}") from None
        self.environment = settings.restricted(self._user, settings.restrictions(os.environ))
        # Jobs run each solver with the fleet's parameters, so it is timed with those too.
        opaque = session.bulk().entries([self._user], EntryFilter(kind="opaque"))
        stored = (entry for _, entry in opaque if records.is_perf_problem(entry.problem))
        self._parameters = "".join(
            f"{line}\n" for line in map(records.format_perf_line, stored) if line
        )

    def search(self, problem: Problem) -> list[Measurement]:
        self._blocks = self._session.server.blocks(self.environment, inherited=True)
        user, items = self._drive(problem)
        if user != self._user:
            raise CannotTuneError(f"MIOpenDriver now runs on {user}")
        if parameters := [item for item in items if records.is_perf_problem(item.problem)]:
            self._session.record_batch(user, parameters, self._session.source)
        for item in items:
            if Problem(item.problem) == problem:
                return list(map(as_measurement, item.measurements))
        raise CannotTuneError("MIOpen stored its search under another key")

    def _drive(self, problem: Problem) -> tuple[Environment, list[RecordItem]]:
        """Runs the driver. Returns the environment of the files that it wrote, and their news."""
        if (line := format_line(problem)) is None:
            raise CannotTuneError("no MIOpenDriver line runs it")
        with tempfile.TemporaryDirectory(prefix="convcache-") as folder:
            if self._user:
                Path(folder, names.file_names(self._user)[1]).write_text(self._parameters)
            self._run(line.split()[1:], folder)
            written = sorted(path for path in Path(folder).iterdir() if user_environment(path.name))
            found = (user_environment(p.name) for p in written if p.name.endswith(".ufdb.txt"))
            if (user := next(found, None)) is None:
                raise CannotTuneError("MIOpenDriver stored no search")
            known = set(self._parameters.splitlines())
            lines = (
                each for path in written for each in files.read_lines(path) if each[1] not in known
            )
            return user, [x.item for x in records.read(lines) if isinstance(x, files.RecordLine)]

    def _run(self, arguments: list[str], folder: str) -> None:
        is_restricted = settings.restrictions(os.environ)  # Then one more might leave no solver.
        switches = {SWITCHES[name]: "0" for name in switchable(self._blocks) if not is_restricted}
        try:
            subprocess.run(
                [*self._program, *arguments, *_OPTIONS],
                env=os.environ | switches | {VARIABLE: folder, "MIOPEN_FIND_MODE": _FIND_MODE},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                check=True,
                timeout=_LONGEST_SECONDS,
            )
        except OSError as error:
            raise CannotTuneError(f"cannot run {self._program[0]}: {error.strerror}") from None
        except subprocess.TimeoutExpired:
            raise CannotTuneError(f"MIOpenDriver took over {_LONGEST_SECONDS:,} s") from None
        except subprocess.CalledProcessError as error:
            cause = last_line(error.stdout) or f"exit status {error.returncode}"
            raise CannotTuneError(f"MIOpenDriver failed: {cause}") from None
