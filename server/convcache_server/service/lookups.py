"""Look-ups."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from convcache._core import checks, limits
from convcache._core.answer import look_up
from convcache._core.checks import InvalidInputError
from convcache._core.fingerprint import FINGERPRINT_BYTES, FINGERPRINT_VERSION
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.errors import PreconditionError
from convcache_server.service.requests import key_of, limit_of, refusal, scope_of
from convcache_server.store import Contents, Scope, Store, Usage
from convcache_server.usage import UsageCounter

Key = bytes | rpc.Status
"""An item's fingerprint, or what is wrong with the item."""

_NOT_TUNED = look_up(pb.Entry()).SerializeToString()
_UNKNOWN_ENVIRONMENT = rpc.LookupResult(
    miss=rpc.MISS_UNKNOWN_ENVIRONMENT, wants_tuning=True
).SerializeToString()


class Lookups:
    def __init__(self, store: Store, usage: UsageCounter) -> None:
        self._store = store
        self._usage = usage

    def lookup(self, request: rpc.LookupRequest) -> rpc.LookupResponse:
        query = Query.of(request)
        with self._store.reading(query.scope) as contents:
            response = query.run(contents)
        counts_later = request.will_tune and not (contents and contents.frozen)
        counted = (
            (key, result)
            for key, result in zip(query.keys, response.results, strict=False)
            if not (counts_later and result.wants_tuning)
        )
        self._usage.add(query.scope, usage_of(counted))
        return response


@dataclass(frozen=True)
class Query:
    """A LookupRequest, checked."""

    scope: Scope
    limit: int | None
    keys: list[Key]

    @classmethod
    def of(cls, request: rpc.LookupRequest) -> "Query":
        return cls(scope_of(request), limit_of(request), _keys(request))

    def run(self, contents: Contents | None) -> rpc.LookupResponse:
        """The results of as many keys as fit one reply."""
        response = rpc.LookupResponse()
        for serialized in next(limits.batches(self._serialized_results(contents), len), ()):
            response.results.add().MergeFromString(serialized)
        return response

    def _serialized_results(self, contents: Contents | None) -> Iterator[bytes]:
        found = self._found(contents) if contents else {}
        for key in self.keys:
            if isinstance(key, bytes):
                yield found.get(key, _NOT_TUNED if contents else _UNKNOWN_ENVIRONMENT)
            else:
                yield rpc.LookupResult(error=key).SerializeToString()

    def _found(self, contents: Contents) -> dict[bytes, bytes]:
        fingerprints = (key for key in self.keys if isinstance(key, bytes))
        if self.limit is None:
            return contents.entries.unlimited_results(fingerprints)
        return {
            key: look_up(entry, self.limit).SerializeToString()
            for key, entry in contents.entries.load(fingerprints).items()
        }


def usage_of(results: Iterable[tuple[Key, rpc.LookupResult]]) -> Usage:
    usage = Usage()
    for key, result in results:
        if not isinstance(key, bytes):
            continue
        miss = result.miss
        if miss == rpc.MISS_UNKNOWN_ENVIRONMENT:
            usage.unknown_environment_misses += 1
            continue
        if miss:
            usage.misses += 1
        else:
            usage.hits += 1
            usage.seconds_saved += result.tuning_seconds
        if miss != rpc.MISS_NOT_TUNED:
            usage.used.add(key)
    return usage


def _keys(request: rpc.LookupRequest) -> list[Key]:
    checks.at_most("problems", len(request.problems), limits.BATCH_ITEMS)
    checks.at_most("fingerprints", len(request.fingerprints), limits.BATCH_ITEMS)
    if not request.fingerprints:
        return [_key_or_refusal(problem) for problem in request.problems]
    if request.problems:
        raise InvalidInputError("fingerprints cannot be given together with problems")
    if request.fingerprint_version != FINGERPRINT_VERSION:
        raise PreconditionError(
            f"fingerprint_version is {request.fingerprint_version}, but this server uses"
            f" {FINGERPRINT_VERSION}; look up by problem"
        )
    malformed = refusal(InvalidInputError(f"fingerprint must have {FINGERPRINT_BYTES} bytes"))
    return [key if len(key) == FINGERPRINT_BYTES else malformed for key in request.fingerprints]


def _key_or_refusal(problem: pb.Problem) -> Key:
    try:
        return key_of(problem)
    except InvalidInputError as error:
        return refusal(error)
