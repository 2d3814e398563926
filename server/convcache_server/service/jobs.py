"""The RPCs that record and list jobs."""

import re
import struct
import time
from collections.abc import Sequence
from typing import TypeVar

from convcache._core import checks, limits
from convcache._core.checks import InvalidInputError
from convcache._core.counts import FIELDS, OUTCOMES
from convcache._core.environment import environment_from_proto
from convcache._core.fingerprint import FINGERPRINT_BYTES
from convcache._core.measurement import check_description
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache.v1.cache_pb2 import Counts, EnvironmentUse, JobProblems, Launcher, ProblemUse, Run
from convcache_server.service.requests import namespace_of, page_size_of
from convcache_server.service.usage import UsageCounter
from convcache_server.store import EnvironmentKey, Store

T = TypeVar("T")

_MAX_COUNT, _MAX_SECONDS = 2**32, 10**12
_RUNS, _RUNS_BYTES = 100, limits.MiB
_MAX_LAUNCHER_BYTES, _MAX_USE_BYTES = limits.MiB // 4, 4096
_PLACE = struct.Struct(">dq")


class JobService:
    def __init__(self, store: Store, usage: UsageCounter) -> None:
        self._store, self._usage = store, usage

    def report_usage(self, request: rpc.ReportUsageRequest) -> rpc.ReportUsageResponse:
        namespace, usage = namespace_of(request), self._usage
        request.DiscardUnknownFields()
        checks.each("launchers", _few("launchers", request.launchers), _check_launcher)
        checks.each("problems", _few("problems", request.problems), _check_problems)
        checks.each("marks", _few("marks", request.marks), _check_marks)
        usage.reports.check_room()
        for launcher in request.launchers:
            _shift_to_our_clock(launcher, request.sent.seconds + request.sent.nanos / 1e9)
            usage.reports.add_launcher(namespace, launcher)
        for each in request.problems:
            environment = environment_from_proto(each.environment)
            uses = {use.fingerprint: use for use in each.problems}
            usage.reports.add_problems(namespace, each.job, environment, uses)
            usage.add(EnvironmentKey(namespace, environment), Counts(), uses)
        for marks in request.marks:
            env_key = EnvironmentKey(namespace, environment_from_proto(marks.environment))
            usage.add(env_key, Counts(), marks.used)
            usage.misses.add(env_key, marks.wanted)
        return rpc.ReportUsageResponse()

    def list_jobs(self, request: rpc.ListJobsRequest) -> rpc.ListJobsResponse:
        self._usage.reports.save()
        return self.saved_jobs(request)

    def get_job(self, request: rpc.GetJobRequest) -> rpc.GetJobResponse:
        self._usage.reports.save()
        return self.saved_job(request)

    def saved_jobs(self, request: rpc.ListJobsRequest) -> rpc.ListJobsResponse:
        """Lists without the latest unsaved reports, and so never waits for a writer."""
        namespace, size, token = namespace_of(request), page_size_of(request), request.page_token
        within = checks.duration("within_seconds", request.within_seconds) or limits.JOB_SECONDS
        if not re.fullmatch("([0-7][0-9a-f]{31})?", token):
            raise InvalidInputError("page_token did not come from a previous page")
        using = None
        if request.fingerprint or request.HasField("environment"):
            _check_fingerprints("fingerprint", [request.fingerprint])
            using = environment_from_proto(request.environment), request.fingerprint
        response, last = rpc.ListJobsResponse(), b""
        with self._store.read() as tables:
            for place, job in tables.jobs(namespace).newest(
                within,
                size + 1,
                before=_PLACE.unpack(bytes.fromhex(token)) if token else None,
                name_contains=checks.text("name_contains", request.name_contains),
                using=using,
            ):
                if len(response.jobs) == size or response.ByteSize() > limits.BATCH_BYTES:
                    response.next_page_token = last.hex()
                    break
                response.jobs.append(job.summary(namespace))
                last = _PLACE.pack(*place)
        return response

    def saved_job(self, request: rpc.GetJobRequest) -> rpc.GetJobResponse:
        namespace, name = namespace_of(request), checks.required_text("name", request.name)
        if not re.fullmatch("[0-9]{0,12}", request.page_token):
            raise InvalidInputError("page_token did not come from a previous page")
        start = int(request.page_token or 0)
        with self._store.read() as tables:
            if not (job := tables.jobs(namespace).find(name)):
                return rpc.GetJobResponse()
            problems = list(job.slowest_problems(start, start + page_size_of(request)))
            environments, runs = job.environments(), [] if start else job.newest_runs(_RUNS)
            response = rpc.GetJobResponse(
                job=job.summary(namespace),
                environments=environments.values(),
                total_problems=job.count_problems(),
            )
        for run in runs:
            if response.runs and sum(map(Run.ByteSize, [run, *response.runs])) > _RUNS_BYTES:
                break
            response.runs.append(run)
        indexes = {digest: index for index, digest in enumerate(environments)}
        room = limits.BATCH_BYTES - response.ByteSize()
        for digest, use in problems:
            if response.problems and (room := room - use.ByteSize()) < 0:
                break
            start += 1
            if digest in indexes:  # Otherwise a writer has come between the two queries.
                response.problems.add(environment=indexes[digest], use=use)
        response.next_page_token = (
            str(start) if problems and start < response.total_problems else ""
        )
        return response


def _shift_to_our_clock(launcher: Launcher, sent: float) -> None:
    now = time.time()
    began, counted = (x.seconds + x.nanos / 1e9 for x in (launcher.began, launcher.counted))
    # The bounds keep a clock that has jumped from putting a run into the future.
    counted_at = now - min(max(sent - counted, 0), limits.REPORT_SECONDS)
    launcher.counted.FromMicroseconds(round(counted_at * 1e6))
    launcher.began.FromMicroseconds(round(max(counted_at - max(counted - began, 0), 0) * 1e6))


def _few(field: str, items: Sequence[T], limit: int = limits.BATCH_ITEMS) -> Sequence[T]:
    checks.at_most(field, len(items), limit)
    return items


def _check_launcher(launcher: Launcher) -> None:
    checks.at_most("id and the rest", launcher.ByteSize(), _MAX_LAUNCHER_BYTES, "bytes")
    for field in ("id", "job"):
        checks.required_text(field, getattr(launcher, field))
    for field in ("host", "launch", "rank"):
        checks.text(field, getattr(launcher, field))
    for field in ("causes", "stale_algorithms"):
        for text in _few(field, getattr(launcher, field), limits.RUN_ITEMS):
            checks.text(field, text)
    for count in launcher.causes.values():
        checks.integer("causes", count, maximum=_MAX_COUNT)
    environments = _few("environments", launcher.environments, limits.RUN_ITEMS)
    checks.each("environments", environments, _check_environment_use)


def _check_environment_use(use: EnvironmentUse) -> None:
    environment_from_proto(use.environment)
    with checks.within("counts"):
        for name in FIELDS:
            value = getattr(use.counts, name)
            if name in OUTCOMES:
                checks.integer(name, value, maximum=_MAX_COUNT)
            elif checks.duration(name, value) > _MAX_SECONDS:
                raise InvalidInputError(f"{name} must be at most {_MAX_SECONDS:,}")
    algorithms = _few("algorithms", use.algorithms, limits.RUN_ALGORITHMS)
    checks.each("algorithms", algorithms, _check_algorithm)


def _check_problems(problems: JobProblems) -> None:
    checks.required_text("job", problems.job)
    environment_from_proto(problems.environment)
    checks.each("problems", _few("problems", problems.problems[:]), _check_use)


def _check_use(use: ProblemUse) -> None:
    checks.at_most("problem and the rest", use.ByteSize(), _MAX_USE_BYTES, "bytes")
    if use.fingerprint:
        _check_fingerprints("fingerprint", [use.fingerprint])
    checks.duration("algorithm.seconds", use.algorithm.seconds)


def _check_algorithm(candidate: pb.Candidate) -> None:
    checks.at_most("name and the rest", candidate.ByteSize(), _MAX_USE_BYTES, "bytes")
    check_description(candidate)


def _check_marks(marks: rpc.ReportUsageRequest.Marks) -> None:
    environment_from_proto(marks.environment)
    _check_fingerprints("used", _few("used", marks.used[:]))
    _few("wanted", marks.wanted)


def _check_fingerprints(field: str, fingerprints: Sequence[bytes]) -> None:
    if set(map(len, fingerprints)) - {FINGERPRINT_BYTES}:
        raise InvalidInputError(f"{field} must have {FINGERPRINT_BYTES} bytes")
