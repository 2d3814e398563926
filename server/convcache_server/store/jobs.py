"""The tables of jobs: their runs, those runs' launchers, and the problems that they use."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from convcache._core import limits
from convcache._core.counts import total
from convcache._core.environment import Environment, environment_to_proto
from convcache.v1 import cache_pb2 as pb
from convcache.v1.cache_pb2 import Counts, Job, Launcher, ProblemUse, Run
from convcache_server.store.database import Database
from convcache_server.store.environments import digest_of
from convcache_server.store.namespaces import Namespaces
from convcache_server.store.rows import ENVIRONMENT_ID, Rows, adding, upsert
from convcache_server.store.schema import (
    environments,
    job_environments,
    job_problems,
    jobs,
    launchers,
    namespaces,
    runs,
)

_ENDED, _RUNNING, _STALE = range(3)
# A use that repeats the stored one is written only this often, since every host reports it.
_REFRESH_SECONDS = 3600
# Deleting a job deletes thousands of rows.
_JOBS_DELETED_AT_ONCE, _ROWS_DELETED_AT_ONCE = 20, 5000
_KEYS_AT_ONCE = 500


class StoredRun(NamedTuple):
    id: int | None
    """None until it is first saved."""
    launch: str
    run: Run


class JobRows(Rows):
    """One job's rows, on one connection."""

    def __init__(self, database: Database, connection: sa.Connection, job_id: int) -> None:
        super().__init__(database, connection)
        self._id = job_id
        self._runs = sa.select(*runs.c["id", "launch", "run"]).where(runs.c.job_id == job_id)
        self._is_ours = job_problems.c.job_id == job_id

    def summary(self, namespace: str) -> Job:
        row = self.connection.execute(jobs.select().where(jobs.c.id == self._id)).one()
        is_live = runs.c.heard_at > self.now - limits.SILENT_SECONDS
        urgent = self._runs.where(runs.c.urgency.in_([_RUNNING, _STALE]), is_live)
        shown = self._read(urgent.order_by(runs.c.urgency.desc()), 1) or self._read(self._runs, 1)
        job = Job(namespace=namespace, name=row.name, runs=row.runs, counts=total([row]))
        for each in shown:
            job.run.CopyFrom(each.run)
            del job.run.environments[:], job.run.hosts[:]
        return job

    def newest_runs(self, count: int, within_seconds: float = limits.JOB_SECONDS) -> list[Run]:
        recent = self._runs.where(runs.c.heard_at > self.now - within_seconds)
        return [each.run for each in self._read(recent, count)]

    def latest_run_of(self, launch: str) -> StoredRun | None:
        return next(iter(self._read(self._runs.where(runs.c.launch == launch), 1)), None)

    def last_reports(self, given: Sequence[Launcher]) -> dict[str, tuple[Launcher, int]]:
        """Returns what was last saved of some launchers, by id, with each one's run."""
        query = sa.select(*launchers.c["launcher", "run_id"]).filter_by(job_id=self._id)
        rows = self.connection.execute(query.where(launchers.c.digest.in_(map(_digest, given))))
        found = ((Launcher.FromString(report), run_id) for report, run_id in rows)
        return {report.id: (report, run_id) for report, run_id in found}

    def run(self, run_id: int) -> StoredRun:
        return self._read(self._runs.where(runs.c.id == run_id), 1)[0]

    def members(self, run: StoredRun, column: str, given: Sequence[Launcher]) -> set[str]:
        """Returns those of the launchers' ranks, or else hosts, that a run already has."""
        is_given = launchers.c[column].in_({getattr(each, column) for each in given})
        query = sa.select(launchers.c[column]).where(launchers.c.run_id == run.id, is_given)
        return set(self.connection.scalars(query))

    def save(self, stored: StoredRun, reports: Sequence[Launcher], added: Counts) -> None:
        """Saves a run, and the reports of its launchers, which have `added` to its counts."""
        run_id, launch, run = stored
        execute, heard_at = self.connection.execute, run.heard.ToMicroseconds() / 1e6
        run.ClearField("state")
        urgency = _STALE if run.stale else _RUNNING if run.running else _ENDED
        row = {"heard_at": heard_at, "urgency": urgency, "run": run.SerializeToString()}
        if is_new := run_id is None:
            insert = runs.insert().values(job_id=self._id, launch=launch, **row)
            inserted: Any = execute(insert).inserted_primary_key
            run_id = inserted.id
        else:
            execute(runs.update().where(runs.c.id == run_id).values(row))
        place: dict[str, object] = {"job_id": self._id, "run_id": run_id, "heard_at": self.now}
        rows = [
            place
            | {"digest": _digest(each), "host": each.host, "rank": each.rank}
            | {"launcher": each.SerializeToString()}
            for each in reports
        ]
        self.database.execute_many(self.connection, upsert(type(self.database), launchers), rows)
        latest = sa.case((jobs.c.heard_at > heard_at, jobs.c.heard_at), else_=heard_at)
        sums = adding(jobs, added) | {"heard_at": latest, "runs": jobs.c.runs + int(is_new)}
        execute(jobs.update().where(jobs.c.id == self._id).values(sums))
        if is_new:
            self._trim_runs()

    def add_problems(self, environment: Environment, uses: Mapping[bytes, ProblemUse]) -> None:
        place = {"job_id": self._id, "digest": digest_of(environment)}
        query = sa.select(job_problems).filter_by(**place)
        keys, stored = list(uses), dict[bytes, Any]()
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            some = query.where(job_problems.c.fingerprint.in_(keys[start : start + _KEYS_AT_ONCE]))
            stored |= {row.fingerprint: row for row in self.connection.execute(some)}
        rows: list[dict[str, object]] = []
        for key, use in uses.items():
            serialized, old = use.SerializeToString(deterministic=True), stored.get(key)
            if (
                not old
                or old.problem_use != serialized
                or old.used_at < self.now - _REFRESH_SECONDS
            ):
                facts = {"used_at": self.now, "seconds": use.algorithm.seconds}
                rows.append(place | facts | {"fingerprint": key, "problem_use": serialized})
        if rows:
            statement = upsert(type(self.database), job_problems)
            self.database.execute_many(self.connection, statement, rows)
        if len(stored) < len(uses):
            described = {"environment": environment_to_proto(environment).SerializeToString()}
            insert = self.database.insert(job_environments).on_conflict_do_nothing()
            self.connection.execute(insert, place | described)
            self._trim_problems()

    def environments(self) -> dict[bytes, pb.Environment]:
        """Returns the environments of its problems, by digest."""
        query = sa.select(*job_environments.c["digest", "environment"]).filter_by(job_id=self._id)
        rows = self.connection.execute(query.order_by(job_environments.c.digest))
        return {digest: pb.Environment.FromString(each) for digest, each in rows}

    def count_problems(self) -> int:
        query = sa.select(sa.func.count()).where(self._is_ours, self._is_in_use())
        return self.connection.execute(query).scalar_one()

    def slowest_problems(self, start: int, stop: int) -> Iterator[tuple[bytes, ProblemUse]]:
        """Yields each one with the digest of its environment."""
        order = job_problems.c.seconds.desc(), *job_problems.c["digest", "fingerprint"]
        query = sa.select(*job_problems.c["digest", "problem_use"]).order_by(*order)
        rows = self.connection.execute(
            query.where(self._is_ours, self._is_in_use()).slice(start, stop)
        )
        return ((digest, ProblemUse.FromString(use)) for digest, use in rows)

    def _is_in_use(self) -> sa.ColumnElement[bool]:
        return job_problems.c.used_at > self.now - limits.JOB_SECONDS

    def _read(self, query: Any, count: int) -> list[StoredRun]:
        rows = self.connection.execute(query.order_by(runs.c.id.desc()).limit(count))
        found = [StoredRun(row.id, row.launch, Run.FromString(row.run)) for row in rows]
        for _, _, run in found:
            run.state = _state_of(run, self.now)
        return found

    def _trim_runs(self) -> None:
        """Deletes the runs that are past the limits. One that is running stays."""
        ours = self._runs.with_only_columns(runs.c.id).order_by(runs.c.id.desc())
        is_extra = runs.c.id <= (self.connection.scalar(ours.offset(limits.JOB_RUNS).limit(1)) or 0)
        is_over = (runs.c.urgency == _ENDED) | (runs.c.heard_at < self.now - limits.SILENT_SECONDS)
        is_past = (is_extra & is_over) | (runs.c.heard_at < self.now - limits.JOB_SECONDS)
        self.connection.execute(runs.delete().where(runs.c.job_id == self._id, is_past))

    def _trim_problems(self) -> None:
        execute, key = self.connection.execute, job_problems.c["digest", "fingerprint"]
        newest = sa.select(*key).where(self._is_ours).order_by(job_problems.c.used_at.desc())
        is_extra = sa.tuple_(*key).in_(newest.offset(limits.JOB_PROBLEMS).correlate(None))
        execute(job_problems.delete().where(self._is_ours, is_extra | ~self._is_in_use()))
        is_used = sa.exists().where(
            self._is_ours, job_problems.c.digest == job_environments.c.digest
        )
        execute(job_environments.delete().where(job_environments.c.job_id == self._id, ~is_used))


class Jobs(Rows):
    """One namespace's jobs, on one connection."""

    def __init__(self, database: Database, connection: sa.Connection, namespace: str) -> None:
        super().__init__(database, connection)
        self._namespace = namespace
        ours = sa.select(namespaces.c.id).where(namespaces.c.name == namespace).scalar_subquery()
        self._ids = sa.select(jobs.c.id).where(jobs.c.namespace_id == ours)

    def find(self, name: str) -> JobRows | None:
        job_id = self.connection.scalar(self._ids.where(jobs.c.name == name))
        return JobRows(self.database, self.connection, job_id) if job_id else None

    def lock(self) -> None:
        """Serializes the writers of these jobs. It comes after the namespace's lock."""
        # No namespace's name holds a NUL.
        self.database.lock_namespace(self.connection, f"\0\0{self._namespace}", shared=False)

    def find_or_create(self, name: str) -> JobRows:
        while not (found := self.find(name)):
            owner = Namespaces(self.database, self.connection).find_or_create(self._namespace)
            self.connection.execute(jobs.insert().values(namespace_id=owner, name=name, heard_at=0))
        return found

    def newest(
        self,
        within_seconds: float,
        count: int,
        *,
        before: tuple[float, int] | None = None,
        name_contains: str = "",
        using: tuple[Environment, bytes] | None = None,
    ) -> Iterator[tuple[tuple[float, int], JobRows]]:
        """Yields the jobs that were last heard from, each with its place in that order."""
        place = jobs.c["heard_at", "id"]
        query = self._ids.with_only_columns(*place).order_by(*map(sa.desc, place)).limit(count)
        query = query.where(jobs.c.heard_at > self.now - min(within_seconds, limits.JOB_SECONDS))
        if before:
            query = query.where(sa.tuple_(*place) < before)
        if name_contains:
            query = query.where(jobs.c.name.icontains(name_contains, autoescape=True))
        if using:
            users = sa.select(job_problems.c.job_id)
            users = users.filter_by(digest=digest_of(using[0]), fingerprint=using[1])
            query = query.where(jobs.c.id.in_(users))
        for heard_at, job_id in self.connection.execute(query).all():
            yield (heard_at, job_id), JobRows(self.database, self.connection, job_id)

    def recent_runs(self, within_seconds: float, count: int) -> Iterator[tuple[str, Run]]:
        """Yields the runs that were last heard from, each after the name of its job."""
        since = self.now - within_seconds
        query = self._ids.with_only_columns(jobs.c.name, runs.c.run).join_from(jobs, runs)
        query = query.where(jobs.c.heard_at > since, runs.c.heard_at > since)
        for name, stored in self.connection.execute(
            query.order_by(runs.c.heard_at.desc()).limit(count)
        ):
            run = Run.FromString(stored)
            run.state = _state_of(run, self.now)
            yield name, run

    def trim(self, keep: int | None = None) -> bool:
        """Deletes some of the jobs and reports past the limits. Returns whether it found any."""
        self.lock()
        execute, newest = self.connection.execute, self._ids.order_by(jobs.c.heard_at.desc())
        old = self._ids.where(jobs.c.heard_at < self.now - limits.JOB_SECONDS)
        past = [*execute(old.limit(_JOBS_DELETED_AT_ONCE)).scalars()]
        past += execute(
            newest.offset(limits.JOBS if keep is None else keep).limit(_JOBS_DELETED_AT_ONCE)
        ).scalars()
        execute(jobs.delete().where(jobs.c.id.in_(past)))
        key = launchers.c["job_id", "digest"]
        reports = sa.select(*key).where(launchers.c.heard_at < self.now - limits.REPORT_SECONDS)
        reports = reports.where(launchers.c.job_id.in_(self._ids)).limit(_ROWS_DELETED_AT_ONCE)
        deleted = execute(launchers.delete().where(sa.tuple_(*key).in_(reports.correlate(None))))
        return bool(past or deleted.rowcount)


def namespaces_with_jobs(connection: sa.Connection) -> list[str]:
    has_jobs = sa.exists().where(jobs.c.namespace_id == namespaces.c.id)
    return list(connection.scalars(sa.select(namespaces.c.name).where(has_jobs)))


def fingerprints_of(job: str) -> Any:
    """Returns the query for the problems of a job in the namespace of `ENVIRONMENT_ID`."""
    return sa.select(job_problems.c.fingerprint).where(
        job_problems.c.job_id == jobs.c.id,
        jobs.c.name == job,
        jobs.c.namespace_id == environments.c.namespace_id,
        environments.c.id == ENVIRONMENT_ID,
    )


def reads_whole(job: str) -> Any:
    """Returns the query that has a row if a job has read all of `ENVIRONMENT_ID` from a file."""
    is_whole = job_problems.c.fingerprint == b""
    return fingerprints_of(job).where(is_whole, job_problems.c.digest == environments.c.digest)


def _state_of(run: Run, now: float) -> Run.State.ValueType:
    if not run.running:
        return Run.STATE_FAILED if run.failed else Run.STATE_SUCCEEDED
    if run.heard.seconds < now - limits.SILENT_SECONDS:
        return Run.STATE_FAILED if run.failed else Run.STATE_SILENT
    return Run.STATE_NEEDS_RESTART if run.stale else Run.STATE_RUNNING


def _digest(launcher: Launcher) -> bytes:
    return hashlib.sha256(launcher.id.encode()).digest()[:16]
