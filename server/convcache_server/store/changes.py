"""The `changes` table: which entries each of an environment's latest commits changed.

A row leads from one revision to the next, so the rows form a chain. A revision is random, apart
from its remainder by `KEPT`, which counts commits and gives the row's slot. So the table is a ring
that needs no cleaning, and a revision from before a restore or a failover is not on the chain.
"""

import secrets
from collections.abc import Collection

import sqlalchemy as sa

from convcache._core import limits
from convcache._core.fingerprint import split_fingerprints
from convcache_server.store.database import Database
from convcache_server.store.rows import ENVIRONMENT_ID, EnvironmentRows, upsert
from convcache_server.store.schema import changes, environments

KEPT = 4096
"""How many commits are logged. Stored revisions depend on it."""

_ROWS_AT_ONCE = 64
_SET_REVISION = environments.update().where(environments.c.id == ENVIRONMENT_ID)
_LINKS = (
    sa.select(*changes.c["from_revision", "to_revision", "fingerprints"])
    .where(changes.c.environment_id == ENVIRONMENT_ID)
    .where(changes.c.slot.between(sa.bindparam("first"), sa.bindparam("last")))
    .order_by(changes.c.slot)
)


class Changes(EnvironmentRows):
    def log(self, revision: int, changed: Collection[bytes]) -> None:
        """Moves the environment on from `revision`."""
        slot = (revision + 1) % KEPT
        after = (secrets.randbelow(2**63 // KEPT - 1) + 1) * KEPT + slot
        is_listed = len(changed) <= limits.BATCH_ITEMS
        row: dict[str, object] = {
            "environment_id": self.environment_id,
            "slot": slot,
            "from_revision": revision,
            "to_revision": after,
            "fingerprints": b"".join(changed) if is_listed else None,
        }
        self.database.execute_many(self.connection, upsert(type(self.database), changes), [row])
        self.execute(_SET_REVISION, revision=after)


def between(database: Database, environment_id: int, before: int, after: int) -> set[bytes] | None:
    """Returns the fingerprints that changed between two revisions, or None if that is unknown."""
    changed = set[bytes]()
    while before != after:
        first = (before + 1) % KEPT
        last = first + min((after - first) % KEPT, _ROWS_AT_ONCE)
        wanted = {ENVIRONMENT_ID.key: environment_id, "first": first, "last": last}
        links = database.read_rows(_LINKS, wanted)
        for from_revision, to_revision, packed in links:
            if from_revision != before or packed is None:
                return None
            changed.update(split_fingerprints(packed))
            before = to_revision
        if not links or len(changed) > 10 * limits.BATCH_ITEMS:
            return None
    return changed
