"""What the tables that belong to an environment have in common."""

from typing import Any

import sqlalchemy as sa

from convcache_server.store.database import Database

# Building a statement costs several times what running it does, so those of frequent calls are
# built once, around parameters.
ENVIRONMENT_ID = sa.bindparam("here", type_=sa.Integer)
"""The environment's id."""


class EnvironmentRows:
    """One environment's rows of a table, on one connection."""

    def __init__(self, database: Database, connection: sa.Connection, environment_id: int) -> None:
        self.database = database
        self.connection = connection
        self.environment_id = environment_id
        self._now: float | None = None

    @property
    def now(self) -> float:
        if self._now is None:
            self._now = self.database.now(self.connection)
        return self._now

    def execute(self, statement: sa.Executable, **parameters: object) -> Any:
        return self.connection.execute(
            statement, {ENVIRONMENT_ID.key: self.environment_id, **parameters}
        )
