"""The job's own user database, which MIOpen and `run` both read and write while the job runs."""

import ctypes
import fcntl
import hashlib
import os
import re
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from convcache._formats.miopen.seed import join, pairs
from convcache._run.folder import stamp
from convcache._run.processes import Process

_LOCK_SECONDS = 2
_LOCK_NAME = re.compile(r"(?:(?P<folder>[0-9a-f]{32})_)?(?P<name>.+\.ufdb\.txt)\.lock")
_PROBE_BYTES, _RESERVED_BYTES = 1 << 16, 1 << 20
# Python's own call would make the file longer, too.
_fallocate, _KEEP_SIZE = ctypes.CDLL(None).fallocate, 1
_fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64


@dataclass
class _File:
    """What we know of one file. A line is known by its key."""

    lines: dict[str, str] = field(default_factory=dict)
    last_seen: dict[str, str] = field(default_factory=dict)
    """It keeps a line that has left the file, so that its return is not taken for a result."""
    news: dict[str, tuple[int, list[str]]] = field(default_factory=dict)
    """The number of each line that MIOpen has added to, and the items that nobody has taken."""
    versions: Counter[str] = field(default_factory=Counter)
    stamp: tuple[int, ...] | None = None
    size: int = 0
    """The length of its whole lines."""
    count: int = 0
    tail: bytes = b""
    """Its last whole line. While that stays in place, the file has only been appended to."""


class Database:
    """Reads and writes the job's MIOpen user database. It is thread-safe.

    A write either happens in full, or raises `OSError` and changes nothing.

    The job may run as another user than we do, and owns the folder then. So no link is followed.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._locks: dict[str, Path] = {}
        """By find-db, MIOpen's lock file. It is known once the job has opened that file."""
        self._files: defaultdict[str, _File] = defaultdict(_File)
        self._owner: tuple[int, int] | None = None
        self._watched: set[str] = set()
        self._mutex = threading.RLock()

    def opened_by(self, process: Process) -> list[str]:
        """Returns the find-dbs that a process has opened: it keeps their lock files open."""
        ours = hashlib.md5(bytes(self.folder), usedforsecurity=False).hexdigest()
        opened = {}
        for lock in process.open_files():
            found = _LOCK_NAME.fullmatch(lock.name)
            # Newer releases keep the lock beside the database.
            if found and (found["folder"] == ours or lock.is_relative_to(self.folder)):
                opened[found["name"]] = lock
        self._locks |= opened
        return list(opened)

    def hand_over(self, process: Process) -> None:
        """Gives the files to a process that has dropped root. MIOpen must own what it writes."""
        with suppress(OSError):
            if os.geteuid() == 0 and (owner := process.owner())[0] != 0:
                self._owner = owner
                for path in (*self.folder.iterdir(), self.folder):
                    if path == self.folder or path.lstat().st_nlink == 1:
                        os.chown(path, *owner, follow_symlinks=False)

    def lines(self, name: str) -> dict[str, str]:
        with self._mutex:
            return self._read(name).lines.copy()

    def line(self, name: str, key: str) -> str:
        with self._mutex:
            return self._read(name).lines.get(key, "")

    def version(self, name: str, keys: Collection[str]) -> int:
        """Returns a number that grows whenever MIOpen or `run` changes one of these lines."""
        with self._mutex:
            return sum(map(self._read(name).versions.__getitem__, keys))

    def take(
        self, name: str, *, only: Collection[str] | None = None, but: Collection[str] = ()
    ) -> list[tuple[int, str]]:
        """Returns the numbered lines that MIOpen has added to, reduced to their new items."""
        with self._mutex:
            news = self._read(name).news
            keys = [
                key for key in (news if only is None else only) if key in news and key not in but
            ]
            return sorted(
                (number, join(key, items)) for key in keys for number, items in [news.pop(key)]
            )

    def put(self, name: str, lines: Mapping[str, str], *, is_locked: bool = False) -> None:
        """Sets the lines of some keys, or deletes those whose line is empty, under the running job.

        With `is_locked`, the job holds MIOpen's lock on the file while it waits for us.
        """
        with self._mutex:
            if not self._differing(name, lines):
                return
            with self._holding(name, is_locked):
                self._announce(name)
                self._write(name, self._differing(name, lines))

    def mend(self, name: str, *, is_locked: bool = False) -> None:
        """Keeps a full disk from leaving half a line in a find-db, which would fail the job.

        It reserves room for MIOpen's next lines. If that came too late, it cuts the half line off.
        It reads under MIOpen's lock, so afterwards we know of every write that has ended.
        """
        with (
            self._mutex,
            suppress(OSError),
            self._holding(name, is_locked),
            self._open(name, os.O_WRONLY | os.O_CREAT) as file,
        ):
            if (known := self._read(name)).stamp and known.stamp[1] > known.size:
                file.truncate(known.size)
                self._announce(name)
            _fallocate(file.fileno(), _KEEP_SIZE, known.size, _RESERVED_BYTES)

    def watch(self, name: str) -> None:
        """Resets a file's time of access, by which `was_read` tells of a job too short to see."""
        with self._mutex, suppress(OSError):
            if found := self._read(name).stamp:
                os.utime(self.folder / name, ns=(0, found[-1]))
                self._watched.add(name)

    def was_read(self, name: str) -> bool:
        with suppress(OSError):
            return name in self._watched and (self.folder / name).lstat().st_atime_ns > 0
        return False

    def has_room(self) -> bool:
        with suppress(OSError), tempfile.TemporaryFile(dir=self.folder) as file:
            os.posix_fallocate(file.fileno(), 0, _PROBE_BYTES)
            return True
        return False

    def _differing(self, name: str, lines: Mapping[str, str]) -> dict[str, str]:
        present = self._read(name).lines
        return {key: line for key, line in lines.items() if line != present.get(key, "")}

    def _write(self, name: str, lines: dict[str, str]) -> None:
        known = self._files[name]
        if lines.keys().isdisjoint(known.lines):
            with self._open(name, os.O_WRONLY | os.O_CREAT) as file:
                self._fill(file, known.size, lines)
        else:
            draft = self.folder / f"{name}.new.temp"
            draft.unlink(missing_ok=True)
            with self._open(draft.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
                self._fill(file, 0, known.lines | lines)
            draft.replace(self.folder / name)
        known.last_seen |= lines  # These are ours, and so no news.
        known.versions.update(lines.keys())
        self._read(name)

    def _fill(self, file: IO[bytes], start: int, lines: Mapping[str, str]) -> None:
        data = "".join(f"{line}\n" for line in lines.values() if line).encode(errors="replace")
        file.seek(start)
        written = 0
        try:
            while written < len(data):
                written += file.write(data[written:])
        except OSError:
            file.truncate(start)
            raise
        if os.fstat(file.fileno()).st_size > start + written:  # Half a line stood there.
            file.truncate()

    def _read(self, name: str) -> _File:
        """Brings what we know of a file up to date. If it has only grown, it reads only the end."""
        known = self._files[name]
        # MIOpen removes a file just before it puts the new one in its place.
        if (now := stamp(self.folder / name)) in (None, known.stamp):
            return known
        with suppress(FileNotFoundError), self._open(name, os.O_RDONLY) as file:
            file.seek(known.size - len(known.tail))
            is_same_file = now and known.stamp and now[0] == known.stamp[0]
            if not (is_same_file and file.read(len(known.tail)) == known.tail):
                known.lines, known.size, known.count, known.tail = {}, 0, 0, b""
                file.seek(0)
            # The text after the last newline is still being written, but might parse.
            for raw in file.read().split(b"\n")[:-1]:
                known.size, known.count, known.tail = (
                    known.size + len(raw) + 1,
                    known.count + 1,
                    raw + b"\n",
                )
                _note(known, raw.decode(errors="replace"))
            known.stamp = now
        return known

    def _open(self, name: str | Path, flags: int, mode: int = 0o644) -> IO[bytes]:
        descriptor = os.open(self.folder / name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode)
        found = os.fstat(descriptor)
        if flags & os.O_CREAT and found.st_uid == os.geteuid() and not found.st_size:
            os.fchmod(descriptor, mode)  # Whatever our umask is.
            if self._owner and found.st_nlink == 1:
                os.fchown(descriptor, *self._owner)
        return os.fdopen(descriptor, "wb" if flags & os.O_WRONLY else "rb", buffering=0)

    def _lock_of(self, name: str) -> Path | None:
        find_db = name.replace(".udb.txt", ".ufdb.txt")
        lock = self._locks.get(find_db)
        return lock and lock.with_name(lock.name.replace(find_db, name))

    def _announce(self, name: str) -> None:
        """Has MIOpen read a file again, by writing a later reading of its clock beside it."""
        if self._lock_of(name):
            with self._open(f"{name}.time", os.O_WRONLY | os.O_CREAT) as file:
                file.write(str(time.monotonic_ns()).encode())

    @contextmanager
    def _holding(self, name: str, is_locked: bool) -> Iterator[None]:
        """Holds MIOpen's own lock on a file, if the job has opened that and does not hold it."""
        if is_locked or not (lock := self._lock_of(name)):
            yield
            return
        give_up = time.monotonic() + _LOCK_SECONDS
        with self._open(lock, os.O_WRONLY | os.O_CREAT, 0o666) as file:
            while True:
                try:
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except (BlockingIOError, PermissionError):
                    if time.monotonic() > give_up:
                        raise OSError(f"the job holds {lock} and does not let go") from None
                    time.sleep(0.002)
            yield


def _note(known: _File, line: str) -> None:
    """Takes in one line of a file. As in MIOpen, a key's first line counts."""
    if (key := line.partition("=")[0]) in known.lines:
        return
    known.lines[key] = line
    if line != (before := known.last_seen.get(key, "")):
        known.last_seen[key] = line
        known.versions[key] += 1
        old = set(pairs(before))
        if items := [item for _, item in pairs(line) if (key, item) not in old]:
            known.news[key] = known.count, [*known.news.get(key, (0, []))[1], *items]
