"""What the tables that belong to an environment have in common."""

from dataclasses import dataclass
from functools import cached_property

import sqlalchemy as sa

from convcache_server.store.database import Database


@dataclass(frozen=True)
class EnvironmentRows:
    """One environment's rows of a table, on one connection."""

    database: Database
    connection: sa.Connection
    environment_id: int

    @cached_property
    def now(self) -> float:
        return self.database.now(self.connection)
