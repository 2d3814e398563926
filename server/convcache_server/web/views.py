"""The pages. One that the caller's token does not cover is not found, like one that never was."""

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
from convcache_server.store import Place, Scope, Search
from convcache_server.web import plot, words

T = TypeVar("T")

_ROWS = 50
_MOST_PAGES = 10**7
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
    rows: list[tuple[Place, rpc.EnvironmentStats]]
    total: rpc.EnvironmentStats
    unknown_misses: int


@dataclass(frozen=True)
class _Pager:
    page: int
    total: int = 0

    @classmethod
    def requested(cls) -> "_Pager":
        text = flask.request.args.get("page", "1")
        if not (re.fullmatch("[0-9]{1,9}", text) and 1 <= int(text) <= _MOST_PAGES):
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
        places = {place.scope: place for place in self._places()}
        namespaces = []
        for name in filter(flask.g.grant.covers, self._services.browsing.namespaces()):
            stats = self._services.catalog.saved_stats(name)
            rows = [
                (place, row)
                for row in stats.environments
                if (place := places.get(Scope(name, environment_from_proto(row.environment))))
            ]
            unknown = stats.unknown_environment_misses
            total = words.total([row for _, row in rows], unknown)
            namespaces.append(_Namespace(name, rows, total, unknown))
        return flask.render_template(
            "overview.html",
            filled=[each for each in namespaces if each.rows],
            missed=[each for each in namespaces if each.unknown_misses and not each.rows],
            total=words.total([each.total for each in namespaces]),
            port=self._address.port,
        )

    def environment(self, number: int) -> str:
        place, pager, given = self._place(number), _Pager.requested(), flask.request.args
        errors: dict[str, str] = {}
        search = Search(
            kind=given.get("kind", ""),
            dtype=given.get("dtype", ""),
            algorithm=given.get("algorithm", ""),
            input=_field("input", units.shape, errors) or (),
            filter=_field("filter", units.shape, errors) or (),
        )
        listing = self._services.browsing.search(place.scope, search, pager.offset, _ROWS)
        return flask.render_template(
            "environment.html",
            place=place,
            errors=errors,
            listing=listing,
            rows=[(key, entry, served_candidate(entry)) for key, entry in listing.entries.items()],
            bars=listing.wins.most_common(_BARS),
            blocks=self._blocks(place),
            pager=pager.of(listing.total),
        )

    def entry(self, number: int, key: str) -> str:
        place, errors = self._place(number), dict[str, str]()
        if not re.fullmatch("[0-9a-fA-F]{4,32}", key):
            flask.abort(404)
        where = rpc.EntryFilter(fingerprint_prefix=key)
        request = rpc.ListEntriesRequest(**_scope(place), filter=where, page_size=1)
        found = self._services.catalog.list_entries(request)
        if not found.entries or found.next_page_token:
            flask.abort(404)
        [entry], limit = found.entries, _field("max_workspace", units.size, errors)
        served = served_candidate(entry, limit)
        return flask.render_template(
            "entry.html",
            place=place,
            errors=errors,
            entry=entry,
            key=fingerprint(entry.problem),
            limit=limit,
            why_none=words.why_nothing_is_served(entry),
            served=served,
            tuning=describe_tuning(entry),
            candidates=[(each, status_of(each, served, limit)) for each in entry.candidates],
            plot=plot.time_against_workspace(entry, served),
        )

    def diff(self) -> str:
        """A side is an environment's number, or a namespace's name. Without both, it only asks."""
        places, given = self._places(), flask.request.args
        request = rpc.DiffRequest(only_changed_winners=given.get("winners") == "on")
        names = list(dict.fromkeys(place.scope.namespace for place in sorted(places, key=_age)))
        facts: dict[str, Any] = {"places": places, "namespaces": names, "asked": request}
        if "before_namespace" in given:
            sides = given["before_namespace"], given.get("after_namespace")
            if not {*sides} <= {*names, None}:
                flask.abort(404)
            request.before.namespace = sides[0]
            request.after.namespace = sides[1] or names[-1]
            is_complete = "after_namespace" in given
        else:
            by_number = {str(place.id): place for place in places}
            before, after, member = (
                (by_number.get(given[side]) or flask.abort(404)) if side in given else None
                for side in ("before", "after", "with")
            )
            pair = (before, after) if before and after else _likely_pair(places, member)
            if pair:
                facts |= {"pair": pair, "blocks": list(map(self._blocks, pair))}
                request.MergeFrom(rpc.DiffRequest(before=_side(pair[0]), after=_side(pair[1])))
            is_complete = bool(before and after)
        if is_complete:
            facts |= self._compare(places, request)
        return flask.render_template("diff.html", **facts)

    def _compare(self, places: list[Place], request: rpc.DiffRequest) -> dict[str, Any]:
        pager, by_scope = _Pager.requested(), {place.scope: place for place in places}
        start, sides = pager.offset, (request.before, request.after)
        counts, rows = self._services.comparisons.compare(request, start, start + _ROWS)

        def place_of(side: rpc.DiffRequest.Side, row: rpc.Difference) -> Place | None:
            environment = side.environment if side.HasField("environment") else row.environment
            return by_scope.get(Scope(side.namespace, environment_from_proto(environment)))

        linked = [(r, fingerprint(r.problem), *(place_of(s, r) for s in sides)) for r in rows]
        return {"counts": counts, "rows": linked, "pager": pager.of(counts.total)}

    def _blocks(self, place: Place) -> list[pb.Selector]:
        request = rpc.ListBlocksRequest(**_scope(place))
        return self._services.catalog.list_blocks(request).blocks.selectors[:]

    def _places(self) -> list[Place]:
        places = self._services.browsing.places()
        return [place for place in places if flask.g.grant.covers(place.scope.namespace)]

    def _place(self, number: int) -> Place:
        return next((p for p in self._places() if p.id == number), None) or flask.abort(404)


def _scope(place: Place) -> dict[str, Any]:
    namespace, environment = place.scope
    return {"namespace": namespace, "environment": environment_to_proto(environment)}


def _side(place: Place) -> rpc.DiffRequest.Side:
    return rpc.DiffRequest.Side(**_scope(place))


def _likely_pair(places: list[Place], member: Place | None) -> tuple[Place, Place] | None:
    """The older first. Best of all, a version of a library and the one before it."""

    def likeness(pair: tuple[Place, Place]) -> tuple[bool, ...]:
        (one_name, one), (other_name, other) = (place.scope for place in pair)
        is_kin = (one.device, one.library) == (other.device, other.library)
        return is_kin, one.tags == other.tags, one_name == other_name, one == other

    in_order = sorted(places, key=_age)
    if member:
        older, newer = in_order[: in_order.index(member)], in_order[in_order.index(member) + 1 :]
        pairs = [(each, member) for each in reversed(older)] + [(member, each) for each in newer]
    else:
        in_order.sort(key=lambda p: (p.scope.environment.device, p.scope.environment.library))
        pairs = list(itertools.pairwise(in_order))[::-1]
    return max(pairs, key=likeness, default=None)


def _age(place: Place) -> tuple[bool, list[str | int]]:
    """Oldest first, as far as can be told: a frozen namespace is a copy of the past."""
    return not place.frozen, version_order(place.scope.environment.version)


def _field(name: str, parse: Callable[[str], T], errors: dict[str, str]) -> T | None:
    """What was typed stays in the form, beside what is wrong with it."""
    text = flask.request.args.get(name, "").strip()
    try:
        return parse(text) if text else None
    except InvalidInputError as error:
        errors[name] = str(error)
        return None
