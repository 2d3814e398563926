"""The `leases` table. An expired lease is treated as absent."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from convcache_server.store.rows import ENVIRONMENT_ID, EnvironmentRows
from convcache_server.store.schema import leases

_IN_ENVIRONMENT = leases.c.environment_id == ENVIRONMENT_ID
_GRANT = leases.insert()
_END = leases.delete().where(_IN_ENVIRONMENT, leases.c.fingerprint == sa.bindparam("key"))


class LeaseTerms(NamedTuple):
    seconds: float = 30
    """How long a grant or a renewal lasts, and so how long others wait if the holder dies."""
    max_seconds: float = 600
    """The limit on a lease with all its renewals: how long others wait if the holder hangs."""


class Leases(EnvironmentRows):
    _holders: dict[bytes, str] | None = None

    def holders(self) -> dict[bytes, str]:
        """Returns the holder of every live lease, by fingerprint. There are only ever a few."""
        if self._holders is None:
            self._holders = dict(self.execute(live(self.database.CLOCK)).all())
        return self._holders

    def grant(self, fingerprints: Sequence[bytes], holder: str, terms: LeaseTerms) -> None:
        """Grants leases on fingerprints that have no live lease."""
        if not fingerprints:
            return
        self.execute(_sweep(self.database.CLOCK))
        row = {
            "environment_id": self.environment_id,
            "holder": holder,
            "granted_at": self.now,
            "expires_at": self.now + min(terms.seconds, terms.max_seconds),
        }
        self.connection.execute(_GRANT, [row | {"fingerprint": f} for f in fingerprints])
        self.holders().update(dict.fromkeys(fingerprints, holder))

    def renew(self, holder: str, terms: LeaseTerms) -> None:
        wanted, limit = self.now + terms.seconds, leases.c.granted_at + terms.max_seconds
        self.execute(
            leases.update()
            .where(_IN_ENVIRONMENT, leases.c.holder == holder)
            .values(expires_at=sa.case((limit < wanted, limit), else_=wanted))
        )

    def release(self, holder: str) -> None:
        self.execute(leases.delete().where(_IN_ENVIRONMENT, leases.c.holder == holder))
        self._holders = None

    def end(self, fingerprint: bytes) -> None:
        """Deletes the lease on a fingerprint, whoever holds it."""
        self.holders().pop(fingerprint, None)
        self.execute(_END, key=fingerprint)


@functools.cache
def live(clock: str) -> Any:
    """Returns the query for the fingerprint and holder of each live lease."""
    is_live = leases.c.expires_at > sa.literal_column(clock)
    return sa.select(leases.c.fingerprint, leases.c.holder).where(_IN_ENVIRONMENT, is_live)


@functools.cache
def _sweep(clock: str) -> Any:
    return leases.delete().where(_IN_ENVIRONMENT, leases.c.expires_at <= sa.literal_column(clock))
