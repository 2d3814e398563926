"""The pages. A page outside the token's namespaces is a 404, the same as a missing one."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import flask

from convcache._core.answer import served_candidate
from convcache._core.checks import InvalidInputError
from convcache._core.environment import environment_from_proto, environment_to_proto, version_order
from convcache._core.fingerprint import fingerprint
from convcache._display import units
from convcache._display.explanation import describe_tuning, status_of
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.server import Running
from convcache_server.store import EnvironmentInfo, EnvironmentKey, Search
from convcache_server.web import filters, plot

T = TypeVar("T")

_ROWS = 50
_MAX_PAGES = 10**7
_BARS = 10


def blueprint(running: Running) -> flask.Blueprint:
    views, pages = _Views(running), flask.Blueprint("pages", __name__)
    pages.get("/")(views.overview)
    pages.get("/environments/<int:number>")(views.environment)
    pages.get("/environments/<int:number>/entries/<key>")(views.entry)
    pages.get("/diff")(views.diff)
    return pages


class _Namespace(NamedTuple):
    name: str
    rows: list[tuple[EnvironmentInfo, rpc.EnvironmentStats]]
    total: rpc.EnvironmentStats
    unknown_misses: int


@dataclass(frozen=True)
class _Pager:
    page: int
    total: int = 0

    @classmethod
    def requested(cls) -> "_Pager":
        text = flask.request.args.get("page", "1")
        if not (re.fullmatch("[0-9]{1,9}", text) and 1 <= int(text) <= _MAX_PAGES):
            flask.abort(404)
        return cls(int(text))

    @property
    def offset(self) -> int:
        return (self.page - 1) * _ROWS

    @property
    def pages(self) -> int:
        return max(-(-self.total // _ROWS), 1)

    def of(self, total: int) -> "_Pager":
        counted = _Pager(self.page, total)
        return counted if counted.page <= counted.pages else flask.abort(404)


class _Views:
    def __init__(self, running: Running) -> None:
        self._services = running.services
        self._address = running.address

    def overview(self) -> str:
        envs = {env.key: env for env in self._envs()}
        namespaces = []
        for name in filter(flask.g.grant.covers, self._services.browsing.namespaces()):
            stats = self._services.catalog.saved_stats(name)
            rows = [
                (env, row)
                for row in stats.environments
                if (env := envs.get(EnvironmentKey(name, environment_from_proto(row.environment))))
            ]
            unknown = stats.unknown_environment_misses
            total = filters.total([row for _, row in rows], unknown)
            namespaces.append(_Namespace(name, rows, total, unknown))
        return flask.render_template(
            "overview.html",
            filled=[each for each in namespaces if each.rows],
            missed=[each for each in namespaces if each.unknown_misses and not each.rows],
            total=filters.total([each.total for each in namespaces]),
            port=self._address.port,
        )

    def environment(self, number: int) -> str:
        env, pager, given = self._env(number), _Pager.requested(), flask.request.args
        errors: dict[str, str] = {}
        search = Search(
            kind=given.get("kind", ""),
            dtype=given.get("dtype", ""),
            algorithm=given.get("algorithm", ""),
            input=_field("input", units.shape, errors) or (),
            filter=_field("filter", units.shape, errors) or (),
        )
        listing = self._services.browsing.search(env.key, search, pager.offset, _ROWS)
        return flask.render_template(
            "environment.html",
            env=env,
            errors=errors,
            listing=listing,
            rows=[(key, entry, served_candidate(entry)) for key, entry in listing.entries.items()],
            bars=listing.wins.most_common(_BARS),
            blocks=self._blocks(env),
            pager=pager.of(listing.total),
        )

    def entry(self, number: int, key: str) -> str:
        env, errors = self._env(number), dict[str, str]()
        if not re.fullmatch("[0-9a-fA-F]{4,32}", key):
            flask.abort(404)
        where = rpc.EntryFilter(fingerprint_prefix=key)
        request = rpc.ListEntriesRequest(**_request_fields(env), filter=where, page_size=1)
        found = self._services.catalog.list_entries(request)
        if not found.entries or found.next_page_token:
            flask.abort(404)
        [entry], limit = found.entries, _field("max_workspace", units.size, errors)
        served = served_candidate(entry, limit)
        return flask.render_template(
            "entry.html",
            env=env,
            errors=errors,
            entry=entry,
            key=fingerprint(entry.problem),
            limit=limit,
            why_none=filters.why_nothing_is_served(entry),
            served=served,
            tuning=describe_tuning(entry),
            candidates=[(each, status_of(each, served, limit)) for each in entry.candidates],
            plot=plot.time_against_workspace(entry, served),
        )

    def diff(self) -> str:
        """Compares two environments, by id, or two namespaces. With fewer, shows only the form."""
        envs, given = self._envs(), flask.request.args
        request = rpc.DiffRequest(only_changed_winners=given.get("winners") == "on")
        names = list(dict.fromkeys(env.key.namespace for env in sorted(envs, key=_age)))
        facts: dict[str, Any] = {"envs": envs, "namespaces": names, "asked": request}
        if "before_namespace" in given:
            sides = given["before_namespace"], given.get("after_namespace")
            if not {*sides} <= {*names, None}:
                flask.abort(404)
            request.before.namespace = sides[0]
            request.after.namespace = sides[1] or names[-1]
            is_complete = "after_namespace" in given
        else:
            by_number = {str(env.id): env for env in envs}
            before, after, member = (
                (by_number.get(given[side]) or flask.abort(404)) if side in given else None
                for side in ("before", "after", "with")
            )
            pair = (before, after) if before and after else _likely_pair(envs, member)
            if pair:
                facts |= {"pair": pair, "blocks": list(map(self._blocks, pair))}
                request.MergeFrom(rpc.DiffRequest(before=_side(pair[0]), after=_side(pair[1])))
            is_complete = bool(before and after)
        if is_complete:
            facts |= self._compare(envs, request)
        return flask.render_template("diff.html", **facts)

    def _compare(self, envs: list[EnvironmentInfo], request: rpc.DiffRequest) -> dict[str, Any]:
        pager, by_key = _Pager.requested(), {env.key: env for env in envs}
        start, sides = pager.offset, (request.before, request.after)
        counts, rows = self._services.comparisons.compare(request, start, start + _ROWS)

        def env_of(side: rpc.DiffRequest.Side, row: rpc.Difference) -> EnvironmentInfo | None:
            environment = side.environment if side.HasField("environment") else row.environment
            return by_key.get(EnvironmentKey(side.namespace, environment_from_proto(environment)))

        linked = [(r, fingerprint(r.problem), *(env_of(s, r) for s in sides)) for r in rows]
        return {"counts": counts, "rows": linked, "pager": pager.of(counts.total)}

    def _blocks(self, env: EnvironmentInfo) -> list[pb.Selector]:
        request = rpc.ListBlocksRequest(**_request_fields(env))
        return self._services.catalog.list_blocks(request).blocks.selectors[:]

    def _envs(self) -> list[EnvironmentInfo]:
        envs = self._services.browsing.environment_infos()
        return [env for env in envs if flask.g.grant.covers(env.key.namespace)]

    def _env(self, number: int) -> EnvironmentInfo:
        return next((p for p in self._envs() if p.id == number), None) or flask.abort(404)


def _request_fields(env: EnvironmentInfo) -> dict[str, Any]:
    namespace, environment = env.key
    return {"namespace": namespace, "environment": environment_to_proto(environment)}


def _side(env: EnvironmentInfo) -> rpc.DiffRequest.Side:
    return rpc.DiffRequest.Side(**_request_fields(env))


def _likely_pair(
    envs: list[EnvironmentInfo], member: EnvironmentInfo | None
) -> tuple[EnvironmentInfo, EnvironmentInfo] | None:
    """Picks two environments to compare, the older first. Prefers consecutive versions."""

    def likeness(pair: tuple[EnvironmentInfo, EnvironmentInfo]) -> tuple[bool, ...]:
        (one_name, one), (other_name, other) = (env.key for env in pair)
        same_library = (one.device, one.library) == (other.device, other.library)
        return same_library, one.tags == other.tags, one_name == other_name, one == other

    in_order = sorted(envs, key=_age)
    if member:
        older, newer = in_order[: in_order.index(member)], in_order[in_order.index(member) + 1 :]
        pairs = [(each, member) for each in reversed(older)] + [(member, each) for each in newer]
    else:
        in_order.sort(key=lambda p: (p.key.environment.device, p.key.environment.library))
        pairs = list(itertools.pairwise(in_order))[::-1]
    return max(pairs, key=likeness, default=None)


def _age(env: EnvironmentInfo) -> tuple[bool, list[str | int]]:
    """Returns a sort key that puts older environments first. Frozen ones count as older."""
    return not env.frozen, version_order(env.key.environment.version)


def _field(name: str, parse: Callable[[str], T], errors: dict[str, str]) -> T | None:
    """Parses a form field. If it is invalid, adds the message to `errors` and returns None."""
    text = flask.request.args.get(name, "").strip()
    try:
        return parse(text) if text else None
    except InvalidInputError as error:
        errors[name] = str(error)
        return None
