"""The pages of the wanted list, the sources and the history: of a namespace or an environment."""

from typing import Any, NamedTuple

import flask

from convcache._core import checks
from convcache._core.environment import (
    DEFAULT_NAMESPACE,
    Environment,
    environment_from_proto,
    environment_to_proto,
)
from convcache.v1 import service_pb2 as rpc
from convcache_server.service import Services
from convcache_server.store import EnvironmentInfo
from convcache_server.web.request import ROWS, Pager, request_fields, visible_environments

_WANTED_ROWS, _WANTED_ENVIRONMENTS = 200, 100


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


class TrustPages:
    def __init__(self, services: Services) -> None:
        self._services = services

    def wanted(self) -> str:
        scope, saved = self._scope(), self._services.wanted.saved
        if scope.env:
            environments = [scope.env.key.environment]
        else:
            missed = saved(rpc.ListWantedRequest(namespace=scope.namespace)).environments
            environments = list(dict.fromkeys([*map(environment_from_proto, missed), *scope.known]))
        rows = []
        for each in environments[:_WANTED_ENVIRONMENTS]:
            request = rpc.ListWantedRequest(
                namespace=scope.namespace,
                environment=environment_to_proto(each),
                limit=_WANTED_ROWS + 1,
            )
            rows += [(each, wanted) for wanted in saved(request).wanted]
        rows.sort(key=lambda row: (row[1].reason, -row[1].asks))
        is_cut = len(rows) > _WANTED_ROWS or len(environments) > _WANTED_ENVIRONMENTS
        return flask.render_template(
            "wanted.html", scope=scope, rows=rows[:_WANTED_ROWS], is_cut=is_cut
        )

    def sources(self) -> str:
        scope, pager = self._scope(), Pager.requested()
        found = self._services.sources.summarize(
            scope.namespace, scope.env.key if scope.env else None
        )
        return flask.render_template(
            "sources.html",
            scope=scope,
            rows=found[pager.offset : pager.offset + ROWS],
            pager=pager._replace(total=len(found)),
        )

    def history(self) -> str:
        scope, after = self._scope(), flask.request.args.get("after", "")
        request = rpc.ListHistoryRequest(**scope.fields, page_size=ROWS, page_token=after)
        page = self._services.catalog.list_history(request)
        return flask.render_template("history.html", scope=scope, page=page)

    def _scope(self) -> Scope:
        given, envs = flask.request.args, visible_environments(self._services)
        env, name = None, checks.text("namespace", given.get("namespace") or DEFAULT_NAMESPACE)
        if "in" in given:
            env = next((e for e in envs if str(e.id) == given["in"]), None) or flask.abort(404)
            name = env.key.namespace
        if not flask.g.grant.covers(name):
            flask.abort(404)
        return Scope(name, env, {e.key.environment: e for e in envs if e.key.namespace == name})
