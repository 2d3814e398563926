"""Questions that read a whole environment: what wins there, and how it differs from another."""

from typing import Any, NamedTuple

import sqlalchemy as sa

from convcache._core.geometry import format_shape
from convcache._core.ranking import TOLERANCE
from convcache_server.store.rows import HERE, EnvironmentRows
from convcache_server.store.schema import entries


class Search(NamedTuple):
    """An entry must match each field that is not empty."""

    kind: str = ""
    dtype: str = ""
    algorithm: str = ""
    input: tuple[int, ...] = ()
    """Sizes that stand together anywhere in its shape. Likewise the next."""
    filter: tuple[int, ...] = ()


class Group(NamedTuple):
    kind: str
    dtype: str | None
    algorithm: str | None
    entries: int


class Tally(NamedTuple):
    """Of the problems that two environments share."""

    in_both: int = 0
    changed_winners: int = 0
    slower: int = 0
    faster: int = 0
    different: int = 0


class Change(NamedTuple):
    """In the order of a listing."""

    order: float
    fingerprint: bytes
    changed_winner: bool


class Surveys(EnvironmentRows):
    def groups(self, search: Search) -> list[Group]:
        """Counts the entries that have the search's shapes, whatever else it asks for."""
        by = entries.c["kind", "dtype", "algorithm"]
        shapes = Search(input=search.input, filter=search.filter)
        query = sa.select(*by, sa.func.count()).where(*self._matching(shapes)).group_by(*by)
        return [Group(*row) for row in self.execute(query)]

    def slowest(self, search: Search, offset: int, count: int) -> list[bytes]:
        """The fingerprints of those that match, by the time of what they serve."""
        query = sa.select(entries.c.fingerprint).where(*self._matching(search))
        query = query.order_by(sa.func.coalesce(entries.c.seconds, 0).desc(), entries.c.fingerprint)
        return list(self.execute(query.offset(offset).limit(count)).scalars())

    def count(self) -> int:
        query = sa.select(sa.func.count()).where(entries.c.environment_id == HERE)
        return int(self.execute(query).scalar_one())

    def tally(self, after_id: int) -> Tally:
        return Tally(*self.execute(_TALLY, after=after_id).one())

    def changes(self, after_id: int, count: int, *, only_winners: bool) -> list[Change]:
        query = _CHANGES.where(_CHANGED_WINNER if only_winners else _DIFFERENT).limit(count)
        return [Change(*row) for row in self.execute(query, after=after_id)]

    def _matching(self, search: Search) -> list[sa.ColumnElement[bool]]:
        conditions = [self.database.in_storage_order(entries, entries.c.environment_id == HERE)]
        for field in ("kind", "dtype", "algorithm"):
            if wanted := getattr(search, field):
                conditions.append(entries.c[field] == wanted)
        for field in ("input", "filter"):
            if sizes := getattr(search, field):
                shape = "x" + entries.c[f"{field}_shape"] + "x"
                conditions.append(shape.contains(f"x{format_shape(sizes)}x"))
        return conditions


def _pairs() -> Any:
    before, after = entries.alias("before"), entries.alias("after")
    # Past these bounds, PostgreSQL would raise rather than give infinity or zero.
    earlier, later = (
        sa.case((time < 1e-100, 1e-100), (time > 1e100, 1e100), else_=time)
        for time in (before.c.seconds, after.c.seconds)
    )
    return (
        sa.select(
            before.c.fingerprint,
            before.c.winner.is_distinct_from(after.c.winner).label("changed_winner"),
            (before.c.winner.is_not(None) & after.c.winner.is_(None)).label("lost"),
            (later / earlier).label("slowdown"),
        )
        .where(before.c.environment_id == HERE, after.c.environment_id == sa.bindparam("after"))
        .where(before.c.fingerprint == after.c.fingerprint)
        .subquery()
        .c
    )


_PAIR = _pairs()
_CHANGED_WINNER = _PAIR.changed_winner
_SLOWER, _FASTER = _PAIR.slowdown > TOLERANCE, _PAIR.slowdown < 1 / TOLERANCE
_DIFFERENT = _CHANGED_WINNER | _SLOWER | _FASTER
_TALLY = sa.select(
    sa.func.count(),
    *(sa.func.count(sa.case((c, 1))) for c in (_CHANGED_WINNER, _SLOWER, _FASTER, _DIFFERENT)),
)
# An answer that is lost is worse than any slowdown, and an unknown slowdown counts as none.
_ORDER = sa.case((_PAIR.lost, -1e300), else_=-sa.func.coalesce(_PAIR.slowdown, 1)).label("worst")
_CHANGES = sa.select(_ORDER, _PAIR.fingerprint, _CHANGED_WINNER).order_by(_ORDER, _PAIR.fingerprint)
