"""The stored counts of hits and misses."""

from dataclasses import dataclass

import sqlalchemy as sa

from convcache_server.store import environments as environment_rows
from convcache_server.store import namespaces as namespace_rows
from convcache_server.store.database import Database
from convcache_server.store.environments import EnvironmentKey
from convcache_server.store.schema import environments, namespaces


@dataclass
class Usage:
    """Counts of look-ups in one environment."""

    hits: int = 0
    misses: int = 0
    unknown_environment_misses: int = 0
    seconds_saved: float = 0

    def add(self, other: "Usage") -> None:
        self.hits += other.hits
        self.misses += other.misses
        self.unknown_environment_misses += other.unknown_environment_misses
        self.seconds_saved += other.seconds_saved


def add(
    database: Database, connection: sa.Connection, env_key: EnvironmentKey, usage: Usage
) -> None:
    if usage.unknown_environment_misses:
        namespace_id = namespace_rows.find_or_create(database, connection, env_key.namespace)
        total = namespaces.c.unknown_environment_misses + usage.unknown_environment_misses
        connection.execute(
            namespaces.update()
            .where(namespaces.c.id == namespace_id)
            .values(unknown_environment_misses=total)
        )
    if (usage.hits or usage.misses) and (found := environment_rows.lock(connection, env_key)):
        connection.execute(
            environments.update()
            .where(environments.c.id == found.id)
            .values(
                hits=environments.c.hits + usage.hits,
                misses=environments.c.misses + usage.misses,
                seconds_saved=environments.c.seconds_saved + usage.seconds_saved,
            )
        )


def unknown_environment_misses(connection: sa.Connection, namespace: str) -> int:
    query = sa.select(namespaces.c.unknown_environment_misses)
    return connection.scalar(query.where(namespaces.c.name == namespace)) or 0
