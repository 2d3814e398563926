"""Queries that only the web pages need."""

from collections import Counter
from typing import NamedTuple

from convcache._core import checks, limits
from convcache._core.checks import InvalidInputError
from convcache._core.summary import OPAQUE, summarize
from convcache._formats import pasted
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import EntryFilter
from convcache_server.store import EnvironmentInfo, EnvironmentKey, Search, Store

_MAX_ID_MATCHES = 10


class Listing(NamedTuple):
    entries: dict[bytes, pb.Entry]
    """One page of the matching entries."""
    total: int
    wins: Counter[str]
    """How many of the matching entries each algorithm serves."""
    choices: dict[str, list[str]]
    """The kinds, types and algorithms to offer in the search form."""


class Browsing:
    def __init__(self, store: Store) -> None:
        self._store = store

    def environment_infos(self) -> list[EnvironmentInfo]:
        with self._store.read() as tables:
            return tables.environments.infos()

    def namespaces(self) -> list[str]:
        """Returns all namespace names, including empty ones that have had look-ups."""
        with self._store.read() as tables:
            return tables.namespaces.names()

    def obeyed_blocks(self, env_key: EnvironmentKey) -> list[pb.Selector]:
        with self._store.read() as tables:
            return tables.environments.obeyed_blocks(env_key)

    def overlap(self, one: EnvironmentInfo, other: EnvironmentInfo) -> bool:
        """Returns whether two environments share a noticeable part of either's problems."""
        for first, second in ((one, other), (other, one)):
            with self._store.reading(first.key) as contents:
                if contents and contents.aggregates.overlaps(second.id):
                    return True
        return False

    def find(self, env_key: EnvironmentKey, text: str) -> dict[bytes, pb.Entry]:
        """Returns the entries that a text names, read as `convcache lookup` reads it."""
        with self._store.reading(env_key) as contents:
            if contents is None:
                return {}
            entries = contents.entries
            if pasted.is_id(text):
                return entries.page(
                    EntryFilter(fingerprint_prefix=text), b"", _MAX_ID_MATCHES
                ).entries

            def with_shapes(problem: pb.Problem) -> list[pb.Problem]:
                ours = summarize(problem)
                where = EntryFilter(
                    input_shape=ours.input_shape or "", filter_shapes=[ours.filter_shape or ""]
                )
                return [
                    e.problem for e in entries.page(where, b"", limits.PAGE_ITEMS).entries.values()
                ]

            try:
                problems = pasted.resolve(
                    text, env_key.environment, lambda p: entries.load([p.fingerprint]), with_shapes
                )
            except InvalidInputError:  # The text cannot name a problem in this kind of environment.
                return {}
            return entries.load(problem.fingerprint for problem in problems)

    def search(self, env_key: EnvironmentKey, search: Search, offset: int, count: int) -> Listing:
        wanted = {"kind": search.kind, "dtype": search.dtype, "algorithm": search.algorithm}
        for field, text in wanted.items():
            checks.text(field, text, limits.VARIANT_BYTES)
        with self._store.reading(env_key) as contents:
            groups = contents.aggregates.groups(search) if contents else []
            total, wins = 0, Counter[str]()
            for group in groups:
                if all(text in ("", getattr(group, field)) for field, text in wanted.items()):
                    total += group.entries
                    # MIOpen's perf-db holds solvers' parameters, which say nothing of what wins.
                    is_aside = group.kind == OPAQUE and search.kind != OPAQUE
                    wins[group.algorithm] += group.timed if is_aside else group.entries
            page = {}
            if contents and offset < total:
                keys = contents.aggregates.slowest(search, offset, offset + count, total)
                found = contents.entries.load(keys)
                page = {key: found[key] for key in keys if key in found}
        choices = {
            field: sorted(filter(None, {text, *(getattr(group, field) for group in groups)}))
            for field, text in wanted.items()
        }
        return Listing(page, total, +wins, choices)
