"""The service's interface to the database. Each method is one transaction, or one read."""

from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import sqlalchemy as sa

from convcache._core.environment import Environment
from convcache.v1 import service_pb2 as rpc
from convcache_server.errors import FrozenError
from convcache_server.store import changes, environments, history, leases, namespaces, usage, wanted
from convcache_server.store.contents import Contents
from convcache_server.store.database import Database
from convcache_server.store.environments import EnvironmentInfo, EnvironmentKey, EnvironmentRow
from convcache_server.store.freezing import Freeze
from convcache_server.store.group_commit import GroupCommit
from convcache_server.store.history import History
from convcache_server.store.wanted import Miss, WantedList

T = TypeVar("T")


class Store:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._groups = GroupCommit(self._writing_together)
        self.is_local = database.IS_LOCAL
        """Whether `find`, `is_frozen` and `changes` wait for no network, and no other reader."""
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
    def reading(self, env_key: EnvironmentKey) -> Iterator[Contents | None]:
        """Opens an environment for reading, or yields None. Never waits for a writer."""
        with self._database.read() as connection:
            # Use one connection, so that the entries are no older than the revision. A second
            # connection might reach a standby that lags.
            found = environments.find(connection, env_key)
            yield Contents(self._database, connection, env_key, found) if found else None

    @contextmanager
    def writing(self, env_key: EnvironmentKey) -> Iterator[Contents]:
        """Opens an environment in a transaction, creating it if needed, and locks it."""
        with self._write(env_key.namespace) as connection:
            found = environments.lock_or_create(self._database, connection, env_key)
            if found.frozen:
                raise FrozenError(env_key.namespace)
            yield (contents := Contents(self._database, connection, env_key, found))
            contents.finish()
        self.on_commit(env_key)

    def write(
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

    @contextmanager
    def writing_if_known(self, env_key: EnvironmentKey) -> Iterator[Contents | None]:
        """Does the same as `writing`, but yields None for an unknown environment."""
        with self._write(env_key.namespace) as connection:
            found = environments.lock(connection, env_key)
            if found.frozen if found else namespaces.is_frozen(connection, env_key.namespace):
                raise FrozenError(env_key.namespace)
            yield (
                contents := Contents(self._database, connection, env_key, found) if found else None
            )
            if contents:
                contents.finish()
        self.on_commit(env_key)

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
    ) -> Generator[tuple[bytes, Environment, bool, int], None, None]:
        """Yields each environment after a digest, with its digest, any blocks and revision."""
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

    def mark_used(self, env_key: EnvironmentKey, uses: Mapping[bytes, int]) -> None:
        """Adds to the entries' `uses` and sets their `used_at`, even in a frozen namespace."""
        with self._write(env_key.namespace) as connection:
            if found := environments.lock(connection, env_key):
                Contents(self._database, connection, env_key, found).entries.mark_used(uses)

    def want(self, env_key: EnvironmentKey, misses: Mapping[bytes, Miss]) -> None:
        with self._write(env_key.namespace) as connection:
            WantedList(self._database, connection, env_key.namespace).add(
                env_key.environment, misses
            )

    def misses(self, env_key: EnvironmentKey) -> list[tuple[bytes, Miss]]:
        """Returns the wanted problems that are not served, the most asked first."""
        with self._database.read() as connection:
            return WantedList(self._database, connection, env_key.namespace).misses(
                env_key.environment
            )

    def environments_with_misses(self, namespace: str) -> list[Environment]:
        with self._database.read() as connection:
            return WantedList(self._database, connection, namespace).environments()

    def add_event(self, namespace: str, event: rpc.Event, env_key: EnvironmentKey | None) -> None:
        """Logs a control whose work takes several transactions."""
        with self._write(namespace) as connection:
            if namespaces.is_frozen(connection, namespace):
                raise FrozenError(namespace)
            History(self._database, connection, namespace).add_now(event, env_key)

    def events(
        self,
        namespace: str,
        env_key: EnvironmentKey | None,
        prefix: str,
        before: int | None,
        count: int,
    ) -> list[tuple[int, rpc.Event]]:
        """Returns the newest events with their numbers, from the one before a number."""
        with self._database.read() as connection:
            found = History(self._database, connection, namespace)
            return list(found.newest(env_key, prefix, before, count))

    def trim(self) -> None:
        """Deletes the events and wanted problems that are past their limits, a few at a time."""
        with self._database.read() as connection:
            logged, wanting = (
                history.namespaces(connection),
                wanted.namespaces_with_misses(connection),
            )
        for name in wanting:
            with self._write(name) as connection:
                WantedList(self._database, connection, name).trim()
        for name in logged:
            while self._trim_history(name):
                pass

    def blocked_sources(self, namespace: str) -> frozenset[str]:
        with self._database.read() as connection:
            return namespaces.blocked_sources(connection, namespace)

    @contextmanager
    def blocking_sources(self, namespace: str, event: rpc.Event) -> Iterator[set[str]]:
        """Yields a namespace's blocked sources. If they change, it saves them and the event."""
        with self._write(namespace, shared=False) as connection:
            if namespaces.is_frozen(connection, namespace):
                raise FrozenError(namespace)
            before = namespaces.blocked_sources(connection, namespace)
            yield (after := set(before))
            if after != before:
                number = namespaces.find_or_create(self._database, connection, namespace)
                namespaces.set_blocked_sources(connection, number, after)
                History(self._database, connection, namespace).add_now(event)
            if after - before:
                environments.mark_all_blocking(
                    connection, namespace, self._database.now(connection)
                )

    def namespaces(self) -> list[rpc.NamespaceInfo]:
        with self._database.read() as connection:
            return namespaces.list_all(connection)

    def namespace_names(self) -> list[str]:
        with self._database.read() as connection:
            return namespaces.names(connection)

    def freeze(self, source: str, name: str, request_id: str, event: rpc.Event) -> int | None:
        """Returns the number of entries, or None if a block is still being applied to `source`."""
        write = partial(self._write, shared=False)
        return Freeze(self._database, write, name, request_id, event).copy(source)

    def drafts(self, idle_seconds: float) -> list[str]:
        """Returns the hidden namespaces of the freezes that have been idle for so long."""
        with self._database.read() as connection:
            return namespaces.drafts(connection, self._database.now(connection) - idle_seconds)

    def half_blocked(self, idle_seconds: float) -> list[EnvironmentKey]:
        """Returns the environments where applying a block has been idle for so long."""
        with self._database.read() as connection:
            before = self._database.now(connection) - idle_seconds
            return environments.half_blocked(connection, before)

    def delete_namespace(self, name: str, event: rpc.Event | None = None) -> int:
        """Deletes a namespace with its history. `event` is then all that is left of it."""
        with self._write(name, shared=False) as connection:
            is_there = bool(next(environments.listing(connection, name, b""), None))
            count, events = (
                namespaces.delete(connection, name),
                History(self._database, connection, name),
            )
            if event and is_there:
                event.entries = count
                events.clear()
                events.add_now(event)
            return count

    def _trim_history(self, namespace: str) -> bool:
        with self._write(namespace) as connection:
            return History(self._database, connection, namespace).trim()

    @contextmanager
    def _writing_together(self, env_key: EnvironmentKey, keys: set[bytes]) -> Iterator[Contents]:
        with self.writing(env_key) as contents, contents.entries.buffering(keys):
            yield contents

    @contextmanager
    def _write(self, namespace: str, *, shared: bool = True) -> Iterator[sa.Connection]:
        """Opens a transaction with a lock on a namespace.

        Every write locks one namespace, and then its environments. With one order of locks, writes
        cannot deadlock.
        """
        with self._database.write() as connection:
            self._database.lock_namespace(connection, namespace, shared=shared)
            yield connection
