"""Adds the blocks that hold in every namespace, and hides a freeze's draft from the view.

It also has a server save XLA's entries again, so that they become each other's neighbours.
"""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

_RENAMED = "namespaces", "history"
_VIEW = """
    CREATE VIEW best_algorithms AS
    SELECT namespaces_0007.name AS namespace, device, library, version, tags, fingerprint,
           kind, dtype, layout, input_shape, filter_shape, padding, stride, dilation,
           group_count, variant, algorithm, algo_id, seconds, workspace, has_pin
    FROM entries
    JOIN environments ON environments.id = entries.environment_id
    JOIN namespaces_0007 ON namespaces_0007.id = environments.namespace_id
    WHERE drafted_at IS NULL
"""


def upgrade() -> None:
    for table in _RENAMED:
        op.rename_table(f"{table}_0006", f"{table}_0007")
    op.create_table(
        "blocks_everywhere",
        sa.Column("library", sa.Text, primary_key=True),
        sa.Column("blocks", sa.LargeBinary, nullable=False),
        sa.Column("blocking_at", sa.Double),
    )
    if op.get_bind().dialect.name == "sqlite":
        op.execute("DROP VIEW best_algorithms")
        op.execute(_VIEW)
    else:  # This keeps the view's grants, and the views that people have built on it.
        op.execute(_VIEW.replace("CREATE", "CREATE OR REPLACE"))
    op.execute("UPDATE environments SET blocking_at = 1 WHERE library = 'xla'")


def downgrade() -> None:
    if op.get_bind().scalar(sa.text("SELECT max(length(blocks)) FROM blocks_everywhere")):
        raise RuntimeError("earlier releases have no `block --everywhere`; lift those blocks first")
    op.execute(
        "UPDATE environments SET blocking_at = NULL"
        " WHERE blocking_at = 1 AND library = 'xla' AND length(blocks) = 0"
    )
    op.drop_table("blocks_everywhere")
    op.execute("DROP VIEW best_algorithms")
    op.execute(_VIEW.replace("WHERE drafted_at IS NULL", ""))
    for table in _RENAMED:
        op.rename_table(f"{table}_0007", f"{table}_0006")
