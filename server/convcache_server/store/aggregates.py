"""Queries over a whole environment: what wins, what is near a problem, and what differs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa

from convcache._core.fingerprint import short_hash
from convcache._core.guessing import NEIGHBOURS, NearbyEntry
from convcache._core.position import FARTHEST, OTHER_WINDOW, REACH, UNIT, WEIGHTS, Position
from convcache._core.ranking import TOLERANCE
from convcache._core.summary import UNNAMED, format_shape
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import DiffRequest
from convcache_server.store.rows import ENVIRONMENT_ID, EnvironmentRows, by_index
from convcache_server.store.schema import POSITION_COLUMNS, entries

_IN_ENVIRONMENT = entries.c.environment_id == ENVIRONMENT_ID
_KEYS = sa.select(entries.c.fingerprint).where(_IN_ENVIRONMENT).order_by(entries.c.fingerprint)

NOTHING = "(nothing is served)"
_SAMPLE = 200

_COLUMNS = {field: entries.c[name] for field, name in POSITION_COLUMNS.items()}
_WANTED = {field: sa.bindparam(field, type_=column.type) for field, column in _COLUMNS.items()}
_INDEX_ORDER = ("taps", "window", "work")


class Search(NamedTuple):
    """An entry must match each field that is not empty."""

    kind: str = ""
    dtype: str = ""
    algorithms: tuple[str, ...] | None = None
    """Any of these, as `groups` names them."""
    input: tuple[int, ...] = ()
    """Consecutive sizes to find anywhere in the input's shape. `filter` works the same way."""
    filter: tuple[int, ...] = ()
    kernel: tuple[int, ...] = ()
    pinned: bool = False


Change = tuple[float, bytes]
"""A sort key that puts the worst change first, and the fingerprint of the problem."""


class Aggregates(EnvironmentRows):
    def groups(self, search: Search) -> list[Any]:
        """Counts `entries`, and the `timed` ones, by `kind`, `dtype` and winning `algorithm`.

        It ignores the search's filters on those three.
        """
        by = entries.c["kind", "dtype", "winner"]
        rest = search._replace(kind="", dtype="", algorithms=None)
        # The index holds only a hash of the algorithm, so read the name from one row of each group.
        example = self.database.any_value(entries.c.fingerprint).label("example")
        timed = sa.func.count(entries.c.seconds).label("timed")
        counted = sa.select(*by, example, sa.func.count().label("entries"), timed)
        groups = by_index(counted.where(*_matching(rest)), entries).group_by(*by).subquery().c
        name, number = (
            sa.select(column)
            .where(_IN_ENVIRONMENT, entries.c.fingerprint == groups.example)
            .scalar_subquery()
            for column in entries.c["algorithm", "algo_id"]
        )
        winner = sa.func.coalesce(name, NOTHING).label("algorithm"), number.label("algo_id")
        query = sa.select(groups.kind, groups.dtype, *winner, groups.entries, groups.timed)
        return list(self.execute(query))

    def slowest(self, search: Search, start: int, stop: int, total: int) -> list[bytes]:
        """Returns the fingerprints of a slice of the `total` matching entries.

        Those that serve nothing come first, and then the slowest.
        """
        query = by_index(sa.select(entries.c.fingerprint).where(*_matching(search)), entries)
        seconds = sa.case(
            (entries.c.winner.is_(None), 1e300), else_=sa.func.coalesce(entries.c.seconds, 0)
        )
        order = -seconds, entries.c.fingerprint
        if start <= total // 2:
            return list(self.execute(query.order_by(*order).slice(start, stop)).scalars())
        # The database sorts all the rows that it skips, so start from the nearer end.
        query = query.order_by(*map(sa.desc, order)).slice(max(total - stop, 0), total - start)
        return list(self.execute(query).scalars())[::-1]

    def nearest(self, position: Position) -> list[NearbyEntry]:
        """Returns the entries closest to a position, nearest first."""
        found = self.execute(_NEAREST, **position._asdict()).all()
        return [NearbyEntry(pb.Entry.FromString(entry), steps / UNIT) for entry, steps in found]

    def count(self) -> int:
        query = sa.select(sa.func.count()).where(_IN_ENVIRONMENT)
        return int(self.execute(query).scalar_one())

    def count_unserved(self) -> int:
        query = sa.select(sa.func.count()).where(_IN_ENVIRONMENT, entries.c.winner.is_(None))
        return int(self.execute(by_index(query, entries)).scalar_one())

    def diff_counts(self, after_id: int, request: DiffRequest) -> dict[str, int]:
        """Counts the problems that both environments have, by the fields of a DiffResponse."""
        query = _DIFF_COUNTS.add_columns(_count(_listed(request)).label("total"))
        return dict(self.execute(query, after=after_id).mappings().one())

    def changes(self, after_id: int, request: DiffRequest, limit: int | None) -> list[Change]:
        """Returns the worst changes among the problems that both environments have."""
        query = _CHANGES.where(_listed(request)).limit(limit)
        return list(map(tuple, self.execute(query, after=after_id)))

    def missing_from(self, other_id: int, limit: int | None) -> list[bytes]:
        """Returns the fingerprints that another environment lacks, in order."""
        query = _KEYS.where(~is_in(other_id, entries.c.fingerprint))
        return list(self.execute(query.limit(limit)).scalars())

    def overlaps(self, other_id: int) -> bool:
        """Returns whether another environment has any of a sample of this one's problems."""
        sample = _KEYS.limit(_SAMPLE).subquery()
        shared = sa.select(sample).where(is_in(other_id, sample.c.fingerprint))
        return self.execute(shared.limit(1)).first() is not None


def is_in(environment_id: int, fingerprint: sa.ColumnElement[bytes]) -> sa.Exists:
    other = entries.alias("other")
    return sa.exists().where(
        other.c.environment_id == environment_id, other.c.fingerprint == fingerprint
    )


def has_sizes(tensor: str, sizes: str) -> sa.ColumnElement[bool]:
    """Returns the condition that the "input" or the "filter" has these sizes in a row."""
    return ("x" + entries.c[f"{tensor}_shape"] + "x").contains(f"x{sizes}x", autoescape=True)


def _count(condition: sa.ColumnElement[bool]) -> sa.ColumnElement[int]:
    return sa.func.count(sa.case((condition, 1)))


def _matching(search: Search) -> Iterator[sa.ColumnElement[bool]]:
    yield _IN_ENVIRONMENT
    for field in ("kind", "dtype"):
        if wanted := getattr(search, field):
            yield entries.c[field] == wanted
    if search.algorithms == (UNNAMED,):
        yield entries.c.algorithm == UNNAMED
    elif search.algorithms == (NOTHING,):
        yield entries.c.winner.is_(None)
    elif search.algorithms is not None:
        yield entries.c.winner.in_([short_hash(each.encode()) for each in search.algorithms])
    if search.pinned:
        yield entries.c.has_pin
    for field in ("input", "filter"):
        if sizes := getattr(search, field):
            yield has_sizes(field, format_shape(sizes))
    if search.kernel:  # It follows exactly two sizes.
        shape, kernel = entries.c.filter_shape, format_shape(search.kernel)
        yield shape.like(f"%x%x{kernel}") & ~shape.like(f"%x%x%x{kernel}")


def _listed(request: DiffRequest) -> Any:
    """Returns the condition for the differences that a request asks to have listed."""
    if request.only_changed_winners:
        return _PAIR.changed_winner
    others = _PAIR.changed_workspace | _PAIR.changed_pin
    return _DIFFERENT | others if request.every_change else _DIFFERENT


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
        before.c.workspace.is_distinct_from(after.c.workspace).label("changed_workspace"),
        (before.c.has_pin != after.c.has_pin).label("changed_pin"),
        (later / earlier).label("slowdown"),
    ).where(
        before.c.environment_id == ENVIRONMENT_ID,
        after.c.environment_id == sa.bindparam("after"),
        before.c.fingerprint == after.c.fingerprint,
    )
    return by_index(pairs, before, after).subquery().c


_PAIR = _pairs()
_SLOWER, _FASTER = _PAIR.slowdown > TOLERANCE, _PAIR.slowdown < 1 / TOLERANCE
_DIFFERENT = _PAIR.changed_winner | _SLOWER | _FASTER
_DIFF_COUNTS = sa.select(
    sa.func.count().label("in_both"),
    _count(_PAIR.changed_winner).label("changed_winners"),
    _count(_SLOWER).label("slower"),
    _count(_FASTER).label("faster"),
)
# An answer that is lost is worse than any slowdown, and an unknown slowdown counts as none.
# Other workspaces and pins come after all changes of winner or time.
_ORDER = sa.case(
    (_PAIR.lost, -1e300), (_DIFFERENT, -sa.func.coalesce(_PAIR.slowdown, 1)), else_=0
).label("worst")
_CHANGES = sa.select(_ORDER, _PAIR.fingerprint).order_by(_ORDER, _PAIR.fingerprint)


def _side(*, above: bool) -> sa.Select[Any]:
    distance: sa.ColumnElement[int] = sa.case(
        (_COLUMNS["window"] == _WANTED["window"], 0), else_=round(OTHER_WINDOW * UNIT)
    )
    for field, weight in WEIGHTS.items():
        gap = sa.func.abs(_COLUMNS[field] - _WANTED[field], type_=sa.Integer)
        distance += gap * round(100 * weight)
    here, wanted = (
        sa.tuple_(*(each[field] for field in _INDEX_ORDER)) for each in (_COLUMNS, _WANTED)
    )
    in_index = (*_COLUMNS.values(), entries.c.fingerprint)[1:]
    rows = (
        sa.select(entries.c.fingerprint, distance.label("distance"))
        .where(_IN_ENVIRONMENT, _COLUMNS["family"] == _WANTED["family"])
        .where(here >= wanted if above else here < wanted)
        .order_by(*(column if above else column.desc() for column in in_index))
        .limit(REACH)
    )
    return sa.select(rows.subquery())


def _nearest() -> sa.Select[Any]:
    both = sa.union_all(_side(above=True), _side(above=False)).subquery()
    best = (
        sa.select(both)
        .where(both.c.distance <= round(FARTHEST * UNIT))
        .order_by(both.c.distance, both.c.fingerprint)
        .limit(NEIGHBOURS)
        .subquery()
    )
    entry = sa.select(entries.c.entry).where(
        _IN_ENVIRONMENT, entries.c.fingerprint == best.c.fingerprint
    )
    query = sa.select(entry.scalar_subquery(), best.c.distance)
    return query.order_by(best.c.distance, best.c.fingerprint)


_NEAREST = _nearest()
