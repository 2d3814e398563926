"""The service's interface to the database. Each method is one transaction, or one read."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from convcache._core.environment import Environment
from convcache.v1 import service_pb2 as rpc
from convcache_server.errors import FrozenError
from convcache_server.store import environments, namespaces, usage
from convcache_server.store.contents import Contents
from convcache_server.store.database import Database
from convcache_server.store.environments import EnvironmentInfo, EnvironmentKey, EnvironmentRow


class Store:
    def __init__(self, database: Database) -> None:
        self._database = database

    def find(self, env_key: EnvironmentKey) -> EnvironmentRow | None:
        return environments.find_with_driver(self._database, env_key)

    @contextmanager
    def reading(self, env_key: EnvironmentKey) -> Iterator[Contents | None]:
        """Opens an environment for reading, or yields None. Never waits for a writer."""
        with self._database.read() as connection:
            # Use one connection, so that the entries are no older than the revision. A second
            # connection might reach a standby that lags.
            found = environments.find(connection, env_key)
            yield Contents(self._database, connection, found) if found else None

    @contextmanager
    def writing(self, env_key: EnvironmentKey) -> Iterator[Contents]:
        """Opens an environment in a transaction, creating it if needed, and locks it."""
        with self._write(env_key.namespace) as connection:
            found = environments.lock_or_create(self._database, connection, env_key)
            if found.frozen:
                raise FrozenError(env_key.namespace)
            yield Contents(self._database, connection, found)

    @contextmanager
    def writing_if_known(self, env_key: EnvironmentKey) -> Iterator[Contents | None]:
        """Does the same as `writing`, but yields None for an unknown environment."""
        with self._write(env_key.namespace) as connection:
            found = environments.lock(connection, env_key)
            if found.frozen if found else namespaces.is_frozen(connection, env_key.namespace):
                raise FrozenError(env_key.namespace)
            yield Contents(self._database, connection, found) if found else None

    def probe(self) -> None:
        """Raises unless the database can be read."""
        with self._database.read() as connection:
            namespaces.is_frozen(connection, "")

    def environments(self, namespace: str) -> list[Environment]:
        with self._database.read() as connection:
            return environments.list_all(connection, namespace)

    def environment_infos(self) -> list[EnvironmentInfo]:
        with self._database.read() as connection:
            return environments.infos(connection)

    def versions(self, env_key: EnvironmentKey) -> list[Environment]:
        with self._database.read() as connection:
            return environments.versions(connection, env_key)

    def environment_listing(
        self, namespace: str, after: bytes
    ) -> Generator[tuple[bytes, Environment, bool], None, None]:
        """Yields each environment after a digest: its digest, and whether it has blocks."""
        with self._database.read() as connection:
            yield from environments.listing(connection, namespace, after)

    def stats(
        self, namespace: str, after: bytes
    ) -> Generator[tuple[bytes, rpc.EnvironmentStats], None, None]:
        """Yields the digest and the counts of each environment after a digest."""
        with self._database.read() as connection:
            yield from environments.stats(connection, namespace, after)

    def unknown_environment_misses(self, namespace: str) -> int:
        with self._database.read() as connection:
            return usage.unknown_environment_misses(connection, namespace)

    def count_entries(self, namespace: str) -> int:
        with self._database.read() as connection:
            return namespaces.count_entries(connection, namespace)

    def add_usage(self, env_key: EnvironmentKey, counted: usage.Usage) -> None:
        with self._write(env_key.namespace) as connection:
            usage.add(self._database, connection, env_key, counted)

    def mark_used(self, env_key: EnvironmentKey, fingerprints: list[bytes]) -> None:
        """Sets the entries' `used_at` to now, even in a frozen namespace."""
        with self._write(env_key.namespace) as connection:
            if found := environments.lock(connection, env_key):
                Contents(self._database, connection, found).entries.mark_used(fingerprints)

    def namespaces(self) -> list[rpc.NamespaceInfo]:
        with self._database.read() as connection:
            return namespaces.list_all(connection)

    def namespace_names(self) -> list[str]:
        with self._database.read() as connection:
            return namespaces.names(connection)

    def freeze(self, source: str, name: str, request_id: str) -> int:
        with self._write(source, whole=name) as connection:
            return namespaces.freeze(self._database, connection, source, name, request_id)

    def delete_namespace(self, name: str) -> int:
        with self._write(name, whole=name) as connection:
            return namespaces.delete(connection, name)

    @contextmanager
    def _write(self, namespace: str, *, whole: str | None = None) -> Iterator[sa.Connection]:
        """Opens a transaction with a shared lock on `namespace`, and an exclusive one on `whole`.

        Every write locks namespaces first, by name, and then environments, by id. With one order
        of locks, writes cannot deadlock.
        """
        with self._database.write() as connection:
            for name in sorted({namespace, whole or namespace}):
                self._database.lock_namespace(connection, name, shared=name != whole)
            yield connection
