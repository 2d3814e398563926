"""The `namespaces` table, and operations on a whole namespace."""

from typing import Any

import sqlalchemy as sa

from convcache._core.checks import InvalidInputError
from convcache.v1.service_pb2 import NamespaceInfo
from convcache_server.store.database import Database
from convcache_server.store.schema import IS_LISTED, entries, environments, namespaces

_COPIED = ("digest", "device", "library", "version", "tags", "blocks", "revision")


def find_or_create(database: Database, connection: sa.Connection, name: str) -> int:
    """Returns a namespace's id."""
    query = sa.select(namespaces.c.id).where(namespaces.c.name == name)
    while (namespace_id := connection.scalar(query)) is None:
        connection.execute(database.insert(namespaces).on_conflict_do_nothing(), {"name": name})
    return int(namespace_id)


def is_frozen(connection: sa.Connection, name: str) -> bool:
    query = sa.select(namespaces.c.frozen_by).where(namespaces.c.name == name)
    return connection.scalar(query) is not None


def list_all(connection: sa.Connection) -> list[NamespaceInfo]:
    """Returns the namespaces that have an environment, sorted, without their counts."""
    # A row with no environment only counts the look-ups that found nothing there.
    is_filled = sa.exists().where(environments.c.namespace_id == namespaces.c.id, IS_LISTED)
    rows = connection.execute(sa.select(*namespaces.c["name", "frozen_by"]).where(is_filled))
    found = (NamespaceInfo(name=name, frozen=by is not None) for name, by in rows)
    return sorted(found, key=lambda each: each.name)


def names(connection: sa.Connection) -> list[str]:
    return sorted(connection.scalars(sa.select(namespaces.c.name)))


def freeze(
    database: Database, connection: sa.Connection, source: str, name: str, request_id: str
) -> int:
    """Copies `source` into the new frozen namespace `name`, and returns the entry count."""
    target_id = find_or_create(database, connection, name)
    target = namespaces.c.id == target_id
    frozen_by = connection.scalar(sa.select(namespaces.c.frozen_by).where(target))
    if request_id and frozen_by == request_id:
        return count_entries(connection, name)
    connection.execute(
        environments.delete().where(environments.c.namespace_id == target_id, ~IS_LISTED)
    )
    if _lock_environments(connection, name):
        raise InvalidInputError(f"name {name!r} is taken by a namespace")
    originals = _lock_environments(connection, source)
    if not originals:
        raise InvalidInputError(f"namespace {source!r} is empty, so there is nothing to freeze")

    connection.execute(namespaces.update().where(target).values(frozen_by=request_id))
    columns = [column for column in entries.c if column is not entries.c.environment_id]
    for original in originals:
        row = {field: getattr(original, field) for field in _COPIED} | {"namespace_id": target_id}
        copy: Any = connection.execute(environments.insert(), row).inserted_primary_key
        rows = sa.select(sa.literal(copy.id), *columns)
        connection.execute(
            entries.insert().from_select(
                [entries.c.environment_id, *columns],
                rows.where(entries.c.environment_id == original.id),
            )
        )
    return count_entries(connection, name)


def delete(connection: sa.Connection, name: str) -> int:
    """Deletes a namespace, and returns how many entries it had."""
    count = count_entries(connection, name)
    connection.execute(namespaces.delete().where(namespaces.c.name == name))
    return count


def _lock_environments(connection: sa.Connection, name: str) -> list[sa.Row[Any]]:
    query = sa.select(environments).join(namespaces).where(namespaces.c.name == name, IS_LISTED)
    return list(
        connection.execute(query.order_by(environments.c.id).with_for_update(of=environments))
    )


def count_entries(connection: sa.Connection, name: str) -> int:
    query = sa.select(sa.func.count()).select_from(entries.join(environments).join(namespaces))
    return connection.execute(query.where(namespaces.c.name == name)).scalar_one()
