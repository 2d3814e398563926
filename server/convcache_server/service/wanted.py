"""The RPCs of the wanted list: what is worth tuning before a job asks for it again."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice

from convcache._core import checks, limits
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment, environment_order, environment_to_proto
from convcache._core.sources import is_from, is_missing, sources_asked, wants_second_opinion
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.errors import PreconditionError
from convcache_server.service.leases import opinion_key
from convcache_server.service.requests import env_key_of, key_of, namespace_of
from convcache_server.service.usage import UsageCounter
from convcache_server.store import Contents, EnvironmentKey, LeaseTerms, Miss, Store

_DEFAULT_LIMIT = 100
# So that a source that has timed every entry alone does not have them all read at each call.
_MAX_READ = 2 * limits.WANTED_PROBLEMS


class WantedService:
    def __init__(self, store: Store, usage: UsageCounter, terms: LeaseTerms) -> None:
        self._store, self._usage, self._terms = store, usage, terms

    def want(self, request: rpc.WantRequest) -> rpc.WantResponse:
        checks.at_most("items", len(request.items), limits.BATCH_ITEMS)
        add = self._usage.misses.commit if request.durable else self._usage.misses.add
        add(env_key_of(request), request.items)
        return rpc.WantResponse()

    def list_wanted(self, request: rpc.ListWantedRequest) -> rpc.ListWantedResponse:
        # Workers ask often, and the counts of uses matter little to them.
        (self._usage.misses if request.source else self._usage).save()
        return self.saved(request)

    def saved(self, request: rpc.ListWantedRequest) -> rpc.ListWantedResponse:
        """Lists without the latest unsaved counts, and so never waits for a writer."""
        namespace, source = namespace_of(request), checks.text("source", request.source)
        with self._store.read() as tables:
            if source and is_from(source, tables.namespaces.blocked_sources(namespace)):
                raise PreconditionError(f"the source {source!r} is blocked")
            if not request.HasField("environment"):
                found = sorted(tables.wanted(namespace).environments(), key=environment_order)
                return rpc.ListWantedResponse(
                    environments=_fitting(map(environment_to_proto, found), limits.BATCH_ITEMS)
                )
        env_key = env_key_of(request)
        limit = min(request.limit or _DEFAULT_LIMIT, limits.WANTED_PROBLEMS)
        if request.HasField("like_version"):
            with closing(self._only_in(env_key, request.like_version, request.job)) as lacking:
                return rpc.ListWantedResponse(wanted=_fitting(lacking, limit))
        with self._store.reading(env_key) as contents:
            misses = contents.tables.wanted(namespace).misses(env_key.environment)
            wanted = chain(_missed(misses, contents), _unconfirmed(contents, source or None))
            return rpc.ListWantedResponse(wanted=_fitting(wanted, limit))

    def lease_wanted(self, request: rpc.LeaseWantedRequest) -> rpc.LeaseWantedResponse:
        checks.at_most("problems", len(request.problems), limits.LEASE_WANTED_ITEMS)
        source = checks.required_text("source", request.source)
        holder = checks.required_text("holder", request.holder)
        keys = [key_of(problem) for problem in request.problems]

        def grant(contents: Contents) -> list[rpc.Lease.ValueType]:
            leases, holders = [], contents.leases.holders()
            contents.drop_if_empty()
            for key, entry in contents.entries.each(keys):
                if not (is_missing(entry) or wants_second_opinion(entry, source)):
                    leases.append(rpc.LEASE_NOT_NEEDED)
                    continue
                lease = key if is_missing(entry) else opinion_key(key)
                if lease not in holders:
                    contents.leases.grant([lease], holder, self._terms)
                if holders[lease] == holder:
                    return [*leases, rpc.LEASE_GRANTED]
                leases.append(rpc.LEASE_TAKEN)
            return leases

        leases = self._store.write_together(env_key_of(request), (), grant)
        return rpc.LeaseWantedResponse(leases=leases, lease_seconds=self._terms.seconds)

    def _only_in(
        self, env_key: EnvironmentKey, version: str, job: str
    ) -> Generator[rpc.Wanted, None, None]:
        like = replace(env_key.environment, version=checks.text("like_version", version))
        with self._store.read() as tables:
            other = _nearest(like, tables.environments.versions(env_key))
            ours = tables.environments.find(env_key)
        with self._store.reading(env_key._replace(environment=other)) as contents:
            if not contents.row:
                raise InvalidInputError(f"like_version: there is no environment {other}")
            uses = contents.entries.timed_and_not_in(ours.id, checks.text("job", job), _MAX_READ)
            for key, entry in contents.entries.each(list(uses)):
                reason = rpc.Wanted.REASON_OTHER_VERSION
                if any(candidate.seconds for candidate in entry.candidates):
                    yield rpc.Wanted(problem=entry.problem, reason=reason, asks=uses[key])


def _nearest(like: Environment, versions: Iterable[Environment]) -> Environment:
    """Returns the environment of `like`'s version that differs from it in the fewest tags."""
    by_distance = defaultdict(list)
    for each in versions:
        if each.version == like.version:
            by_distance[len(dict(each.tags.items() ^ like.tags.items()))].append(each)
    nearest, *tied = by_distance[min(by_distance)] if by_distance else [like]
    if tied:
        raise InvalidInputError(
            f"like_version: {1 + len(tied)} environments are equally like {like}"
        )
    return nearest


def _missed(misses: list[tuple[bytes, Miss]], contents: Contents) -> Iterator[rpc.Wanted]:
    entries = contents.entries.each([key for key, _ in misses])
    for (_, miss), (_, entry) in zip(misses, entries, strict=True):
        if is_missing(entry):
            problem = pb.Problem.FromString(miss.problem)
            yield rpc.Wanted(problem=problem, reason=rpc.Wanted.REASON_MISSED, asks=miss.asks)


def _unconfirmed(contents: Contents, source: str | None) -> Iterator[rpc.Wanted]:
    uses = contents.entries.unsettled(_MAX_READ)
    for key, entry in contents.entries.each(list(uses)):
        if wants_second_opinion(entry, source):
            yield rpc.Wanted(
                problem=entry.problem,
                reason=rpc.Wanted.REASON_SECOND_OPINION,
                asks=uses[key],
                sources=len(sources_asked(entry)),
            )


def _fitting(messages: Iterable[checks.M], limit: int) -> list[checks.M]:
    return next(limits.batches(islice(messages, limit), lambda each: each.ByteSize() + 4), [])
