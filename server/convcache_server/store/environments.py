"""Rows of namespaces and environments."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from convcache._core.environment import Environment
from convcache_server.store.database import Database
from convcache_server.store.schema import entries, environments, namespaces


class Scope(NamedTuple):
    namespace: str
    environment: Environment


@dataclass
class Usage:
    """Look-ups in one scope."""

    hits: int = 0
    misses: int = 0
    unknown_environment_misses: int = 0

    def add(self, other: "Usage") -> None:
        self.hits += other.hits
        self.misses += other.misses
        self.unknown_environment_misses += other.unknown_environment_misses


class EnvironmentStats(NamedTuple):
    environment: Environment
    entries: int
    hits: int
    misses: int


_FIND = (
    sa.select(environments.c.id)
    .join(namespaces)
    .where(namespaces.c.name == sa.bindparam("namespace"))
    .where(environments.c.digest == sa.bindparam("digest"))
)
_LOCK = _FIND.with_for_update(of=environments)


def find(connection: sa.Connection, scope: Scope) -> int | None:
    environment_id: int | None = connection.scalar(_FIND, _key(scope))
    return environment_id


def lock(database: Database, connection: sa.Connection, scope: Scope) -> int:
    """Makes the environment if need be, and holds its row until the transaction ends.

    Writers to one environment take turns. That one rule keeps them from losing each other's
    samples and from deadlocking, and it costs little, since a fleet tunes each problem once.
    """
    environment = scope.environment
    while (environment_id := connection.scalar(_LOCK, _key(scope))) is None:
        connection.execute(
            database.insert(environments).on_conflict_do_nothing(),
            {
                "namespace_id": _namespace_id(database, connection, scope.namespace),
                "digest": _digest(environment),
                "device": environment.device,
                "library": environment.library,
                "version": environment.version,
                "tags": json.dumps(dict(environment.tags), ensure_ascii=False),
            },
        )
    return int(environment_id)


def list_all(connection: sa.Connection, namespace: str) -> list[Environment]:
    return sorted(map(_environment, connection.execute(_in_namespace(namespace))), key=_sort_key)


def stats(connection: sa.Connection, namespace: str) -> list[EnvironmentStats]:
    count = sa.select(sa.func.count()).where(entries.c.environment_id == environments.c.id)
    query = _in_namespace(namespace).add_columns(count.scalar_subquery().label("entries"))
    found = [
        EnvironmentStats(_environment(row), row.entries, row.hits, row.misses)
        for row in connection.execute(query)
    ]
    return sorted(found, key=lambda stats: _sort_key(stats.environment))


def unknown_environment_misses(connection: sa.Connection, namespace: str) -> int:
    query = sa.select(namespaces.c.unknown_environment_misses)
    return connection.scalar(query.where(namespaces.c.name == namespace)) or 0


def add_usage(database: Database, connection: sa.Connection, scope: Scope, usage: Usage) -> None:
    if usage.unknown_environment_misses:
        total = namespaces.c.unknown_environment_misses + usage.unknown_environment_misses
        connection.execute(
            namespaces.update()
            .where(namespaces.c.id == _namespace_id(database, connection, scope.namespace))
            .values(unknown_environment_misses=total)
        )
    if usage.hits or usage.misses:
        connection.execute(
            environments.update()
            .where(environments.c.id == find(connection, scope))
            .values(
                hits=environments.c.hits + usage.hits, misses=environments.c.misses + usage.misses
            )
        )


def _namespace_id(database: Database, connection: sa.Connection, name: str) -> int:
    """Makes the namespace if need be."""
    query = sa.select(namespaces.c.id).where(namespaces.c.name == name)
    while (namespace_id := connection.scalar(query)) is None:
        connection.execute(database.insert(namespaces).on_conflict_do_nothing(), {"name": name})
    return int(namespace_id)


def _in_namespace(namespace: str) -> sa.Select[Any]:
    return sa.select(environments).join(namespaces).where(namespaces.c.name == namespace)


def _key(scope: Scope) -> Mapping[str, object]:
    return {"namespace": scope.namespace, "digest": _digest(scope.environment)}


def _digest(environment: Environment) -> bytes:
    # Stored, so it can never change. No part can hold a NUL, which makes the join unambiguous.
    return hashlib.sha256("\0".join(_sort_key(environment)).encode()).digest()[:16]


def _sort_key(environment: Environment) -> tuple[str, ...]:
    tags = (part for tag in environment.tags.items() for part in tag)
    return (environment.device, environment.library, environment.version, *tags)


def _environment(row: sa.Row[Any]) -> Environment:
    return Environment(row.device, row.library, row.version, json.loads(row.tags))
