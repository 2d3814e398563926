"""The searches of the web pages."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from convcache._core import checks, limits
from convcache._core.checks import InvalidInputError
from convcache._core.problem import Problem
from convcache._core.spellings import number_in
from convcache._core.summary import OPAQUE, filter_for
from convcache._core.withholding import is_spelled
from convcache._display.explanation import describe_nearest
from convcache._formats import pasted
from convcache.v1 import cache_pb2 as pb
from convcache.v1.dnn_pb2 import AlgorithmProto
from convcache.v1.service_pb2 import EntryFilter
from convcache_server.service.sweeping import entries_in
from convcache_server.store import EnvironmentKey, Search, Store


class Listing(NamedTuple):
    entries: dict[bytes, pb.Entry]
    """One page of the matching entries."""
    total: int
    wins: Counter[str]
    """How many of the matching entries each algorithm serves."""
    choices: dict[str, list[str]]
    """The kinds, types and algorithms to offer in the search form."""


class Found(NamedTuple):
    entries: dict[bytes, pb.Entry]
    misses: dict[Problem, str]
    """Each problem that has no entry, with a sentence on the nearest one, if there is one."""


class Searching:
    def __init__(self, store: Store) -> None:
        self._store = store

    def matching(self, env_key: EnvironmentKey, where: EntryFilter) -> Iterator[pb.Entry]:
        return (entry for _, entry in entries_in(self._store, [env_key], where))

    def load(self, env_key: EnvironmentKey, keys: list[bytes]) -> dict[bytes, pb.Entry]:
        with self._store.reading(env_key) as contents:
            return contents.entries.load(keys)

    def controls(self, env_key: EnvironmentKey) -> tuple[list[pb.Selector], int]:
        """Returns an environment's blocks and, if it has any, how many entries serve nothing."""
        with self._store.reading(env_key) as contents:
            blocks = contents.obeyed_blocks
            return blocks, contents.aggregates.count_unserved() if blocks else 0

    def find(self, env_key: EnvironmentKey, text: str) -> Found:
        """Returns what a text names, read as `convcache lookup` reads it, or else all that fits."""

        def stored(where: EntryFilter) -> Iterator[pb.Problem]:
            return (entry.problem for entry in self.matching(env_key, where))

        try:
            problems = pasted.resolve(text, env_key.environment, stored)
        except pasted.AmbiguousError as error:
            problems = list(error.fits)
        except InvalidInputError:  # The text names nothing in this environment.
            problems = []
        entries = self.load(env_key, [each.fingerprint for each in problems[: pasted.MAX_FITS]])
        missing = (each for each in problems[: pasted.MAX_FITS] if each.fingerprint not in entries)
        misses = {}
        for each in islice(missing, 10):
            alike = stored(filter_for(each.to_proto())) if each.kind != OPAQUE else ()
            misses[each] = describe_nearest(each.to_proto(), alike)
        return Found(entries, misses)

    def search(
        self, env_key: EnvironmentKey, search: Search, algorithm: str, offset: int, count: int
    ) -> Listing:
        """Lists an environment's entries. The `algorithm` is in any spelling that a block takes."""
        given = {"kind": search.kind, "dtype": search.dtype, "algorithm": algorithm}
        for field, text in given.items():
            checks.text(field, text, limits.VARIANT_BYTES)
        with self._store.reading(env_key) as contents:
            groups = contents.aggregates.groups(search)
            if algorithm:
                spelled = (
                    x.algorithm
                    for x in groups
                    if is_spelled(_winner(x), algorithm) or x.algorithm == algorithm
                )
                search = search._replace(algorithms=tuple(set(spelled)))
            total, wins = 0, Counter[str]()
            for group in groups:
                is_its_winner = search.algorithms is None or group.algorithm in search.algorithms
                if (
                    is_its_winner
                    and search.kind in ("", group.kind)
                    and search.dtype in ("", group.dtype)
                ):
                    total += group.entries
                    # MIOpen's perf-db holds solvers' parameters, which say nothing of what wins.
                    is_aside = group.kind == OPAQUE and search.kind != OPAQUE
                    wins[group.algorithm] += group.timed if is_aside else group.entries
            keys = (
                contents.aggregates.slowest(search, offset, offset + count, total)
                if offset < total
                else []
            )
            found = contents.entries.load(keys)
        choices = {
            field: sorted(filter(None, {text, *(getattr(group, field) for group in groups)}))
            for field, text in given.items()
        }
        return Listing({key: found[key] for key in keys if key in found}, total, +wins, choices)


def _winner(group: Any) -> pb.Candidate:
    if (numbered := number_in(group.algorithm)) is not None:
        return pb.Candidate(algorithm=numbered)
    return pb.Candidate(
        name=group.algorithm,
        algorithm=AlgorithmProto(algo_id=group.algo_id if group.algo_id is not None else -1),
    )
