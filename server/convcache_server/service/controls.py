"""The RPCs of an operator's controls: pins, reports, sources, freezing and deleting."""

from collections.abc import Iterator
from contextlib import contextmanager

from convcache._core import checks, limits
from convcache._core.answer import look_up
from convcache._core.checks import InvalidInputError
from convcache._core.entry import clear_reports
from convcache._core.pins import is_pinned, pin, unpin
from convcache._core.sources import Source, summarize_sources
from convcache._core.summary import describe_selector
from convcache._core.withholding import check_selector
from convcache._display.units import format_age
from convcache.v1 import service_pb2 as rpc
from convcache_server.service import events
from convcache_server.service.deleting import delete_entries, delete_namespace
from convcache_server.service.requests import env_key_of, key_of, namespace_of, now
from convcache_server.service.sweeping import Sweep, entries_in, resume, update
from convcache_server.service.usage import UsageCounter
from convcache_server.service.writes import Editor
from convcache_server.store import EnvironmentKey, Freeze, Store

# The list shares a response with a page of environments.
_MAX_BLOCKED_BYTES = limits.MiB // 2


class Controls:
    def __init__(self, store: Store, usage: UsageCounter) -> None:
        self._store, self._usage = store, usage

    def pin(self, request: rpc.PinRequest) -> rpc.PinResponse:
        key = key_of(request.problem)
        with checks.within("selector"):
            check_selector(request.selector)
        cause = events.cause(
            "pin", describe_selector(request.selector), reason=request.selector.reason
        )
        with self._store.writing(env_key_of(request)) as contents:
            editor = Editor(contents, [key], cause)
            editor.edit(key, request.problem, pin, request.selector, now())
            editor.save()
        return rpc.PinResponse(result=look_up(editor.entries[key]))

    def unpin(self, request: rpc.UnpinRequest) -> rpc.UnpinResponse:
        key, response = key_of(request.problem), rpc.UnpinResponse()
        with self._store.writing(env_key_of(request), create=False) as contents:
            if (editor := Editor(contents, [key], events.cause("unpin"))).entries:
                response.was_pinned = is_pinned(editor.entries[key])
                editor.edit(key, request.problem, unpin)
                editor.save()
        return response

    def clear_reports(self, request: rpc.ClearReportsRequest) -> rpc.ClearReportsResponse:
        key, count = key_of(request.problem), 0
        with self._store.writing(env_key_of(request), create=False) as contents:
            if (editor := Editor(contents, [key], events.cause("clear reports"))).entries:
                count = sum(bool(each.wrong_result_from) for each in editor.entries[key].candidates)
                editor.edit(key, request.problem, clear_reports)
                editor.save()
        return rpc.ClearReportsResponse(candidates=count)

    def freeze(self, request: rpc.FreezeRequest) -> rpc.FreezeResponse:
        name = checks.required_text("name", request.name)
        request_id = checks.text("request_id", request.request_id)
        source = namespace_of(request)
        event = events.cause("freeze", f"{source} as {name}")
        while (count := Freeze(self._store, name, request_id, event).copy(source)) is None:
            resume(self._store, source)
        return rpc.FreezeResponse(entries=count)

    def forget_source(self, request: rpc.ForgetSourceRequest) -> rpc.ForgetSourceResponse:
        source, namespace = checks.required_text("source", request.source), namespace_of(request)
        env_key = env_key_of(request) if request.HasField("environment") else None
        env_keys, removal = self._env_keys(namespace, env_key), rpc.Removal()
        if request.dry_run:
            for blocks, entry in entries_in(self._store, env_keys, rpc.EntryFilter(source=source)):
                update(entry, blocks, [source], removal)
        else:
            cause = events.cause("forget source", source)
            with self._store.write(namespace) as tables:
                tables.refuse_if_frozen(namespace)
                tables.history(namespace).add([events.of_many(cause)], env_key)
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
        removal = self._sweep(self._env_keys(namespace), cause, source)
        return rpc.BlockSourceResponse(removal=removal)

    def unblock_source(self, request: rpc.UnblockSourceRequest) -> rpc.UnblockSourceResponse:
        source, namespace = checks.required_text("source", request.source), namespace_of(request)
        with self._changing_blocks(namespace, events.cause("unblock source", source)) as blocked:
            was_blocked = source in blocked
            blocked.discard(source)
        return rpc.UnblockSourceResponse(was_blocked=was_blocked)

    def sources(self, namespace: str, env_key: EnvironmentKey | None) -> list[Source]:
        """Returns the sources of an environment, or else of a whole namespace."""
        found = entries_in(self._store, self._env_keys(namespace, env_key), rpc.EntryFilter())
        with self._store.read() as tables:
            blocked = tables.namespaces.blocked_sources(namespace)
        return summarize_sources((entry for _, entry in found), blocked)

    def forget(self, request: rpc.ForgetRequest) -> rpc.ForgetResponse:
        checks.at_most("problems", len(request.problems), limits.BATCH_ITEMS)
        if request.everything + request.wanted + bool(request.problems) > 1:
            raise InvalidInputError("everything, wanted and problems cannot be given together")
        if request.wanted:
            namespace, environment = env_key_of(request)
            self._usage.misses.save()
            with self._store.write(namespace) as tables:
                return rpc.ForgetResponse(entries=tables.wanted(namespace).delete(environment))
        cause, keys = events.cause("forget"), list(dict.fromkeys(map(key_of, request.problems)))
        if request.everything:
            return rpc.ForgetResponse(
                entries=delete_entries(self._store, env_key_of(request), cause)
            )
        with self._store.writing(env_key_of(request), create=False) as contents:
            found = ((key, entry) for key, entry in contents.entries.each(keys) if entry.ByteSize())
            contents.events += (events.of_problem(cause, key, entry, None) for key, entry in found)
            contents.drop_if_empty()
            return rpc.ForgetResponse(entries=contents.entries.delete(keys))

    def prune(self, request: rpc.PruneRequest) -> rpc.PruneResponse:
        seconds = checks.duration("unused_seconds", request.unused_seconds)
        if not seconds:
            raise InvalidInputError("unused_seconds must be above 0")
        self._usage.save()
        if request.dry_run:
            with self._store.reading(env_key := env_key_of(request)) as contents:
                contents.tables.refuse_if_frozen(env_key.namespace)
                return rpc.PruneResponse(entries=contents.entries.count_unused(seconds))
        days = seconds / limits.DAY
        cause = events.cause("prune", f"{days:.4g} d" if days >= 1 else format_age(seconds))
        return rpc.PruneResponse(
            entries=delete_entries(self._store, env_key_of(request), cause, seconds)
        )

    def delete_namespace(self, request: rpc.DeleteNamespaceRequest) -> rpc.DeleteNamespaceResponse:
        name = checks.required_text("namespace", request.namespace)
        self._usage.save()  # Otherwise a later namespace of that name would get its counts.
        count = delete_namespace(self._store, name, events.cause("delete namespace", name))
        return rpc.DeleteNamespaceResponse(entries=count)

    @contextmanager
    def _changing_blocks(self, namespace: str, event: rpc.Event) -> Iterator[set[str]]:
        """Yields a namespace's blocked sources. If they change, it saves them and the event."""
        with self._store.write(namespace, shared=False) as tables:
            tables.refuse_if_frozen(namespace)
            before = tables.namespaces.blocked_sources(namespace)
            yield (after := set(before))
            if after != before:
                tables.namespaces.set_blocked_sources(namespace, after)
                tables.history(namespace).add([event])
            if after - before:
                tables.environments.mark_blocking(tables.environments.of(namespace))

    def _env_keys(self, namespace: str, only: EnvironmentKey | None = None) -> list[EnvironmentKey]:
        with self._store.read() as tables:
            return [only] if only else tables.environments.of(namespace)

    def _sweep(self, env_keys: list[EnvironmentKey], cause: rpc.Event, source: str) -> rpc.Removal:
        removal = rpc.Removal()
        for env_key in env_keys:
            Sweep(env_key, cause, [source], removal).finish(self._store)
        return removal
