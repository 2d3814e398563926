"""The records of jobs, as ReportUsage makes them and ListJobs and GetJob return them."""

import math
import time
import uuid
from datetime import timedelta

import grpc
import pytest

from convcache._core import limits
from convcache._core.environment import environment_to_proto
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.service.reports import Reports
from convcache_server.store import Store, migrate, open_database
from support.samples import ENV, conv, timed

WHERE = {"environment": environment_to_proto(ENV)}


@pytest.fixture
def server(each_server):
    return each_server


def launcher(host="a", age=10, ago=0, counts=None, **fields):
    """Returns the report of a launcher that had run for `age` seconds, some seconds `ago`."""
    fields = {"id": uuid.uuid4().hex, "job": "train", "rank": host} | fields
    made = pb.Launcher(
        host=host, environments=[WHERE | {"counts": counts or {"hits": 1}}], **fields
    )
    made.counted.FromMilliseconds(round((time.time() - ago) * 1000))
    made.began.FromMilliseconds(made.counted.ToMilliseconds() - age * 1000)
    return made


def uses(*batches, job="train"):
    used = (
        pb.ProblemUse(fingerprint=conv(n).fingerprint, outcome="hit", algorithm={"seconds": n})
        for n in batches
    )
    return pb.JobProblems(job=job, problems=used, **WHERE)


@pytest.fixture
def report(stub, namespace):
    def report(*launchers, namespace=namespace, **fields):
        request = rpc.ReportUsageRequest(namespace=namespace, launchers=launchers, **fields)
        request.sent.GetCurrentTime()
        stub.ReportUsage(request)
        return stub.GetJob(rpc.GetJobRequest(namespace=namespace, name="train"))

    return report


def test_the_ranks_and_hosts_of_one_launch_are_one_run(report):
    ranks = [launcher(host, launch="7", rank=f"{host}{n}") for host in "ab" for n in range(4)]
    report(*ranks[:3])
    [run] = report(*ranks[3:]).runs
    assert (run.hosts, run.launchers, run.counts.hits) == (["a", "b"], 8, 8)
    assert len(report(launcher("a", launch="8")).runs) == 2
    assert len(report(launcher("a", launch="7", rank="a0")).runs) == 3  # It was started again.


def test_with_no_scheduler_hosts_that_overlap_are_one_run(report):
    report(launcher("a", age=300, ago=200, exit_status=0))
    found = report(launcher("a"), launcher("b"), launcher("b"))
    assert [run.host_count for run in found.runs] == [1, 2, 1]


def test_a_report_replaces_the_last_so_retries_count_nothing(report, cache):
    cache.record(ENV, conv(), [timed(1, 1.0)])
    early = launcher(id="x", age=5, ago=5, counts={"hits": 1, "seconds_saved": 2})
    late = launcher(id="x", age=10, counts={"hits": 3, "searches": 1, "seconds_saved": 5})
    for each in (early, early, late, late, early):
        found = report(each)
    [stats] = cache.namespace_stats().environments
    for counts in (
        found.job.counts,
        found.runs[0].counts,
        stats,
        cache.namespace_stats().last_week,
    ):
        assert (counts.hits, counts.searches, counts.seconds_saved) == (3, 1, 5)


@pytest.mark.parametrize(
    ("fields", "state"),
    [
        ({}, pb.Run.STATE_RUNNING),
        ({"exit_status": 0}, pb.Run.STATE_SUCCEEDED),
        ({"exit_status": -9}, pb.Run.STATE_FAILED),
        ({"ago": 2 * limits.SILENT_SECONDS}, pb.Run.STATE_SILENT),
        ({"stale_algorithms": ["28"]}, pb.Run.STATE_NEEDS_RESTART),
        ({"stale_algorithms": ["28"], "exit_status": 0}, pb.Run.STATE_SUCCEEDED),
    ],
)
def test_states(report, fields, state):
    assert report(launcher(**fields)).job.run.state == state


def test_a_frozen_namespace_records_its_jobs_and_the_metrics_count_them(
    report, cache, namespace, server
):
    cache.record(ENV, conv(), [timed(1, 1.0)])
    cache.freeze(frozen := f"{namespace}-v1")
    before = server.metrics
    found = report(launcher(counts={"hits": 5, "searches": 2}), namespace=frozen)
    assert found.job.counts.hits == 5
    added = server.metrics - before
    assert [added["convcache_lookups_total", each] for each in ("hit", "search")] == [5, 2]
    assert not report().HasField("job")


def test_a_jobs_problems_come_slowest_first_and_select_entries(report, cache, stub, namespace):
    cache.record_many(ENV, [(conv(n), [timed(1, 1.0)]) for n in range(1, 6)])
    time.sleep(2)
    found = report(
        launcher(), launcher(job="other"), problems=[uses(1, 3, 2), uses(4, job="other")]
    )
    assert [each.use.algorithm.seconds for each in found.problems] == [3, 2, 1]
    assert {each.problem.input.dimensions[0] for each in cache.entries(ENV, job="train")} == {
        1,
        2,
        3,
    }
    using = rpc.ListJobsRequest(namespace=namespace, fingerprint=conv(4).fingerprint, **WHERE)
    assert [job.name for job in stub.ListJobs(using).jobs] == ["other"]
    assert cache.prune(timedelta(seconds=2)) == 1


def test_jobs_are_listed_by_when_they_were_last_heard(report, stub, namespace):
    report(*(launcher(job=f"job-{n}", ago=100 * n) for n in range(5)))
    request, names = rpc.ListJobsRequest(namespace=namespace, page_size=2, within_seconds=350), []
    while not names or request.page_token:
        page = stub.ListJobs(request)
        names, request.page_token = names + [job.name for job in page.jobs], page.next_page_token
    assert names == ["job-0", "job-1", "job-2", "job-3"]


@pytest.mark.parametrize(
    "bad",
    [
        *({"launchers": [launcher(counts={"seconds_saved": x})]} for x in (-1, math.nan, 1e13)),
        {"launchers": [launcher(counts={"hits": -1})]},
        {"launchers": [launcher(job="")]},
        {"marks": [WHERE | {"used": [bytes(16), bytes(15)]}]},
        {"marks": [WHERE | {"used": [bytes(16)] * 10_001}]},
    ],
)
def test_a_bad_report_counts_nothing(report, stub, namespace, bad):
    request = rpc.ReportUsageRequest(namespace=namespace, **bad)
    request.launchers.insert(0, launcher())
    with pytest.raises(grpc.RpcError) as refusal:
        stub.ReportUsage(request)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert refusal.value.details().startswith(next(iter(bad)))
    assert not report().HasField("job")


def test_the_records_are_bounded(database_url, monkeypatch):
    for name in ("JOBS", "JOB_RUNS", "JOB_PROBLEMS"):
        monkeypatch.setattr(limits, name, 3)
    migrate(database := open_database(database_url))
    reports = Reports(store := Store(database), lambda *_: None)
    for n in range(5):
        reports.add_launcher("default", launcher(job=f"old-{n}", ago=100 + n))
        reports.add_launcher("default", launcher(launch=str(n), exit_status=0))
        reports.add_problems("default", "train", ENV, {bytes([n] * 16): pb.ProblemUse()})
        reports.save()
    store.trim()
    with store.read() as tables:
        jobs = [job for _, job in tables.jobs("default").newest(1e6, 100)]
        assert [job.summary("default").name for job in jobs] == ["train", "old-0", "old-1"]
        assert (len(jobs[0].newest_runs(100)), jobs[0].count_problems()) == (3, 3)
        assert jobs[0].summary("default").runs == 5
    database.close()
