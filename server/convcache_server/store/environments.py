"""The `environments` table."""

import functools
import hashlib
import json
import secrets
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from convcache._core.counts import FIELDS, total
from convcache._core.environment import (
    Environment,
    blocked_by,
    environment_order,
    environment_to_proto,
)
from convcache.v1.cache_pb2 import Counts
from convcache.v1.service_pb2 import EnvironmentStats
from convcache_server.store.everywhere import BlocksEverywhere
from convcache_server.store.namespaces import IS_VISIBLE, Namespaces
from convcache_server.store.rows import Rows, adding
from convcache_server.store.schema import IS_LISTED, entries, environments, namespaces


class EnvironmentKey(NamedTuple):
    """Identifies an environment within a namespace."""

    namespace: str
    environment: Environment


class EnvironmentInfo(NamedTuple):
    """An environment as the web pages list it."""

    id: int
    """Ids are never reused, even after the environment is deleted."""
    key: EnvironmentKey
    frozen: bool


class EnvironmentRow(NamedTuple):
    """The columns that reads and writes need. An unknown environment's row is empty, and false."""

    id: int = 0
    revision: int = 0
    blocks: bytes = b""
    frozen: bool = False
    blocked_sources: str | None = None
    """The namespace's, as stored. Only read under the lock."""

    def __bool__(self) -> bool:
        return bool(self.id)


# An environment's tags can take 128 KiB.
_ROWS_AT_ONCE = 64

_IS_FROZEN = namespaces.c.frozen_by.is_not(None)
FIND = (
    sa.select(environments.c.id, environments.c.revision, environments.c.blocks, _IS_FROZEN)
    .join(namespaces)
    .where(namespaces.c.name == sa.bindparam("namespace"))
    .where(environments.c.digest == sa.bindparam("digest"))
)
_LOCK = FIND.add_columns(namespaces.c.blocked_sources).with_for_update(of=environments)
_KEYS = sa.select(
    namespaces.c.name, *environments.c["device", "library", "version", "tags"]
).join_from(environments, namespaces)
_VERSIONS = _KEYS.where(
    namespaces.c.name == sa.bindparam("namespace"),
    environments.c.device == sa.bindparam("device"),
    environments.c.library == sa.bindparam("library"),
)


class Environments(Rows):
    def find(self, env_key: EnvironmentKey) -> EnvironmentRow:
        return EnvironmentRow(*self.connection.execute(FIND, place_of(env_key)).first() or ())

    def lock(self, env_key: EnvironmentKey) -> EnvironmentRow:
        """Returns the environment's row, locked until the transaction ends.

        This serializes the writers of one environment, so they cannot lose each other's samples,
        grant a lease twice or deadlock. It costs little, since a fleet tunes each problem once.
        """
        return EnvironmentRow(*self.connection.execute(_LOCK, place_of(env_key)).first() or ())

    def lock_or_create(self, env_key: EnvironmentKey) -> EnvironmentRow:
        namespace, environment = env_key
        while not (found := self.lock(env_key)):
            BlocksEverywhere(self.database, self.connection).lock(shared=True)
            row = {
                "namespace_id": Namespaces(self.database, self.connection).find_or_create(
                    namespace
                ),
                "digest": digest_of(environment),
                "device": environment.device,
                "library": environment.library,
                "version": environment.version,
                "tags": json.dumps(dict(environment.tags), ensure_ascii=False),
                "blocks": b"",
                "revision": secrets.randbits(62) + 1,  # Not that of any earlier one of this name.
            }
            insert = self.database.insert(environments).on_conflict_do_nothing()
            self.connection.execute(insert, row)
        return found

    def obeying(self, env_key: EnvironmentKey) -> list[EnvironmentKey]:
        """Returns the other environments that obey this one's blocks."""
        ours = env_key.environment
        twins = (each for each in self.versions(env_key) if ours in blocked_by(each) - {each})
        return [env_key._replace(environment=each) for each in twins]

    def using(self, library: str) -> dict[EnvironmentKey, bool]:
        """Returns a library's environments in all namespaces, with whether each is frozen."""
        query = _KEYS.add_columns(_IS_FROZEN).where(environments.c.library == library, IS_VISIBLE)
        rows = self.connection.execute(query.order_by(environments.c.id))
        return {EnvironmentKey(row.name, _environment(row)): bool(row[-1]) for row in rows}

    def of(self, namespace: str) -> list[EnvironmentKey]:
        """Returns a namespace's environments, sorted."""
        found = sorted(map(_environment, self._rows(namespace, b"")), key=environment_order)
        return [EnvironmentKey(namespace, each) for each in found]

    def update(self, found: EnvironmentRow, **columns: object) -> None:
        update = environments.update().where(environments.c.id == found.id)
        self.connection.execute(update.values(columns))

    def delete_if_no_entries(self, namespace: str, found: EnvironmentRow) -> None:
        """Deletes an empty environment. Its look-ups stay in the namespace's totals."""
        is_empty = ~sa.exists().where(entries.c.environment_id == found.id)
        is_it = (environments.c.id == found.id) & is_empty
        counts = total(self.connection.execute(environments.select().where(is_it)))
        self.connection.execute(environments.delete().where(is_it))
        if counts.ByteSize():
            Namespaces(self.database, self.connection).count_elsewhere(namespace, counts)

    def listing(
        self, namespace: str, after: bytes
    ) -> Iterator[tuple[bytes, Environment, bool, int]]:
        """Lazily yields each environment after a digest: its digest, any blocks and revision."""
        more = (environments.c.blocks != b"").label("blocked"), environments.c.revision
        for row in self._rows(namespace, after, *more):
            yield row.digest, _environment(row), row.blocked, row.revision

    def infos(self) -> list[EnvironmentInfo]:
        """Returns the environments of all namespaces."""
        query = _KEYS.add_columns(environments.c.id, _IS_FROZEN).where(IS_LISTED, IS_VISIBLE)
        found = (
            EnvironmentInfo(row.id, EnvironmentKey(row.name, _environment(row)), row[-1])
            for row in self.connection.execute(query)
        )
        return sorted(
            found, key=lambda env: (env.key.namespace, environment_order(env.key.environment))
        )

    def half_blocked(self, idle_seconds: float) -> list[EnvironmentKey]:
        """Returns the environments where applying a block has been idle for so long."""
        is_idle = environments.c.blocking_at < self.now - idle_seconds
        rows = self.connection.execute(_KEYS.where(is_idle))
        return [EnvironmentKey(row.name, _environment(row)) for row in rows]

    def mark_blocking(self, env_keys: Iterable[EnvironmentKey]) -> None:
        """Notes that these environments' entries may not reflect the blocks yet."""
        for env_key in env_keys:
            self.update(self.find(env_key), blocking_at=self.now)

    def versions(self, env_key: EnvironmentKey) -> list[Environment]:
        """Returns the environments with the same namespace, device and library."""
        device, library = env_key.environment.device, env_key.environment.library
        wanted = {"namespace": env_key.namespace, "device": device, "library": library}
        return list(map(_environment, self.connection.execute(_VERSIONS, wanted)))

    def count(self, env_key: EnvironmentKey, counts: Counts, elsewhere: Counts) -> None:
        """Adds look-ups in an environment, and those that found no such environment."""
        namespace = Namespaces(self.database, self.connection)
        both = total([counts, elsewhere])
        if found := self.lock(env_key):
            self.update(found, **adding(environments, counts))
        if (outside := elsewhere if found else both).ByteSize():
            namespace.count_elsewhere(env_key.namespace, outside)
        namespace.count_today(env_key.namespace, both)

    def stats(self, namespace: str, after: bytes) -> Iterator[tuple[bytes, EnvironmentStats]]:
        """Lazily yields the digest and the counts of each environment after a digest."""
        count = sa.select(sa.func.count()).where(entries.c.environment_id == environments.c.id)
        counts = environments.c[FIELDS]
        for row in self._rows(namespace, after, count.scalar_subquery().label("entries"), *counts):
            counted = {name: row._mapping[name] for name in ("entries", *counts.keys())}
            where = environment_to_proto(_environment(row))
            yield row.digest, EnvironmentStats(environment=where, **counted)

    def _rows(
        self, namespace: str, after: bytes, *more: sa.ColumnElement[Any]
    ) -> Iterator[sa.Row[Any]]:
        query = (
            _KEYS.add_columns(environments.c.digest, *more)
            .where(namespaces.c.name == namespace, IS_LISTED)
            .where(environments.c.digest > sa.bindparam("after"))
            .order_by(environments.c.digest)
            .limit(_ROWS_AT_ONCE)
        )
        while rows := self.connection.execute(query, {"after": after}).all():
            yield from rows
            if len(rows) < _ROWS_AT_ONCE:
                return
            after = rows[-1].digest


def place_of(env_key: EnvironmentKey) -> Mapping[str, object]:
    """Returns the parameters of `FIND`."""
    return {"namespace": env_key.namespace, "digest": digest_of(env_key.environment)}


@functools.lru_cache(256)
def digest_of(environment: Environment) -> bytes:
    # Stored, so it can never change. No part can hold a NUL, which makes the join unambiguous.
    return hashlib.sha256("\0".join(environment_order(environment)).encode()).digest()[:16]


def _environment(row: Any) -> Environment:
    return Environment(row.device, row.library, row.version, json.loads(row.tags))
