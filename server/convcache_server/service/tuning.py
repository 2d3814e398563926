"""Leases, by which workers who need the same problems tune each of them once."""

from collections.abc import Mapping
from functools import partial

from convcache._core import checks
from convcache._core.answer import look_up
from convcache._core.entry import check_tuning_seconds, record
from convcache._core.fingerprint import fingerprint
from convcache._core.measurement import normalize_item
from convcache.v1 import service_pb2 as rpc
from convcache_server.service.editing import Editor
from convcache_server.service.lookups import Query, usage_of
from convcache_server.service.requests import limit_of, now, scope_of
from convcache_server.store import Contents, LeaseTerms, Store
from convcache_server.usage import UsageCounter


class Tuning:
    def __init__(self, store: Store, usage: UsageCounter, terms: LeaseTerms) -> None:
        self._store = store
        self._usage = usage
        self._terms = terms

    def acquire_leases(self, request: rpc.AcquireLeasesRequest) -> rpc.AcquireLeasesResponse:
        holder = checks.required_text("holder", request.holder)
        with checks.within("lookup"):
            query = Query.of(request.lookup)

        # Most calls find everything tuned or taken, and those need no lock.
        with self._store.reading(query.scope) as contents:
            results, free = _plan(query, contents, holder, request.max_leases)
        if free:
            with self._store.writing(query.scope) as contents:
                results, free = _plan(query, contents, holder, request.max_leases)
                contents.leases.grant(free, holder, self._terms)

        final = (
            (key, result.lookup)
            for key, result in zip(query.keys, results, strict=False)
            if result.lease == rpc.LEASE_NOT_NEEDED
        )
        usage = usage_of(final)
        usage.misses += len(free)
        self._usage.add(query.scope, usage)
        return rpc.AcquireLeasesResponse(results=results, lease_seconds=self._terms.seconds)

    def renew_leases(self, request: rpc.RenewLeasesRequest) -> rpc.RenewLeasesResponse:
        holder = checks.required_text("holder", request.holder)
        with self._store.writing_if_known(scope_of(request)) as contents:
            if contents:
                contents.leases.renew(holder, self._terms)
        return rpc.RenewLeasesResponse()

    def release_leases(self, request: rpc.ReleaseLeasesRequest) -> rpc.ReleaseLeasesResponse:
        holder = checks.required_text("holder", request.holder)
        with self._store.writing_if_known(scope_of(request)) as contents:
            if contents:
                contents.leases.release(holder)
        return rpc.ReleaseLeasesResponse()

    def record_tuning(self, request: rpc.RecordTuningRequest) -> rpc.RecordTuningResponse:
        item, limit, holder = request.item, limit_of(request), checks.text("holder", request.holder)
        with checks.within("item"):
            normalize_item(item)
        key = fingerprint(item.problem)
        change = partial(
            record,
            measurements=item.measurements,
            source=checks.required_text("source", request.source),
            max_workspace=limit,
            now=now(),
            tuning_seconds=check_tuning_seconds(request.tuning_seconds),
        )

        with self._store.writing(scope_of(request)) as contents:
            editor = Editor(contents, [key])
            if holder and key in editor.entries and contents.leases.holders().get(key) != holder:
                result = look_up(editor.entries[key], limit)
                if not result.wants_tuning:
                    return rpc.RecordTuningResponse(result=result)
            editor.edit(key, item.problem, change)
            editor.save()
            # Whoever holds it: one who took over must not overturn what others now get.
            contents.leases.end(key)
        return rpc.RecordTuningResponse(result=look_up(editor.entries[key], limit))


def _plan(
    query: Query, contents: Contents | None, holder: str, most: int
) -> tuple[list[rpc.LeaseResult], list[bytes]]:
    """The reply, and the fingerprints that must be granted to make it true."""
    results = [
        rpc.LeaseResult(lookup=result, lease=rpc.LEASE_NOT_NEEDED)
        for result in query.run(contents).results
    ]
    wanted = [
        (key, result)
        for key, result in zip(query.keys, results, strict=False)
        if isinstance(key, bytes) and result.lookup.wants_tuning
    ]
    holders: Mapping[bytes, str] = contents.leases.holders() if contents and wanted else {}

    # A holder that retries, after a lost reply, gets the same leases again.
    own = {key for key, _ in wanted if holders.get(key) == holder}
    free = list(dict.fromkeys(key for key, _ in wanted if key not in holders))
    free = free[: max(most - len(own), 0)]
    granted = own.union(free)
    for key, result in wanted:
        if key in granted:
            result.lease = rpc.LEASE_GRANTED
        else:
            result.lease = rpc.LEASE_TAKEN if key in holders else rpc.LEASE_AVAILABLE
    return results, free
