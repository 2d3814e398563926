"""The `namespaces` table, and operations on a whole namespace."""

import json
from collections.abc import Collection

import sqlalchemy as sa

from convcache.v1.service_pb2 import NamespaceInfo
from convcache_server.store.database import Database
from convcache_server.store.schema import IS_LISTED, entries, environments, namespaces

IS_VISIBLE = namespaces.c.drafted_at.is_(None)

_FROZEN = sa.select(namespaces.c.id).where(
    namespaces.c.name == sa.bindparam("name"), namespaces.c.frozen_by.is_not(None)
)


def find_or_create(database: Database, connection: sa.Connection, name: str) -> int:
    """Returns a namespace's id."""
    query = sa.select(namespaces.c.id).where(namespaces.c.name == name)
    while (namespace_id := connection.scalar(query)) is None:
        connection.execute(database.insert(namespaces).on_conflict_do_nothing(), {"name": name})
    return int(namespace_id)


def is_frozen(connection: sa.Connection, name: str) -> bool:
    return connection.scalar(_FROZEN, {"name": name}) is not None


def is_frozen_with_driver(database: Database, name: str) -> bool:
    """Does the same as `is_frozen`, on the fast path of `Database.read_rows`."""
    return bool(database.read_rows(_FROZEN, {"name": name}))


def blocked_sources(connection: sa.Connection, name: str) -> frozenset[str]:
    query = sa.select(namespaces.c.blocked_sources).where(namespaces.c.name == name)
    return parse_sources(connection.scalar(query))


def parse_sources(stored: str | None) -> frozenset[str]:
    return frozenset(json.loads(stored) if stored else ())


def set_blocked_sources(connection: sa.Connection, number: int, sources: Collection[str]) -> None:
    stored = json.dumps(sorted(sources), ensure_ascii=False) if sources else None
    update = namespaces.update().where(namespaces.c.id == number)
    connection.execute(update, {"blocked_sources": stored})


def list_all(connection: sa.Connection) -> list[NamespaceInfo]:
    """Returns the namespaces that have an environment, sorted, without their counts."""
    # A row with no environment only counts the look-ups that found nothing there.
    is_filled = sa.exists().where(environments.c.namespace_id == namespaces.c.id, IS_LISTED)
    query = sa.select(*namespaces.c["name", "frozen_by"]).where(is_filled, IS_VISIBLE)
    rows = connection.execute(query)
    found = (NamespaceInfo(name=name, frozen=by is not None) for name, by in rows)
    return sorted(found, key=lambda each: each.name)


def names(connection: sa.Connection) -> list[str]:
    return sorted(connection.scalars(sa.select(namespaces.c.name).where(IS_VISIBLE)))


def drafts(connection: sa.Connection, before: float) -> list[str]:
    """Returns the drafts of freezes whose latest step came before a time."""
    query = sa.select(namespaces.c.name).where(namespaces.c.drafted_at < before)
    return list(connection.scalars(query))


def delete(connection: sa.Connection, name: str) -> int:
    """Deletes a namespace, and returns how many entries it had."""
    count = count_entries(connection, name)
    connection.execute(namespaces.delete().where(namespaces.c.name == name))
    return count


def count_entries(connection: sa.Connection, name: str) -> int:
    query = sa.select(sa.func.count()).select_from(entries.join(environments).join(namespaces))
    return connection.execute(query.where(namespaces.c.name == name)).scalar_one()
