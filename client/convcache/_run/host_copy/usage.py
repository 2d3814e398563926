"""Keeps the reports of this host's jobs in the host copy, and sends them for the whole host."""

import fcntl
import sqlite3
import threading
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from convcache._core import limits
from convcache._core.environment import Environment, environment_from_proto, environment_to_proto
from convcache._core.problem import Problem
from convcache._errors import BadRequestError
from convcache._run.host_copy.database import Database, seal, unseal
from convcache._run.host_copy.entries import place_of
from convcache._transport.fail_open import FailOpen
from convcache._transport.rpc_client import want_batches
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import ReportUsageRequest as Report

_MAX_SAVED_REPORTS, _MAX_MET = 2000, 200_000
# Each list of a request stays within the server's limit, and the whole within a message's.
_ITEMS, _ROWS_AT_ONCE = limits.PAGE_ITEMS, 500

_Row = tuple[str, bytes]


class Usage:
    """Keeps the host's reports of usage until the server has them. It is thread-safe."""

    def __init__(self, database: Database, origin: str, fail_open: FailOpen) -> None:
        self._database, self._origin, self._fail_open = database, origin, fail_open
        self._used: defaultdict[Environment, set[bytes]] = defaultdict(set)
        self._wanted: defaultdict[tuple[Environment, bool], Counter[Problem]] = defaultdict(Counter)
        self._lock = threading.Lock()

    def want(self, environment: Environment, problem: Problem, *, is_guess: bool = False) -> None:
        """Puts a problem on the wanted list. One that was guessed is listed once it recurs."""
        with self._lock:
            self._wanted[environment, is_guess][problem] += 1

    def mark_used(self, environment: Environment, keys: Iterable[bytes]) -> None:
        """Keeps entries from `prune`, without counting a hit."""
        with self._lock:
            self._used[environment].update(keys)

    def meet(self, environment: Environment, key: bytes) -> bool:
        """Returns True the first time that any job on this host calls it for a problem."""
        row = [place_of(self._origin, environment) + key]

        def work(sql: sqlite3.Connection) -> bool:
            sql.execute(
                "DELETE FROM met WHERE rowid < (SELECT max(rowid) FROM met) - ?", [_MAX_MET]
            )
            return bool(sql.execute("INSERT OR IGNORE INTO met VALUES (?)", row).rowcount)

        return self._database.write(work, syncs=False)

    def save_report(self, launcher: pb.Launcher, problems: Sequence[pb.JobProblems]) -> None:
        """Saves a launcher's counts in place of its earlier ones, and the problems beside them."""
        pieces = (
            Report(
                problems=[pb.JobProblems(job=each.job, environment=each.environment, problems=x)]
            )
            for each in problems
            for x in limits.batches(each.problems, pb.ProblemUse.ByteSize, _ITEMS)
        )
        self._save({launcher.id: Report(launchers=[launcher])} | _numbered(pieces))

    def save_marks(self) -> None:
        with self._lock:
            used, self._used = self._used, defaultdict(set)
            wanted, self._wanted = self._wanted, defaultdict(Counter)
        marks = []
        for environment, keys in used.items():
            where = environment_to_proto(environment)
            marks += [Report.Marks(environment=where, used=x) for x in limits.batches(keys, len)]
        for (environment, is_guess), problems in wanted.items():
            where, asks = (
                environment_to_proto(environment),
                want_batches(problems.items(), guessed=is_guess),
            )
            marks += [Report.Marks(environment=where, wanted=some) for some in asks]
        self._save(_numbered(Report(marks=[each]) for each in marks))

    def send(self, older_than: float) -> None:
        """Reports all that the host has saved, if any of it has waited so many seconds."""

        def is_due(sql: sqlite3.Connection) -> bool:
            query = "SELECT 1 FROM reports WHERE origin = ? AND saved_at NOT BETWEEN ? AND ?"
            now = time.time()
            return bool(sql.execute(query, [self._origin, now - older_than, now]).fetchone())

        database, name = self._database, f"report {self._origin}"
        should_send = self._fail_open.can_read and database.read(is_due)
        if should_send and (not database.is_shared or database.try_lock(name)):
            try:
                self._fail_open.call(self._send_all, problems=0)
            finally:
                database.try_lock(name, fcntl.LOCK_UN)

    def _save(self, reports: dict[str, Report]) -> None:
        now = time.time()
        rows = [(self._origin, name, seal(report), now) for name, report in reports.items()]

        def work(sql: sqlite3.Connection) -> None:
            sql.execute("DELETE FROM reports WHERE saved_at < ?", [now - limits.REPORT_SECONDS])
            sql.executemany(
                "INSERT INTO reports VALUES (?, ?, ?, ?)"
                " ON CONFLICT (origin, name) DO UPDATE SET report = excluded.report",
                rows,
            )
            newest = "SELECT rowid FROM reports ORDER BY rowid DESC LIMIT ?"
            limit = max(_MAX_SAVED_REPORTS, len(rows))
            sql.execute(f"DELETE FROM reports WHERE rowid NOT IN ({newest})", [limit])

        if rows:
            self._database.write(work, syncs=False)

    def _send_all(self) -> None:
        def read(sql: sqlite3.Connection) -> list[tuple[_Row, Report]]:
            query = "SELECT name, report FROM reports WHERE origin = ? ORDER BY rowid"
            return [(row, unseal(Report, row[1])) for row in sql.execute(query, [self._origin])]

        saved = self._database.read(read)
        # The launchers go first, since the server takes no problems for an unknown job.
        saved.sort(key=lambda pair: not pair[1].launchers)
        for some in limits.batches(saved, lambda pair: len(pair[0][1]), _ROWS_AT_ONCE):
            self._send([report for _, report in some])
            self._delete([row for row, _ in some])

    def _send(self, reports: Sequence[Report]) -> None:
        """Sends reports in one call. Of a refused call, only the report at fault is dropped."""
        server, request = self._fail_open.server, _merged(reports)
        request.namespace = server.namespace
        request.sent.GetCurrentTime()
        try:
            server.send(request)
        except BadRequestError as error:
            if half := len(reports) // 2:
                self._send(reports[:half])
                self._send(reports[half:])
            else:
                self._fail_open.warn_once(f"the server refused a job's report: {error}")

    def _delete(self, rows: list[_Row]) -> None:
        """Deletes the rows that were sent. One that has been replaced meanwhile stays."""
        query = "DELETE FROM reports WHERE name = ? AND report = ?"
        self._database.write(lambda sql: sql.executemany(query, rows), syncs=False)


def _numbered(reports: Iterator[Report]) -> dict[str, Report]:
    return {uuid.uuid4().hex: report for report in reports}


def _merged(reports: Iterable[Report]) -> Report:
    """Joins reports. Of a problem that several ranks have used, it keeps a search before a hit."""
    merged = Report()
    uses: defaultdict[tuple[str, Environment], dict[bytes, pb.ProblemUse]] = defaultdict(dict)
    for report in reports:
        merged.launchers.extend(report.launchers)
        merged.marks.extend(report.marks)
        for each in report.problems:
            known = uses[each.job, environment_from_proto(each.environment)]
            for use in each.problems:
                earlier = known.get(use.fingerprint, use)
                is_kept = use.outcome == "hit" and earlier.algorithm == use.algorithm
                known[use.fingerprint] = earlier if is_kept else use
    for (job, environment), known in uses.items():
        for some in limits.batches(known.values(), pb.ProblemUse.ByteSize):
            merged.problems.add(
                job=job, environment=environment_to_proto(environment), problems=some
            )
    return merged
