"""Gives a job its own MIOpen user database, rebuilt from the cache for each run."""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from google.protobuf.timestamp_pb2 import Timestamp

from convcache import Client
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
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import RecordItem

Lines = dict[str, list[str]]

_VARIABLE = "MIOPEN_USER_DB_PATH"
# A .time file holds a reading of one boot's clock.
_NEVER_COPIED = (".time", ".lock", ".temp")


class Miopen:
    unreadable: str | None = None

    def __init__(
        self, folder: Folder, warn: Callable[[str], None], is_wanted: Callable[[Environment], bool]
    ) -> None:
        self._last_pull, self._database = folder.shared / "miopen.json", folder.slot / "miopen"
        self._warn, self._is_wanted = warn, is_wanted
        self._stamps: dict[Path, tuple[int, ...] | None] = {}
        # By file name, the (key, item) pairs that the job started with or that were collected.
        self._seen: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)
        self._from_the_user: list[Result] = []

    def pull(self, cache: Client, found: list[Environment]) -> None:
        user_environments = filter(_has_user_database, found)
        lines = _lines((e, entry) for e in user_environments for entry in cache.entries(e))
        files.write_bytes(self._last_pull, json.dumps(lines).encode())

    def prepare(self, variables: dict[str, str], unsent: Iterable[Result]) -> int:
        pulled: Lines = {}
        with suppress(FileNotFoundError, ValueError):
            pulled = json.loads(self._last_pull.read_bytes())
        # Without convcache, MIOpen would have kept these results, so the job must get them too.
        local = _lines(_as_entry(r) for r in unsent if _has_user_database(r.environment))
        seeds: defaultdict[str, Seed] = defaultdict(Seed)
        for name, lines in (*pulled.items(), *local.items()):
            seeds[name].add(enumerate(lines, 1))

        self._database.mkdir(exist_ok=True)
        for path in Path(variables.get(_VARIABLE) or "~/.config/miopen").expanduser().glob("*"):
            try:
                self._inherit(path, seeds)
            except (InvalidInputError, OSError) as error:
                self._warn(f"the job starts without {path}: {error}")

        for path in self._database.glob("*"):
            if _user_environment(path.name) or path.suffix in _NEVER_COPIED:
                path.unlink()
        for name, seed in seeds.items():
            lines = list(seed.lines())
            (self._database / name).write_text("".join(x + "\n" for x in lines), errors="replace")
            self._seen[name].update(pair for line in lines for pair in pairs(line))
        variables[_VARIABLE] = str(self._database)
        return sum(map(len, pulled.values()))

    def collect(self) -> Iterator[Result]:
        while self._from_the_user:
            yield self._from_the_user.pop()
        for path in sorted(self._database.glob("*")):
            environment, now = _user_environment(path.name), stamp(path)
            if environment is None or now == self._stamps.get(path):
                continue
            try:
                text = path.read_text(errors="replace")
            except FileNotFoundError:
                continue  # MIOpen removes a file just before it puts the new one in its place.
            self._stamps[path] = now
            # Skip the text after the last newline: it is still being written, but might parse.
            lines = self._new_items(path.name, text.split("\n")[:-1])
            yield from (Result(environment, item) for item in self._parse(path, lines))

    def _inherit(self, path: Path, seeds: defaultdict[str, Seed]) -> None:
        """Adds one file of the user's own database to the job's, and queues its new lines."""
        if environment := _user_environment(path.name):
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
                yield number, join(new[0][0], (item for _, item in new))


def _lines(entries: Iterable[tuple[Environment, pb.Entry]]) -> Lines:
    lines: Lines = {}
    for environment, entry in entries:
        name, line = records.format_line(entry, *names.file_names(environment))
        if line is not None:
            lines.setdefault(name, []).append(line)
    return lines


def _as_entry(result: Result) -> tuple[Environment, pb.Entry]:
    normalize_item(result.item)
    entry = pb.Entry(problem=result.item.problem)
    record(entry, result.item.measurements, source="", max_workspace=None, now=Timestamp())
    return result.environment, entry


def _user_environment(file_name: str) -> Environment | None:
    environment = names.environment_of(file_name, None, None)
    return environment if environment and environment.version else None


def _has_user_database(environment: Environment) -> bool:
    with suppress(InvalidInputError):
        return _user_environment(names.file_names(environment)[0]) == environment
    return False


def _copy_if_newer(source: Path, target: Path) -> None:
    if not target.exists() or target.stat().st_mtime < source.stat().st_mtime:
        shutil.copyfile(source, target)
