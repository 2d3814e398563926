"""Writes: each batch is checked item by item, then applied in one transaction."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from google.protobuf.timestamp_pb2 import Timestamp

from convcache._core import checks, limits
from convcache._core.checks import InvalidInputError
from convcache._core.entry import check_size, merge, normalize_entry, record
from convcache._core.fingerprint import fingerprint
from convcache._core.measurement import normalize_item
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.service.requests import RESOURCE_EXHAUSTED, limit_of, refusal, scope_of
from convcache_server.store import Scope, Store

Item = TypeVar("Item", rpc.RecordItem, pb.Entry)


class Writes:
    def __init__(self, store: Store) -> None:
        self._store = store

    def record(self, request: rpc.RecordRequest) -> rpc.RecordResponse:
        checks.at_most("items", len(request.items), limits.BATCH_ITEMS)
        source, limit = checks.required_text("source", request.source), limit_of(request)
        now = Timestamp()
        now.GetCurrentTime()

        def apply(entry: pb.Entry, item: rpc.RecordItem) -> None:
            record(entry, item.measurements, source=source, max_workspace=limit, now=now)

        results = self._write(scope_of(request), request.items, normalize_item, apply)
        return rpc.RecordResponse(results=results)

    def merge_entries(self, request: rpc.MergeEntriesRequest) -> rpc.MergeEntriesResponse:
        checks.at_most("entries", len(request.entries), limits.BATCH_ITEMS)
        results = self._write(scope_of(request), request.entries, normalize_entry, merge)
        return rpc.MergeEntriesResponse(results=results)

    def _write(
        self,
        scope: Scope,
        items: Sequence[Item],
        normalize: Callable[[Item], None],
        apply: Callable[[pb.Entry, Item], None],
    ) -> list[rpc.WriteResult]:
        results = [rpc.WriteResult() for _ in items]
        accepted = []
        for item, result in zip(items, results, strict=True):
            try:
                normalize(item)
            except InvalidInputError as error:
                result.error.CopyFrom(refusal(error))
            else:
                accepted.append((fingerprint(item.problem), item, result))
        if not accepted:
            return results

        with self._store.writing(scope) as entries:
            stored = entries.load(key for key, _, _ in accepted)
            current = {key: pb.Entry.FromString(entry) for key, entry in stored.items()}
            changed = {}
            for key, item, result in accepted:
                # Work on a copy, so that a refused item leaves no trace.
                entry = pb.Entry()
                entry.CopyFrom(current.get(key) or pb.Entry(problem=item.problem))
                apply(entry, item)
                try:
                    check_size(entry)
                except InvalidInputError as error:
                    result.error.CopyFrom(refusal(error, RESOURCE_EXHAUSTED))
                    continue
                if key not in current or entry != current[key]:
                    current[key] = changed[key] = entry
                    result.changed = True
            entries.save(changed)
        return results
