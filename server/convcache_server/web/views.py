"""The pages. A page outside the token's namespaces is a 404, the same as a missing one."""

import re
from typing import Any, NamedTuple

import flask

from convcache._core import checks
from convcache._core.answer import served_candidate
from convcache._core.checks import InvalidInputError
from convcache._core.counts import look_ups, total
from convcache._core.environment import (
    DEFAULT_NAMESPACE,
    Environment,
    environment_from_proto,
    environment_to_proto,
)
from convcache._core.fingerprint import fingerprint
from convcache._display import units
from convcache._display.explanation import describe_tuning, status_of
from convcache._formats import pasted
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.server import Running
from convcache_server.store import EnvironmentInfo, EnvironmentKey, Search
from convcache_server.web import plot
from convcache_server.web.comparing import diff
from convcache_server.web.guard import (
    ROWS,
    Pager,
    field,
    request_fields,
    services,
    visible_environments,
)
from convcache_server.web.jobs import job, jobs, latest_jobs

_BARS, _EVENTS, _LATEST_JOBS = 10, 20, 5

_WANTED_ROWS, _WANTED_ENVIRONMENTS = 200, 100


def blueprint(running: Running) -> flask.Blueprint:
    pages = flask.Blueprint("pages", __name__)
    pages.before_request(lambda: setattr(flask.g, "running", running))
    pages.get("/")(overview)
    pages.get("/environments/<int:number>")(environment)
    pages.get("/environments/<int:number>/entries/<key>")(entry)
    for view in (find, diff, jobs, job, wanted, sources, history):
        pages.get(f"/{view.__name__}")(view)
    return pages


class _Namespace(NamedTuple):
    name: str
    rows: list[tuple[EnvironmentInfo, int, pb.Counts]]
    """Each environment, with its number of entries and its look-ups."""
    stats: rpc.GetStatsResponse

    @property
    def entries(self) -> int:
        return sum(entries for _, entries, _ in self.rows)

    @property
    def total(self) -> pb.Counts:
        return total([*self.stats.environments, self.stats.elsewhere])


def overview() -> str:
    envs = {env.key: env for env in visible_environments()}
    namespaces = []
    for name in filter(flask.g.grant.covers, services().catalog.namespaces()):
        stats = services().catalog.saved_stats(rpc.GetStatsRequest(namespace=name))
        rows = [
            (env, row.entries, total([row]))
            for row in stats.environments
            if (env := envs.get(EnvironmentKey(name, environment_from_proto(row.environment))))
        ]
        namespaces.append(_Namespace(name, rows, stats))
    return flask.render_template(
        "overview.html",
        filled=[each for each in namespaces if each.rows],
        missed=[each for each in namespaces if look_ups(each.total) and not each.rows],
        last_week=total(each.stats.last_week for each in namespaces),
        jobs=latest_jobs([each.name for each in namespaces], _LATEST_JOBS),
    )


def environment(number: int) -> str:
    env, pager, given = _env(number), Pager.requested(), flask.request.args
    errors: dict[str, str] = {}
    search = Search(
        kind=given.get("kind", ""),
        dtype=given.get("dtype", ""),
        algorithm=given.get("algorithm", ""),
        input=field("input", units.shape, errors) or (),
        filter=field("filter", units.shape, errors) or (),
        pinned=given.get("pinned") == "on",
    )
    listing = services().catalog.search(env.key, search, pager.offset, ROWS)
    return flask.render_template(
        "environment.html",
        env=env,
        errors=errors,
        listing=listing,
        rows=[(env, *each) for each in listing.entries.items()],
        bars=listing.wins.most_common(_BARS),
        blocks=services().catalog.blocks(env.key, inherited=True),
        pager=pager._replace(total=listing.total),
    )


def entry(number: int, key: str) -> str:
    env, errors = _env(number), dict[str, str]()
    if not re.fullmatch("[0-9a-fA-F]{4,32}", key):
        flask.abort(404)
    where = rpc.EntryFilter(fingerprint_prefix=key)
    request = rpc.ListEntriesRequest(**request_fields(env), filter=where, page_size=1)
    found = services().catalog.list_entries(request)
    if not found.entries or found.next_page_token:
        flask.abort(404)
    [entry], limit = found.entries, field("max_workspace", units.size, errors)
    served, whole_key = served_candidate(entry, limit), fingerprint(entry.problem)
    about = {**request_fields(env), "fingerprint_prefix": whole_key.hex()}
    events = services().catalog.list_history(rpc.ListHistoryRequest(**about, page_size=_EVENTS))
    using = rpc.ListJobsRequest(**request_fields(env), fingerprint=whole_key, page_size=_EVENTS)
    return flask.render_template(
        "entry.html",
        jobs=services().jobs.saved_jobs(using),
        env=env,
        errors=errors,
        entry=entry,
        key=whole_key,
        history=events,
        limit=limit,
        served=served,
        tuning=describe_tuning(entry, env.key.environment.library),
        candidates=[(each, status_of(each, served, limit)) for each in entry.candidates],
        plot=plot.time_against_workspace(entry, served),
    )


def find() -> str:
    """Lists the entries that a pasted text names, in one environment or in all."""
    given = flask.request.args
    text, number = given.get("q", "").strip(), given.get("in", type=int)
    envs, error = [_env(number)] if number else visible_environments(), ""
    try:
        needs_entries = pasted.is_id(text) or pasted.lacks_shapes(text)
        named = [] if needs_entries or not text else pasted.problems_in(text)
    except InvalidInputError as refusal:
        named, error = [], str(refusal)
    rows = [
        (env, key, entry)
        for env in (envs if text and not error else [])
        for key, entry in services().catalog.find(env.key, text).items()
    ]
    within = envs[0] if number else None
    return flask.render_template("find.html", within=within, error=error, named=named, rows=rows)


def _env(number: int) -> EnvironmentInfo:
    return next((env for env in visible_environments() if env.id == number), None) or flask.abort(
        404
    )


class Scope(NamedTuple):
    namespace: str
    env: EnvironmentInfo | None
    known: dict[Environment, EnvironmentInfo]
    """The namespace's environments, which have pages to link to."""

    def page_of(self, environment: Any) -> EnvironmentInfo | None:
        return self.known.get(environment_from_proto(environment)) if environment.device else None

    @property
    def frozen(self) -> bool:
        # Only a namespace that has an environment can be frozen.
        return any(env.frozen for env in self.known.values())

    @property
    def fields(self) -> dict[str, Any]:
        return request_fields(self.env) if self.env else {"namespace": self.namespace}


def wanted() -> str:
    scope, saved = _scope(), services().wanted.saved
    if scope.env:
        environments = [scope.env.key.environment]
    else:
        missed = saved(rpc.ListWantedRequest(namespace=scope.namespace)).environments
        environments = list(dict.fromkeys([*map(environment_from_proto, missed), *scope.known]))
    rows = []
    for each in environments[:_WANTED_ENVIRONMENTS]:
        where: dict[str, Any] = {
            "namespace": scope.namespace,
            "environment": environment_to_proto(each),
        }
        request = rpc.ListWantedRequest(**where, limit=_WANTED_ROWS + 1)
        rows += [(each, wanted) for wanted in saved(request).wanted]
    rows.sort(key=lambda row: (row[1].reason, -row[1].asks))
    is_cut = len(rows) > _WANTED_ROWS or len(environments) > _WANTED_ENVIRONMENTS
    return flask.render_template(
        "wanted.html", scope=scope, rows=rows[:_WANTED_ROWS], is_cut=is_cut
    )


def sources() -> str:
    scope, pager = _scope(), Pager.requested()
    found = services().controls.sources(scope.namespace, scope.env.key if scope.env else None)
    rows, pager = found[pager.offset : pager.offset + ROWS], pager._replace(total=len(found))
    return flask.render_template("sources.html", scope=scope, rows=rows, pager=pager)


def history() -> str:
    scope, after = _scope(), flask.request.args.get("after", "")
    request = rpc.ListHistoryRequest(**scope.fields, page_size=ROWS, page_token=after)
    page = services().catalog.list_history(request)
    return flask.render_template("history.html", scope=scope, page=page)


def _scope() -> Scope:
    given, envs = flask.request.args, visible_environments()
    env, name = None, checks.text("namespace", given.get("namespace") or DEFAULT_NAMESPACE)
    if "in" in given:
        env = next((e for e in envs if str(e.id) == given["in"]), None) or flask.abort(404)
        name = env.key.namespace
    if not flask.g.grant.covers(name):
        flask.abort(404)
    return Scope(name, env, {e.key.environment: e for e in envs if e.key.namespace == name})
