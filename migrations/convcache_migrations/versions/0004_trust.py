"""Adds the history, the wanted list, blocked sources, and each entry's uses and second opinions.

A 0.1.0 replica knows none of these. It serves the right answers, and adds nothing to the history or
the wanted list. It would let a blocked source in, so triggers make such writes fail.
"""

import sqlalchemy as sa
from alembic import op
from alembic.util import CommandError

from convcache.v1.cache_pb2 import Entry
from convcache_migrations.rules_0004 import is_settled

revision = "0004"
down_revision = "0003"

_INDEXED = [
    *("environment_id", "fingerprint", "winner", "seconds"),
    *("kind", "dtype", "input_shape", "filter_shape"),
    *("workspace", "has_pin", "overridden"),
]
_PAGE = sa.text(
    "SELECT fingerprint, entry FROM entries WHERE environment_id = :id AND fingerprint > :after"
    " ORDER BY fingerprint LIMIT 100"
)
_MARK = sa.text(
    "UPDATE entries SET settled = :yes WHERE environment_id = :id AND fingerprint = :key"
)
_BLOCKING = "SELECT FROM namespaces n WHERE n.blocked_sources IS NOT NULL"
_REFUSE = "IF EXISTS ({}) THEN RAISE lock_not_available; END IF"
# As in 0003, each acts only on the writes of 0.1.0.
_TRIGGERS = {
    "sources": (
        "INSERT OR UPDATE OF entry ON entries",
        # Readers check the rows that are not settled.
        "NEW.settled := false; "
        + _REFUSE.format(
            f"{_BLOCKING} AND n.id ="
            " (SELECT namespace_id FROM environments WHERE id = NEW.environment_id)"
        ),
    ),
    # It would leave the blocked sources out, and the trigger cannot tell which namespace it copies.
    "freeze_sources": ("UPDATE OF frozen_by ON namespaces", _REFUSE.format(_BLOCKING)),
}


def upgrade() -> None:
    op.add_column("namespaces", sa.Column("blocked_sources", sa.Text))
    op.drop_index("entries_survey", "entries")
    op.add_column("entries", sa.Column("uses", sa.BigInteger, nullable=False, server_default="0"))
    op.add_column(
        "entries", sa.Column("settled", sa.Boolean, nullable=False, server_default=sa.false())
    )
    _mark_settled(op.get_bind())
    op.create_index("entries_survey", "entries", [*_INDEXED, "settled"])
    op.create_table(
        "wanted",
        sa.Column(
            "namespace_id",
            sa.Integer,
            sa.ForeignKey("namespaces.id", name="wanted_namespace", ondelete="CASCADE"),
            primary_key=True,
        ),
        sa.Column("digest", sa.LargeBinary, primary_key=True),
        sa.Column("fingerprint", sa.LargeBinary, primary_key=True),
        sa.Column("asks", sa.BigInteger, nullable=False),
        sa.Column("asked_at", sa.Double, nullable=False),
        sa.Column("environment", sa.LargeBinary, nullable=False),
        sa.Column("problem", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "history",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("namespace", sa.Text, nullable=False),
        sa.Column("digest", sa.LargeBinary, nullable=False),
        sa.Column("fingerprint", sa.LargeBinary, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("event", sa.LargeBinary, nullable=False),
    )
    op.create_index("history_order", "history", ["namespace", "id"])
    op.create_index("history_problem", "history", ["namespace", "fingerprint"])
    if op.get_bind().dialect.name == "postgresql":
        for name, (event, action) in _TRIGGERS.items():
            op.execute(
                f"CREATE FUNCTION convcache_0_1_0_{name}() RETURNS trigger LANGUAGE plpgsql"
                f" AS 'BEGIN {action}; RETURN NEW; END'"
            )
            op.execute(
                f"CREATE TRIGGER convcache_0_1_0_{name} BEFORE {event} FOR EACH ROW"
                " WHEN (coalesce(current_setting('convcache.schema', true), '') = '')"
                f" EXECUTE FUNCTION convcache_0_1_0_{name}()"
            )


def downgrade() -> None:
    if op.get_bind().scalar(
        sa.text(
            "SELECT max(name) FROM namespaces WHERE blocked_sources != '' AND frozen_by IS NULL"
        )
    ):
        raise CommandError("a source is blocked, which 0.1.0 cannot keep; unblock it first")
    if op.get_bind().dialect.name == "postgresql":
        for name in _TRIGGERS:
            op.execute(f"DROP FUNCTION convcache_0_1_0_{name} CASCADE")
    op.drop_table("history")
    op.drop_table("wanted")
    op.drop_index("entries_survey", "entries")
    op.drop_column("entries", "settled")
    op.drop_column("entries", "uses")
    op.create_index("entries_survey", "entries", _INDEXED)
    op.drop_column("namespaces", "blocked_sources")


def _mark_settled(connection: sa.Connection) -> None:
    for number in connection.scalars(sa.text("SELECT id FROM environments")).all():
        after = b""
        while page := connection.execute(_PAGE, {"id": number, "after": after}).all():
            after = page[-1].fingerprint
            keys = [key for key, entry in page if is_settled(Entry.FromString(entry))]
            if keys:
                connection.execute(_MARK, [{"yes": True, "id": number, "key": k} for k in keys])
