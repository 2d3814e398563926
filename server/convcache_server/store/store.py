"""The service's way into the database: it opens connections and transactions, and locks."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import sqlalchemy as sa

from convcache.v1 import service_pb2 as rpc
from convcache_server.errors import FrozenError
from convcache_server.store import changes, environments, history, leases, namespaces, wanted
from convcache_server.store.contents import Contents
from convcache_server.store.database import Database
from convcache_server.store.environments import EnvironmentKey, EnvironmentRow
from convcache_server.store.freezing import Freeze
from convcache_server.store.group_commit import GroupCommit

T = TypeVar("T")


class Tables:
    """All the tables, on one connection."""

    def __init__(self, database: Database, connection: sa.Connection) -> None:
        self._database, self._connection = database, connection
        self.namespaces = namespaces.Namespaces(database, connection)
        self.environments = environments.Environments(database, connection)

    def contents(self, env_key: EnvironmentKey, found: EnvironmentRow) -> Contents:
        return Contents(self._database, self._connection, env_key, found)

    def history(self, namespace: str) -> history.History:
        return history.History(self._database, self._connection, namespace)

    def wanted(self, namespace: str) -> wanted.WantedList:
        return wanted.WantedList(self._database, self._connection, namespace)

    def refuse_if_frozen(self, namespace: str) -> None:
        if self.namespaces.is_frozen(namespace):
            raise FrozenError(namespace)


class Store:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._groups = GroupCommit(self._writing_together)
        self.is_local = database.IS_LOCAL
        """Whether the next four methods wait for no network, and no other reader."""
        self.on_commit: Callable[[EnvironmentKey], object] = lambda _: None

    def find(self, env_key: EnvironmentKey) -> EnvironmentRow | None:
        return environments.find_with_driver(self._database, env_key)

    def is_frozen(self, namespace: str) -> bool:
        return namespaces.is_frozen_with_driver(self._database, namespace)

    def changes(self, found: EnvironmentRow, since: int) -> set[bytes] | None:
        """Returns the fingerprints that changed since a revision, or None if that is unknown."""
        return changes.between(self._database, found.id, since, found.revision)

    def holders(self, found: EnvironmentRow) -> dict[bytes, str]:
        """Returns the holder of every live lease, by fingerprint."""
        return leases.holders_with_driver(self._database, found.id)

    @contextmanager
    def read(self) -> Iterator[Tables]:
        """Opens the tables for reading. Never waits for a writer."""
        with self._database.read() as connection:
            yield Tables(self._database, connection)

    @contextmanager
    def write(self, namespace: str, *, shared: bool = True) -> Iterator[Tables]:
        """Opens the tables in a transaction that locks a namespace, even a frozen one."""
        with self._transaction(namespace, shared=shared) as connection:
            yield Tables(self._database, connection)

    @contextmanager
    def reading(self, env_key: EnvironmentKey) -> Iterator[Contents | None]:
        """Opens an environment for reading, or yields None. Never waits for a writer."""
        with self.read() as tables:
            # Use one connection, so that the entries are no older than the revision. A second
            # connection might reach a standby that lags.
            found = tables.environments.find(env_key)
            yield tables.contents(env_key, found) if found else None

    @contextmanager
    def writing(self, env_key: EnvironmentKey, *, shared: bool = True) -> Iterator[Contents]:
        """Opens an environment in a transaction, creating it if needed, and locks it."""
        with self.write(env_key.namespace, shared=shared) as tables:
            found = tables.environments.lock_or_create(env_key)
            if found.frozen:
                raise FrozenError(env_key.namespace)
            yield (contents := tables.contents(env_key, found))
            contents.finish()
        self.on_commit(env_key)

    @contextmanager
    def writing_if_known(
        self, env_key: EnvironmentKey, *, shared: bool = True, even_frozen: bool = False
    ) -> Iterator[Contents | None]:
        """Does the same as `writing`, but yields None for an unknown environment."""
        with self.write(env_key.namespace, shared=shared) as tables:
            found = tables.environments.lock(env_key)
            if (found is None or found.frozen) and not even_frozen:
                tables.refuse_if_frozen(env_key.namespace)
            yield (contents := tables.contents(env_key, found) if found else None)
            if contents:
                contents.finish()
        self.on_commit(env_key)

    def write_together(
        self,
        env_key: EnvironmentKey,
        fingerprints: Collection[bytes],
        work: Callable[[Contents], T],
    ) -> T:
        """Runs `work` under `writing`, in a transaction that concurrent calls share.

        They also share the statements that load and save the entries of their `fingerprints`. If
        another's work fails, this one is rolled back and run again.
        """
        return self._groups.run(env_key, fingerprints, work)

    def trim(self) -> None:
        """Deletes the events and wanted problems that are past their limits, a few at a time."""
        with self._database.read() as connection:
            logged = history.namespaces(connection)
            wanting = wanted.namespaces_with_misses(connection)
        for name in wanting:
            with self.write(name) as tables:
                tables.wanted(name).trim()
        for name in logged:
            has_more = True
            while has_more:
                with self.write(name) as tables:
                    has_more = tables.history(name).trim()

    def freeze(self, source: str, name: str, request_id: str, event: rpc.Event) -> int | None:
        """Returns the number of entries, or None if a block is still being applied to `source`."""
        write = partial(self._transaction, shared=False)
        return Freeze(self._database, write, name, request_id, event).copy(source)

    @contextmanager
    def _writing_together(self, env_key: EnvironmentKey, keys: set[bytes]) -> Iterator[Contents]:
        with self.writing(env_key) as contents, contents.entries.buffering(keys):
            yield contents

    @contextmanager
    def _transaction(self, namespace: str, *, shared: bool) -> Iterator[sa.Connection]:
        """Opens a transaction with a lock on a namespace.

        Every write locks one namespace, and then its environments. With one order of locks, writes
        cannot deadlock.
        """
        with self._database.write() as connection:
            self._database.lock_namespace(connection, namespace, shared=shared)
            yield connection
