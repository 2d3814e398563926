"""The service's way into the database: it opens connections and transactions, and locks."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TypeVar

import sqlalchemy as sa

from convcache._core.environment import Environment, blocked_by
from convcache._core.withholding import covering
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import Event
from convcache_server.errors import FrozenError
from convcache_server.store import changes, environments, history, jobs, leases, namespaces, wanted
from convcache_server.store.aggregates import Aggregates
from convcache_server.store.database import Database
from convcache_server.store.entries import Entries
from convcache_server.store.environments import EnvironmentKey, EnvironmentRow, Environments
from convcache_server.store.everywhere import OF_LIBRARY, BlocksEverywhere, parse_blocks
from convcache_server.store.group_commit import GroupCommit
from convcache_server.store.rows import ENVIRONMENT_ID

T = TypeVar("T")


class Tables:
    """All the tables, on one connection."""

    def __init__(self, database: Database, connection: sa.Connection) -> None:
        self.database, self.connection = database, connection
        self.namespaces = namespaces.Namespaces(database, connection)
        self.environments = Environments(database, connection)
        self.everywhere = BlocksEverywhere(database, connection)

    def history(self, namespace: str) -> history.History:
        return history.History(self.database, self.connection, namespace)

    def namespaces_with_history(self) -> list[str]:
        return history.namespaces(self.connection)

    def wanted(self, namespace: str) -> wanted.WantedList:
        return wanted.WantedList(self.database, self.connection, namespace)

    def jobs(self, namespace: str) -> jobs.Jobs:
        return jobs.Jobs(self.database, self.connection, namespace)

    def refuse_if_frozen(self, namespace: str) -> None:
        if self.namespaces.is_frozen(namespace):
            raise FrozenError(namespace)


class Contents:
    """One environment's entries, leases and blocks. An unknown environment has none."""

    def __init__(self, tables: Tables, env_key: EnvironmentKey, row: EnvironmentRow) -> None:
        self.tables, self.env_key = tables, env_key
        self.row = row
        """As it was when opened. A commit that changes entries or blocks moves the revision on."""
        self._place = tables.database, tables.connection, row.id
        self.entries, self.leases = Entries(*self._place), leases.Leases(*self._place)
        self.aggregates = Aggregates(*self._place)
        self.blocks = parse_blocks(row.blocks)
        """Its own blocks."""
        self.blocked_sources = namespaces.parse_sources(row.blocked_sources)
        """Those of the namespace. Only a writer reads them."""
        self.events: list[Event] = []
        """What to add to the history at the commit."""
        self._has_new_blocks = self._may_be_empty = False

    @cached_property
    def obeyed_blocks(self) -> list[pb.Selector]:
        """Its own blocks, its twins', and those that hold everywhere."""
        namespace, ours = self.env_key
        twins = (EnvironmentKey(namespace, each) for each in blocked_by(ours) - {ours})
        inherited = b"".join(sorted(self.tables.environments.find(each).blocks for each in twins))
        everywhere = covering(self.tables.everywhere.of(ours.library), ours)
        return [*self.blocks, *parse_blocks(inherited), *everywhere]

    def set_blocks(self, blocks: list[pb.Selector]) -> None:
        """Replaces the blocks, and marks every environment that obeys them as needing a sweep.

        The caller holds the namespace's exclusive lock, so that no twin is being made meanwhile.
        """
        self.blocks, table = blocks, self.tables.environments
        table.update(self.row, blocks=pb.Blocks(selectors=blocks).SerializeToString())
        table.mark_blocking(table.obeying(self.env_key))
        self.announce_blocks()

    def announce_blocks(self) -> None:
        """Tells followers that the blocks have changed, and marks the entries for a sweep."""
        self._has_new_blocks = True
        self.tables.environments.update(self.row, blocking_at=self.entries.now)

    def drop_if_empty(self) -> None:
        """Deletes the environment at the commit, if it then has no entry, block or lease."""
        self._may_be_empty = True

    def finish(self) -> None:
        """Does the last steps of a write."""
        if self.entries.changed or self._has_new_blocks:
            changes.Changes(*self._place).log(self.row.revision, self.entries.changed)
        if self.events:
            self.tables.history(self.env_key.namespace).add(self.events, self.env_key)
        if self._may_be_empty and not (self.blocks or self.leases.holders()):
            self.tables.environments.delete_if_no_entries(self.env_key.namespace, self.row)


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._groups = GroupCommit(self._writing_together)
        self.is_local = database.IS_LOCAL
        """Whether the next five methods wait for no network, and no other reader."""
        self.on_commit: Callable[[EnvironmentKey], object] = lambda _: None

    def find(self, env_key: EnvironmentKey) -> EnvironmentRow:
        rows = self.database.read_rows(environments.FIND, environments.place_of(env_key))
        return EnvironmentRow(*rows[0]) if rows else EnvironmentRow()

    def is_frozen(self, namespace: str) -> bool:
        return bool(self.database.read_rows(namespaces.FROZEN, {"name": namespace}))

    def blocks_everywhere(self, environment: Environment) -> list[pb.Selector]:
        rows = self.database.read_rows(OF_LIBRARY, {"library": environment.library})
        return covering(parse_blocks(rows[0][0]), environment) if rows else []

    def changes(self, found: EnvironmentRow, since: int) -> set[bytes] | None:
        """Returns the fingerprints that changed since a revision, or None if that is unknown."""
        return changes.between(self.database, found.id, since, found.revision)

    def holders(self, found: EnvironmentRow) -> dict[bytes, str]:
        """Returns the holder of every live lease, by fingerprint."""
        query, where = leases.live(self.database.CLOCK), {ENVIRONMENT_ID.key: found.id}
        return dict(self.database.read_rows(query, where)) if found else {}

    @contextmanager
    def read(self) -> Iterator[Tables]:
        """Opens the tables for reading. Never waits for a writer."""
        with self.database.read() as connection:
            yield Tables(self.database, connection)

    @contextmanager
    def write(self, namespace: str, *, shared: bool = True) -> Iterator[Tables]:
        """Opens the tables in a transaction that locks a namespace, even a frozen one.

        Every write locks one namespace, and then its environments. With one order of locks, writes
        cannot deadlock.
        """
        with self.database.write() as connection:
            self.database.lock_namespace(connection, namespace, shared=shared)
            yield Tables(self.database, connection)

    @contextmanager
    def reading(self, env_key: EnvironmentKey) -> Iterator[Contents]:
        """Opens an environment for reading. Never waits for a writer."""
        with self.read() as tables:
            # Use one connection, so that the entries are no older than the revision. A second
            # connection might reach a standby that lags.
            yield Contents(tables, env_key, tables.environments.find(env_key))

    @contextmanager
    def writing(
        self,
        env_key: EnvironmentKey,
        *,
        create: bool = True,
        shared: bool = True,
        even_frozen: bool = False,
    ) -> Iterator[Contents]:
        """Opens an environment in a transaction, and locks it.

        Without `create`, an unknown environment stays unknown, and nothing may be added to it.
        """
        with self.write(env_key.namespace, shared=shared) as tables:
            lock = tables.environments.lock_or_create if create else tables.environments.lock
            found = lock(env_key)
            if (found.frozen or not found) and not even_frozen:
                tables.refuse_if_frozen(env_key.namespace)
            yield (contents := Contents(tables, env_key, found))
            if found:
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
        """Deletes the events, jobs and wanted problems past their limits, a few at a time."""
        with self.database.read() as connection:
            logged = history.namespaces(connection)
            wanting = wanted.namespaces_with_misses(connection)
            with_jobs = jobs.namespaces_with_jobs(connection)
        for name in wanting:
            with self.write(name) as tables:
                tables.wanted(name).trim()
        with self.database.write() as connection:
            namespaces.Namespaces(self.database, connection).drop_old_days()
        for names, table_of in ((logged, Tables.history), (with_jobs, Tables.jobs)):
            for name in names:
                has_more = True
                while has_more:
                    with self.write(name) as tables:
                        has_more = table_of(tables, name).trim()

    @contextmanager
    def _writing_together(self, env_key: EnvironmentKey, keys: set[bytes]) -> Iterator[Contents]:
        with self.writing(env_key) as contents, contents.entries.buffering(keys):
            yield contents
