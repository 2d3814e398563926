"""The pages about one namespace or environment: what is wanted, the sources, and the history."""

import difflib
from collections import defaultdict
from itertools import islice
from typing import Any, NamedTuple

import flask

from convcache._core import checks
from convcache._core.environment import (
    DEFAULT_NAMESPACE,
    Environment,
    environment_from_proto,
    environment_to_proto,
)
from convcache._core.fingerprint import fingerprint
from convcache._core.summary import describe_problem
from convcache.v1 import service_pb2 as rpc
from convcache_server.store import EnvironmentInfo
from convcache_server.web.guard import (
    ROWS,
    Pager,
    request_fields,
    services,
    visible_environments,
    visible_namespaces,
)

_WANTED_ENVIRONMENTS, _WANTED_READ = 100, 2000


class Scope(NamedTuple):
    namespace: str
    env: EnvironmentInfo | None
    known: dict[Environment, EnvironmentInfo]
    """The namespace's environments, which have pages to link to."""
    namespaces: list[str]
    """Those that the reader may choose among."""

    def page_of(self, environment: Any) -> EnvironmentInfo | None:
        return self.known.get(environment_from_proto(environment)) if environment.device else None

    @property
    def frozen(self) -> bool:
        # Only a namespace that has an environment can be frozen.
        return any(env.frozen for env in self.known.values())

    @property
    def fields(self) -> dict[str, Any]:
        return request_fields(self.env) if self.env else {"namespace": self.namespace}

    @property
    def parameters(self) -> dict[str, Any]:
        return {"in": self.env.id} if self.env else {"namespace": self.namespace}


def wanted() -> str:
    scope, saved, pager = _scope(), services().wanted.saved, Pager.requested()
    if scope.env:
        environments = [scope.env.key.environment]
    else:
        missed = saved(rpc.ListWantedRequest(namespace=scope.namespace)).environments
        environments = list(dict.fromkeys([*map(environment_from_proto, missed), *scope.known]))
    rows, is_cut = [], len(environments) > _WANTED_ENVIRONMENTS
    limit = max(_WANTED_READ // max(len(environments), 1), 4 * ROWS)
    for each in environments[:_WANTED_ENVIRONMENTS]:
        request = rpc.ListWantedRequest(namespace=scope.namespace, limit=limit)
        request.environment.CopyFrom(environment_to_proto(each))
        is_cut |= len(listed := saved(request).wanted) == limit
        rows += [(each, x) for x in listed if _is_asked(f"{describe_problem(x.problem)} {each}")]
    rows.sort(key=lambda row: (row[1].reason, -row[1].asks))
    facts = {"rows": rows[pager.offset :][:ROWS], "pager": pager._replace(total=len(rows))}
    return flask.render_template("wanted.html", scope=scope, is_cut=is_cut, **facts)


def sources() -> str:
    scope, pager = _scope(), Pager.requested()
    everyone = services().controls.sources(scope.namespace, scope.env.key if scope.env else None)
    found = [each for each in everyone if _is_asked(each.name)]
    rows, pager = found[pager.offset : pager.offset + ROWS], pager._replace(total=len(found))
    return flask.render_template("sources.html", scope=scope, rows=rows, pager=pager)


def source() -> str:
    """Lists the entries that one source has a sample of, or the answers that rest on it alone."""
    scope, given, pager = _scope(), flask.request.args, Pager.requested()
    name = checks.text("name", given.get("name", "")) or flask.abort(404)
    where = rpc.EntryFilter(source=name, sole_answers=given.get("sole") == "on")
    found = (
        (env, fingerprint(entry.problem), entry)
        for env in ([scope.env] if scope.env else scope.known.values())
        for entry in services().searching.matching(env.key, where)
    )
    rows = list(islice(found, pager.offset, pager.offset + ROWS + 1))
    facts = {"rows": rows[:ROWS], "page": pager.page, "has_more": len(rows) > ROWS}
    return flask.render_template("source.html", scope=scope, where=where, **facts)


def history() -> str:
    scope, given = _scope(), flask.request.args
    request = rpc.ListHistoryRequest(
        **scope.fields,
        page_size=ROWS,
        page_token=given.get("after", ""),
        only_controls=given.get("show") == "controls",
        contains=checks.text("has", given.get("has", "").strip()),
    )
    page = services().catalog.list_history(request, hides_sweeps=given.get("show") != "all")
    named = defaultdict(list)
    for event in page.events:
        if event.fingerprint and (env := scope.page_of(event.environment)):
            named[env].append(event.fingerprint)
    load = services().searching.load
    existing = {(env.id, key) for env, keys in named.items() for key in load(env.key, keys)}
    return flask.render_template("history.html", scope=scope, page=page, existing=existing)


def _is_asked(text: str) -> bool:
    """Returns whether a row's text has every word that the page's filter was given."""
    return all(word in text.lower() for word in flask.request.args.get("has", "").lower().split())


def _scope() -> Scope:
    given, envs, names = flask.request.args, visible_environments(), visible_namespaces()
    usual = DEFAULT_NAMESPACE if DEFAULT_NAMESPACE in names or not names else names[0]
    env, name = None, checks.text("namespace", given.get("namespace") or usual)
    if "in" in given:
        env = next((e for e in envs if str(e.id) == given["in"]), None) or flask.abort(404)
        name = env.key.namespace
    if name not in (*names, usual, *flask.g.grant.namespaces):
        near = "".join(
            f" Did you mean `{each}`?" for each in difflib.get_close_matches(name, names, 1)
        )
        flask.abort(404, f"There is no such namespace.{near}")
    if not flask.g.grant.covers(name):  # No namespace of this token exists yet.
        name = flask.g.grant.namespaces[0].replace("*", DEFAULT_NAMESPACE)
    return Scope(name, env, {e.key.environment: e for e in envs if e.key.namespace == name}, names)
