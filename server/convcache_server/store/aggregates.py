"""Queries over a whole environment: which algorithms win, and how it differs from another."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa

from convcache._core.fingerprint import short_hash
from convcache._core.geometry import format_shape
from convcache._core.ranking import TOLERANCE
from convcache._core.summary import UNNAMED
from convcache_server.store.rows import ENVIRONMENT_ID, EnvironmentRows
from convcache_server.store.schema import AGGREGATES_INDEX, entries

_IN_ENVIRONMENT = entries.c.environment_id == ENVIRONMENT_ID

_NOTHING = "(nothing is served)"


class Search(NamedTuple):
    """An entry must match each field that is not empty."""

    kind: str = ""
    dtype: str = ""
    algorithm: str = ""
    input: tuple[int, ...] = ()
    """Consecutive sizes to find anywhere in the input's shape. `filter` works the same way."""
    filter: tuple[int, ...] = ()


class Group(NamedTuple):
    kind: str
    dtype: str | None
    algorithm: str
    entries: int
    timed: int


class DiffCounts(NamedTuple):
    """Counts of the problems that two environments share."""

    in_both: int = 0
    changed_winners: int = 0
    slower: int = 0
    faster: int = 0
    different: int = 0


class Change(NamedTuple):
    """A problem that differs between two environments. Changes sort worst first."""

    order: float
    fingerprint: bytes
    changed_winner: bool


class Aggregates(EnvironmentRows):
    def groups(self, search: Search) -> list[Group]:
        """Counts entries by kind, type and winner. Only the search's shapes filter them."""
        by = entries.c["kind", "dtype", "winner"]
        shapes = Search(input=search.input, filter=search.filter)
        # The index holds only a hash of the algorithm, so read the name from one row of each group.
        example = self.database.any_value(entries.c.fingerprint).label("example")
        timed = sa.func.count(entries.c.seconds).label("timed")
        counted = sa.select(*by, example, sa.func.count().label("entries"), timed)
        groups = _by_index(counted.where(*_matching(shapes)), entries).group_by(*by).subquery().c
        name = sa.select(entries.c.algorithm).where(
            _IN_ENVIRONMENT, entries.c.fingerprint == groups.example
        )
        algorithm = sa.func.coalesce(name.scalar_subquery(), _NOTHING)
        query = sa.select(groups.kind, groups.dtype, algorithm, groups.entries, groups.timed)
        return [Group(*row) for row in self.execute(query)]

    def slowest(self, search: Search, start: int, stop: int, total: int) -> list[bytes]:
        """Returns the fingerprints of a slice of the `total` matching entries, slowest first."""
        query = _by_index(sa.select(entries.c.fingerprint).where(*_matching(search)), entries)
        order = -sa.func.coalesce(entries.c.seconds, 0), entries.c.fingerprint
        if start <= total // 2:
            return list(self.execute(query.order_by(*order).slice(start, stop)).scalars())
        # The database sorts all the rows that it skips, so start from the nearer end.
        query = query.order_by(*map(sa.desc, order)).slice(max(total - stop, 0), total - start)
        return list(self.execute(query).scalars())[::-1]

    def count(self) -> int:
        query = sa.select(sa.func.count()).where(_IN_ENVIRONMENT)
        return int(self.execute(query).scalar_one())

    def diff_counts(self, after_id: int) -> DiffCounts:
        return DiffCounts(*self.execute(_DIFF_COUNTS, after=after_id).one())

    def changes(self, after_id: int, count: int, *, only_winners: bool) -> list[Change]:
        query = _CHANGES.where(_CHANGED_WINNER if only_winners else _DIFFERENT).limit(count)
        return [Change(*row) for row in self.execute(query, after=after_id)]


def _matching(search: Search) -> Iterator[sa.ColumnElement[bool]]:
    yield _IN_ENVIRONMENT
    for field in ("kind", "dtype"):
        if wanted := getattr(search, field):
            yield entries.c[field] == wanted
    if search.algorithm == UNNAMED:
        yield entries.c.algorithm == UNNAMED
    elif search.algorithm == _NOTHING:
        yield entries.c.winner.is_(None)
    elif search.algorithm:
        yield entries.c.winner == short_hash(search.algorithm.encode())
    for field in ("input", "filter"):
        if sizes := getattr(search, field):
            yield ("x" + entries.c[f"{field}_shape"] + "x").contains(f"x{format_shape(sizes)}x")


def _by_index(query: Any, *tables: sa.FromClause) -> Any:
    """Forces the covering index. SQLite would use the primary key, and read rows at random."""
    for table in tables:
        query = query.with_hint(table, f"INDEXED BY {AGGREGATES_INDEX.name}", "sqlite")
    return query


def _pairs() -> Any:
    before, after = entries.alias("before"), entries.alias("after")
    # Clamp the times, since PostgreSQL raises an error if a division overflows or underflows.
    earlier, later = (
        sa.case((time < 1e-100, 1e-100), (time > 1e100, 1e100), else_=time)
        for time in (before.c.seconds, after.c.seconds)
    )
    pairs = sa.select(
        before.c.fingerprint,
        before.c.winner.is_distinct_from(after.c.winner).label("changed_winner"),
        (before.c.winner.is_not(None) & after.c.winner.is_(None)).label("lost"),
        (later / earlier).label("slowdown"),
    ).where(
        before.c.environment_id == ENVIRONMENT_ID,
        after.c.environment_id == sa.bindparam("after"),
        before.c.fingerprint == after.c.fingerprint,
    )
    return _by_index(pairs, before, after).subquery().c


_PAIR = _pairs()
_CHANGED_WINNER = _PAIR.changed_winner
_SLOWER, _FASTER = _PAIR.slowdown > TOLERANCE, _PAIR.slowdown < 1 / TOLERANCE
_DIFFERENT = _CHANGED_WINNER | _SLOWER | _FASTER
_DIFF_COUNTS = sa.select(
    sa.func.count(),
    *(sa.func.count(sa.case((c, 1))) for c in (_CHANGED_WINNER, _SLOWER, _FASTER, _DIFFERENT)),
)
# An answer that is lost is worse than any slowdown, and an unknown slowdown counts as none.
_ORDER = sa.case((_PAIR.lost, -1e300), else_=-sa.func.coalesce(_PAIR.slowdown, 1)).label("worst")
_CHANGES = sa.select(_ORDER, _PAIR.fingerprint, _CHANGED_WINNER).order_by(_ORDER, _PAIR.fingerprint)
