"""The host copy's entries and blocks, and how far each environment has been brought up to date."""

import hashlib
import sqlite3
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from convcache._core import limits
from convcache._core.environment import Environment, environment_order
from convcache._core.fingerprint import fingerprint
from convcache._core.guessing import NEIGHBOURS, NearbyEntry
from convcache._core.position import (
    FARTHEST,
    OTHER_WINDOW,
    REACH,
    UNIT,
    WEIGHTS,
    Position,
    position,
)
from convcache._core.summary import layer_and_input
from convcache._run.host_copy.database import Database, seal, unseal
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc

MAX_BYTES = 1024 * limits.MiB
"""Past this size the environments that were used longest ago are dropped."""

_OF_A_LAYER = 32
_AFTER_EVERY_FINGERPRINT = b"\xff" * 17
_NOWHERE = (None,) * len(Position._fields)

_DISTANCE = " + ".join(
    [f"(window != :window) * {round(OTHER_WINDOW * UNIT)}"]
    + [f"abs({field} - :{field}) * {round(100 * weight)}" for field, weight in WEIGHTS.items()]
)
_SIDE = f"""SELECT * FROM (
    SELECT serial, {_DISTANCE} AS distance FROM entries
    WHERE place = :place AND family = :family AND (taps, window, work) {{0}} (:taps, :window, :work)
    ORDER BY taps {{1}}, window {{1}}, work {{1}} LIMIT {REACH})"""
_NEAREST = f"""SELECT fingerprint, entry, distance FROM (
    SELECT * FROM ({_SIDE.format(">=", "ASC")} UNION ALL {_SIDE.format("<", "DESC")})
    WHERE distance <= {round(FARTHEST * UNIT)} ORDER BY distance LIMIT {NEIGHBOURS}
) CROSS JOIN entries USING (serial) ORDER BY distance, fingerprint"""


@lru_cache(1024)
def place_of(origin: str, environment: Environment) -> bytes:
    """Returns the key of an environment's rows."""
    return hashlib.sha256(ascii((origin, *environment_order(environment))).encode()).digest()[:16]


class State(NamedTuple):
    """How the copy of one environment stands."""

    cursor: str = ""
    """Its place in the change feed. It is empty if the server was never asked."""
    page_token: str | None = ""
    """Where the listing of its entries goes on, or None once the copy has them all."""
    listed_to: bytes = b""
    """The last fingerprint of that listing so far."""
    blocks: pb.Blocks = pb.Blocks()
    is_frozen: bool = False
    synced_at: float = 0
    """When a `run` last began a call that brought it up to date."""

    @property
    def is_complete(self) -> bool:
        return self.page_token is None


class Entries:
    """The rows of one origin.

    Several threads and processes fetch at once. So each write names the cursor that its data was
    fetched under, and does nothing if the copy has moved on since.
    """

    def __init__(self, database: Database, origin: str) -> None:
        self._database, self._origin = database, origin

    def listing(self) -> tuple[rpc.ListEnvironmentsResponse, float]:
        """Returns the namespace's environments, and when they were asked for."""

        def work(sql: sqlite3.Connection) -> tuple[rpc.ListEnvironmentsResponse, float]:
            query = "SELECT listing, synced_at FROM listings WHERE origin = ?"
            row = sql.execute(query, [self._origin]).fetchone()
            kind = rpc.ListEnvironmentsResponse
            return (unseal(kind, *row), row[1]) if row else (kind(), 0)

        return self._database.read(work)

    def set_listing(self, listing: rpc.ListEnvironmentsResponse, began: float) -> None:
        def work(sql: sqlite3.Connection) -> None:
            row = self._origin, seal(listing, float(began)), began
            sql.execute("REPLACE INTO listings VALUES (?, ?, ?)", row)
            sql.execute("DELETE FROM listings WHERE synced_at < ?", [began - 30 * limits.DAY])

        self._database.write(work, syncs=False)

    def state(self, environment: Environment) -> State:
        return self._database.read(lambda sql: _state(sql, self._place(environment)))

    def get(self, environment: Environment, key: bytes) -> tuple[State, pb.Entry | None]:
        place = self._place(environment)

        def work(sql: sqlite3.Connection) -> tuple[State, pb.Entry | None]:
            query = "SELECT entry FROM entries WHERE place = ? AND fingerprint = ?"
            row = sql.execute(query, [place, key]).fetchone()
            return _state(sql, place), unseal(pb.Entry, row[0], place, key) if row else None

        return self._database.read(work)

    def page(
        self, environment: Environment, is_opaque: bool, after: int
    ) -> list[tuple[int, bytes, pb.Entry]]:
        """Returns the first entries that were written after a serial number, with their keys."""
        place = self._place(environment)

        def work(sql: sqlite3.Connection) -> list[tuple[int, bytes, pb.Entry]]:
            rows = sql.execute(
                "SELECT serial, fingerprint, entry FROM entries"
                " WHERE place = ? AND is_opaque = ? AND serial > ? ORDER BY serial LIMIT ?",
                [place, is_opaque, after, limits.PAGE_ITEMS],
            )
            return [
                (serial, key, unseal(pb.Entry, entry, place, key)) for serial, key, entry in rows
            ]

        return self._database.read(work)

    def same_layer(self, environment: Environment, problem: pb.Problem) -> list[pb.Entry]:
        """Returns some entries with a problem's kind and filter, those with its input first."""
        place = self._place(environment)

        def work(sql: sqlite3.Connection) -> list[pb.Entry]:
            query = "SELECT fingerprint, entry FROM entries WHERE place = ? AND layer = ? AND input"
            values = place, *layer_and_input(problem), _OF_A_LAYER
            found = (sql.execute(f"{query} {each} ? LIMIT ?", values) for each in ("=", "!="))
            return [unseal(pb.Entry, entry, place, key) for rows in found for key, entry in rows]

        return self._database.read(work)

    def nearest(self, environment: Environment, where: Position) -> list[NearbyEntry]:
        """Returns the entries that are closest to a position, nearest first."""
        place = self._place(environment)

        def work(sql: sqlite3.Connection) -> list[NearbyEntry]:
            rows = sql.execute(_NEAREST, where._asdict() | {"place": place})
            return [
                NearbyEntry(unseal(pb.Entry, entry, place, key), n / UNIT) for key, entry, n in rows
            ]

        return self._database.read(work)

    def last_serial(self) -> int:
        query = "SELECT coalesce(max(serial), 0) FROM entries"
        return int(self._database.read(lambda sql: sql.execute(query).fetchone()[0]))

    def apply(
        self, environment: Environment, cursor: str, changes: rpc.FollowResponse, began: float
    ) -> bool:
        """Applies the changes since `cursor`. Returns whether the copy is now at their end."""
        rows = _rows(place := self._place(environment), changes.entries)

        def work(sql: sqlite3.Connection) -> bool:
            state = _state(sql, place)
            if state.cursor != cursor:
                return state.cursor == changes.cursor
            _delete(sql, place, changes.deleted)
            if not _put(sql, place, rows) or changes.start_over:
                # The old entries stay until the listing passes them, in case of an outage.
                state = state._replace(page_token="", listed_to=b"")
            if began and not changes.has_more:
                state = state._replace(synced_at=began)
            state = state._replace(blocks=changes.blocks, is_frozen=changes.frozen)
            _set_state(sql, place, state._replace(cursor=changes.cursor))
            return True

        return self._database.write(work, syncs=changes.cursor != cursor)

    def add_page(
        self, environment: Environment, before: State, page: rpc.ListEntriesResponse
    ) -> bool:
        """Goes on with the listing. Returns False if the copy has no room for more."""
        rows = _rows(place := self._place(environment), page.entries)

        def work(sql: sqlite3.Connection) -> bool:
            state = _state(sql, place)
            if (state.cursor, state.page_token) != (before.cursor, before.page_token):
                return True
            last = max(rows) if page.next_page_token else _AFTER_EVERY_FINGERPRINT
            sql.execute(
                "DELETE FROM entries WHERE place = ? AND fingerprint > ? AND fingerprint <= ?",
                [place, state.listed_to, last],
            )
            if fits := _put(sql, place, rows):
                token = page.next_page_token or None
                _set_state(sql, place, state._replace(page_token=token, listed_to=last))
            return fits

        return self._database.write(work)

    def add(
        self, environment: Environment, cursor: str, entries: Iterable[pb.Entry], *absent: bytes
    ) -> bool:
        """Stores entries that were fetched ahead of the listing. Returns whether it did."""
        rows = _rows(place := self._place(environment), entries)

        def work(sql: sqlite3.Connection) -> bool:
            if _state(sql, place).cursor != cursor:
                return False
            _delete(sql, place, absent)
            return _put(sql, place, rows)

        return self._database.write(work, syncs=False)

    def _place(self, environment: Environment) -> bytes:
        return place_of(self._origin, environment)


_Rows = dict[bytes, tuple[object, ...]]


def _rows(place: bytes, entries: Iterable[pb.Entry]) -> _Rows:
    """Does the work that needs no lock."""
    keyed = ((fingerprint(each.problem), each) for each in entries)
    return {
        key: (
            not each.problem.kind,
            *layer_and_input(each.problem),
            *((position(each.problem) if each.candidates else None) or _NOWHERE),
            seal(each, place, key),
        )
        for key, each in keyed
    }


def _state(sql: sqlite3.Connection, place: bytes) -> State:
    if not (row := sql.execute("SELECT * FROM places WHERE place = ?", [place]).fetchone()):
        return State()
    _, cursor, page_token, listed_to, sealed, is_frozen, synced_at = row
    blocks = unseal(pb.Blocks, sealed, place, cursor, page_token, listed_to, is_frozen, synced_at)
    return State(cursor, page_token, listed_to, blocks, is_frozen, synced_at)


def _set_state(sql: sqlite3.Connection, place: bytes, state: State) -> None:
    before = place, state.cursor, state.page_token, state.listed_to
    after = int(state.is_frozen), float(state.synced_at)  # As SQLite gives them back.
    row = *before, seal(state.blocks, *before, *after), *after
    sql.execute("REPLACE INTO places VALUES (?, ?, ?, ?, ?, ?, ?)", row)


def _delete(sql: sqlite3.Connection, place: bytes, keys: Iterable[bytes]) -> None:
    query = "DELETE FROM entries WHERE place = ? AND fingerprint = ?"
    sql.executemany(query, ((place, key) for key in keys))


def _put(sql: sqlite3.Connection, place: bytes, rows: _Rows) -> bool:
    """Stores entries and returns True or, with no room, deletes their old versions."""
    if rows and not _make_room(sql, place):
        _delete(sql, place, rows)
        return False
    query = f"REPLACE INTO entries VALUES (NULL{', ?' * (6 + len(_NOWHERE))})"
    sql.executemany(query, ((place, key, *row) for key, row in rows.items()))
    return True


def _make_room(sql: sqlite3.Connection, keep: bytes) -> bool:
    size = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count,"
    size += " pragma_freelist_count, pragma_page_size"
    oldest = "SELECT place FROM places WHERE place != ? ORDER BY synced_at LIMIT 1"
    while sql.execute(size).fetchone()[0] > MAX_BYTES:
        if not (dropped := sql.execute(oldest, [keep]).fetchone()):
            return False
        sql.execute("DELETE FROM entries WHERE place = ?", dropped)
        sql.execute("DELETE FROM places WHERE place = ?", dropped)
    return True
