"""The base classes of the tables, and the statements that they share."""

import functools
from typing import Any

import sqlalchemy as sa

from convcache._core.counts import as_dict
from convcache.v1.cache_pb2 import Counts
from convcache_server.store.database import Database
from convcache_server.store.schema import AGGREGATES_INDEX

# Building a statement costs several times more than running it, so frequent ones are built once,
# with parameters such as this one.
ENVIRONMENT_ID = sa.bindparam("here", type_=sa.Integer)
"""The environment's id."""


def by_index(query: Any, *tables: sa.FromClause) -> Any:
    """Forces the covering index. SQLite would use the primary key, and read rows at random."""
    for table in tables:
        query = query.with_hint(table, f"INDEXED BY {AGGREGATES_INDEX.name}", "sqlite")
    return query


@functools.cache
def upsert(database: type[Database], table: sa.Table, *kept: str) -> sa.Insert:
    """Returns an insert that replaces an existing row, apart from its `kept` columns."""
    insert = database.insert(table)
    names = [column.name for column in table.c if not column.primary_key]
    replacing = {name: insert.excluded[name] for name in names if name not in kept}
    return insert.on_conflict_do_update(index_elements=table.primary_key, set_=replacing)


def adding(table: sa.Table, counts: Counts) -> dict[str, Any]:
    """Returns the values of an update that adds to a table's columns of counts."""
    return {name: table.c[name] + value for name, value in as_dict(counts).items()}


class Rows:
    """A table, on one connection."""

    def __init__(self, database: Database, connection: sa.Connection) -> None:
        self.database = database
        self.connection = connection
        self._now: float | None = None

    @property
    def now(self) -> float:
        """The database's clock, as it was when first asked for."""
        if self._now is None:
            self._now = self.database.now(self.connection)
        return self._now


class EnvironmentRows(Rows):
    """One environment's rows of a table, on one connection."""

    def __init__(self, database: Database, connection: sa.Connection, environment_id: int) -> None:
        super().__init__(database, connection)
        self.environment_id = environment_id

    def execute(self, statement: sa.Executable, **parameters: object) -> Any:
        parameters[ENVIRONMENT_ID.key] = self.environment_id
        return self.connection.execute(statement, parameters)
