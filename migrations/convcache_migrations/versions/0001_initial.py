"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "namespaces",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("frozen_by", sa.Text),
        sa.Column("unknown_environment_misses", sa.BigInteger, nullable=False, server_default="0"),
        sa.UniqueConstraint("name", name="namespaces_name"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "environments",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column(
            "namespace_id",
            sa.Integer,
            sa.ForeignKey("namespaces.id", name="environments_namespace", ondelete="CASCADE"),
            nullable=False,
        ),
        sa.Column("digest", sa.LargeBinary, nullable=False),
        sa.Column("device", sa.Text, nullable=False),
        sa.Column("library", sa.Text, nullable=False),
        sa.Column("version", sa.Text, nullable=False),
        sa.Column("tags", sa.Text, nullable=False),
        sa.Column("blocks", sa.LargeBinary, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("hits", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("misses", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("seconds_saved", sa.Double, nullable=False, server_default="0"),
        sa.UniqueConstraint("namespace_id", "digest", name="environments_digest"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "entries",
        sa.Column(
            "environment_id",
            sa.Integer,
            sa.ForeignKey("environments.id", name="entries_environment", ondelete="CASCADE"),
            primary_key=True,
        ),
        sa.Column("fingerprint", sa.LargeBinary, primary_key=True),
        sa.Column("fingerprint_version", sa.Integer, nullable=False),
        sa.Column("used_at", sa.Double, nullable=False),
        sa.Column("has_pin", sa.Boolean, nullable=False),
        sa.Column("lookup_reply", sa.LargeBinary, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("variant", sa.Text, nullable=False),
        sa.Column("dtype", sa.Text),
        sa.Column("layout", sa.Text),
        sa.Column("input_shape", sa.Text),
        sa.Column("filter_shape", sa.Text),
        sa.Column("padding", sa.Text),
        sa.Column("stride", sa.Text),
        sa.Column("dilation", sa.Text),
        sa.Column("group_count", sa.Integer),
        sa.Column("algorithm", sa.Text),
        sa.Column("winner", sa.BigInteger),
        sa.Column("algo_id", sa.BigInteger),
        sa.Column("seconds", sa.Double),
        sa.Column("workspace", sa.BigInteger),
        sa.Column("at_family", sa.BigInteger),
        sa.Column("at_taps", sa.SmallInteger),
        sa.Column("at_window", sa.BigInteger),
        sa.Column("at_work", sa.SmallInteger),
        sa.Column("at_batch", sa.SmallInteger),
        sa.Column("at_in_channels", sa.SmallInteger),
        sa.Column("at_out_channels", sa.SmallInteger),
        sa.Column("at_area", sa.SmallInteger),
        sa.Column("at_alignment", sa.SmallInteger),
        sa.Column("entry", sa.LargeBinary, nullable=False),
    )
    op.create_index(
        "entries_nearby",
        "entries",
        [
            "environment_id",
            "at_family",
            "at_taps",
            "at_window",
            "at_work",
            "at_batch",
            "at_in_channels",
            "at_out_channels",
            "at_area",
            "at_alignment",
            "fingerprint",
        ],
    )
    op.create_index(
        "entries_survey",
        "entries",
        [
            "environment_id",
            "fingerprint",
            "winner",
            "seconds",
            "kind",
            "dtype",
            "input_shape",
            "filter_shape",
        ],
    )
    op.create_table(
        "leases",
        sa.Column(
            "environment_id",
            sa.Integer,
            sa.ForeignKey("environments.id", name="leases_environment", ondelete="CASCADE"),
            primary_key=True,
        ),
        sa.Column("fingerprint", sa.LargeBinary, primary_key=True),
        sa.Column("holder", sa.Text, nullable=False),
        sa.Column("granted_at", sa.Double, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
    )
    op.create_table(
        "tokens",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("digest", sa.LargeBinary, nullable=False),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("namespaces", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.UniqueConstraint("digest", name="tokens_digest"),
    )
    op.execute(
        """
        CREATE VIEW best_algorithms AS
        SELECT namespaces.name AS namespace, device, library, version, tags, fingerprint,
               kind, dtype, layout, input_shape, filter_shape, padding, stride, dilation,
               group_count, variant, algorithm, algo_id, seconds, workspace, has_pin
        FROM entries
        JOIN environments ON environments.id = entries.environment_id
        JOIN namespaces ON namespaces.id = environments.namespace_id
        """
    )
