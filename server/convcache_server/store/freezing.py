"""Copies a namespace into a frozen one, without holding up its writers.

It reads a snapshot, and writes it in short transactions to a hidden draft. The last renames that.
"""

import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from convcache._core import limits
from convcache._core.checks import InvalidInputError
from convcache.v1.cache_pb2 import Selector
from convcache.v1.service_pb2 import Event
from convcache_server.errors import DatabaseUnavailableError
from convcache_server.store.schema import IS_LISTED, entries, environments, namespaces
from convcache_server.store.store import Store, Tables

_COPIED = environments.c["digest", "device", "library", "version", "tags", "blocks", "revision"]
_ROWS_AT_ONCE = 1000
_PAUSE_SECONDS = 0.002
_INSERT = entries.insert()
_PAGE = (
    sa.select(entries.c.fingerprint, sa.func.length(entries.c.entry))
    .where(entries.c.environment_id == sa.bindparam("id"))
    .where(entries.c.fingerprint > sa.bindparam("after"))
    .order_by(entries.c.fingerprint)
)
_ROWS = _PAGE.with_only_columns(entries).where(entries.c.fingerprint <= sa.bindparam("last"))

_Part = tuple[sa.Row[Any], list[dict[str, Any]]]
"""An environment, and some of its entries."""


class Freeze:
    def __init__(self, store: Store, name: str, request_id: str, event: Event) -> None:
        self._store = store
        self._name, self._request_id, self._event = name, request_id, event
        self._draft = f"freezing-{uuid.uuid4().hex}"
        self._draft_id: int | None = None
        self._copies: dict[int, int] = {}
        self._count = 0

    def copy(self, source: str) -> int | None:
        """Returns the number of entries, or None if a block is still being applied to `source`."""
        with self._store.database.snapshot() as reader:
            if self._was_done(tables := Tables(self._store.database, reader)):
                return tables.namespaces.count_entries(self._name)
            originals = reader.execute(_environments_of(source)).all()
            if not originals:
                raise InvalidInputError(
                    f"namespace {source!r} is empty, so there is nothing to freeze"
                )
            if any(each.blocking_at for each in originals) or tables.everywhere.unannounced():
                return None
            blocked = tables.namespaces.blocked_sources(source)
            try:
                parts = (part for each in originals for part in _parts(reader, each))
                return self._copy(source, parts, blocked, tables.everywhere.all())
            finally:
                self._discard_draft()

    def _copy(
        self, source: str, parts: Iterator[_Part], blocked: frozenset[str], blocks: list[Selector]
    ) -> int | None:
        waiting: list[_Part] = []
        for part in parts:
            if sum(len(rows) + 1 for _, rows in waiting) >= _ROWS_AT_ONCE or _is_large(waiting):
                with self._store.write(self._draft, shared=False) as tables:
                    self._add(tables, waiting)
                waiting = []
                time.sleep(_PAUSE_SECONDS)
            waiting.append(part)

        with self._store.write(self._name, shared=False) as tables:
            if self._was_done(tables):
                return tables.namespaces.count_entries(self._name)
            tables.everywhere.lock(shared=True)
            if tables.everywhere.all() != blocks:  # Their sweep has passed over the hidden draft.
                return None
            self._add(tables, waiting)
            # A row with no entries only counts the look-ups that found nothing under this name.
            tables.namespaces.delete(self._name)
            tables.namespaces.update(
                self._draft, name=self._name, frozen_by=self._request_id, drafted_at=None
            )
            tables.namespaces.set_blocked_sources(self._name, blocked)
            self._event.entries = self._count
            for namespace in (source, self._name):
                tables.history(namespace).add([self._event])
        self._draft_id = None
        return self._count

    def _was_done(self, tables: Tables) -> bool:
        """Returns whether an earlier try of this request succeeded. Raises if the name is taken."""
        by = sa.select(namespaces.c.frozen_by).where(namespaces.c.name == self._name)
        if self._request_id and tables.connection.scalar(by) == self._request_id:
            return True
        if tables.connection.execute(_environments_of(self._name).limit(1)).first():
            raise InvalidInputError(f"name {self._name!r} is taken by a namespace")
        return False

    def _add(self, tables: Tables, parts: list[_Part]) -> None:
        if self._draft_id is None:
            self._draft_id = tables.namespaces.find_or_create(self._draft)
        draft = namespaces.update().where(namespaces.c.id == self._draft_id)
        if not tables.connection.execute(draft, {"drafted_at": tables.namespaces.now}).rowcount:
            raise DatabaseUnavailableError("the freeze stalled for too long")
        for original, rows in parts:
            if original.id not in self._copies:
                row = {column.name: original._mapping[column] for column in _COPIED}
                insert = environments.insert().values(namespace_id=self._draft_id, **row)
                copy: Any = tables.connection.execute(insert).inserted_primary_key
                self._copies[original.id] = copy.id
            for row in rows:
                row["environment_id"] = self._copies[original.id]
            if rows:
                tables.database.execute_many(tables.connection, _INSERT, rows)
            self._count += len(rows)

    def _discard_draft(self) -> None:
        if self._draft_id is not None:
            # If this fails too, a server deletes the draft later.
            with (
                suppress(DatabaseUnavailableError),
                self._store.write(self._draft, shared=False) as tables,
            ):
                tables.namespaces.delete(self._draft)


def _environments_of(name: str) -> Any:
    return sa.select(environments).join(namespaces).where(namespaces.c.name == name, IS_LISTED)


def _parts(reader: sa.Connection, original: sa.Row[Any]) -> Iterator[_Part]:
    yield original, []
    where = {"id": original.id, "after": b""}
    while sizes := reader.execute(_PAGE.limit(_ROWS_AT_ONCE), where).all():
        last, _ = next(limits.batches(sizes, lambda row: row[1]))[-1]
        result = reader.execute(_ROWS, where | {"last": last})
        columns = list(result.keys())
        yield original, [dict(zip(columns, row, strict=True)) for row in result]
        where["after"] = last


def _is_large(parts: list[_Part]) -> bool:
    return sum(len(row["entry"]) for _, rows in parts for row in rows) > limits.MiB
