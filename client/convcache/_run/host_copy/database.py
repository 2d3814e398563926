"""The SQLite file that holds the host copy, and the locks by which a host's `run`s share work."""

import fcntl
import hashlib
import logging
import os
import re
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from google.protobuf.message import Message

log = logging.getLogger("convcache")

T = TypeVar("T")
M = TypeVar("M", bound=Message)
Work = Callable[[sqlite3.Connection], T]

# A release that changes the tables changes this name, and so starts a new copy.
_FILE_NAME = "copy-1.db"
# An origin is a server's address with a namespace. A place is the digest of an origin with one of
# its environments.
_TABLES = """
CREATE TABLE IF NOT EXISTS listings (origin TEXT PRIMARY KEY, listing BLOB, synced_at REAL);
CREATE TABLE IF NOT EXISTS places (
    place BLOB PRIMARY KEY, cursor TEXT, page_token TEXT, listed_to BLOB, blocks BLOB,
    is_frozen INTEGER, synced_at REAL);
CREATE TABLE IF NOT EXISTS entries (
    serial INTEGER PRIMARY KEY AUTOINCREMENT, place BLOB, fingerprint BLOB, is_opaque INTEGER,
    layer TEXT, input TEXT, family INTEGER, taps INTEGER, window INTEGER, work INTEGER,
    batch INTEGER, in_channels INTEGER, out_channels INTEGER, area INTEGER, alignment INTEGER,
    entry BLOB, UNIQUE (place, fingerprint));
CREATE INDEX IF NOT EXISTS entries_nearby ON entries (
    place, family, taps, window, work, batch, in_channels, out_channels, area, alignment);
CREATE INDEX IF NOT EXISTS entries_by_layer ON entries (place, layer, input);
CREATE INDEX IF NOT EXISTS entries_in_order ON entries (place, is_opaque);
CREATE TABLE IF NOT EXISTS unsent (
    serial INTEGER PRIMARY KEY AUTOINCREMENT, origin TEXT, place BLOB, fingerprint BLOB,
    batch BLOB, is_tuning INTEGER, is_refused INTEGER, request BLOB, queued_at REAL);
CREATE INDEX IF NOT EXISTS unsent_by_problem ON unsent (place, fingerprint);
CREATE INDEX IF NOT EXISTS unsent_in_order ON unsent (origin, is_refused);
CREATE TABLE IF NOT EXISTS reports (
    origin TEXT, name TEXT, report BLOB, saved_at REAL, UNIQUE (origin, name));
CREATE TABLE IF NOT EXISTS guesses (problem BLOB UNIQUE, guess BLOB, guessed_at REAL);
CREATE TABLE IF NOT EXISTS met (problem BLOB UNIQUE);
"""
_BUSY_SECONDS = 2
_CHECKSUM_BYTES = 4
# Damage to a text or to the tables' definitions raises the same error as a busy or full disk does.
_DAMAGE = re.compile("no such|column|decode|already|unsupported file format")


def seal(message: Message, *columns: object) -> bytes:
    """Serializes a message with a checksum, which also covers other `columns` of its row.

    SQLite does not notice damage inside a value, or an index that leads to the wrong row.
    """
    data = message.SerializeToString()
    return _checksum(data, columns) + data


def unseal(kind: type[M], sealed: bytes, *columns: object) -> M:
    data = sealed[_CHECKSUM_BYTES:] if isinstance(sealed, bytes) else None
    if data is None or _checksum(data, columns) != sealed[:_CHECKSUM_BYTES]:
        raise sqlite3.DatabaseError("a value is damaged")
    return kind.FromString(data)


class Database:
    """Runs transactions, from any thread. No failure of the disk reaches the caller.

    A damaged file is replaced by an empty one. If the file cannot be used at all, as on a full
    disk, this process goes on with a copy of it in memory. The file has a rollback journal, since a
    write-ahead log cannot even be read on a full disk.
    """

    def __init__(self, folder: Path | None) -> None:
        """Without a `folder`, the database is in memory from the start."""
        self.folder, self.is_shared = folder, folder is not None
        self._mutex = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._inode = 0
        self._locks = None
        if folder:
            folder.mkdir(mode=0o700, exist_ok=True)
            self._locks = (folder / "locks").open("a+")

    def read(self, work: Work[T]) -> T:
        return self._run("BEGIN", work)

    def write(self, work: Work[T], *, syncs: bool = True) -> T:
        """Runs a write. Turn `syncs` off for what may be lost, since a busy disk syncs slowly."""
        mode = "NORMAL" if syncs else "OFF"
        return self._run(f"PRAGMA synchronous = {mode}; BEGIN IMMEDIATE", work)

    def close(self) -> None:
        """Closes the files, and gives up the locks. Threads that go on get a database in memory."""
        with self._mutex:
            self.is_shared = False
            self._disconnect()
            if self._locks:
                self._locks.close()

    def try_lock(self, name: str, mode: int = fcntl.LOCK_EX) -> bool:
        """Takes or gives up a lock between this host's processes. Returns whether it could."""
        offset = int(hashlib.sha256(ascii(name).encode()).hexdigest()[:15], 16)
        mode |= 0 if mode == fcntl.LOCK_UN else fcntl.LOCK_NB
        try:
            with self._mutex:
                if self._locks and not self._locks.closed:
                    fcntl.lockf(self._locks, mode, 1, offset)
        except (BlockingIOError, PermissionError):
            return False
        return True

    @contextmanager
    def turn(self, name: str, patience: float) -> Iterator[None]:
        """Lets one process of the host at a time do some work, unless the other takes too long."""
        give_up = time.monotonic() + patience
        while not self.try_lock(name) and time.monotonic() < give_up:
            time.sleep(0.005)
        try:
            yield
        finally:
            self.try_lock(name, fcntl.LOCK_UN)

    def _run(self, begin: str, work: Work[T]) -> T:
        with self._mutex:
            for remedy in (self._reopen, self._move_to_memory, self._start_afresh):
                try:
                    return self._transact(begin, work)
                except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
                    remedy(error)
            return self._transact(begin, work)

    def _transact(self, begin: str, work: Work[T]) -> T:
        connection = self._connection or self._connect()
        with connection:
            for statement in begin.split(";"):
                connection.execute(statement)
            return work(connection)

    def _connect(self) -> sqlite3.Connection:
        path = self.folder / _FILE_NAME if self.folder and self.is_shared else None
        self._connection = _open(path)
        self._inode = path.stat().st_ino if path else 0
        self._connection.executescript(f"PRAGMA journal_mode = TRUNCATE; BEGIN; {_TABLES} COMMIT")
        return self._connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _reopen(self, error: Exception) -> None:
        """Opens the file again, which another process may have replaced, or else replaces it."""
        if not (self.folder and self.is_shared):
            return
        self._disconnect()
        path = self.folder / _FILE_NAME
        with suppress(OSError):
            if _is_damage(error) and path.stat().st_ino == self._inode:
                log.warning("this host's copy of the cache was damaged, and is made again")
                Path(f"{path}-journal").unlink(missing_ok=True)
                path.unlink()

    def _move_to_memory(self, error: Exception) -> None:
        def stop_if_busy(status: int, _left: int, _pages: int) -> None:
            if status not in (sqlite3.SQLITE_OK, sqlite3.SQLITE_DONE):
                raise sqlite3.OperationalError  # Python would wait for the lock without end.

        if self.is_shared:
            log.warning("cannot write to %s, so results wait in memory: %s", self.folder, error)
        self.is_shared, memory = False, _open(None)
        with suppress(sqlite3.Error):
            if self._connection:
                self._connection.rollback()
                self._connection.backup(memory, progress=stop_if_busy)
        self._disconnect()
        self._connection = memory

    def _start_afresh(self, _error: Exception) -> None:
        self._disconnect()


def _checksum(data: bytes, columns: object) -> bytes:
    return zlib.crc32(ascii(columns).encode() + data).to_bytes(_CHECKSUM_BYTES, "big")


def _is_damage(error: Exception) -> bool:
    if isinstance(error, sqlite3.OperationalError):
        return bool(_DAMAGE.search(str(error)))
    return type(error) in (sqlite3.DatabaseError, sqlite3.IntegrityError, UnicodeDecodeError)


def _open(path: Path | None) -> sqlite3.Connection:
    name = os.fspath(path or ":memory:")
    return sqlite3.connect(name, _BUSY_SECONDS, isolation_level=None, check_same_thread=False)
