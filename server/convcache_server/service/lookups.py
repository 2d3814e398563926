"""The Lookup RPC."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate, compress
from typing import Any, NamedTuple

from convcache._core import checks, limits
from convcache._core.answer import Reply, as_reply, look_up
from convcache._core.checks import InvalidInputError
from convcache._core.fingerprint import FINGERPRINT_BYTES, FINGERPRINT_VERSION
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache.v1.cache_pb2 import Counts
from convcache_server.errors import PreconditionError
from convcache_server.service.requests import env_key_of, key_of, limit_of, refusal
from convcache_server.service.result_cache import ResultCache
from convcache_server.service.usage import UsageCounter
from convcache_server.store import Column, Contents, EnvironmentKey, EnvironmentRow, Store

INVALID = b""
"""The placeholder fingerprint of an invalid item."""

_NOT_TUNED = as_reply(look_up(pb.Entry()))
_UNKNOWN_ENVIRONMENT = as_reply(
    rpc.LookupResult(miss=rpc.MISS_UNKNOWN_ENVIRONMENT, wants_tuning=True)
)


class Query(NamedTuple):
    """A validated LookupRequest."""

    env_key: EnvironmentKey
    limit: int | None
    keys: list[bytes]
    refusals: dict[int, bytes]
    """The error reply for each invalid item, by its position in the request."""

    @classmethod
    def of(cls, request: rpc.LookupRequest) -> "Query":
        return cls(env_key_of(request), limit_of(request), *_keys(request))


class Lookups:
    """Answers look-ups without parsing the results.

    Each result is stored as a serialized LookupResponse with one item. Joining such replies gives
    the serialized response to the whole request.
    """

    def __init__(self, store: Store, usage: UsageCounter) -> None:
        self._store, self._usage = store, usage
        self._cache = ResultCache()

    def catch_up(self, env_key: EnvironmentKey) -> EnvironmentRow:
        """Reads the environment's revision, and drops from memory what has changed up to it."""
        known = self._cache.revision(env_key)  # First, so that it is no newer than what we find.
        found = self._store.find(env_key)
        if found and known is not None and known != found.revision:
            self._cache.advance(env_key, known, found.revision, self._store.changes(found, known))
        return found

    def recall(self, query: Query, found: EnvironmentRow) -> list[bytes] | None:
        """Returns what `replies` would, if that needs no entry to be read."""
        if not found:
            return _finish(query, [_UNKNOWN_ENVIRONMENT] * len(query.keys))
        replies = self._recall(query, found.revision)
        return _finish(query, replies) if all(replies) else None

    def replies(self, query: Query, found: EnvironmentRow) -> list[bytes]:
        """Returns a serialized reply for each key, up to the size limit of one message."""
        if (replies := self.recall(query, found)) is not None:
            return replies
        with self._store.reading(query.env_key) as contents:
            if not contents.row:
                return self.replies(query, contents.row)
            return _finish(query, self._find(query, found.revision, contents))

    def respond(
        self, request: rpc.LookupRequest, query: Query, found: EnvironmentRow, replies: list[bytes]
    ) -> bytes:
        """Counts the look-ups, and returns the serialized LookupResponse."""
        serialized = b"".join(replies)
        counts_later = request.will_tune and not found.frozen
        usage, used = usage_of(query.keys[: len(replies)], serialized, only_final=counts_later)
        if request.repeated or not request.will_tune:
            usage.seconds_saved = 0  # This caller would not have tuned on a miss.
        counts = Counts() if request.uncounted else usage
        self._usage.add(query.env_key, counts, used, is_unknown=not found)
        if usage.misses and request.problems:
            missed = set(untuned(query.keys, replies))
            asked = zip(query.keys, request.problems, strict=True)
            wanted = (rpc.WantRequest.Item(problem=each) for key, each in asked if key in missed)
            self._usage.misses.add(query.env_key, wanted)
        return serialized

    def _recall(self, query: Query, revision: int) -> list[Any]:
        """Returns the cached reply for each key, or None where there is none."""
        return list(map(self._cache.get(query.env_key, revision, query.limit).get, query.keys))

    def _find(self, query: Query, revision: int, contents: Contents) -> list[bytes]:
        """Returns the replies in order, and reads no large entry beyond the end of the message."""
        column: Column = "lookup_reply" if query.limit is None else "entry"

        def reply_of(stored: bytes | None) -> bytes:
            if not stored:
                return _NOT_TUNED
            if query.limit is None:
                return stored
            return as_reply(look_up(pb.Entry.FromString(stored), query.limit))

        replies = self._recall(query, revision)
        missing = [key for key, reply in zip(query.keys, replies, strict=True) if not reply]
        stored, read, size = contents.entries.read(column, missing), {}, 0
        for position, key in enumerate(query.keys):
            if not replies[position]:
                replies[position] = read[key] = reply_of(next(stored))
            if (size := size + len(replies[position])) > limits.BATCH_BYTES:
                del replies[position + 1 :]
                break
        self._cache.add(query.env_key, contents.row.revision, query.limit, read)
        return replies


def untuned(keys: list[bytes], replies: list[bytes]) -> list[bytes]:
    """Returns the keys whose replies want tuning. It parses them only if it must."""
    wanting = {_NOT_TUNED, _UNKNOWN_ENVIRONMENT}
    others = list(set(replies) - wanting)
    if not (reply := Reply(b"".join(others))).is_all_hits:
        wanting.update(compress(others, (result.wants_tuning for result in reply.results())))
    return list(compress(keys, map(wanting.__contains__, replies)))


def usage_of(
    keys: list[bytes], response: bytes, *, only_final: bool = False
) -> tuple[Counts, list[bytes]]:
    """Returns the hit and miss counts, and the fingerprints of the entries that were read."""
    if (reply := Reply(response)).is_all_hits:
        return Counts(hits=len(keys), seconds_saved=reply.tuning_seconds()), keys
    usage, used = Counts(), []
    for key, result in zip(keys, reply.results(), strict=True):
        if key == INVALID or (only_final and result.wants_tuning):
            continue
        if miss := result.miss:
            usage.misses += 1
        else:
            usage.hits += 1
            usage.seconds_saved += result.tuning_seconds
        if miss not in (rpc.MISS_NOT_TUNED, rpc.MISS_UNKNOWN_ENVIRONMENT):
            used.append(key)
    return usage, used


def _finish(query: Query, replies: list[bytes]) -> list[bytes]:
    for position, reply in query.refusals.items():
        if position < len(replies):
            replies[position] = reply
    return fitting(replies)


def fitting(replies: list[bytes]) -> list[bytes]:
    """Returns the first replies that fit in one message, and always at least one."""
    if sum(map(len, replies)) <= limits.BATCH_BYTES:
        return replies
    return replies[: bisect_right(list(accumulate(map(len, replies))), limits.BATCH_BYTES) or 1]


def _keys(request: rpc.LookupRequest) -> tuple[list[bytes], dict[int, bytes]]:
    problems, fingerprints = request.problems, request.fingerprints
    checks.at_most("problems", len(problems), limits.BATCH_ITEMS)
    checks.at_most("fingerprints", len(fingerprints), limits.BATCH_ITEMS)
    if fingerprints and problems:
        raise InvalidInputError("fingerprints cannot be given together with problems")
    if fingerprints and request.fingerprint_version != FINGERPRINT_VERSION:
        raise PreconditionError(
            f"fingerprint_version is {request.fingerprint_version}, but this server uses"
            f" {FINGERPRINT_VERSION}; look up by problem"
        )
    given = fingerprints[:]
    if set(map(len, given)) == {FINGERPRINT_BYTES}:
        return given, {}

    keys, refusals = [], {}
    items: Iterable[bytes | pb.Problem] = given or problems
    for position, item in enumerate(items):
        try:
            keys.append(_key(item))
        except InvalidInputError as error:
            keys.append(INVALID)
            refusals[position] = as_reply(rpc.LookupResult(error=refusal(error)))
    return keys, refusals


def _key(item: bytes | pb.Problem) -> bytes:
    if isinstance(item, pb.Problem):
        return key_of(item)
    if len(item) != FINGERPRINT_BYTES:
        raise InvalidInputError(f"fingerprint must have {FINGERPRINT_BYTES} bytes")
    return item
