"""The pages of jobs: their list, and one job with its runs, causes and problems."""

from collections import Counter
from collections.abc import Iterable

import flask

from convcache._core import checks
from convcache._core.environment import DEFAULT_NAMESPACE, environment_from_proto
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.web.guard import (
    ROWS,
    Pager,
    services,
    visible_environments,
    visible_namespaces,
)

_RUNS_SHOWN = 20


def latest_jobs(namespaces: Iterable[str], count: int, name_contains: str = "") -> list[pb.Job]:
    """Returns the jobs of some namespaces that were last heard from."""
    requests = (
        rpc.ListJobsRequest(namespace=each, page_size=count, name_contains=name_contains)
        for each in namespaces
    )
    found = (job for request in requests for job in services().jobs.saved_jobs(request).jobs)
    return sorted(found, key=lambda job: -job.run.heard.ToMicroseconds())[:count]


def jobs() -> str:
    """Lists one namespace's jobs page by page, or else the latest of all namespaces."""
    given, namespaces = flask.request.args, visible_namespaces()
    text = given.get("name", "").strip()
    namespace = given.get("namespace") or (namespaces[0] if len(namespaces) == 1 else "")
    if not namespace:
        page = rpc.ListJobsResponse(jobs=latest_jobs(namespaces, ROWS, text))
    else:
        request = rpc.ListJobsRequest(namespace=_covered(namespace), name_contains=text)
        request.page_size, request.page_token = ROWS, given.get("after", "")
        page = services().jobs.saved_jobs(request)
    facts = {"namespace": namespace, "namespaces": namespaces, "is_cut": len(page.jobs) == ROWS}
    return flask.render_template("jobs.html", page=page, **facts)


def job() -> str:
    given, pager = flask.request.args, Pager.requested()
    namespace = _covered(given.get("namespace") or DEFAULT_NAMESPACE)
    request = rpc.GetJobRequest(namespace=namespace, name=given.get("name", ""), page_size=ROWS)
    if not (request.name and (found := services().jobs.saved_job(request)).HasField("job")):
        flask.abort(404)
    runs = found.runs[:_RUNS_SHOWN]
    if pager.offset:
        request.page_token = str(pager.offset)
        found = services().jobs.saved_job(request)
    pages = {e.key.environment: e for e in visible_environments() if e.key.namespace == namespace}
    environments = list(map(environment_from_proto, found.environments))
    return flask.render_template(
        "job.html",
        job=found.job,
        runs=runs,
        causes=sum((Counter(dict(run.causes)) for run in runs), Counter[str]()).most_common(),
        environments=[(each, pages.get(each)) for each in environments],
        problems=found.problems,
        pager=pager._replace(total=found.total_problems),
    )


def _covered(namespace: str) -> str:
    if not flask.g.grant.covers(checks.text("namespace", namespace)):
        flask.abort(404)
    return namespace
