"""The Diff RPC, which compares two environments or two namespaces."""

import heapq
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from convcache._core import checks, limits
from convcache._core.answer import look_up
from convcache._core.checks import InvalidInputError
from convcache._core.environment import environment_to_proto
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.service.requests import env_key_of, namespace_of, page_size_of
from convcache_server.store import Change, DiffCounts, EnvironmentKey, Store

# An entry can take 3 MiB.
_READ_AT_ONCE = 16


class _Pair(NamedTuple):
    before: EnvironmentKey
    after: EnvironmentKey


class Comparisons:
    def __init__(self, store: Store) -> None:
        self._store = store

    def diff(self, request: rpc.DiffRequest) -> rpc.DiffResponse:
        if not re.fullmatch("[0-9]{0,10}", request.page_token):
            raise InvalidInputError("page_token did not come from a previous page")
        start = int(request.page_token or 0)
        response, differences = self.compare(request, start, start + page_size_of(request))
        response.differences.extend(next(limits.batches(differences, rpc.Difference.ByteSize), ()))
        if start < (end := start + len(response.differences)) < response.total:
            response.next_page_token = str(end)
        return response

    def compare(
        self, request: rpc.DiffRequest, start: int, stop: int
    ) -> tuple[rpc.DiffResponse, Iterator[rpc.Difference]]:
        """Returns the counts, and a lazy iterator over the differences from `start` to `stop`."""
        counts = rpc.DiffResponse()
        worst: list[tuple[Change, _Pair]] = []
        for pair in self._pairs(request):
            changes = self._compare(pair, request.only_changed_winners, stop, counts)
            merged = heapq.merge(worst, ((c, pair) for c in changes), key=lambda each: each[0])
            worst = list(islice(merged, stop))
        runs = (worst[n : n + _READ_AT_ONCE] for n in range(start, len(worst), _READ_AT_ONCE))
        return counts, (difference for run in runs for difference in self._describe(run))

    def _pairs(self, request: rpc.DiffRequest) -> Iterator[_Pair]:
        sides = {"before": request.before, "after": request.after}
        if request.before.HasField("environment") != request.after.HasField("environment"):
            raise InvalidInputError("environment must be given on both sides, or on neither")
        names, env_keys = [], []
        for field, side in sides.items():
            with checks.within(field):
                names.append(namespace_of(side))
                env_keys += [env_key_of(side)] if side.HasField("environment") else []
        if env_keys:
            yield _Pair(*env_keys)
            return
        for environment in dict.fromkeys(e for n in names for e in self._store.environments(n)):
            yield _Pair(*(EnvironmentKey(name, environment) for name in names))

    def _compare(
        self, pair: _Pair, only_winners: bool, limit: int, counts: rpc.DiffResponse
    ) -> list[Change]:
        """Adds one pair of environments to `counts`, and returns its worst changes."""
        with self._store.reading(pair.after) as after:
            after_count = after.aggregates.count() if after else 0
        with self._store.reading(pair.before) as before:
            before_count = before.aggregates.count() if before else 0
            diff_counts = (
                before.aggregates.diff_counts(after.id) if before and after else DiffCounts()
            )
            listed = diff_counts.changed_winners if only_winners else diff_counts.different
            changes = []
            if before and after and listed:
                changes = before.aggregates.changes(after.id, limit, only_winners=only_winners)

        counts.in_both += diff_counts.in_both
        counts.changed_winners += diff_counts.changed_winners
        counts.slower += diff_counts.slower
        counts.faster += diff_counts.faster
        counts.total += listed
        # These are separate queries, so a concurrent write could make a difference negative.
        counts.only_before += max(before_count - diff_counts.in_both, 0)
        counts.only_after += max(after_count - diff_counts.in_both, 0)
        return changes

    def _describe(self, changes: Sequence[tuple[Change, _Pair]]) -> Iterator[rpc.Difference]:
        """Yields a Difference for each change, skipping entries that have since been deleted."""
        keys: defaultdict[EnvironmentKey, list[bytes]] = defaultdict(list)
        for change, pair in changes:
            for env_key in pair:
                keys[env_key].append(change.fingerprint)
        entries = {env_key: self._load(env_key, keys[env_key]) for env_key in keys}
        for change, pair in changes:
            before, after = (entries[env_key].get(change.fingerprint) for env_key in pair)
            if before is not None and after is not None:
                yield _difference(change, pair, before, after)

    def _load(self, env_key: EnvironmentKey, keys: list[bytes]) -> dict[bytes, pb.Entry]:
        with self._store.reading(env_key) as contents:
            return contents.entries.load(keys) if contents else {}


def _difference(change: Change, pair: _Pair, before: pb.Entry, after: pb.Entry) -> rpc.Difference:
    difference = rpc.Difference(
        environment=environment_to_proto(pair.after.environment),
        problem=after.problem,
        changed_winner=bool(change.changed_winner),
    )
    for entry, answer in ((before, difference.before), (after, difference.after)):
        if (result := look_up(entry)).HasField("answer"):
            answer.CopyFrom(result.answer)
            answer.ClearField("native")
    if difference.before.seconds:
        slowdown = difference.after.seconds / difference.before.seconds
        difference.slowdown = min(slowdown, sys.float_info.max)
    return difference
