"""Look-ups."""

from collections.abc import Iterable

from convcache._core import checks, limits
from convcache._core.answer import look_up
from convcache._core.checks import InvalidInputError
from convcache._core.fingerprint import (
    FINGERPRINT_BYTES,
    FINGERPRINT_VERSION,
    fingerprint,
    normalize_problem,
)
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.errors import PreconditionError
from convcache_server.service.requests import limit_of, refusal, scope_of
from convcache_server.store import Scope, Store, Usage
from convcache_server.usage import UsageCounter

_NOT_TUNED = look_up(pb.Entry()).SerializeToString()
_UNKNOWN_ENVIRONMENT = rpc.LookupResult(
    miss=rpc.MISS_UNKNOWN_ENVIRONMENT, wants_tuning=True
).SerializeToString()


class Lookups:
    def __init__(self, store: Store, usage: UsageCounter) -> None:
        self._store = store
        self._usage = usage

    def lookup(self, request: rpc.LookupRequest) -> rpc.LookupResponse:
        scope, limit, keys = scope_of(request), limit_of(request), _keys(request)
        found = self._results(scope, (key for key in keys if isinstance(key, bytes)), limit)

        def result(key: bytes | rpc.Status) -> bytes:
            if isinstance(key, rpc.Status):
                return rpc.LookupResult(error=key).SerializeToString()
            return _UNKNOWN_ENVIRONMENT if found is None else found.get(key, _NOT_TUNED)

        response = rpc.LookupResponse()
        for serialized in next(limits.batches(map(result, keys), len), ()):
            response.results.add().MergeFromString(serialized)

        outcomes = [result.WhichOneof("result") for result in response.results]
        hits, misses = outcomes.count("answer"), outcomes.count("miss")
        usage = Usage(unknown_environment_misses=misses) if found is None else Usage(hits, misses)
        self._usage.add(scope, usage)
        return response

    def _results(
        self, scope: Scope, fingerprints: Iterable[bytes], limit: int | None
    ) -> dict[bytes, bytes] | None:
        """The serialized LookupResult of each entry that exists, or None with no environment."""
        with self._store.reading(scope) as entries:
            if entries is None:
                return None
            if limit is None:
                return entries.unlimited_results(fingerprints)
            stored = entries.load(fingerprints)
        return {
            key: look_up(pb.Entry.FromString(entry), limit).SerializeToString()
            for key, entry in stored.items()
        }


def _keys(request: rpc.LookupRequest) -> list[bytes | rpc.Status]:
    """Each item's fingerprint, or what is wrong with the item."""
    checks.at_most("problems", len(request.problems), limits.BATCH_ITEMS)
    checks.at_most("fingerprints", len(request.fingerprints), limits.BATCH_ITEMS)
    if not request.fingerprints:
        return [_key_of(problem) for problem in request.problems]
    if request.problems:
        raise InvalidInputError("fingerprints cannot be given together with problems")
    if request.fingerprint_version != FINGERPRINT_VERSION:
        raise PreconditionError(
            f"fingerprint_version is {request.fingerprint_version}, but this server uses"
            f" {FINGERPRINT_VERSION}; look up by problem"
        )
    malformed = refusal(InvalidInputError(f"fingerprint must have {FINGERPRINT_BYTES} bytes"))
    return [key if len(key) == FINGERPRINT_BYTES else malformed for key in request.fingerprints]


def _key_of(problem: pb.Problem) -> bytes | rpc.Status:
    try:
        with checks.within("problem"):
            normalize_problem(problem)
    except InvalidInputError as error:
        return refusal(error)
    return fingerprint(problem)
