"""The `tokens` and `revoked_tokens` tables."""

import enum
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import sqlalchemy as sa

from convcache._core.checks import InvalidInputError
from convcache_server.store.database import Database
from convcache_server.store.rows import upsert
from convcache_server.store.schema import revoked_tokens, tokens


class Role(enum.IntEnum):
    """A token's role. Each includes the ones before it. The database stores the name."""

    READ = enum.auto()
    WRITE = enum.auto()
    ADMIN = enum.auto()

    def __str__(self) -> str:
        return self.name.lower()


class Grant(NamedTuple):
    """What a token allows."""

    name: str
    role: Role
    namespaces: tuple[str, ...]
    """Names, or prefixes that end in a star. Empty means all."""

    def covers(self, namespace: str) -> bool:
        return not self.namespaces or any(
            namespace.startswith(pattern[:-1]) if pattern.endswith("*") else namespace == pattern
            for pattern in self.namespaces
        )


class Tokens:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, digest: bytes, grant: Grant, *, replace: bool = False) -> bool:
        """Stores a token, unless it was revoked. Returns whether it did.

        With `replace`, the token gives up any other name, and another of this name is revoked.
        """
        insert = upsert(type(self._database), tokens, "created_at") if replace else tokens.insert()
        with self._write() as connection:
            if connection.scalar(revoked_tokens.select().where(revoked_tokens.c.digest == digest)):
                return False
            if replace:
                has_name, has_digest = tokens.c.name == grant.name, tokens.c.digest == digest
                connection.execute(tokens.delete().where(has_digest, ~has_name))
                self._revoke(connection, _digests(connection, has_name & ~has_digest))
            row = {
                "name": grant.name,
                "digest": digest,
                "role": str(grant.role),
                "namespaces": json.dumps(grant.namespaces),
                "created_at": self._database.now(connection),
            }
            try:
                connection.execute(insert, row)
            except sa.exc.IntegrityError:
                raise InvalidInputError(f"a token named {grant.name!r} exists") from None
        return True

    def find(self, digest: bytes) -> Grant | None:
        with self._database.read() as connection:
            row = connection.execute(tokens.select().where(tokens.c.digest == digest)).first()
        return _grant(row) if row else None

    def list_all(self) -> list[tuple[Grant, float]]:
        """Returns each grant with its creation time, oldest first."""
        with self._database.read() as connection:
            rows = connection.execute(tokens.select().order_by(tokens.c.created_at))
            return [(_grant(row), row.created_at) for row in rows]

    def revoke(self, name: str) -> bool:
        """Revokes the token of this name for good. Returns whether there was one."""
        with self._write() as connection:
            digests = _digests(connection, tokens.c.name == name)
            self._revoke(connection, digests)
        return bool(digests)

    def revoke_all(self, digests: Collection[bytes]) -> None:
        """Revokes these tokens, whether or not this database has ever had them."""
        with self._write() as connection:
            self._revoke(connection, digests)

    def _revoke(self, connection: sa.Connection, digests: Collection[bytes]) -> None:
        remember = self._database.insert(revoked_tokens).on_conflict_do_nothing()
        for digest in digests:
            connection.execute(tokens.delete().where(tokens.c.digest == digest))
            connection.execute(remember, {"digest": digest})

    @contextmanager
    def _write(self) -> Iterator[sa.Connection]:
        """Opens a transaction, one at a time, so that no token is stored as it is being revoked."""
        with self._database.write() as connection:
            self._database.lock_namespace(connection, "", shared=False)  # No namespace's name.
            yield connection


def _digests(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> list[bytes]:
    return list(connection.scalars(sa.select(tokens.c.digest).where(condition)))


def _grant(row: sa.Row[Any]) -> Grant:
    return Grant(row.name, Role[row.role.upper()], tuple(json.loads(row.namespaces)))
