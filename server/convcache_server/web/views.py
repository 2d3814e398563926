"""The pages. A page outside the token's namespaces is a 404, the same as a missing one."""

import re
from typing import NamedTuple

import flask

from convcache._core.answer import served_candidate, without_blocks
from convcache._core.checks import InvalidInputError
from convcache._core.counts import look_ups, total
from convcache._core.environment import environment_from_proto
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
    visible_namespaces,
)
from convcache_server.web.jobs import job, jobs, latest_jobs
from convcache_server.web.scoped import history, source, sources, wanted

_BARS, _EVENTS, _LATEST_JOBS = 10, 20, 5


def blueprint(running: Running) -> flask.Blueprint:
    pages = flask.Blueprint("pages", __name__)
    pages.before_request(lambda: setattr(flask.g, "running", running))
    pages.get("/")(overview)
    pages.get("/environments/<int:number>")(environment)
    pages.get("/environments/<int:number>/entries/<key>")(entry)
    for view in (find, diff, jobs, job, wanted, sources, source, history):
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
    for name in visible_namespaces():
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
        emptied=[each for each in namespaces if not each.rows],
        controls={env.id: services().searching.controls(env.key) for env in envs.values()},
        everywhere=services().catalog.blocks_everywhere(),
        last_week=total(each.stats.last_week for each in namespaces),
        jobs=latest_jobs([each.name for each in namespaces], _LATEST_JOBS),
    )


def environment(number: int) -> str:
    env, pager, given = _env(number), Pager.requested(), flask.request.args
    errors: dict[str, str] = {}
    search = Search(
        kind=given.get("kind", ""),
        dtype=given.get("dtype", ""),
        input=field("input", units.shape, errors) or (),
        filter=field("filter", units.shape, errors) or (),
        kernel=field("kernel", units.shape, errors) or (),
        pinned=given.get("pinned") == "on",
    )
    listing = services().searching.search(
        env.key, search, given.get("algorithm", ""), pager.offset, ROWS
    )
    return flask.render_template(
        "environment.html",
        env=env,
        errors=errors,
        listing=listing,
        rows=[(env, *each) for each in listing.entries.items()],
        bars=listing.wins.most_common(_BARS),
        controls=services().searching.controls(env.key),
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
        overridden=env.frozen and without_blocks(entry, lambda each: each.blocked_everywhere),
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
        named = pasted.problems_in(text) if text else []
    except InvalidInputError as refusal:
        named, error = [], str(refusal)
    found = [(x, services().searching.find(x.key, text)) for x in envs if text and not error]
    rows = [(env, *each) for env, (entries, _) in found for each in entries.items()]
    # Most environments lack most problems, so only the misses that say something are shown.
    misses = [
        (env, problem, nearest)
        for env, (entries, its_misses) in found
        for problem, nearest in its_misses.items()
        if entries or nearest
    ]
    facts = {"named": named, "rows": rows[: pasted.MAX_FITS], "misses": misses[:ROWS]}
    is_cut, within = len(rows) >= pasted.MAX_FITS, envs[0] if number else None
    return flask.render_template("find.html", within=within, error=error, is_cut=is_cut, **facts)


def _env(number: int) -> EnvironmentInfo:
    found = next((env for env in visible_environments() if env.id == number), None)
    return found or flask.abort(404)
