"""Gives a job its own MIOpen user database, rebuilt from the cache for each run."""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from google.protobuf.timestamp_pb2 import Timestamp

from convcache._bulk import Bulk
from convcache._core.checks import InvalidInputError
from convcache._core.entry import FILE_SOURCE, record
from convcache._core.environment import Environment
from convcache._core.measurement import normalize_item
from convcache._formats import files
from convcache._formats.files import BadLine, RecordLine
from convcache._formats.miopen import names, records
from convcache._formats.miopen.seed import Seed, join, pairs
from convcache._run.folder import Folder
from convcache._run.framework import Result, stamp
from convcache._run.miopen_home import VARIABLE, own_databases
from convcache._run.miopen_pull import (
    Lines,
    Pull,
    add_line,
    has_user_database,
    pull,
    user_environment,
)
from convcache._run.settings import Settings
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import RecordItem

# A .time file holds a reading of one boot's clock.
_NEVER_COPIED = (".time", ".lock", ".temp")
_SEARCHED_AGAIN = (
    "MIOpen searched again for a problem that the cache had answered. PyTorch makes it do so in"
    " every process if torch.backends.cudnn.benchmark is on, so turn that off"
)


class Miopen:
    name = "MIOpen"
    unreadable: str | None = None

    def __init__(
        self,
        folder: Folder,
        warn: Callable[[str], None],
        settings: Settings,
        is_wanted: Callable[[Environment], bool],
    ) -> None:
        self._last_pull, self._database = folder.shared / "miopen-pull.json", folder.slot / "miopen"
        self._warn, self._settings, self._is_wanted = warn, settings, is_wanted
        self._stamps: dict[Path, tuple[int, ...] | None] = {}
        # By file name, the (key, item) pairs that the job started with or that were collected.
        self._seen: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)
        self._served: set[tuple[str, str, str]] = (
            set()
        )  # The file, key and winner of each pulled line.
        self._from_the_user: list[Result] = []
        self._fresh: Pull | None = None

    def pull(self, cache: Bulk, found: list[Environment]) -> None:
        self._fresh = pull(cache, found, self._settings.restriction, self._warn)
        files.write_bytes(self._last_pull, json.dumps(self._fresh).encode())

    def prepare(self, variables: dict[str, str], unsent: Iterable[Result]) -> int:
        pulled = self._fresh or self._read_last_pull()
        served = [pulled.restricted.get(self._settings.restriction, {}), pulled.lines]
        # Without convcache, MIOpen would have kept these results, so the job must get them too.
        local: Lines = {}
        for result in unsent:
            environment = result.environment
            if has_user_database(environment) and environment in (
                names.unrestricted(environment),
                self._tagged(environment),
            ):
                add_line(local, environment, _as_entry(result.item))
        seeds: defaultdict[str, Seed] = defaultdict(Seed)
        for name, lines in (pair for each in (*served, local) for pair in each.items()):
            seeds[name].add(enumerate(lines, 1))
        self._database.mkdir(exist_ok=True)
        for folder in own_databases(variables):
            self._inherit_all(folder, seeds)
        # A user's line replaces the system's, so these come last.
        for name, lines in pulled.system.items():
            seeds[name].add(enumerate(lines, 1))

        for path in self._database.glob("*"):
            if user_environment(path.name) or path.suffix in _NEVER_COPIED:
                path.unlink()
        for name, seed in seeds.items():
            lines = list(filter(None, (pulled.without_withheld(name, x) for x in seed.lines())))
            (self._database / name).write_text("".join(x + "\n" for x in lines), errors="replace")
            self._seen[name].update(pair for line in lines for pair in pairs(line))
        self._served = {
            (name, key, records.solver_of(item))
            for name, lines in pulled.lines.items()
            if name.endswith(".ufdb.txt")
            for line in lines
            for key, item in pairs(line)[:1]
        }
        variables[VARIABLE] = self._settings.ours[VARIABLE] = str(self._database)
        return sum(len(lines) for each in (*served, pulled.system) for lines in each.values())

    def collect(self) -> Iterator[Result]:
        while self._from_the_user:
            yield self._result(*self._from_the_user.pop())
        for path in sorted(self._database.glob("*")):
            environment, now = user_environment(path.name), stamp(path)
            if environment is None or now == self._stamps.get(path):
                continue
            try:
                text = path.read_text(errors="replace")
            except FileNotFoundError:
                continue  # MIOpen removes a file just before it puts the new one in its place.
            self._stamps[path] = now
            # Skip the text after the last newline: it is still being written, but might parse.
            lines = self._new_items(path.name, text.split("\n")[:-1])
            yield from (self._result(environment, item) for item in self._parse(path, lines))

    def _result(self, environment: Environment, item: RecordItem, source: str = "") -> Result:
        """Puts a restricted search in its own environment. Perf-db lines are never restricted."""
        is_perf = records.is_perf_problem(item.problem)
        return Result(environment if is_perf else self._tagged(environment), item, source)

    def _tagged(self, environment: Environment) -> Environment:
        if restriction := self._settings.restriction:
            return replace(environment, tags={**environment.tags, names.RESTRICTED: restriction})
        return names.unrestricted(environment)

    def _read_last_pull(self) -> Pull:
        with suppress(FileNotFoundError, ValueError):
            return Pull(*json.loads(self._last_pull.read_bytes()))
        with suppress(FileNotFoundError, ValueError):  # Version 0.1.0 saved only the lines.
            return Pull(
                json.loads(self._last_pull.with_name("miopen.json").read_bytes()), {}, {}, {}
            )
        return Pull({}, {}, {}, {})

    def _inherit_all(self, folder: Path, seeds: defaultdict[str, Seed]) -> None:
        paths: list[Path] = []
        try:
            paths += folder.iterdir()
        except FileNotFoundError:
            pass
        except OSError as error:
            self._warn(f"the job starts without your own database, {folder}: {error.strerror}")
        for path in paths:
            try:
                self._inherit(path, seeds)
            except (InvalidInputError, OSError) as error:
                self._warn(f"the job starts without {path}: {error}")

    def _inherit(self, path: Path, seeds: defaultdict[str, Seed]) -> None:
        """Adds one file of the user's own database to the job's, and queues its new lines."""
        if environment := user_environment(path.name):
            # Recorded as an import, so that hosts that share a home directory do not each get a
            # vote.
            source = FILE_SOURCE + files.file_info(path).digest[:16]
            added = seeds[path.name].add(files.read_lines(path))
            if self._is_wanted(environment):
                items = self._parse(path, added)
                self._from_the_user += (Result(environment, item, source) for item in items)
        elif path.is_file() and path.suffix not in _NEVER_COPIED:
            _copy_if_newer(path, self._database / path.name)

    def _parse(self, path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[RecordItem]:
        for line in records.read(lines):
            if isinstance(line, RecordLine):
                yield line.item
            elif isinstance(line, BadLine):
                self._warn(f"skipped {path}:{line.number}: {line.cause}")

    def _new_items(self, name: str, lines: list[str]) -> Iterator[tuple[int, str]]:
        """Yields each line that has unseen items, reduced to those items."""
        seen = self._seen[name]
        for number, line in enumerate(lines, 1):
            if new := [pair for pair in pairs(line) if pair not in seen]:
                seen.update(new)
                if any((name, k, records.solver_of(item)) in self._served for k, item in new):
                    self._warn(_SEARCHED_AGAIN)
                yield number, join(new[0][0], (item for _, item in new))


def _as_entry(item: RecordItem) -> pb.Entry:
    normalize_item(item)
    entry = pb.Entry(problem=item.problem)
    record(entry, item.measurements, source="", max_workspace=None, now=Timestamp())
    return entry


def _copy_if_newer(source: Path, target: Path) -> None:
    if not target.exists() or target.stat().st_mtime < source.stat().st_mtime:
        shutil.copyfile(source, target)
