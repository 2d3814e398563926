"""The host copy's queue of results that the server has not stored yet."""

import sqlite3
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing

from convcache._core import limits
from convcache._core.environment import Environment, environment_from_proto
from convcache._core.problem import Problem
from convcache._run.host_copy.database import Database, seal, unseal
from convcache._run.host_copy.entries import place_of
from convcache._transport.write_queue import Write, results_in
from convcache.v1 import service_pb2 as rpc

MAX_RESULTS, MAX_SECONDS = 100_000, 30 * limits.DAY

_WRITE = "fingerprint, is_tuning, request"


class HostQueue:
    """A `WriteQueue` that outlasts its process. Any `run` of the same origin sends what it holds.

    Each result has a row of its own, so that a look-up can find it. Two processes may send the same
    write, which is safe.
    """

    def __init__(self, database: Database, origin: str) -> None:
        self._database, self._origin = database, origin
        self._oldest: Write | None = None
        self._oldest_batch = b""
        self._added: set[bytes] = set()
        self.stored = Counter[Environment]()
        """How many results this process has got the server to store from the queue."""
        self.lost = 0
        """How many it had to drop, since neither the server nor the disk took them."""

    def add(self, request: Write) -> bool:
        return self._add(request, is_refused=False)

    def set_aside(self, request: Write) -> None:
        """Keeps a refused write, to serve this host's jobs as a library's own files would."""
        self._add(request, is_refused=True)

    def oldest(self) -> Write | None:
        self._oldest_batch, self._oldest = self._first(is_refused=False)
        return self._oldest

    def remove_oldest(self, stored: int) -> None:
        query = "DELETE FROM unsent WHERE origin = ? AND is_refused = 0 AND batch = ?"
        values = self._origin, self._oldest_batch
        if self._database.write(lambda sql: sql.execute(query, values).rowcount) and self._oldest:
            self.stored[environment_from_proto(self._oldest.environment)] += stored

    def oldest_refused(self) -> Write | None:
        return self._first(is_refused=True)[1]

    def retry_refused(self) -> None:
        query = "UPDATE unsent SET is_refused = 0 WHERE origin = ?"
        self._database.write(lambda sql: sql.execute(query, [self._origin]))

    def close(self) -> int:
        """Tries the disk again for the results that wait in memory. Returns how many are lost."""
        if not (self._added and (folder := self._database.folder)):
            return 0
        lost = 0
        with closing(Database(folder)) as disk:
            while request := self.oldest():
                if self._oldest_batch in self._added:
                    is_queued = HostQueue(disk, self._origin).add(request) and disk.is_shared
                    lost += 0 if is_queued else results_in(request)
                self.remove_oldest(0)
        self._added, self.lost = set(), self.lost + lost
        return lost

    def waiting(self) -> int:
        """Returns how many results wait for the server to return."""
        query = "SELECT count(*) FROM unsent WHERE origin = ? AND is_refused = 0"
        return int(
            self._database.read(lambda sql: sql.execute(query, [self._origin]).fetchone()[0])
        )

    def environments(self) -> list[Environment]:
        """Returns the environments that have results here. The server may not know them yet."""

        def work(sql: sqlite3.Connection) -> list[Environment]:
            query = f"SELECT {_WRITE} FROM unsent WHERE origin = ? GROUP BY place"
            writes = (_write_in(*row) for row in sql.execute(query, [self._origin]))
            return [environment_from_proto(each.environment) for each in writes]

        return self._database.read(work)

    def writes(
        self, environment: Environment, key: bytes | None = None
    ) -> dict[bytes, list[Write]]:
        """Returns the writes for one problem or for all, by fingerprint, each with one result."""

        def work(sql: sqlite3.Connection) -> dict[bytes, list[Write]]:
            query = f"SELECT {_WRITE} FROM unsent WHERE place = :place"
            query += " AND fingerprint = :key ORDER BY serial" if key else " ORDER BY serial"
            found = defaultdict(list)
            values = {"place": place_of(self._origin, environment), "key": key}
            for row in sql.execute(query, values):
                found[row[0]].append(_write_in(*row))
            return dict(found)

        return self._database.read(work)

    def _add(self, request: Write, *, is_refused: bool) -> bool:
        place = place_of(self._origin, environment_from_proto(request.environment))
        batch, now = uuid.uuid4().bytes, time.time()
        is_tuning = int(isinstance(request, rpc.RecordTuningRequest))
        facts = batch, is_tuning, is_refused
        rows = [
            (self._origin, place, key, *facts, seal(single, key, is_tuning), now)
            for key, single in _split(request)
        ]

        def work(sql: sqlite3.Connection) -> bool:
            sql.execute("DELETE FROM unsent WHERE queued_at < ?", [now - MAX_SECONDS])
            excess = (
                sql.execute("SELECT count(*) FROM unsent").fetchone()[0] + len(rows) - MAX_RESULTS
            )
            refused = "SELECT serial FROM unsent WHERE is_refused ORDER BY serial LIMIT ?"
            if excess > 0:
                excess -= sql.execute(
                    f"DELETE FROM unsent WHERE serial IN ({refused})", [excess]
                ).rowcount
            if excess <= 0:
                sql.executemany("INSERT INTO unsent VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
            return bool(excess <= 0)

        is_added = self._database.write(work)
        if not self._database.is_shared:
            self._added.add(batch)
        return is_added

    def _first(self, *, is_refused: bool) -> tuple[bytes, Write | None]:
        """Returns the oldest batch, and the write that it was made from."""

        def work(sql: sqlite3.Connection) -> tuple[bytes, Write | None]:
            rows = sql.execute(
                f"SELECT batch, {_WRITE} FROM unsent WHERE origin = ? AND is_refused = ?"
                " ORDER BY serial",
                [self._origin, is_refused],
            )
            with closing(rows):
                if not (first := rows.fetchone()):
                    return b"", None
                request = _write_in(*first[1:])
                while (row := rows.fetchone()) and row[0] == first[0]:
                    request.MergeFromString(_write_in(*row[1:]).SerializeToString())
                return first[0], request

        return self._database.read(work)


def _split(request: Write) -> Iterator[tuple[bytes, Write]]:
    """Yields each result's fingerprint, and a request for it alone."""
    if isinstance(request, rpc.RecordTuningRequest):
        yield Problem(request.item.problem).fingerprint, request
        return
    fields = {field.name: value for field, value in request.ListFields() if field.name != "items"}
    for item in request.items:
        yield Problem(item.problem).fingerprint, rpc.RecordRequest(**fields, items=[item])


def _write_in(key: bytes, is_tuning: int, sealed: bytes) -> Write:
    if is_tuning:
        return unseal(rpc.RecordTuningRequest, sealed, key, is_tuning)
    return unseal(rpc.RecordRequest, sealed, key, is_tuning)
