"""The RPCs that list and count, and the searches of the web pages."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from convcache._core import checks, limits
from convcache._core.checks import InvalidInputError
from convcache._core.environment import (
    environment_from_proto,
    environment_order,
    environment_to_proto,
)
from convcache._core.summary import OPAQUE, filter_for
from convcache._formats import pasted
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache.v1.cache_pb2 import Counts
from convcache_server.service import events
from convcache_server.service.following import cursor_at
from convcache_server.service.requests import env_key_of, namespace_of, page_size_of
from convcache_server.service.usage import UsageCounter
from convcache_server.store import EnvironmentInfo, EnvironmentKey, Search, Store

T = TypeVar("T")

_MAX_ID_MATCHES = 10


class Listing(NamedTuple):
    entries: dict[bytes, pb.Entry]
    """One page of the matching entries."""
    total: int
    wins: Counter[str]
    """How many of the matching entries each algorithm serves."""
    choices: dict[str, list[str]]
    """The kinds, types and algorithms to offer in the search form."""


class Catalog:
    def __init__(self, store: Store, usage: UsageCounter) -> None:
        self._store, self._usage = store, usage

    def list_entries(self, request: rpc.ListEntriesRequest) -> rpc.ListEntriesResponse:
        with checks.within("filter"):
            _check_filter(request.filter)
        more = request.more_environments
        checks.at_most("more_environments", len(more), limits.MORE_ENVIRONMENTS)
        env_key, size = env_key_of(request), page_size_of(request)
        others = [*map(environment_from_proto, more)]
        if request.filter.job:
            self._usage.reports.save()

        with self._store.reading(env_key) as contents:
            page = contents.entries.page(request.filter, _position(request.page_token), size)
        pages = {env_key: page}
        response = rpc.ListEntriesResponse(
            entries=page.entries.values(), next_page_token=(page.continues_after or b"").hex()
        )
        count, total = len(page.entries), response.ByteSize()
        for other in [] if page.continues_after else others:
            other_key = env_key._replace(environment=other)
            with self._store.reading(other_key) as contents:
                page = contents.entries.page(request.filter, b"", max(size - count, 1))
            listing = rpc.ListEntriesResponse.Listing(entries=page.entries.values())
            count, total = count + len(page.entries), total + listing.ByteSize()
            if page.continues_after or count > size or total > limits.BATCH_BYTES:
                break
            response.more.append(listing)
            pages[other_key] = page

        if request.mark_used:
            for key, page in pages.items():
                self._usage.add(key, Counts(), page.entries)
        return response

    def list_environments(
        self, request: rpc.ListEnvironmentsRequest
    ) -> rpc.ListEnvironmentsResponse:
        namespace = namespace_of(request)
        with self._store.read() as tables:
            listing = tables.environments.listing(namespace, _position(request.page_token))
            items = ((key, (environment_to_proto(e), has, at)) for key, e, has, at in listing)
            page, token = _page(request.page_size, items, lambda item: item[0].ByteSize())
            blocked = () if request.page_token else tables.namespaces.blocked_sources(namespace)
        page.sort(key=lambda item: _order(item[0]))
        return rpc.ListEnvironmentsResponse(
            environments=[environment for environment, _, _ in page],
            has_blocks=[has_blocks for _, has_blocks, _ in page],
            cursors=[cursor_at(revision) for _, _, revision in page],
            next_page_token=token,
            blocked_sources=sorted(blocked),
        )

    def get_stats(self, request: rpc.GetStatsRequest) -> rpc.GetStatsResponse:
        self._usage.save()
        return self.saved_stats(request)

    def saved_stats(self, request: rpc.GetStatsRequest) -> rpc.GetStatsResponse:
        """Returns statistics without the latest unsaved counts, and so never waits for a writer."""
        namespace = namespace_of(request)
        with self._store.read() as tables:
            rows = tables.environments.stats(namespace, _position(request.page_token))
            page, token = _page(request.page_size, rows, rpc.EnvironmentStats.ByteSize)
            elsewhere = tables.namespaces.counted_elsewhere(namespace)
            last_week = tables.namespaces.counted_last_week(namespace)
        return rpc.GetStatsResponse(
            environments=sorted(page, key=lambda row: _order(row.environment)),
            unknown_environment_misses=elsewhere.misses,
            elsewhere=elsewhere,
            last_week=last_week,
            next_page_token=token,
        )

    def list_blocks(self, request: rpc.ListBlocksRequest) -> rpc.ListBlocksResponse:
        numbered, after = enumerate(self.blocks(env_key_of(request))), _position(request.page_token)
        items = ((key, block) for n, block in numbered if (key := n.to_bytes(16, "big")) > after)
        page, token = _page(request.page_size, items, pb.Selector.ByteSize)
        return rpc.ListBlocksResponse(blocks=pb.Blocks(selectors=page), next_page_token=token)

    def list_namespaces(self, request: rpc.ListNamespacesRequest) -> rpc.ListNamespacesResponse:
        after, grant = _position(request.page_token), events.caller.get().grant
        with self._store.read() as tables:
            covered = (info for info in tables.namespaces.infos() if grant.covers(info.name))
            # Pages go by a hash of the name, since a page token has 16 bytes.
            keyed = {hashlib.sha256(info.name.encode()).digest()[:16]: info for info in covered}
            items = ((key, keyed[key]) for key in sorted(keyed) if key > after)
            page, token = _page(request.page_size, items, rpc.NamespaceInfo.ByteSize)
            for info in [] if request.without_counts else page:
                info.entries = tables.namespaces.count_entries(info.name)
        page.sort(key=lambda info: info.name)
        return rpc.ListNamespacesResponse(namespaces=page, next_page_token=token)

    def list_history(self, request: rpc.ListHistoryRequest) -> rpc.ListHistoryResponse:
        _check_prefix(request.fingerprint_prefix)
        env_key = env_key_of(request) if request.HasField("environment") else None
        before = min(int.from_bytes(_position(request.page_token), "big"), checks.INT64_MAX) or None
        namespace, size = namespace_of(request), page_size_of(request)
        with self._store.read() as tables:
            history = tables.history(namespace)
            found = list(history.newest(env_key, request.fingerprint_prefix, before, size + 1))
        for _, event in found:
            events.hide_other_namespaces(event, namespace)
        items = ((number.to_bytes(16, "big"), event) for number, event in found)
        page, token = _page(size, items, rpc.Event.ByteSize)
        return rpc.ListHistoryResponse(events=page, next_page_token=token)

    def environment_infos(self) -> list[EnvironmentInfo]:
        with self._store.read() as tables:
            return tables.environments.infos()

    def namespaces(self) -> list[str]:
        """Returns all namespace names, including empty ones that have had look-ups."""
        with self._store.read() as tables:
            return tables.namespaces.names()

    def blocks(self, env_key: EnvironmentKey, *, inherited: bool = False) -> list[pb.Selector]:
        """Returns an environment's own blocks and, with `inherited`, its ordinary twin's too."""
        with self._store.reading(env_key) as contents:
            return contents.obeyed_blocks if inherited else contents.blocks

    def overlap(self, one: EnvironmentInfo, other: EnvironmentInfo) -> bool:
        """Returns whether two environments share a noticeable part of either's problems."""
        for first, second in ((one, other), (other, one)):
            with self._store.reading(first.key) as contents:
                if contents.aggregates.overlaps(second.id):
                    return True
        return False

    def find(self, env_key: EnvironmentKey, text: str) -> dict[bytes, pb.Entry]:
        """Returns the entries that a text names, read as `convcache lookup` reads it."""
        with self._store.reading(env_key) as contents:
            entries = contents.entries
            if pasted.is_id(text):
                where = rpc.EntryFilter(fingerprint_prefix=text)
                return entries.page(where, b"", _MAX_ID_MATCHES).entries

            def with_shapes(problem: pb.Problem) -> list[pb.Problem]:
                found, after = list[pb.Problem](), b""
                while page := entries.page(filter_for(problem), after, limits.PAGE_ITEMS).entries:
                    found += (entry.problem for entry in page.values())
                    after = max(page)
                return found

            try:
                problems = pasted.resolve(
                    text, env_key.environment, lambda p: entries.load([p.fingerprint]), with_shapes
                )
            except InvalidInputError:  # The text cannot name a problem in this kind of environment.
                return {}
            return entries.load(problem.fingerprint for problem in problems)

    def search(self, env_key: EnvironmentKey, search: Search, offset: int, count: int) -> Listing:
        wanted = {"kind": search.kind, "dtype": search.dtype, "algorithm": search.algorithm}
        for field, text in wanted.items():
            checks.text(field, text, limits.VARIANT_BYTES)
        with self._store.reading(env_key) as contents:
            groups = contents.aggregates.groups(search)
            total, wins = 0, Counter[str]()
            for group in groups:
                if all(text in ("", getattr(group, field)) for field, text in wanted.items()):
                    total += group.entries
                    # MIOpen's perf-db holds solvers' parameters, which say nothing of what wins.
                    is_aside = group.kind == OPAQUE and search.kind != OPAQUE
                    wins[group.algorithm] += group.timed if is_aside else group.entries
            page = {}
            if offset < total:
                keys = contents.aggregates.slowest(search, offset, offset + count, total)
                found = contents.entries.load(keys)
                page = {key: found[key] for key in keys if key in found}
        choices = {
            field: sorted(filter(None, {text, *(getattr(group, field) for group in groups)}))
            for field, text in wanted.items()
        }
        return Listing(page, total, +wins, choices)


def _position(token: str) -> bytes:
    """Returns the key of the last item on the previous page, or nothing for the first page."""
    if not re.fullmatch("([0-9a-f]{32})?", token):
        raise InvalidInputError("page_token did not come from a previous page")
    return bytes.fromhex(token)


def _page(
    size: int, items: Iterable[tuple[bytes, T]], size_of: Callable[[T], int]
) -> tuple[list[T], str]:
    """Returns a page of (key, item) pairs' items, and the next page's token.

    A request with no `page_size` gets them all, since its sender may know nothing of pages.
    """
    page: list[T] = []
    last, total, limit = b"", 0, min(size, limits.PAGE_ITEMS)
    for key, item in items:
        total += size_of(item)
        if limit and page and (len(page) == limit or total > limits.BATCH_BYTES):
            return page, last.hex()
        page.append(item)
        last = key
    return page, ""


def _order(environment: pb.Environment) -> tuple[str, ...]:
    return environment_order(environment_from_proto(environment))


def _check_filter(where: rpc.EntryFilter) -> None:
    for field in ("kind", "dtype", "input_shape", "source", "job"):
        checks.text(field, getattr(where, field))
    checks.at_most("fingerprints", len(where.fingerprints), limits.FILTER_SHAPES)
    checks.at_most("filter_shapes", len(where.filter_shapes), limits.FILTER_SHAPES)
    for shape in where.filter_shapes:
        checks.text("filter_shapes", shape)
    checks.text("algorithm", where.algorithm, limits.VARIANT_BYTES)
    _check_prefix(where.fingerprint_prefix)


def _check_prefix(prefix: str) -> None:
    if not re.fullmatch("[0-9a-fA-F]{0,32}", prefix):
        raise InvalidInputError("fingerprint_prefix must be up to 32 hexadecimal digits")
