"""The Lookup RPC."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple

from convcache._core import checks, limits
from convcache._core.answer import look_up
from convcache._core.checks import InvalidInputError
from convcache._core.fingerprint import FINGERPRINT_BYTES, FINGERPRINT_VERSION
from convcache._core.reply import Reply, as_reply
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.errors import PreconditionError
from convcache_server.service.requests import env_key_of, key_of, limit_of, refusal
from convcache_server.service.result_cache import ResultCache
from convcache_server.service.usage import UsageCounter
from convcache_server.store import Column, Contents, EnvironmentKey, EnvironmentRow, Store, Usage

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
        self._store = store
        self._usage = usage
        self._cache = ResultCache()

    def lookup(self, request: rpc.LookupRequest) -> bytes:
        """Returns a serialized LookupResponse."""
        query = Query.of(request)
        found = self._store.find(query.env_key)
        replies = self._replies(query, found)
        serialized = b"".join(replies)

        if (reply := Reply(serialized)).is_all_hits:
            used = query.keys[: len(replies)]
            usage = Usage(len(used), seconds_saved=reply.tuning_seconds())
        else:
            counts_later = request.will_tune and not (found and found.frozen)
            usage, used = usage_of(
                (key, result)
                for key, result in zip(query.keys, reply.results(), strict=False)
                if not (counts_later and result.wants_tuning)
            )
        if request.repeated or not request.will_tune:
            usage.seconds_saved = 0  # This caller would not have tuned on a miss.
        self._usage.add(query.env_key, usage, used)
        return serialized

    def run(self, query: Query, contents: Contents | None) -> list[bytes]:
        """Returns a serialized reply for each key, up to the size limit of one message."""
        if contents is None:
            replies = [_UNKNOWN_ENVIRONMENT] * len(query.keys)
        else:
            replies = self._find(query, contents)
        for position, reply in query.refusals.items():
            if position < len(replies):
                replies[position] = reply
        return _fitting(replies)

    def _replies(self, query: Query, found: EnvironmentRow | None) -> list[bytes]:
        if found and not query.refusals and all(remembered := self._recall(query, found)):
            return _fitting(remembered)
        with self._store.reading(query.env_key) as contents:
            return self.run(query, contents)

    def _recall(self, query: Query, where: EnvironmentRow | Contents) -> list[Any]:
        """Returns the cached reply for each key, or None where there is none."""
        return list(map(self._cache.get((where.id, query.limit), where.revision).get, query.keys))

    def _find(self, query: Query, contents: Contents) -> list[bytes]:
        """Returns the replies in order, and reads no large entry beyond the end of the message."""
        column: Column = "lookup_reply" if query.limit is None else "entry"

        def reply_of(stored: bytes | None) -> bytes:
            if not stored:
                return _NOT_TUNED
            if query.limit is None:
                return stored
            return as_reply(look_up(pb.Entry.FromString(stored), query.limit))

        replies = self._recall(query, contents)
        missing = [key for key, reply in zip(query.keys, replies, strict=True) if not reply]
        small, read, size = contents.entries.read_small(column, missing), {}, 0
        for position, key in enumerate(query.keys):
            if not replies[position]:
                if (stored := small.get(key)) == b"":
                    stored = contents.entries.read(column, key)
                replies[position] = read[key] = reply_of(stored)
            if (size := size + len(replies[position])) > limits.BATCH_BYTES:
                del replies[position + 1 :]
                break
        self._cache.add((contents.id, query.limit), contents.revision, read)
        return replies


def usage_of(results: Iterable[tuple[bytes, rpc.LookupResult]]) -> tuple[Usage, list[bytes]]:
    """Returns the hit and miss counts, and the fingerprints of the entries that were read."""
    usage, used = Usage(), []
    for key, result in results:
        if key == INVALID:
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
            used.append(key)
    return usage, used


def _fitting(replies: list[bytes]) -> list[bytes]:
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
