"""The RPCs that remove a source's samples, and keep them out."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from convcache._core import checks, limits
from convcache._core.sources import Source, summarize_sources
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.service import events, sweeping
from convcache_server.service.requests import env_key_of, namespace_of
from convcache_server.store import Contents, EnvironmentKey, Store

# The list shares a response with a page of environments.
_MAX_BLOCKED_BYTES = limits.MiB // 2


class Sources:
    def __init__(self, store: Store) -> None:
        self._store = store

    def forget_source(self, request: rpc.ForgetSourceRequest) -> rpc.ForgetSourceResponse:
        source, namespace = checks.required_text("source", request.source), namespace_of(request)
        env_key = env_key_of(request) if request.HasField("environment") else None
        env_keys, removal = [env_key] if env_key else self._env_keys(namespace), rpc.Removal()
        if request.dry_run:
            for contents, entry in self._entries(env_keys, rpc.EntryFilter(source=source)):
                sweeping.update(entry, contents, [source], removal)
        else:
            cause = events.cause("forget source", source)
            with self._store.write(namespace) as tables:
                tables.refuse_if_frozen(namespace)
                tables.history(namespace).add_now(events.of_many(cause), env_key)
            removal = self._sweep(env_keys, cause, source)
        return rpc.ForgetSourceResponse(removal=removal)

    def block_source(self, request: rpc.BlockSourceRequest) -> rpc.BlockSourceResponse:
        source, namespace = checks.required_text("source", request.source), namespace_of(request)
        cause = events.cause("block source", source)
        with self._changing_blocks(namespace, cause) as blocked:
            blocked.add(source)
            checks.at_most("the namespace", len(blocked), limits.BLOCKS, "blocked sources")
            size = len("".join(blocked).encode())
            checks.at_most("the namespace", size, _MAX_BLOCKED_BYTES, "bytes of blocked sources")
        return rpc.BlockSourceResponse(
            removal=self._sweep(self._env_keys(namespace), cause, source)
        )

    def unblock_source(self, request: rpc.UnblockSourceRequest) -> rpc.UnblockSourceResponse:
        source, namespace = checks.required_text("source", request.source), namespace_of(request)
        with self._changing_blocks(namespace, events.cause("unblock source", source)) as blocked:
            was_blocked = source in blocked
            blocked.discard(source)
        return rpc.UnblockSourceResponse(was_blocked=was_blocked)

    def summarize(self, namespace: str, env_key: EnvironmentKey | None) -> list[Source]:
        """Returns the sources of an environment, or else of a whole namespace."""
        found = self._entries(
            [env_key] if env_key else self._env_keys(namespace), rpc.EntryFilter()
        )
        with self._store.read() as tables:
            blocked = tables.namespaces.blocked_sources(namespace)
        return summarize_sources((entry for _, entry in found), blocked)

    @contextmanager
    def _changing_blocks(self, namespace: str, event: rpc.Event) -> Iterator[set[str]]:
        """Yields a namespace's blocked sources. If they change, it saves them and the event."""
        with self._store.write(namespace, shared=False) as tables:
            tables.refuse_if_frozen(namespace)
            before = tables.namespaces.blocked_sources(namespace)
            yield (after := set(before))
            if after != before:
                tables.namespaces.set_blocked_sources(namespace, after)
                tables.history(namespace).add_now(event)
            if after - before:
                tables.environments.mark_blocking(
                    EnvironmentKey(namespace, each) for each in tables.environments.of(namespace)
                )

    def _env_keys(self, namespace: str) -> list[EnvironmentKey]:
        with self._store.read() as tables:
            return [EnvironmentKey(namespace, each) for each in tables.environments.of(namespace)]

    def _sweep(self, env_keys: list[EnvironmentKey], cause: rpc.Event, source: str) -> rpc.Removal:
        removal = rpc.Removal()
        for env_key in env_keys:
            sweep = sweeping.Sweep(self._store, env_key, cause, [source])
            sweep.removal = removal
            sweep.finish()
        return removal

    def _entries(
        self, env_keys: Iterable[EnvironmentKey], where: rpc.EntryFilter
    ) -> Iterator[tuple[Contents, pb.Entry]]:
        for env_key in env_keys:
            after: bytes | None = b""
            while after is not None:
                with self._store.reading(env_key) as contents:
                    if contents is None:
                        break
                    page, after = contents.entries.page(where, after, limits.PAGE_ITEMS)
                yield from ((contents, entry) for entry in page.values())
