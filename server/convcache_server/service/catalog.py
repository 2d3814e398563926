"""The RPCs that list and count."""

import hashlib
import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from convcache._core import checks, limits
from convcache._core.checks import InvalidInputError
from convcache._core.environment import (
    environment_from_proto,
    environment_order,
    environment_to_proto,
)
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache.v1.cache_pb2 import Counts
from convcache_server.service import events
from convcache_server.service.following import cursor_at
from convcache_server.service.requests import env_key_of, namespace_of, page_size_of
from convcache_server.service.usage import UsageCounter
from convcache_server.store import EnvironmentInfo, EnvironmentKey, Store

T = TypeVar("T")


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
            everywhere = () if request.page_token else tables.everywhere.all()
        page.sort(key=lambda item: _order(item[0]))
        return rpc.ListEnvironmentsResponse(
            environments=[environment for environment, _, _ in page],
            has_blocks=[has_blocks for _, has_blocks, _ in page],
            cursors=[cursor_at(revision) for _, _, revision in page],
            next_page_token=token,
            blocked_sources=sorted(blocked),
            blocked_everywhere=everywhere,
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
        numbered = enumerate(self.blocks(env_key_of(request), inherited=request.inherited))
        after = _position(request.page_token)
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

    def list_history(
        self, request: rpc.ListHistoryRequest, *, hides_sweeps: bool = False
    ) -> rpc.ListHistoryResponse:
        """Lists events. With `hides_sweeps`, a control stands for the changes that it caused."""
        _check_prefix(request.fingerprint_prefix)
        env_key = env_key_of(request) if request.HasField("environment") else None
        before = min(int.from_bytes(_position(request.page_token), "big"), checks.INT64_MAX) or None
        namespace, text = namespace_of(request), checks.text("contains", request.contains).lower()

        def is_listed(event: rpc.Event) -> bool:
            events.hide_other_namespaces(event, namespace)
            if (hides_sweeps or request.only_controls) and events.is_from_a_sweep(event):
                return False
            fields = (
                event.action,
                event.argument,
                event.reason,
                event.token,
                event.source,
                event.problem,
            )
            is_wanted = not request.only_controls or event.action not in events.RECORDINGS
            return is_wanted and text in " ".join(fields).lower()

        with self._store.read() as tables:
            found = tables.history(namespace).newest(env_key, request.fingerprint_prefix, before)
            items = ((n.to_bytes(16, "big"), event) for n, event in found if is_listed(event))
            if request.fingerprint_prefix and not request.only_controls:
                items = _without_repeats(items)
            page, token = _page(page_size_of(request), items, rpc.Event.ByteSize)
        return rpc.ListHistoryResponse(events=page, next_page_token=token)

    def environment_infos(self) -> list[EnvironmentInfo]:
        with self._store.read() as tables:
            return tables.environments.infos()

    def namespaces(self) -> list[str]:
        """Returns all namespace names, including empty ones that have had look-ups or events."""
        with self._store.read() as tables:
            return sorted({*tables.namespaces.names(), *tables.namespaces_with_history()})

    def blocked_sources(self, namespace: str) -> frozenset[str]:
        with self._store.read() as tables:
            return tables.namespaces.blocked_sources(namespace)

    def blocks_everywhere(self) -> list[pb.Selector]:
        with self._store.read() as tables:
            return tables.everywhere.all()

    def origin_of(self, frozen: str) -> str:
        """Returns the namespace that a frozen one was copied from, while its history tells."""
        request = rpc.ListHistoryRequest(
            namespace=frozen, contains=f"as {frozen}"[:200], page_size=1
        )
        found = self.list_history(request).events
        return found[0].argument.removesuffix(f" as {frozen}") if found else ""

    def blocks(self, env_key: EnvironmentKey, *, inherited: bool = False) -> list[pb.Selector]:
        """Returns an environment's own blocks or, with `inherited`, all that it obeys."""
        with self._store.reading(env_key) as contents:
            return contents.obeyed_blocks if inherited else contents.blocks

    def overlap(self, one: EnvironmentInfo, other: EnvironmentInfo) -> bool:
        """Returns whether two environments share a noticeable part of either's problems."""
        for first, second in ((one, other), (other, one)):
            with self._store.reading(first.key) as contents:
                if contents.aggregates.overlaps(second.id):
                    return True
        return False


def _without_repeats(
    items: Iterable[tuple[bytes, rpc.Event]],
) -> Generator[tuple[bytes, rpc.Event], None, None]:
    """Leaves out a control that the change of the problem's own answer has just told of."""
    told = None
    for key, event in items:
        if event.fingerprint or (event.action, event.argument) != told:
            yield key, event
        told = (event.action, event.argument) if events.is_from_a_sweep(event) else None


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
    for field in ("kind", "dtype", "input_shape", "sizes", "source", "job"):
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
