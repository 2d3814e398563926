"""The lease RPCs, which let workers that need the same problem tune it only once."""

from collections.abc import Mapping
from functools import partial
from itertools import islice
from typing import NamedTuple

from convcache._core import checks
from convcache._core.answer import as_reply, look_up
from convcache._core.columns_pb2 import SerializedResults
from convcache._core.entry import check_tuning_seconds, record
from convcache._core.fingerprint import fingerprint
from convcache._core.measurement import normalize_item
from convcache._core.sources import is_from
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache.v1.cache_pb2 import Counts
from convcache_server.service import events
from convcache_server.service.lookups import Lookups, Query, fitting, untuned, usage_of
from convcache_server.service.requests import env_key_of, limit_of, now
from convcache_server.service.usage import UsageCounter
from convcache_server.service.writes import Editor
from convcache_server.store import Contents, LeaseTerms, Store

# A look-up's reply is also a serialized LeaseResult, which lacks only this field.
_LEASE_FIELDS = {
    each: rpc.LeaseResult(lease=each).SerializeToString() for each in rpc.Lease.values()
}


class Plan(NamedTuple):
    """How a holder's problems stand."""

    query: Query
    replies: list[bytes]
    """For as many of the query's keys as fit the response."""
    leases: dict[bytes, rpc.Lease.ValueType]
    """The lease status of each fingerprint that wants tuning."""
    granted: int = 0
    """How many leases this call has granted."""

    @classmethod
    def of(cls, query: Query, replies: list[bytes]) -> "Plan":
        return cls(query, replies, dict.fromkeys(untuned(query.keys, replies), rpc.LEASE_AVAILABLE))

    def given(self, holders: Mapping[bytes, str], holder: str) -> "Plan":
        leases = dict.fromkeys(self.leases, rpc.LEASE_AVAILABLE)
        for key in leases.keys() & holders:
            # A holder that retries, after a lost reply, gets the same leases again.
            leases[key] = rpc.LEASE_GRANTED if holders[key] == holder else rpc.LEASE_TAKEN
        return self._replace(leases=leases)

    def as_if_taken(self) -> "Plan":
        return self._replace(leases=dict.fromkeys(self.leases, rpc.LEASE_TAKEN))

    @property
    def must_wait(self) -> bool:
        return set(self.leases.values()) == {rpc.LEASE_TAKEN}

    def could_get(self, max_leases: int) -> int:
        statuses = list(self.leases.values())
        room = max((max_leases or 1) - statuses.count(rpc.LEASE_GRANTED), 0)
        return min(room, statuses.count(rpc.LEASE_AVAILABLE))


def opinion_key(fingerprint: bytes) -> bytes:
    """Returns the key of the lease on a second opinion. No job asks about it, so none waits."""
    return b"?" + fingerprint


def check_lookup(request: rpc.LookupRequest) -> Query:
    with checks.within("lookup"):
        return Query.of(request)


class LeaseService:
    def __init__(
        self, store: Store, lookups: Lookups, usage: UsageCounter, terms: LeaseTerms
    ) -> None:
        self._store, self._lookups, self._usage, self._terms = store, lookups, usage, terms

    def grant(self, request: rpc.AcquireLeasesRequest, plan: Plan) -> Plan:
        """Grants the first free leases whose problems, read again under the lock, want tuning."""

        def work(contents: Contents) -> Plan:
            current = plan.given(contents.leases.holders(), request.holder)
            query, replies, leases, _ = current
            wanted, granted, fresh = current.could_get(request.max_leases), list[bytes](), {}
            free = (key for key, lease in leases.copy().items() if lease == rpc.LEASE_AVAILABLE)
            while keys := list(islice(free, wanted - len(granted))):
                entries = contents.entries.load(keys)
                for key in keys:
                    if (result := look_up(entries.get(key, pb.Entry()), query.limit)).wants_tuning:
                        leases[key] = rpc.LEASE_GRANTED
                        granted.append(key)
                    else:
                        del leases[key]
                    fresh[key] = as_reply(result)
            contents.leases.grant(granted, request.holder, self._terms)
            replies = fitting([fresh.get(k, r) for k, r in zip(query.keys, replies, strict=False)])
            return Plan(query, replies, leases, len(granted))

        return self._store.write_together(plan.query.env_key, (), work)

    def respond(self, request: rpc.AcquireLeasesRequest, plan: Plan, is_last: bool = True) -> bytes:
        """Returns a plan as a serialized response. The last one of a call counts the look-ups."""
        pairs, status = list(zip(plan.query.keys, plan.replies, strict=False)), plan.leases.get
        if is_last:
            final = [pair for pair in pairs if pair[0] not in plan.leases]
            usage, used = usage_of([key for key, _ in final], b"".join(reply for _, reply in final))
            usage.searches += plan.granted
            if request.lookup.repeated:
                usage.seconds_saved = 0
            usage = Counts() if request.lookup.uncounted else usage
            self._usage.add(plan.query.env_key, usage, used)
        results = [reply + _LEASE_FIELDS[status(key, rpc.LEASE_NOT_NEEDED)] for key, reply in pairs]
        rest = rpc.AcquireLeasesResponse(lease_seconds=self._terms.seconds)
        return SerializedResults(results=results).SerializeToString() + rest.SerializeToString()

    def untuned(self, query: Query) -> set[bytes]:
        """Returns the fingerprints that want tuning."""
        found, keys = self._lookups.catch_up(query.env_key), set[bytes]()
        while query.keys:
            keys.update(untuned(query.keys, replies := self._lookups.replies(query, found)))
            query = query._replace(keys=query.keys[len(replies) :])
        return keys

    def renew_leases(self, request: rpc.RenewLeasesRequest) -> rpc.RenewLeasesResponse:
        holder = checks.required_text("holder", request.holder)
        with self._store.writing(env_key_of(request), create=False) as contents:
            contents.leases.renew(holder, self._terms)
        return rpc.RenewLeasesResponse()

    def release_leases(self, request: rpc.ReleaseLeasesRequest) -> rpc.ReleaseLeasesResponse:
        holder = checks.required_text("holder", request.holder)
        with self._store.writing(env_key_of(request), create=False) as contents:
            contents.leases.release(holder)
            contents.drop_if_empty()
        return rpc.ReleaseLeasesResponse()

    def record_tuning(self, request: rpc.RecordTuningRequest) -> rpc.RecordTuningResponse:
        item, limit, holder = request.item, limit_of(request), checks.text("holder", request.holder)
        with checks.within("item"):
            normalize_item(item)
        key = fingerprint(item.problem)
        source = checks.required_text("source", request.source)
        seconds = check_tuning_seconds(request.tuning_seconds)
        cause = events.cause("tune", source=source)
        change = partial(
            record, measurements=item.measurements, source=source, max_workspace=limit, now=now()
        )

        def edit(contents: Contents) -> rpc.LookupResult:
            editor, holders = Editor(contents, [key], cause), contents.leases.holders
            stored = look_up(editor.entries.get(key, pb.Entry()), limit)
            is_opinion = bool(holder) and holders().get(opinion_key(key)) == holder
            if holder and not (stored.wants_tuning or is_opinion) and holders().get(key) != holder:
                return stored
            # End the lease even if another worker has taken it over. That worker's result is then
            # dropped, and cannot replace the answer that others already use.
            contents.leases.end(opinion_key(key) if is_opinion else key)
            # A worker's time includes starting the library, which a hit does not save a job.
            took = 0 if is_opinion else seconds
            editor.edit(key, item.problem, partial(change, tuning_seconds=took))
            if not is_from(source, contents.blocked_sources):
                editor.save()
            elif stored.HasField("answer"):
                return stored
            else:
                contents.drop_if_empty()
            return look_up(editor.entries.get(key, pb.Entry()), limit)

        result = self._store.write_together(env_key_of(request), [key], edit)
        return rpc.RecordTuningResponse(result=result)
