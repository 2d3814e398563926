"""Gathers the reports of jobs in memory, and adds them to their runs every few seconds."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from convcache._core import limits
from convcache._core.counts import add, total
from convcache._core.environment import Environment, environment_from_proto, environment_to_proto
from convcache._core.measurement import identity
from convcache.v1.cache_pb2 import Counts, EnvironmentUse, Launcher, ProblemUse, Run
from convcache_server.errors import DatabaseUnavailableError, OverloadedError
from convcache_server.store import EnvironmentKey, JobRows, Store, StoredRun

log = logging.getLogger(__name__)

_MAX_WAITING_BYTES = 32 * limits.MiB
# Other writers wait for each transaction.
_LAUNCHERS_AT_ONCE = 100
# How late a launcher may join a run: with a scheduler's word that they belong together, or without.
_LATE_SECONDS, _UNSCHEDULED_SECONDS = 600, 60

Uses = dict[bytes, ProblemUse]
_Added = dict[Environment, Counts]


@dataclass
class _Unsaved:
    """The reports on one job."""

    launchers: dict[str, Launcher] = field(default_factory=dict)
    problems: defaultdict[Environment, Uses] = field(default_factory=lambda: defaultdict(dict))


class Reports:
    """Collects the jobs' reports in memory, and saves them together. It is thread-safe."""

    def __init__(
        self, store: Store, count: Callable[[EnvironmentKey, Counts, Iterable[bytes]], None]
    ) -> None:
        """It calls `count` with the look-ups that each saved report adds."""
        self._store, self._count = store, count
        self._unsaved: defaultdict[tuple[str, str], _Unsaved] = defaultdict(_Unsaved)
        self._waiting_bytes = 0
        self._adding, self._saving = threading.Lock(), threading.Lock()

    def check_room(self) -> None:
        if self._waiting_bytes > _MAX_WAITING_BYTES:
            raise OverloadedError("overloaded: too many reports of jobs wait to be saved")

    def add_launcher(self, namespace: str, launcher: Launcher) -> None:
        with self._adding:
            known = self._unsaved[namespace, launcher.job].launchers
            self._waiting_bytes += 0 if launcher.id in known else launcher.ByteSize()
            known[launcher.id] = max(launcher, known.get(launcher.id, launcher), key=_recency)

    def add_problems(self, namespace: str, job: str, environment: Environment, uses: Uses) -> None:
        with self._adding:
            known = self._unsaved[namespace, job].problems[environment]
            for key, use in uses.items():
                self._waiting_bytes += 0 if key in known else use.ByteSize()
                known[key] = use

    def save(self) -> None:
        """Saves all reports so far. If the database is down, it keeps them for next time."""
        with self._saving:
            with self._adding:
                batch, self._unsaved, self._waiting_bytes = self._unsaved, defaultdict(_Unsaved), 0
            try:
                for key in list(batch):
                    self._save_or_log(*key, batch[key])
                    del batch[key]
            except DatabaseUnavailableError as error:
                log.warning("could not save the reports of jobs: %s", error.__cause__)
                for (namespace, job), unsaved in batch.items():
                    for launcher in unsaved.launchers.values():
                        self.add_launcher(namespace, launcher)
                    for environment, uses in unsaved.problems.items():
                        self.add_problems(namespace, job, environment, uses)

    def _save_or_log(self, namespace: str, name: str, unsaved: _Unsaved) -> None:
        try:
            self._save(namespace, name, unsaved)
        except DatabaseUnavailableError:
            raise
        except Exception:  # One job's reports must not take the others' with them.
            log.exception("could not save the reports of a job")

    def _save(self, namespace: str, name: str, unsaved: _Unsaved) -> None:
        in_order = sorted(unsaved.launchers.values(), key=lambda each: each.began.ToMicroseconds())
        for some in limits.batches(in_order, Launcher.ByteSize, _LAUNCHERS_AT_ONCE):
            with self._store.write(namespace) as tables:
                (jobs := tables.jobs(namespace)).lock()
                added = _Batch(jobs.find_or_create(name), some).save()
            for environment, counts in added.items():
                self._count(EnvironmentKey(namespace, environment), counts, ())
        for environment, uses in unsaved.problems.items():
            with self._store.write(namespace) as tables:
                (jobs := tables.jobs(namespace)).lock()
                if found := jobs.find(name):
                    found.add_problems(environment, uses)


@dataclass
class _OpenRun:
    """A run that a batch is changing."""

    stored: StoredRun
    ranks: set[str] = field(default_factory=set)
    hosts: set[str] = field(default_factory=set)
    reports: list[Launcher] = field(default_factory=list)
    added: Counts = field(default_factory=Counts)


class _Batch:
    """Adds launchers' reports to their runs in memory, and then writes each run once."""

    def __init__(self, job: JobRows, launchers: Sequence[Launcher]) -> None:
        self._job, self._launchers = job, launchers
        self._last_reports = job.last_reports(launchers)
        self._runs: list[_OpenRun] = []
        self._latest: dict[str, _OpenRun | None] = {}
        """The newest run of each launch."""

    def save(self) -> _Added:
        """Returns the look-ups that the reports have added."""
        added: _Added = defaultdict(Counts)
        for launcher in self._launchers:
            for environment, counts in self._add(launcher).items():
                add(added[environment], counts)
        # New runs go last, since saving one may delete an old one.
        for each in sorted(self._runs, key=lambda run: run.stored.id is None):
            if each.reports:
                self._job.save(each.stored, each.reports, each.added)
        return added

    def _add(self, launcher: Launcher) -> _Added:
        """Replaces a launcher's last report in its run. Returns the look-ups that this adds."""
        if last := self._last_reports.get(launcher.id):
            before, run = last[0], self._open(last[1])
            if _recency(launcher) < _recency(before):
                return {}
        else:
            before, run = Launcher(exit_status=0), self._join(launcher)
        added: _Added = defaultdict(Counts)
        for report, sign in ((before, -1), (launcher, 1)):
            _count_in(run.stored.run, report, sign)
            for use in report.environments:
                add(added[environment_from_proto(use.environment)], use.counts, sign)
        _list_in(run.stored.run, launcher, added)
        run.reports.append(slim := Launcher.FromString(launcher.SerializeToString()))
        for use in slim.environments:
            use.ClearField("algorithms")
        add(run.added, total(added.values()))
        return added

    def _join(self, launcher: Launcher) -> _OpenRun:
        """Returns the run that a new launcher belongs to, with it and its host counted."""
        launch = launcher.launch
        if launch not in self._latest:
            stored = self._job.latest_run_of(launch)
            self._latest[launch] = self._open(stored.id) if stored and stored.id else None
        found = self._latest[launch]
        if not found or _is_later(launcher, found.stored.run) or launcher.rank in found.ranks:
            self._latest[launch] = found = _OpenRun(
                StoredRun(None, launch, Run(began=launcher.began))
            )
            self._runs.append(found)
        run = found.stored.run
        run.launchers += 1
        run.began.FromMicroseconds(min(run.began.ToMicroseconds(), launcher.began.ToMicroseconds()))
        if launcher.host not in found.hosts:
            run.host_count += 1
            run.hosts.extend([launcher.host] * (len(run.hosts) < limits.RUN_HOSTS))
        found.ranks.add(launcher.rank)
        found.hosts.add(launcher.host)
        return found

    def _open(self, run_id: int) -> _OpenRun:
        if not (found := next((x for x in self._runs if x.stored.id == run_id), None)):
            stored = self._job.run(run_id)
            members = (self._job.members(stored, x, self._launchers) for x in ("rank", "host"))
            self._runs.append(found := _OpenRun(stored, next(members), next(members)))
        return found


def _is_later(launcher: Launcher, run: Run) -> bool:
    """Returns whether a launcher began at too different a time to be a part of a run."""
    began = launcher.began.ToMicroseconds() / 1e6
    if launcher.launch:
        return began > run.heard.seconds + _LATE_SECONDS
    had_ended = not run.running and began > run.heard.ToMicroseconds() / 1e6
    return had_ended or abs(began - run.began.seconds) > _UNSCHEDULED_SECONDS


def _count_in(run: Run, launcher: Launcher, sign: int) -> None:
    """Adds a launcher's state and causes to its run or, with a `sign` of -1, takes them out."""
    is_running = not launcher.HasField("exit_status")
    run.running += sign * is_running
    run.failed += sign * bool(launcher.exit_status)
    run.stale += sign * (is_running and bool(launcher.stale_algorithms))
    for cause, count in launcher.causes.items():
        if cause in run.causes or (sign > 0 and len(run.causes) < limits.RUN_ITEMS):
            run.causes[cause] += sign * count
            if run.causes[cause] <= 0:
                del run.causes[cause]


def _list_in(run: Run, launcher: Launcher, added: _Added) -> None:
    """Adds to a run what a launcher has used, as far as the limits allow."""
    run.heard.FromMicroseconds(max(run.heard.ToMicroseconds(), launcher.counted.ToMicroseconds()))
    stale = dict.fromkeys([*run.stale_algorithms, *launcher.stale_algorithms])
    run.stale_algorithms[:] = list(stale)[: limits.RUN_ITEMS]
    listed = {environment_from_proto(use.environment): use for use in run.environments}
    for environment, counts in added.items():
        add(run.counts, counts)
        if environment not in listed and len(listed) < limits.RUN_ITEMS:
            listed[environment] = run.environments.add(
                environment=environment_to_proto(environment)
            )
        add(listed.get(environment, EnvironmentUse()).counts, counts)
    for theirs in launcher.environments:
        ours = listed.get(environment_from_proto(theirs.environment), EnvironmentUse()).algorithms
        known = set(map(identity, ours))
        new = [each for each in theirs.algorithms if identity(each) not in known]
        ours.extend(new[: limits.RUN_ALGORITHMS - len(ours)])


def _recency(launcher: Launcher) -> tuple[bool, int]:
    # Both times were shifted alike, so their difference does not depend on any report's delay.
    age = launcher.counted.ToMicroseconds() - launcher.began.ToMicroseconds()
    return launcher.HasField("exit_status"), age
