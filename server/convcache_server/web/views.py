"""The pages. One that the caller's token does not cover is not found, like one that never was."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import flask

from convcache._core import units
from convcache._core.answer import served_candidate
from convcache._core.checks import InvalidInputError
from convcache._core.environment import environment_from_proto, environment_to_proto
from convcache._core.explanation import describe_tuning, status_of
from convcache._core.fingerprint import fingerprint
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
        by_namespace: dict[str, dict[Any, Place]] = {}
        for place in self._places():
            by_namespace.setdefault(place.scope.namespace, {})[place.scope.environment] = place
        namespaces = []
        for name, places in by_namespace.items():
            stats = self._services.catalog.saved_stats(name)
            rows = [
                (places[environment], row)
                for row in stats.environments
                if (environment := environment_from_proto(row.environment)) in places
            ]
            total = words.total([row for _, row in rows], stats.unknown_environment_misses)
            namespaces.append((name, rows, total, stats.unknown_environment_misses))
        return flask.render_template(
            "overview.html",
            namespaces=namespaces,
            total=words.total([total for _, _, total, _ in namespaces]),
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
        blocks = self._services.catalog.list_blocks(rpc.ListBlocksRequest(**_scope(place)))
        return flask.render_template(
            "environment.html",
            place=place,
            errors=errors,
            listing=listing,
            rows=[(key, entry, served_candidate(entry)) for key, entry in listing.entries.items()],
            bars=listing.wins.most_common(_BARS),
            blocks=blocks.blocks.selectors,
            pager=pager.of(listing.wins.total()),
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
            served=served,
            tuning=describe_tuning(entry),
            candidates=[(each, status_of(each, served, limit)) for each in entry.candidates],
            plot=plot.time_against_workspace(entry, served),
        )

    def diff(self) -> str:
        places, given = self._places(), flask.request.args
        facts: dict[str, Any] = {
            "places": places,
            "namespaces": list(dict.fromkeys(place.scope.namespace for place in places)),
        }
        # A side is an environment's number, or a namespace's name.
        if "before" in given and "after" in given:
            by_number = {str(place.id): place for place in places}
            sides = [by_number.get(given[side]) or flask.abort(404) for side in ("before", "after")]
            facts |= self._compare(places, *map(_scope, sides))
            facts["sides"] = [f"{side.scope.namespace}: {side.scope.environment}" for side in sides]
        elif "before_namespace" in given and "after_namespace" in given:
            names = given["before_namespace"], given["after_namespace"]
            if not set(names) <= set(facts["namespaces"]):
                flask.abort(404)
            facts |= self._compare(places, *({"namespace": name} for name in names))
            facts["sides"] = names
        return flask.render_template("diff.html", **facts)

    def _compare(self, places: list[Place], before: Any, after: Any) -> dict[str, Any]:
        pager, only_winners = _Pager.requested(), "winners" in flask.request.args
        request = rpc.DiffRequest(
            before=before,
            after=after,
            only_changed_winners=only_winners,
            offset=pager.offset,
            page_size=_ROWS,
        )
        reply = self._services.comparisons.diff(request)
        by_scope = {place.scope: place for place in places}

        def place_of(side: rpc.DiffRequest.Side, row: rpc.Difference) -> Place | None:
            environment = side.environment if side.HasField("environment") else row.environment
            return by_scope.get(Scope(side.namespace, environment_from_proto(environment)))

        rows = [
            (
                row,
                fingerprint(row.problem),
                place_of(request.before, row),
                place_of(request.after, row),
            )
            for row in reply.differences
        ]
        return {"counts": reply, "rows": rows, "pager": pager.of(reply.total)}

    def _places(self) -> list[Place]:
        places = self._services.browsing.places()
        return [place for place in places if flask.g.grant.covers(place.scope.namespace)]

    def _place(self, number: int) -> Place:
        return next((p for p in self._places() if p.id == number), None) or flask.abort(404)


def _scope(place: Place) -> dict[str, Any]:
    namespace, environment = place.scope
    return {"namespace": namespace, "environment": environment_to_proto(environment)}


def _field(name: str, parse: Callable[[str], T], errors: dict[str, str]) -> T | None:
    """What was typed stays in the form, beside what is wrong with it."""
    text = flask.request.args.get(name, "").strip()
    try:
        return parse(text) if text else None
    except InvalidInputError as error:
        errors[name] = str(error)
        return None
