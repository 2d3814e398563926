"""The RPCs that delete: Forget, Prune and DeleteNamespace."""

from convcache._core import checks, limits
from convcache._core.checks import InvalidInputError
from convcache.v1 import service_pb2 as rpc
from convcache_server.service.requests import env_key_of, key_of
from convcache_server.service.usage import UsageCounter
from convcache_server.store import Store


class Deletions:
    def __init__(self, store: Store, usage: UsageCounter) -> None:
        self._store = store
        self._usage = usage

    def forget(self, request: rpc.ForgetRequest) -> rpc.ForgetResponse:
        checks.at_most("problems", len(request.problems), limits.BATCH_ITEMS)
        if request.everything and request.problems:
            raise InvalidInputError("everything cannot be given together with problems")
        keys = [key_of(problem) for problem in request.problems]
        with self._store.writing_if_known(env_key_of(request)) as contents:
            if contents is None:
                return rpc.ForgetResponse()
            entries = contents.entries
            count = entries.delete_all() if request.everything else entries.delete(keys)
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
            count = contents.entries.delete_unused(seconds)
            contents.drop_if_empty()
        return rpc.PruneResponse(entries=count)

    def delete_namespace(self, request: rpc.DeleteNamespaceRequest) -> rpc.DeleteNamespaceResponse:
        name = checks.required_text("namespace", request.namespace)
        self._usage.save()  # Otherwise a later namespace of that name would get its counts.
        return rpc.DeleteNamespaceResponse(entries=self._store.delete_namespace(name))
