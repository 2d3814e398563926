"""Rows of leases. A lease that has run out counts as none."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from convcache_server.store.rows import EnvironmentRows
from convcache_server.store.schema import leases


class LeaseTerms(NamedTuple):
    seconds: float = 30
    """From a grant or a renewal: what a holder that dies costs the others."""
    max_seconds: float = 600
    """From the grant, however often it is renewed: what a holder that hangs costs them."""


class Leases(EnvironmentRows):
    def holders(self) -> dict[bytes, str]:
        """By fingerprint. A worker holds only a few, so this reads them all."""
        query = sa.select(leases.c.fingerprint, leases.c.holder)
        live = query.where(self._here, leases.c.expires_at > self.now)
        return dict(self.connection.execute(live).all())

    def grant(self, fingerprints: Sequence[bytes], holder: str, terms: LeaseTerms) -> None:
        """None of the fingerprints may have a holder."""
        if not fingerprints:
            return
        self.connection.execute(leases.delete().where(self._here, leases.c.expires_at <= self.now))
        row = {
            "environment_id": self.environment_id,
            "holder": holder,
            "granted_at": self.now,
            "expires_at": self.now + min(terms.seconds, terms.max_seconds),
        }
        self.connection.execute(leases.insert(), [row | {"fingerprint": f} for f in fingerprints])

    def renew(self, holder: str, terms: LeaseTerms) -> None:
        wanted, limit = self.now + terms.seconds, leases.c.granted_at + terms.max_seconds
        self.connection.execute(
            leases.update()
            .where(self._here, leases.c.holder == holder)
            .values(expires_at=sa.case((limit < wanted, limit), else_=wanted))
        )

    def release(self, holder: str) -> None:
        self.connection.execute(leases.delete().where(self._here, leases.c.holder == holder))

    def end(self, fingerprint: bytes) -> None:
        """Whoever holds it."""
        lease = leases.c.fingerprint == fingerprint
        self.connection.execute(leases.delete().where(self._here, lease))

    @property
    def _here(self) -> sa.ColumnElement[bool]:
        return leases.c.environment_id == self.environment_id
