"""The nearest-neighbour query behind suggestions."""

from typing import Any

import sqlalchemy as sa

from convcache.v1 import cache_pb2 as pb
from convcache_server.similarity.guessing import NEIGHBOURS, NearbyEntry
from convcache_server.similarity.position import FARTHEST, OTHER_WINDOW, STEPS, WEIGHTS, Position
from convcache_server.store.rows import ENVIRONMENT_ID, EnvironmentRows
from convcache_server.store.schema import POSITION_COLUMNS, entries

# How many index rows to consider on each side of the position, which bounds the cost at any size.
# The index groups equal windows and orders them by work, so these are the likeliest neighbours.
_REACH = 1000

_COLUMNS = {field: entries.c[name] for field, name in POSITION_COLUMNS.items()}
_WANTED = {field: sa.bindparam(field, type_=column.type) for field, column in _COLUMNS.items()}
_ORDER = ("taps", "window", "work")
# Distances are integers, which are faster to add and tie the same way on every database.
_UNIT = 100 * STEPS


def _side(*, above: bool) -> sa.Select[Any]:
    distance: sa.ColumnElement[int] = sa.case(
        (_COLUMNS["window"] == _WANTED["window"], 0), else_=round(OTHER_WINDOW * _UNIT)
    )
    for field, weight in WEIGHTS.items():
        gap = sa.func.abs(_COLUMNS[field] - _WANTED[field], type_=sa.Integer)
        distance += gap * round(100 * weight)
    here, wanted = (sa.tuple_(*(each[field] for field in _ORDER)) for each in (_COLUMNS, _WANTED))
    in_index = (*_COLUMNS.values(), entries.c.fingerprint)[1:]
    rows = (
        sa.select(entries.c.fingerprint, distance.label("distance"))
        .where(entries.c.environment_id == ENVIRONMENT_ID, _COLUMNS["family"] == _WANTED["family"])
        .where(here >= wanted if above else here < wanted)
        .order_by(*(column if above else column.desc() for column in in_index))
        .limit(_REACH)
    )
    return sa.select(rows.subquery())


def _nearest() -> sa.Select[Any]:
    both = sa.union_all(_side(above=True), _side(above=False)).subquery()
    best = (
        sa.select(both)
        .where(both.c.distance <= round(FARTHEST * _UNIT))
        .order_by(both.c.distance, both.c.fingerprint)
        .limit(NEIGHBOURS)
        .subquery()
    )
    entry = sa.select(entries.c.entry).where(
        entries.c.environment_id == ENVIRONMENT_ID, entries.c.fingerprint == best.c.fingerprint
    )
    query = sa.select(entry.scalar_subquery(), best.c.distance)
    return query.order_by(best.c.distance, best.c.fingerprint)


_NEAREST = _nearest()


def nearest(rows: EnvironmentRows, position: Position) -> list[NearbyEntry]:
    """Returns the entries closest to a position, nearest first."""
    found = rows.execute(_NEAREST, **position._asdict()).all()
    return [NearbyEntry(pb.Entry.FromString(entry), distance / _UNIT) for entry, distance in found]
