"""One environment's entries, leases and blocks, on one connection."""

import sqlalchemy as sa

from convcache.v1 import cache_pb2 as pb
from convcache_server.store.aggregates import Aggregates
from convcache_server.store.database import Database
from convcache_server.store.entries import Entries
from convcache_server.store.environments import EnvironmentRow
from convcache_server.store.leases import Leases
from convcache_server.store.schema import entries, environments


class Contents:
    def __init__(
        self, database: Database, connection: sa.Connection, found: EnvironmentRow
    ) -> None:
        self._connection = connection
        self.id = found.id
        self.revision = found.revision
        """The revision when the environment was opened. It changes whenever an entry does."""
        self.frozen = found.frozen
        self.entries = Entries(database, connection, found.id)
        self.aggregates = Aggregates(database, connection, found.id)
        self.leases = Leases(database, connection, found.id)
        self.blocks = list(pb.Blocks.FromString(found.blocks).selectors) if found.blocks else []

    def set_blocks(self, blocks: list[pb.Selector]) -> None:
        self.blocks = blocks
        serialized = pb.Blocks(selectors=blocks).SerializeToString()
        row = environments.update().where(environments.c.id == self.id)
        self._connection.execute(row.values(blocks=serialized))

    def drop_if_empty(self) -> None:
        """Deletes the environment if it has no entry, block or lease left."""
        if self.blocks or self.leases.holders():
            return
        has_entries = sa.exists().where(entries.c.environment_id == self.id)
        self._connection.execute(
            environments.delete().where(environments.c.id == self.id, ~has_entries)
        )
