"""Counts the look-ups that jobs make in the host copy, and reports them for the whole host."""

import sqlite3
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from convcache._core import limits
from convcache._core.environment import Environment, environment_from_proto, environment_to_proto
from convcache._core.problem import Problem
from convcache._run.host_copy.database import Database, seal, unseal
from convcache._transport.fail_open import FailOpen
from convcache.v1 import service_pb2 as rpc

_MAX_SAVED_REPORTS = 1000


@dataclass
class _Counts:
    hits: int = 0
    misses: int = 0
    seconds_saved: float = 0
    used: set[bytes] = field(default_factory=set)
    wanted: Counter[Problem] = field(default_factory=Counter)


_ByEnvironment = defaultdict[Environment, _Counts]


class Usage:
    """Thread-safe. Counts go from memory to the copy, and from there to the server."""

    def __init__(self, database: Database, origin: str, fail_open: FailOpen) -> None:
        self._database, self._origin, self._fail_open = database, origin, fail_open
        self._unsaved: _ByEnvironment = defaultdict(_Counts)
        self._lock = threading.Lock()

    def hit(self, environment: Environment, key: bytes, seconds_saved: float) -> None:
        with self._lock:
            counts = self._unsaved[environment]
            counts.hits += 1
            counts.seconds_saved += seconds_saved
            counts.used.add(key)

    def miss(self, environment: Environment) -> None:
        with self._lock:
            self._unsaved[environment].misses += 1

    def want(self, environment: Environment, problem: Problem) -> None:
        """Puts a problem on the wanted list, for idle machines to tune."""
        with self._lock:
            self._unsaved[environment].wanted[problem] += 1

    def mark_used(self, environment: Environment, keys: Iterable[bytes]) -> None:
        """Keeps entries from `prune`, without counting a hit."""
        with self._lock:
            self._unsaved[environment].used.update(keys)

    def save(self) -> None:
        with self._lock:
            unsaved, self._unsaved = self._unsaved, defaultdict(_Counts)
        self._save(unsaved)

    def send(self, older_than: float) -> None:
        """Reports all that the host has saved, if any of it has waited so many seconds."""

        def is_due(sql: sqlite3.Connection) -> bool:
            query = "SELECT 1 FROM uses WHERE origin = ? AND saved_at NOT BETWEEN ? AND ?"
            now = time.time()
            return bool(sql.execute(query, [self._origin, now - older_than, now]).fetchone())

        if self._fail_open.can_read and self._database.read(is_due):
            taken = self._database.write(self._take, syncs=False)
            for environment in list(taken):
                report = partial(self._report, environment, taken[environment])
                if self._fail_open.call(report, problems=0):
                    del taken[environment]
            self._save(taken)

    def _save(self, counted: _ByEnvironment) -> None:
        rows = [
            (self._origin, *map(seal, _as_messages(environment, counts)), time.time())
            for environment, counts in counted.items()
        ]

        def work(sql: sqlite3.Connection) -> None:
            sql.executemany("INSERT INTO uses VALUES (?, ?, ?, ?)", rows)
            newest = "SELECT rowid FROM uses ORDER BY rowid DESC LIMIT ?"
            limit = max(_MAX_SAVED_REPORTS, len(rows))
            sql.execute(f"DELETE FROM uses WHERE rowid NOT IN ({newest})", [limit])

        if rows:
            self._database.write(work, syncs=False)

    def _take(self, sql: sqlite3.Connection) -> _ByEnvironment:
        taken: _ByEnvironment = defaultdict(_Counts)
        for row in sql.execute("SELECT report, wants FROM uses WHERE origin = ?", [self._origin]):
            report, wants = unseal(rpc.ReportUsageRequest, row[0]), unseal(rpc.WantRequest, row[1])
            counts = taken[environment_from_proto(report.environment)]
            counts.hits += report.hits
            counts.misses += report.misses
            counts.seconds_saved += report.seconds_saved
            counts.used.update(report.fingerprints)
            counts.wanted.update({Problem(each.problem): each.asks for each in wants.items})
        sql.execute("DELETE FROM uses WHERE origin = ?", [self._origin])
        return taken

    def _report(self, environment: Environment, counts: _Counts) -> bool:
        server, used = self._fail_open.server, sorted(counts.used)
        totals = {
            "hits": counts.hits,
            "misses": counts.misses,
            "seconds_saved": counts.seconds_saved,
        }
        while used or counts.hits or counts.misses:
            some, used = used[: limits.BATCH_ITEMS], used[limits.BATCH_ITEMS :]
            server.call(rpc.ReportUsageRequest, environment, fingerprints=some, **totals)
            counts.hits = counts.misses = counts.seconds_saved = 0  # A later call may fail.
            totals = {}
        server.want(environment, counts.wanted.items(), durable=False)
        return True


def _as_messages(
    environment: Environment, counts: _Counts
) -> tuple[rpc.ReportUsageRequest, rpc.WantRequest]:
    report = rpc.ReportUsageRequest(
        environment=environment_to_proto(environment),
        hits=counts.hits,
        misses=counts.misses,
        seconds_saved=counts.seconds_saved,
        fingerprints=counts.used,
    )
    asks = (rpc.WantRequest.Item(problem=p.to_proto(), asks=n) for p, n in counts.wanted.items())
    return report, rpc.WantRequest(items=asks)
