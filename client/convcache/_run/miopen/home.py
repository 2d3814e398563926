"""The user's own MIOpen database. The job's database starts as a copy of it."""

import logging
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._core.sources import file_source
from convcache._core.tuning_limits import DYNAMIC_ONLY
from convcache._formats import files
from convcache._formats.miopen import names, records
from convcache._formats.miopen.seed import Seed
from convcache._run.host_copy.mirror import Mirror
from convcache._run.miopen.database import Database
from convcache._run.miopen.lines import user_environment
from convcache.v1.service_pb2 import RecordItem

log = logging.getLogger("convcache")

VARIABLE = "MIOPEN_USER_DB_PATH"

# A .time file holds a reading of one boot's clock.
_NEVER_COPIED = ".time", ".lock", ".temp"
_MOUNTS = Path("/proc/self/mounts")
_NETWORKED = re.compile(r"nfs\d?|lustre|ceph|cifs|smb\w*|afs|coda|gfs2|gpfs|ocfs2")


class Home:
    """The user's own files. They are only ever read."""

    def __init__(self, variables: Mapping[str, str], database: Database) -> None:
        self._variables, self._database = variables, database
        self._unpushed: defaultdict[Environment, list[Path]] = defaultdict(list)
        self.keys: set[str] = set()
        """The keys that they have lines for, on any GPU."""

    @property
    def environments(self) -> list[Environment]:
        return list(self._unpushed)

    def copy(self) -> None:
        """Makes the job's folder a copy of the user's. Unshared files, such as fusions', stay."""
        folder = self._database.folder
        folder.mkdir(exist_ok=True)
        os.chown(folder, os.geteuid(), -1)  # The last job may have changed user.
        folder.chmod(0o755)
        for path in folder.iterdir():
            if user_environment(path.name) or path.suffix in _NEVER_COPIED or path.is_symlink():
                path.unlink()
        seeds: defaultdict[str, Seed] = defaultdict(Seed)
        for path in self._paths():
            try:
                if environment := user_environment(path.name):
                    seeds[path.name].add(files.read_lines(path))
                    self._unpushed[environment].append(path)
                elif path.is_file() and path.suffix not in _NEVER_COPIED:
                    _copy_if_newer(path, folder / path.name)
            except (InvalidInputError, OSError) as error:
                log.warning("the job starts without %s: %s", path, error)
        for name, seed in seeds.items():
            lines = {line.partition("=")[0]: line for line in seed.lines()}
            self._database.put(name, lines)
            self.keys.update(lines)

    def push(
        self,
        mirror: Mirror,
        environment: Environment,
        parse: Callable[[str, Iterable[tuple[int, str]]], list[RecordItem]],
        *,
        waits: bool,
    ) -> None:
        """Records the user's lines that the cache lacks, once the host copy has all that it has."""
        if environment not in self._unpushed:
            return
        if not (waits or mirror.feed.sync(environment).is_complete):
            return
        known: defaultdict[str, Seed] = defaultdict(Seed)
        for entry in mirror.pull(environment, marks_used=False):
            name, line = records.format_line(entry, *names.file_names(environment))
            known[name].add([(0, line)] if line else [])
        for path in self._unpushed.pop(environment):
            items = parse(str(path), known[path.name].add(files.read_lines(path)))
            # They count as an import, so that hosts that share a home do not each get a vote.
            source = file_source(files.file_info(path).digest, mirror.session.source)
            limit = DYNAMIC_ONLY if path.name.endswith(".ufdb.txt") else None
            mirror.record(environment, items, limit, source)

    def _paths(self) -> list[Path]:
        paths: list[Path] = []
        for folder in own_databases(self._variables):
            try:
                paths += folder.iterdir()
            except FileNotFoundError:
                pass
            except OSError as error:
                log.warning(
                    "the job starts without your own database, %s: %s", folder, error.strerror
                )
        return paths


def own_databases(variables: Mapping[str, str]) -> list[Path]:
    """Returns the folders, the likeliest first."""
    names = "TMPDIR", "TMP", "TEMP", "TEMPDIR"
    temporary = next(filter(None, map(variables.get, names)), "/tmp")
    home = temporary if variables.get("HOME", "") in ("", "/") else variables["HOME"]
    if given := variables.get(VARIABLE):
        return [Path(re.sub("^~", lambda _: home, given))]
    # Locks may not work on a network file system, so most releases avoid such a home.
    homes = [temporary, home] if _is_networked(home) else [home]
    return [Path(each, ".config/miopen") for each in dict.fromkeys(homes)]


def _copy_if_newer(source: Path, target: Path) -> None:
    if not target.exists() or target.stat().st_mtime < source.stat().st_mtime:
        shutil.copyfile(source, target)


def _is_networked(folder: str) -> bool:
    path, kinds = Path(os.path.realpath(folder)), {}
    for line in _MOUNTS.read_text(errors="replace").splitlines():
        _, point, kind, *_ = line.split()
        kinds[Path(point.replace("\\040", " "))] = kind
    kind = next((kinds[each] for each in (path, *path.parents) if each in kinds), "")
    return bool(_NETWORKED.fullmatch(kind))
