"""The RPCs that list and count."""

import re

from convcache._core import checks, limits
from convcache._core.checks import InvalidInputError
from convcache._core.environment import environment_to_proto
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.service.requests import env_key_of, namespace_of, page_size_of
from convcache_server.service.usage import UsageCounter
from convcache_server.store import Store


class Catalog:
    def __init__(self, store: Store, usage: UsageCounter) -> None:
        self._store = store
        self._usage = usage

    def list_entries(self, request: rpc.ListEntriesRequest) -> rpc.ListEntriesResponse:
        with checks.within("filter"):
            _check_filter(request.filter)
        if not re.fullmatch("([0-9a-f]{32})?", request.page_token):
            raise InvalidInputError("page_token did not come from a previous page")
        after = bytes.fromhex(request.page_token)

        with self._store.reading(env_key_of(request)) as contents:
            if contents is None:
                return rpc.ListEntriesResponse()
            page = contents.entries.page(request.filter, after, page_size_of(request))
        token = page.continues_after.hex() if page.continues_after else ""
        return rpc.ListEntriesResponse(entries=page.entries.values(), next_page_token=token)

    def list_environments(
        self, request: rpc.ListEnvironmentsRequest
    ) -> rpc.ListEnvironmentsResponse:
        found = self._store.environments(namespace_of(request))
        return rpc.ListEnvironmentsResponse(environments=map(environment_to_proto, found))

    def get_stats(self, request: rpc.GetStatsRequest) -> rpc.GetStatsResponse:
        self._usage.save()
        return self.saved_stats(namespace_of(request))

    def saved_stats(self, namespace: str) -> rpc.GetStatsResponse:
        """Returns statistics without the latest unsaved counts, and so never waits for a writer."""
        return self._store.stats(namespace)

    def list_blocks(self, request: rpc.ListBlocksRequest) -> rpc.ListBlocksResponse:
        with self._store.reading(env_key_of(request)) as contents:
            blocks = pb.Blocks(selectors=contents.blocks if contents else ())
        return rpc.ListBlocksResponse(blocks=blocks)

    def list_namespaces(self, _request: rpc.ListNamespacesRequest) -> rpc.ListNamespacesResponse:
        return rpc.ListNamespacesResponse(namespaces=self._store.namespaces())


def _check_filter(where: rpc.EntryFilter) -> None:
    checks.text("kind", where.kind)
    checks.text("dtype", where.dtype)
    checks.text("algorithm", where.algorithm, limits.VARIANT_BYTES)
    if not re.fullmatch("[0-9a-fA-F]{0,32}", where.fingerprint_prefix):
        raise InvalidInputError("fingerprint_prefix must be up to 32 hexadecimal digits")
