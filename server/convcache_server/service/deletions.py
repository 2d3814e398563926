"""The RPCs that delete: Forget, Prune and DeleteNamespace."""

from convcache._core import checks, limits
from convcache._core.checks import InvalidInputError
from convcache._display.units import format_age
from convcache.v1 import service_pb2 as rpc
from convcache_server.service import events
from convcache_server.service.requests import env_key_of, key_of
from convcache_server.service.usage import UsageCounter
from convcache_server.store import Store

_LOADED_AT_ONCE = 100


class Deletions:
    def __init__(self, store: Store, usage: UsageCounter) -> None:
        self._store = store
        self._usage = usage

    def forget(self, request: rpc.ForgetRequest) -> rpc.ForgetResponse:
        checks.at_most("problems", len(request.problems), limits.BATCH_ITEMS)
        if request.everything and request.problems:
            raise InvalidInputError("everything cannot be given together with problems")
        keys = list(dict.fromkeys(map(key_of, request.problems)))
        with self._store.writing_if_known(env_key_of(request)) as contents:
            if contents is None:
                return rpc.ForgetResponse()
            entries, cause = contents.entries, events.cause("forget")
            for start in range(0, len(keys), _LOADED_AT_ONCE):
                found = entries.load(keys[start : start + _LOADED_AT_ONCE])
                contents.events += (events.of_problem(cause, *each, None) for each in found.items())
            count = entries.delete_all() if request.everything else entries.delete(keys)
            if request.everything and count:
                contents.events.append(events.of_many(cause, count))
            contents.drop_if_empty()
        return rpc.ForgetResponse(entries=count)

    def prune(self, request: rpc.PruneRequest) -> rpc.PruneResponse:
        seconds = checks.duration("unused_seconds", request.unused_seconds)
        if not seconds:
            raise InvalidInputError("unused_seconds must be above 0")
        self._usage.save()
        with self._store.writing_if_known(env_key_of(request)) as contents:
            if contents is None:
                return rpc.PruneResponse()
            if request.dry_run:
                return rpc.PruneResponse(entries=contents.entries.count_unused(seconds))
            if count := contents.entries.delete_unused(seconds):
                age = (
                    f"{seconds / limits.DAY:.4g} d"
                    if seconds >= limits.DAY
                    else format_age(seconds)
                )
                contents.events.append(events.of_many(events.cause("prune", age), count))
            contents.drop_if_empty()
        return rpc.PruneResponse(entries=count)

    def delete_namespace(self, request: rpc.DeleteNamespaceRequest) -> rpc.DeleteNamespaceResponse:
        name = checks.required_text("namespace", request.namespace)
        self._usage.save()  # Otherwise a later namespace of that name would get its counts.
        with self._store.write(name, shared=False) as tables:
            was_there = any(tables.environments.listing(name, b""))
            count = tables.namespaces.delete(name)
            if was_there:  # This event is all that is left of it.
                history = tables.history(name)
                history.clear()
                history.add_now(events.of_many(events.cause("delete namespace", name), count))
        return rpc.DeleteNamespaceResponse(entries=count)
