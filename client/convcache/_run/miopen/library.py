"""Gives a job its own MIOpen user database, rebuilt from the cache for each run."""

import json
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from google.protobuf.timestamp_pb2 import Timestamp

from convcache._bulk import Bulk
from convcache._client import default_source
from convcache._core.checks import InvalidInputError
from convcache._core.entry import record
from convcache._core.environment import Environment
from convcache._core.measurement import normalize_item
from convcache._core.sources import file_source
from convcache._formats import files
from convcache._formats.files import BadLine, RecordLine
from convcache._formats.miopen import names, records
from convcache._formats.miopen.seed import Seed, pairs
from convcache._formats.miopen.switches import switches_for
from convcache._run.fleet import Fleet
from convcache._run.folder import Folder
from convcache._run.framework import Result
from convcache._run.miopen.database import Database
from convcache._run.miopen.feed import Feed
from convcache._run.miopen.home import VARIABLE, own_databases
from convcache._run.miopen.pull import (
    Lines,
    Places,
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
    " every process if torch.backends.cudnn.benchmark is on, unless the preloaded library is there"
)


class Miopen:
    name = "MIOpen"
    unreadable: str | None = None

    def __init__(
        self,
        folder: Folder,
        fleet: Fleet,
        settings: Settings,
        is_wanted: Callable[[Environment], bool],
        *,
        is_hooked: bool,
    ) -> None:
        self._last_pull = folder.shared / "miopen-pull.json"
        self.database, self.settings = Database(folder.slot / "miopen"), settings
        self._fleet, self._warn, self._is_wanted = fleet, fleet.warn, is_wanted
        self._is_hooked = is_hooked
        self.pulled = Pull({}, {}, {}, {})
        self.feed: Feed | None = None
        self._cursors: dict[Environment, str] | None = None
        self._wants_tuning: Places = set()
        self._winners: set[tuple[str, str, str]] = set()
        """The file, key and winner of each pulled line."""
        self._from_the_user: list[Result] = []
        self._asked_about: set[str] = set()
        self._being_searched: list[str] = []
        self._next_look = 0.0

    def pull(self, cache: Bulk, found: list[Environment]) -> None:
        # With the preloaded library, only what the job asks about counts as used.
        how = self.settings.restriction, self._warn, self._wants_tuning
        self.pulled = pull(cache, found, *how, mark_used=not self._is_hooked)
        self._cursors = {environment: cache.cursor(environment) for environment in found}
        files.write_bytes(self._last_pull, json.dumps(self.pulled).encode())

    def prepare(self, variables: dict[str, str], unsent: Iterable[Result]) -> int:
        pulled = self.pulled = self._read_last_pull() if self._cursors is None else self.pulled
        served = [pulled.restricted.get(self.settings.restriction, {}), pulled.lines]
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
        self.database.folder.mkdir(exist_ok=True)
        for folder in own_databases(variables):
            self._inherit_all(folder, seeds)
        # A user's line replaces the system's, so these come last.
        for name, lines in pulled.system.items():
            seeds[name].add(enumerate(lines, 1))

        for path in self.database.folder.glob("*"):
            if user_environment(path.name) or path.suffix in _NEVER_COPIED:
                path.unlink()
        for name, seed in seeds.items():
            kept = (pulled.without_withheld(name, line) for line in seed.lines())
            self.database.create(name, list(filter(None, kept)))
        self._winners = {
            (name, key, records.solver_of(item))
            for name, lines in pulled.lines.items()
            if name.endswith(".ufdb.txt")
            for line in lines
            for key, item in pairs(line)[:1]
        }
        self.feed = Feed(self._fleet, self.database, pulled, self._wants_tuning)
        self.feed.cursors |= self._cursors or {}
        ours = dict.fromkeys(switches_for(pulled.blocked_everywhere()) - variables.keys(), "0")
        ours[VARIABLE] = str(self.database.folder)
        variables |= ours
        self.settings.ours |= ours
        return sum(len(lines) for each in (*served, pulled.system) for lines in each.values())

    def observe(self, pids: Iterable[int]) -> None:
        """Follows the environments of the processes that the preloaded library does not reach."""
        if time.monotonic() >= self._next_look:
            began = time.thread_time()  # Waiting for a core is no reason to look less often.
            for pid in pids:
                with suppress(OSError):
                    for name in self.database.opened_by(pid):
                        self._follow(name, wait=False)
            self._next_look = time.monotonic() + 200 * (time.thread_time() - began)

    def serve(self, name: str, is_deterministic: bool) -> Environment | None:
        """Returns the environment of a call that the library has reported, if it is wanted."""
        self._asked_about.add(name)
        environment = self._follow(name, wait=True)
        return environment and self._tagged(environment, is_deterministic)

    def collect(self) -> Iterator[Result]:
        while self._from_the_user:
            found = self._from_the_user.pop()
            yield self._result(found.environment, found.item, found.source)
        for path in sorted(self.database.folder.glob("*")):
            if environment := user_environment(path.name):
                lines = self.database.take(path.name, but=self._being_searched)
                found_pairs = (pair for _, line in lines for pair in pairs(line))
                if any(
                    (path.name, k, records.solver_of(x)) in self._winners for k, x in found_pairs
                ):
                    self._warn(_SEARCHED_AGAIN)
                yield from (self._result(environment, item) for item in self._parse(path, lines))

    @contextmanager
    def searching(self, name: str, key: str) -> Iterator[list[RecordItem]]:
        """Keeps a key from `collect`. At the end, the list holds what MIOpen stored for it."""
        self._being_searched.append(key)
        try:
            yield (stored := list[RecordItem]())
            stored += self._parse(self.database.folder / name, self.database.take(name, only=[key]))
        finally:
            self._being_searched.remove(key)

    def mark_unseen_use(self) -> None:
        """Keeps from `prune` all of each environment that the job used without asking us."""
        unseen = self.database.locks.keys() - self._asked_about if self._is_hooked else ()
        if environments := list(filter(None, map(user_environment, unseen))):
            entries = self._fleet.cache._bulk().entries(environments, mark_used=True)
            self._fleet.call(lambda: sum(1 for _ in entries))

    def _follow(self, name: str, *, wait: bool) -> Environment | None:
        environment = user_environment(name)
        if not (self.feed and environment and self._is_wanted(environment)):
            return None
        self.feed.follow(environment, wait=wait)
        self.feed.follow(self._tagged(environment), wait=wait)
        return environment

    def _result(self, environment: Environment, item: RecordItem, source: str = "") -> Result:
        """Puts a restricted search in its own environment. Perf-db lines are never restricted."""
        is_perf = records.is_perf_problem(item.problem)
        return Result(environment if is_perf else self._tagged(environment), item, source)

    def _tagged(self, environment: Environment, is_deterministic: bool = False) -> Environment:
        if restriction := self.settings.restriction_with(is_deterministic=is_deterministic):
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
            source = file_source(files.file_info(path).digest, default_source())
            added = seeds[path.name].add(files.read_lines(path))
            if self._is_wanted(environment):
                items = self._parse(path, added)
                self._from_the_user += (Result(environment, item, source) for item in items)
        elif path.is_file() and path.suffix not in _NEVER_COPIED:
            _copy_if_newer(path, self.database.folder / path.name)

    def _parse(self, path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[RecordItem]:
        for line in records.read(lines):
            if isinstance(line, RecordLine):
                yield line.item
            elif isinstance(line, BadLine):
                self._warn(f"skipped {path}:{line.number}: {line.cause}")


def _as_entry(item: RecordItem) -> pb.Entry:
    normalize_item(item)
    entry = pb.Entry(problem=item.problem)
    record(entry, item.measurements, source="", max_workspace=None, now=Timestamp())
    return entry


def _copy_if_newer(source: Path, target: Path) -> None:
    if not target.exists() or target.stat().st_mtime < source.stat().st_mtime:
        shutil.copyfile(source, target)
