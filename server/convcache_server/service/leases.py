"""The lease RPCs, which let workers that need the same problem tune it only once."""

from functools import partial
from itertools import islice
from typing import NamedTuple

from convcache._core import checks
from convcache._core.answer import look_up
from convcache._core.entry import check_tuning_seconds, record
from convcache._core.fingerprint import fingerprint
from convcache._core.measurement import normalize_item
from convcache._core.reply import Reply
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.service.editing import Editor
from convcache_server.service.lookups import Lookups, Query, usage_of
from convcache_server.service.requests import env_key_of, limit_of, now
from convcache_server.service.usage import UsageCounter
from convcache_server.store import Contents, LeaseTerms, Store


class _Plan(NamedTuple):
    """What AcquireLeases will answer, and the leases that it must grant first."""

    results: list[rpc.LookupResult]
    leases: dict[bytes, rpc.Lease.ValueType]
    """The lease status of each fingerprint that wants tuning."""
    free: list[bytes]
    """The fingerprints reported as granted whose leases are not in the database yet."""


class LeaseService:
    def __init__(
        self, store: Store, lookups: Lookups, usage: UsageCounter, terms: LeaseTerms
    ) -> None:
        self._store = store
        self._lookups = lookups
        self._usage = usage
        self._terms = terms

    def acquire_leases(self, request: rpc.AcquireLeasesRequest) -> rpc.AcquireLeasesResponse:
        holder = checks.required_text("holder", request.holder)
        max_leases = request.max_leases or 1
        with checks.within("lookup"):
            query = Query.of(request.lookup)

        # Most calls find everything tuned or taken, and those need no lock.
        with self._store.reading(query.env_key) as contents:
            plan = self._plan(query, contents, holder, max_leases)
        if plan.free:
            with self._store.writing(query.env_key) as contents:
                plan = self._plan(query, contents, holder, max_leases)
                contents.leases.grant(plan.free, holder, self._terms)

        response = rpc.AcquireLeasesResponse(lease_seconds=self._terms.seconds)
        final = []
        for key, result in zip(query.keys, plan.results, strict=False):
            response.results.add(lookup=result, lease=plan.leases.get(key, rpc.LEASE_NOT_NEEDED))
            if key not in plan.leases:
                final.append((key, result))
        usage, used = usage_of(final)
        usage.misses += len(plan.free)
        if request.lookup.repeated:
            usage.seconds_saved = 0
        self._usage.add(query.env_key, usage, used)
        return response

    def renew_leases(self, request: rpc.RenewLeasesRequest) -> rpc.RenewLeasesResponse:
        holder = checks.required_text("holder", request.holder)
        with self._store.writing_if_known(env_key_of(request)) as contents:
            if contents:
                contents.leases.renew(holder, self._terms)
        return rpc.RenewLeasesResponse()

    def release_leases(self, request: rpc.ReleaseLeasesRequest) -> rpc.ReleaseLeasesResponse:
        holder = checks.required_text("holder", request.holder)
        with self._store.writing_if_known(env_key_of(request)) as contents:
            if contents:
                contents.leases.release(holder)
                contents.drop_if_empty()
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

        with self._store.writing(env_key_of(request)) as contents:
            editor = Editor(contents, [key])
            if holder and key in editor.entries and contents.leases.holders().get(key) != holder:
                result = look_up(editor.entries[key], limit)
                if not result.wants_tuning:
                    return rpc.RecordTuningResponse(result=result)
            editor.edit(key, item.problem, change)
            # End the lease even if another worker has taken it over. That worker's result is then
            # dropped, and cannot replace the answer that others already use.
            contents.leases.end(key)
            editor.save()
        return rpc.RecordTuningResponse(result=look_up(editor.entries.get(key, pb.Entry()), limit))

    def _plan(self, query: Query, contents: Contents | None, holder: str, max_leases: int) -> _Plan:
        results = Reply(b"".join(self._lookups.run(query, contents))).results()
        wanted = (k for k, result in zip(query.keys, results, strict=False) if result.wants_tuning)
        leases = dict.fromkeys(wanted, rpc.LEASE_AVAILABLE)
        holders = contents.leases.holders() if contents and leases else {}

        for key in leases.keys() & holders:
            # A holder that retries, after a lost reply, gets the same leases again.
            leases[key] = rpc.LEASE_GRANTED if holders[key] == holder else rpc.LEASE_TAKEN
            max_leases -= holders[key] == holder
        free = list(islice((key for key in leases if key not in holders), max(max_leases, 0)))
        return _Plan(results, leases | dict.fromkeys(free, rpc.LEASE_GRANTED), free)
