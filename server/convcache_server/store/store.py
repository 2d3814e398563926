"""The service's way into the database: it opens connections and transactions, and locks."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TypeVar

import sqlalchemy as sa

from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache.v1.service_pb2 import Event
from convcache_server.errors import FrozenError
from convcache_server.store import changes, environments, history, leases, namespaces, wanted
from convcache_server.store.aggregates import Aggregates
from convcache_server.store.changes import Changes
from convcache_server.store.database import Database
from convcache_server.store.entries import Entries
from convcache_server.store.environments import EnvironmentKey, EnvironmentRow, Environments
from convcache_server.store.freezing import Freeze
from convcache_server.store.group_commit import GroupCommit
from convcache_server.store.history import History
from convcache_server.store.leases import Leases
from convcache_server.store.namespaces import parse_sources
from convcache_server.store.schema import entries
from convcache_server.store.schema import environments as environments_table
from convcache_server.store.wanted import Miss, WantedList

T = TypeVar("T")


class Contents:
    def __init__(
        self,
        database: Database,
        connection: sa.Connection,
        env_key: EnvironmentKey,
        found: EnvironmentRow,
    ) -> None:
        self._database, self._connection, self._env_key = database, connection, env_key
        self.id = found.id
        self.revision = found.revision
        """The revision when it was opened. A commit that changes entries or blocks moves on."""
        self.frozen = found.frozen
        self.entries = Entries(database, connection, found.id)
        self.aggregates = Aggregates(database, connection, found.id)
        self.leases = Leases(database, connection, found.id)
        self.blocks = pb.Blocks.FromString(found.blocks).selectors[:] if found.blocks else []
        """Its own blocks."""
        self._environments = Environments(database, connection)
        self.blocked_sources = parse_sources(found.blocked_sources)
        """Those of the namespace. Only a writer reads them."""
        self.events: list[Event] = []
        """What to add to the history at the commit."""
        self._changes = Changes(database, connection, found.id)
        self._has_new_blocks = self._may_be_empty = False

    @cached_property
    def obeyed_blocks(self) -> list[pb.Selector]:
        """Its own blocks and, if it is restricted, its ordinary twin's."""
        twin = self._env_key.unrestricted
        return self.blocks + (self._environments.blocks(twin) if twin != self._env_key else [])

    def set_blocks(self, blocks: list[pb.Selector]) -> list[EnvironmentKey]:
        """Replaces the blocks. Returns the restricted twins, which it marks as needing a sweep.

        The caller holds the namespace's exclusive lock, so that no twin is being made meanwhile.
        """
        self.blocks, self._has_new_blocks = blocks, True
        self._update(blocks=pb.Blocks(selectors=blocks).SerializeToString())
        self._environments.mark_blocking(
            twins := self._environments.restricted_twins(self._env_key)
        )
        return twins

    def mark_blocking(self, is_under_way: bool) -> None:
        """Notes whether some entries may not reflect the blocks yet."""
        self._update(blocking_at=self.entries.now if is_under_way else None)

    def want(self, misses: Mapping[bytes, Miss]) -> None:
        namespace, environment = self._env_key
        WantedList(self._database, self._connection, namespace).add(environment, misses)

    def drop_if_empty(self) -> None:
        """Deletes the environment at the commit, if it then has no entry, block or lease."""
        self._may_be_empty = True

    def finish(self) -> None:
        """Does the last steps of a write."""
        if self.entries.changed != set() or self._has_new_blocks:
            self._changes.log(self.revision, self.entries.changed)
        if self.events:
            history = History(self._database, self._connection, self._env_key.namespace)
            history.add(self.events, self.entries.now, self._env_key)
        if self._may_be_empty and not (self.blocks or self.leases.holders()):
            has_entries = sa.exists().where(entries.c.environment_id == self.id)
            self._connection.execute(
                environments_table.delete().where(environments_table.c.id == self.id, ~has_entries)
            )

    def _update(self, **columns: object) -> None:
        self._connection.execute(
            environments_table.update().where(environments_table.c.id == self.id), columns
        )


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
