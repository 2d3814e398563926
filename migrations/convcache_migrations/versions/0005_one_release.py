"""Shuts out the replicas of earlier releases, and adds the list of revoked tokens.

Those replicas never check the schema once they run. So this renames two tables, one of which each
of their calls reads. The triggers that kept 0.1.0 correct beside later schemas then have no use.
They marked its writes for readers to check again, so the columns that they set are recomputed.

Blocks now reach restricted environments, and make an entry with no answer want tuning. So it marks
the environments that this may change as half blocked, and a server sweeps them before it listens.
"""

from collections.abc import Iterator

import sqlalchemy as sa
from alembic import context, op

from convcache.v1.cache_pb2 import Entry
from convcache_migrations.rules_0004 import is_overridden, is_settled

revision = "0005"
down_revision = "0004"

_RENAMED = "namespaces", "history"
_PAGE = sa.text(
    "SELECT fingerprint, entry, overridden, settled FROM entries"
    " WHERE environment_id = :id AND fingerprint > :after ORDER BY fingerprint LIMIT 100"
)
_CORRECT = sa.text(
    "UPDATE entries SET overridden = :overridden, settled = :settled"
    " WHERE environment_id = :id AND fingerprint = :key"
)
_MARK_BLOCKING = sa.text(
    "UPDATE environments SET blocking_at = 1 WHERE length(blocks) > 0 OR tags LIKE :restricted"
).bindparams(restricted='%"restricted":%')


def upgrade() -> None:
    for name, _ in _triggers():
        op.execute(f"DROP FUNCTION convcache_0_1_0_{name} CASCADE")
    _recompute(op.get_bind())
    op.execute(_MARK_BLOCKING)
    for table in _RENAMED:
        op.rename_table(table, f"{table}_{revision}")
    op.create_table("revoked_tokens", sa.Column("digest", sa.LargeBinary, primary_key=True))


def downgrade() -> None:
    op.drop_table("revoked_tokens")
    # Earlier releases cannot sweep a frozen namespace, and would try for ever.
    op.execute(
        "UPDATE environments SET blocking_at = NULL WHERE namespace_id IN"
        " (SELECT id FROM namespaces_0005 WHERE frozen_by IS NOT NULL)"
    )
    for table in _RENAMED:
        op.rename_table(f"{table}_{revision}", table)
    # The downgrades of 0004 and 0003 drop these, and fail if they are missing.
    for name, (event, action) in _triggers():
        op.execute(
            f"CREATE FUNCTION convcache_0_1_0_{name}() RETURNS trigger LANGUAGE plpgsql"
            f" AS 'BEGIN {action}; RETURN NEW; END'"
        )
        op.execute(
            f"CREATE TRIGGER convcache_0_1_0_{name} BEFORE {event} FOR EACH ROW"
            " WHEN (coalesce(current_setting('convcache.schema', true), '') = '')"
            f" EXECUTE FUNCTION convcache_0_1_0_{name}()"
        )


def _triggers() -> Iterator[tuple[str, tuple[str, str]]]:
    """Yields the name, event and action of each trigger that 0003 and 0004 made."""
    if op.get_bind().dialect.name == "postgresql":
        for earlier in ("0003", "0004"):
            yield from context.script.get_revision(earlier).module._TRIGGERS.items()


def _recompute(connection: sa.Connection) -> None:
    for number in connection.scalars(sa.text("SELECT id FROM environments")).all():
        after = b""
        while page := connection.execute(_PAGE, {"id": number, "after": after}).all():
            after, corrections = page[-1].fingerprint, []
            for row in page:
                entry = Entry.FromString(row.entry)
                right = {"overridden": is_overridden(entry), "settled": is_settled(entry)}
                if right != {"overridden": row.overridden, "settled": row.settled}:
                    corrections.append({"id": number, "key": row.fingerprint, **right})
            if corrections:
                connection.execute(_CORRECT, corrections)
