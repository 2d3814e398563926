"""Adds the records of jobs, and counts searches apart from misses.

Earlier searches stay among the misses, since nothing tells them apart.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_RENAMED = "namespaces", "history"
_OLD_COUNTS = "hits", "misses", "seconds_saved"
_NEW_COUNTS = "searches", "fallbacks", "guesses", "seconds_searching", "seconds_waiting"
_ADDED = {"environments": _NEW_COUNTS, "namespaces_0006": ("hits", "seconds_saved", *_NEW_COUNTS)}
_SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    for table in _RENAMED:
        op.rename_table(f"{table}_0005", f"{table}_0006")
    op.execute("ALTER TABLE namespaces_0006 RENAME COLUMN unknown_environment_misses TO misses")
    for table, names in _ADDED.items():
        for name in names:
            op.add_column(table, _count(name))
    op.create_table(
        "days",
        _owner("namespace_id", "namespaces_0006", primary_key=True),
        sa.Column("day", sa.Integer, primary_key=True),
        *map(_count, _OLD_COUNTS + _NEW_COUNTS),
    )
    op.create_table(
        "jobs",
        sa.Column("id", _SERIAL, primary_key=True),
        _owner("namespace_id", "namespaces_0006"),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("heard_at", sa.Double, nullable=False),
        *map(_count, ("runs", *_OLD_COUNTS, *_NEW_COUNTS)),
        sa.UniqueConstraint("namespace_id", "name", name="jobs_name"),
        sa.Index("jobs_order", "namespace_id", "heard_at", "id"),
    )
    op.create_table(
        "runs",
        sa.Column("id", _SERIAL, primary_key=True),
        _owner("job_id", "jobs"),
        sa.Column("launch", sa.Text, nullable=False),
        sa.Column("heard_at", sa.Double, nullable=False),
        sa.Column("urgency", sa.SmallInteger, nullable=False),
        sa.Column("run", sa.LargeBinary, nullable=False),
        sa.Index("runs_order", "job_id", "id"),
        sa.Index("runs_launch", "job_id", "launch", "id"),
        sa.Index("runs_urgency", "job_id", "urgency", "heard_at"),
    )
    op.create_table(
        "launchers",
        *_in_a_job(),
        _owner("run_id", "runs"),
        sa.Column("host", sa.Text, nullable=False),
        sa.Column("rank", sa.Text, nullable=False),
        sa.Column("heard_at", sa.Double, nullable=False),
        sa.Column("launcher", sa.LargeBinary, nullable=False),
        sa.Index("launchers_host", "run_id", "host"),
        sa.Index("launchers_rank", "run_id", "rank"),
        sa.Index("launchers_age", "heard_at"),
    )
    op.create_table(
        "job_environments", *_in_a_job(), sa.Column("environment", sa.LargeBinary, nullable=False)
    )
    op.create_table(
        "job_problems",
        *_in_a_job(),
        sa.Column("fingerprint", sa.LargeBinary, primary_key=True),
        sa.Column("used_at", sa.Double, nullable=False),
        sa.Column("seconds", sa.Double, nullable=False),
        sa.Column("problem_use", sa.LargeBinary, nullable=False),
        sa.Index("job_problems_problem", "fingerprint", "digest"),
    )


def downgrade() -> None:
    for table in ("job_problems", "job_environments", "launchers", "runs", "jobs", "days"):
        op.drop_table(table)
    for table, names in _ADDED.items():
        op.execute(f"UPDATE {table} SET misses = misses + searches + fallbacks + guesses")
        for name in names:
            op.execute(f"ALTER TABLE {table} DROP COLUMN {name}")
    op.execute("ALTER TABLE namespaces_0006 RENAME COLUMN misses TO unknown_environment_misses")
    for table in _RENAMED:
        op.rename_table(f"{table}_0006", f"{table}_0005")


def _count(name: str) -> sa.Column[Any]:
    kind: Any = sa.Double if name.startswith("seconds") else sa.BigInteger
    return sa.Column(name, kind, nullable=False, server_default="0")


def _owner(name: str, table: str, *, primary_key: bool = False) -> sa.Column[int]:
    kind: Any = sa.Integer if name == "namespace_id" else _SERIAL
    owner = sa.ForeignKey(f"{table}.id", ondelete="CASCADE")
    return sa.Column(name, kind, owner, nullable=False, primary_key=primary_key)


def _in_a_job() -> list[sa.Column[Any]]:
    digest = sa.Column("digest", sa.LargeBinary, primary_key=True)
    return [_owner("job_id", "jobs", primary_key=True), digest]
