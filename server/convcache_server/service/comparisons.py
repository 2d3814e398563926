"""The Diff RPC, which compares two environments or two namespaces."""

import re
import secrets
import sys
from array import array
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any, NamedTuple, cast

from convcache._core import checks, limits
from convcache._core.answer import look_up, scratch_size_of
from convcache._core.checks import InvalidInputError
from convcache._core.environment import environment_to_proto
from convcache._core.fingerprint import FINGERPRINT_BYTES
from convcache._core.pins import is_pinned
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.service.requests import env_key_of, namespace_of, page_size_of
from convcache_server.store import Change, EnvironmentKey, Store, winner_of

# An entry can take 3 MiB.
_READ_AT_ONCE = 16
_MAX_REMEMBERED = 8
# The order of a problem that only one side has. That of a shared problem is at most 0.
_ONLY_BEFORE, _ONLY_AFTER = 1, 2
# An offset and the listing's id, or nothing for the first page.
_TOKEN = re.compile(r"(?:([0-9]{1,10})(\.[0-9a-f]{16}))?")


class Pair(NamedTuple):
    before: EnvironmentKey
    after: EnvironmentKey


class Comparison(NamedTuple):
    """The counts, and the differing problems in order, packed into 20 bytes each."""

    counts: rpc.DiffResponse
    pairs: list[Pair]
    fingerprints: bytes
    pair_indexes: Sequence[int]

    def problems(self, start: int, stop: int) -> list[tuple[Pair, bytes]]:
        size = FINGERPRINT_BYTES
        return [
            (self.pairs[index], self.fingerprints[n * size : (n + 1) * size])
            for n, index in enumerate(self.pair_indexes[start:stop], start)
        ]


class Comparisons:
    def __init__(self, store: Store) -> None:
        self._store = store
        # Comparing reads both sides in full, so doing it again for each page would be quadratic.
        # Diff has one thread, and so this needs no lock.
        self._unfinished: OrderedDict[tuple[str, bytes], Comparison] = OrderedDict()

    def diff(self, request: rpc.DiffRequest) -> rpc.DiffResponse:
        if not (token := _TOKEN.fullmatch(request.page_token)):
            raise InvalidInputError("page_token did not come from a previous page")
        start, listing_id = int(token[1] or 0), token[2] or f".{secrets.token_hex(8)}"
        stop = start + page_size_of(request)
        request.page_token, request.page_size = "", 0
        key = listing_id, request.SerializeToString(deterministic=True)
        # The first page sorts only its own rows. The second computes the full order, and keeps it.
        comparison = self._unfinished.pop(key, None) or self.compare(
            request, None if start else stop
        )

        response, size, end = deepcopy(comparison.counts), 0, start
        for difference in self.describe(comparison.problems(start, stop)):
            size += difference.ByteSize() if difference else 0
            if response.differences and size > limits.BATCH_BYTES:
                break
            response.differences.extend([difference] if difference else [])
            end += 1
        if start < end < response.total:
            response.next_page_token = f"{end}{listing_id}"
            if start:
                self._unfinished[key] = comparison
                if len(self._unfinished) > _MAX_REMEMBERED:
                    self._unfinished.popitem(last=False)
        return response

    def compare(self, request: rpc.DiffRequest, limit: int | None) -> Comparison:
        """Counts all the differences, and orders the worst `limit` of them."""
        counts, pairs = Counter[str](), self._pairs(request)
        worst: list[tuple[Change, int]] = []
        for index, pair in enumerate(pairs):
            worst += ((change, index) for change in self._compare(pair, request, limit, counts))
            if limit:
                worst = sorted(worst)[:limit]
        worst.sort()
        fingerprints = b"".join(key for (_, key), _ in worst)
        indexes = array("I", (index for _, index in worst))
        return Comparison(rpc.DiffResponse(**cast(Any, counts)), pairs, fingerprints, indexes)

    def describe(self, problems: Sequence[tuple[Pair, bytes]]) -> Iterator[rpc.Difference | None]:
        """Lazily yields each problem's Difference, or None if its entries have been deleted."""
        for start in range(0, len(problems), _READ_AT_ONCE):
            run, keys = problems[start : start + _READ_AT_ONCE], defaultdict(list)
            for pair, key in run:
                for env_key in pair:
                    keys[env_key].append(key)
            entries = {env_key: self._load(env_key, keys[env_key]) for env_key in keys}
            for pair, key in run:
                yield _difference(pair, *(entries[env_key].get(key) for env_key in pair))

    def _pairs(self, request: rpc.DiffRequest) -> list[Pair]:
        if request.before.HasField("environment") != request.after.HasField("environment"):
            raise InvalidInputError("environment must be given on both sides, or on neither")
        names, env_keys = [], []
        for field, side in (("before", request.before), ("after", request.after)):
            with checks.within(field):
                names.append(namespace_of(side))
                env_keys += [env_key_of(side)] if side.HasField("environment") else []
        if env_keys:
            return [Pair(*env_keys)]
        with self._store.read() as tables:
            known = [key.environment for name in names for key in tables.environments.of(name)]
        return [Pair(*(EnvironmentKey(n, each) for n in names)) for each in dict.fromkeys(known)]

    def _compare(
        self, pair: Pair, request: rpc.DiffRequest, limit: int | None, counts: Counter[str]
    ) -> list[Change]:
        """Adds one pair of environments to `counts`, and returns its worst changes."""
        before_id, after_id = (row.id for row in map(self._store.find, pair))
        with self._store.reading(pair.before) as before:
            counts.update(shared := before.aggregates.diff_counts(after_id, request))
            changes = before.aggregates.changes(after_id, request, limit) if shared["total"] else []
        for env_key, other, field, order in (
            (pair.before, after_id, "only_before", _ONLY_BEFORE),
            (pair.after, before_id, "only_after", _ONLY_AFTER),
        ):
            with self._store.reading(env_key) as side:
                # These are separate queries, so a concurrent write could make this negative.
                counts[field] += (alone := max(side.aggregates.count() - shared["in_both"], 0))
                if alone and request.every_change and not request.only_changed_winners:
                    counts["total"] += alone
                    changes += ((order, key) for key in side.aggregates.missing_from(other, limit))
        return changes

    def _load(self, env_key: EnvironmentKey, keys: list[bytes]) -> dict[bytes, pb.Entry]:
        with self._store.reading(env_key) as contents:
            return contents.entries.load(keys)


def _difference(
    pair: Pair, before: pb.Entry | None, after: pb.Entry | None
) -> rpc.Difference | None:
    if (either := after or before) is None:
        return None
    difference = rpc.Difference(
        environment=environment_to_proto(pair.after.environment),
        problem=either.problem,
        only_before=after is None,
        only_after=before is None,
    )
    winners = []
    for entry, answer in ((before, difference.before), (after, difference.after)):
        if entry and (result := look_up(entry)).HasField("answer"):
            winners.append(winner_of(result.answer))
            answer.CopyFrom(result.answer)
            answer.ClearField("native")
    if before and after:
        sizes = map(scratch_size_of, (difference.before, difference.after))
        difference.changed_winner = len(winners) == 1 or len(set(winners)) == 2
        difference.changed_workspace = len(set(sizes)) == 2
        difference.changed_pin = is_pinned(before) != is_pinned(after)
    if difference.before.seconds:
        slowdown = difference.after.seconds / difference.before.seconds
        difference.slowdown = min(slowdown, sys.float_info.max)
    return difference
