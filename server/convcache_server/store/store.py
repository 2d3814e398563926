"""The store's front door: each method is one transaction, or one read."""

from collections.abc import Iterator
from contextlib import contextmanager

from convcache._core.environment import Environment
from convcache_server.store import environments
from convcache_server.store.database import Database
from convcache_server.store.entries import Entries
from convcache_server.store.environments import EnvironmentStats, Scope, Usage


class Store:
    def __init__(self, database: Database) -> None:
        self._database = database

    @contextmanager
    def reading(self, scope: Scope) -> Iterator[Entries | None]:
        """The environment's entries, or None if it is unknown. Never waits for a writer."""
        with self._database.read() as connection:
            found = environments.find(connection, scope)
            yield None if found is None else Entries(self._database, connection, found)

    @contextmanager
    def writing(self, scope: Scope) -> Iterator[Entries]:
        """The environment's entries, with no other writer, in a transaction."""
        with self._database.write() as connection:
            locked = environments.lock(self._database, connection, scope)
            yield Entries(self._database, connection, locked)

    def environments(self, namespace: str) -> list[Environment]:
        with self._database.read() as connection:
            return environments.list_all(connection, namespace)

    def stats(self, namespace: str) -> tuple[list[EnvironmentStats], int]:
        """Those of each environment, and the look-ups that named none of them."""
        with self._database.read() as connection:
            return (
                environments.stats(connection, namespace),
                environments.unknown_environment_misses(connection, namespace),
            )

    def add_usage(self, scope: Scope, usage: Usage) -> None:
        with self._database.write() as connection:
            environments.add_usage(self._database, connection, scope, usage)
