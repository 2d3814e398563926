"""The `wanted` table: the problems that jobs asked for and missed.

Its rows do not refer to an environment's, since most misses are in one that does not exist yet. A
row outlives its problem's tuning for a while, and readers pass over it.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from convcache._core import limits
from convcache._core.environment import Environment, environment_from_proto, environment_to_proto
from convcache.v1 import cache_pb2 as pb
from convcache_server.store.database import Database
from convcache_server.store.environments import digest_of
from convcache_server.store.namespaces import Namespaces
from convcache_server.store.rows import Rows
from convcache_server.store.schema import entries, environments, namespaces, wanted

_IS_SERVED = sa.exists().where(
    environments.c.namespace_id == wanted.c.namespace_id,
    environments.c.digest == wanted.c.digest,
    entries.c.environment_id == environments.c.id,
    entries.c.fingerprint == wanted.c.fingerprint,
    entries.c.winner.is_not(None),
)
_MOST_ASKED_FIRST = wanted.c.asks.desc(), wanted.c.asked_at.desc(), wanted.c.fingerprint


class Miss(NamedTuple):
    problem: bytes
    """A serialized Problem, in its normal form."""
    asks: int
    is_guess: bool = False
    """The job ran a guess. The first such ask only makes the row, which is not listed yet."""


class WantedList(Rows):
    """One namespace's misses, on one connection."""

    def __init__(self, database: Database, connection: sa.Connection, namespace: str) -> None:
        super().__init__(database, connection)
        self._namespace = namespace
        ours = sa.select(namespaces.c.id).where(namespaces.c.name == namespace)
        self._is_ours = wanted.c.namespace_id == ours.scalar_subquery()

    def add(self, environment: Environment, misses: Mapping[bytes, Miss]) -> None:
        where = environment_to_proto(environment).SerializeToString()
        small = {k: m for k, m in misses.items() if len(m.problem + where) <= limits.WANTED_BYTES}
        if not small:
            return
        self._lock()
        database, connection = self.database, self.connection
        shared = {
            "namespace_id": Namespaces(database, connection).find_or_create(self._namespace),
            "digest": digest_of(environment),
            "environment": where,
            "asked_at": self.now,
        }
        for is_guess in {miss.is_guess for miss in small.values()}:
            rows = [
                shared | {"fingerprint": key, "problem": miss.problem, "asks": miss.asks - is_guess}
                for key, miss in small.items()
                if miss.is_guess == is_guess
            ]
            database.execute_many(connection, _adding(type(database), is_guess), rows)
        count = sa.select(sa.func.count()).where(self._is_ours)
        if connection.execute(count).scalar_one() > 2 * limits.WANTED_PROBLEMS:
            self.trim()

    def misses(self, environment: Environment) -> list[tuple[bytes, Miss]]:
        """Returns those that are not served, by fingerprint, the most asked first."""
        query = self._live(*wanted.c["fingerprint", "problem", "asks"])
        query = query.where(wanted.c.digest == digest_of(environment)).order_by(*_MOST_ASKED_FIRST)
        return [(key, Miss(*miss)) for key, *miss in self.connection.execute(query)]

    def environments(self) -> list[Environment]:
        query = self._live(self.database.any_value(wanted.c.environment)).group_by(wanted.c.digest)
        found = map(pb.Environment.FromString, self.connection.scalars(query))
        return list(map(environment_from_proto, found))

    def trim(self) -> None:
        """Deletes those that are served or too old. Of the rest it keeps the most and last asked.

        A newcomer needs that time to gather asks, or it could never enter a full list.
        """
        self._lock()
        ours = wanted.delete().where(self._is_ours)
        self.connection.execute(ours.where(_IS_SERVED | ~self._is_recent()))
        key = wanted.c["digest", "fingerprint"]
        rows = sa.select(*key).where(self._is_ours).offset(limits.WANTED_PROBLEMS).correlate(None)
        for order in (_MOST_ASKED_FIRST, [wanted.c.asked_at.desc()]):
            ours = ours.where(sa.tuple_(*key).in_(rows.order_by(*order)))
        self.connection.execute(ours)

    def delete(self, environment: Environment) -> int:
        """Deletes an environment's misses, and returns how many were listed."""
        self._lock()
        count, is_there = len(self.misses(environment)), wanted.c.digest == digest_of(environment)
        self.connection.execute(wanted.delete().where(self._is_ours, is_there))
        return count

    def _live(self, *columns: sa.ColumnElement[Any]) -> Any:
        return sa.select(*columns).where(
            self._is_ours, wanted.c.asks > 0, self._is_recent(), ~_IS_SERVED
        )

    def _is_recent(self) -> sa.ColumnElement[bool]:
        return wanted.c.asked_at > self.now - limits.WANTED_SECONDS

    def _lock(self) -> None:
        """Serializes the list's writers, which could deadlock. It comes after any other lock."""
        # No namespace's name holds a NUL.
        self.database.lock_namespace(self.connection, f"\0{self._namespace}", shared=False)


def namespaces_with_misses(connection: sa.Connection) -> list[str]:
    has_misses = sa.exists().where(wanted.c.namespace_id == namespaces.c.id)
    return list(connection.scalars(sa.select(namespaces.c.name).where(has_misses)))


@functools.cache
def _adding(database: type[Database], is_guess: bool) -> sa.Insert:
    insert = database.insert(wanted)
    asks = wanted.c.asks + insert.excluded.asks + sa.literal_column(str(int(is_guess)))
    more = {"asks": asks, "asked_at": insert.excluded.asked_at}
    return insert.on_conflict_do_update(index_elements=wanted.primary_key, set_=more)
