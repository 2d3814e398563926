"""One environment's entries, leases and blocks, on one connection."""

from collections.abc import Mapping
from functools import cached_property

import sqlalchemy as sa

from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import Event
from convcache_server.store.aggregates import Aggregates
from convcache_server.store.changes import Changes
from convcache_server.store.database import Database
from convcache_server.store.entries import Entries
from convcache_server.store.environments import EnvironmentKey, EnvironmentRow, Environments
from convcache_server.store.history import History
from convcache_server.store.leases import Leases
from convcache_server.store.namespaces import parse_sources
from convcache_server.store.schema import entries, environments
from convcache_server.store.wanted import Miss, WantedList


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
                environments.delete().where(environments.c.id == self.id, ~has_entries)
            )

    def _update(self, **columns: object) -> None:
        self._connection.execute(environments.update().where(environments.c.id == self.id), columns)
