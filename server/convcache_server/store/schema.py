"""The current tables. A test checks that the migrations build exactly these.

Times are seconds since 1970 on the database's clock, which all servers share.
"""

from typing import Any

import sqlalchemy as sa

from convcache._core.counts import FIELDS, OUTCOMES
from convcache._core.position import Position

SCHEMA = "0007"
"""The newest migration. Two tables have it in their names, so each migration renames them.

Every call reads one of the two. A server that is still running when another release migrates the
database therefore fails its calls, and cannot write or serve by rules that no longer hold.
"""

metadata = sa.MetaData()

# SQLite numbers rows by itself only in a column that is declared as INTEGER.
_SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _counts() -> list[sa.Column[Any]]:
    """Returns a column for each field of a Counts message."""
    kinds = dict.fromkeys(FIELDS, sa.Double) | dict.fromkeys(OUTCOMES, sa.BigInteger)
    return [sa.Column(name, kinds[name], nullable=False, server_default="0") for name in FIELDS]


namespaces = sa.Table(
    f"namespaces_{SCHEMA}",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
    # The id of the request that froze it. NULL if it can be written.
    sa.Column("frozen_by", sa.Text),
    *_counts(),  # The look-ups in environments that it did not have, or has no more.
    # Set while it is the hidden draft of a freeze: the time of the latest step.
    sa.Column("drafted_at", sa.Double),
    sa.Column("blocked_sources", sa.Text),  # A JSON array. NULL if there are none.
    sa.UniqueConstraint("name", name="namespaces_name"),
)

environments = sa.Table(
    "environments",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("namespace_id", sa.ForeignKey(namespaces.c.id, ondelete="CASCADE"), nullable=False),
    # A hash of the next four, which together can be too long for a PostgreSQL index.
    sa.Column("digest", sa.LargeBinary, nullable=False),
    sa.Column("device", sa.Text, nullable=False),
    sa.Column("library", sa.Text, nullable=False),
    sa.Column("version", sa.Text, nullable=False),
    sa.Column("tags", sa.Text, nullable=False),  # A JSON object.
    sa.Column("blocks", sa.LargeBinary, nullable=False),  # A Blocks message.
    # A new random number whenever an entry or block changes. A counter could repeat after a restore
    # or a failover.
    sa.Column("revision", sa.BigInteger, nullable=False, server_default="0"),
    *_counts(),
    # Set while some entries may not reflect `blocks` yet: the time of the latest step.
    sa.Column("blocking_at", sa.Double),
    sa.UniqueConstraint("namespace_id", "digest", name="environments_digest"),
)


def _environment_id() -> sa.Column[int]:
    owner = sa.ForeignKey(environments.c.id, ondelete="CASCADE")
    return sa.Column("environment_id", owner, primary_key=True)


# An entry is one row, so it is never half written. The `entry` column holds the Entry message. All
# other columns except `used_at` and `uses` are derived from it on each write.
entries = sa.Table(
    "entries",
    metadata,
    _environment_id(),
    sa.Column("fingerprint", sa.LargeBinary, primary_key=True),
    sa.Column("fingerprint_version", sa.Integer, nullable=False),
    sa.Column("used_at", sa.Double, nullable=False),  # Its latest change or look-up.
    sa.Column("has_pin", sa.Boolean, nullable=False),
    # The LookupResponse for this entry alone, under no limit, ready to send.
    sa.Column("lookup_reply", sa.LargeBinary, nullable=False),
    # The problem's Summary.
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
    # What is served under no limit.
    sa.Column("algorithm", sa.Text),
    sa.Column("winner", sa.BigInteger),  # A hash of its identity.
    sa.Column("algo_id", sa.BigInteger),
    sa.Column("seconds", sa.Double),
    sa.Column("workspace", sa.BigInteger),
    # The problem's Position. NULL if it is opaque, or the entry has no candidate.
    sa.Column("at_family", sa.BigInteger),
    sa.Column("at_taps", sa.SmallInteger),
    sa.Column("at_window", sa.BigInteger),
    sa.Column("at_work", sa.SmallInteger),
    sa.Column("at_batch", sa.SmallInteger),
    sa.Column("at_in_channels", sa.SmallInteger),
    sa.Column("at_out_channels", sa.SmallInteger),
    sa.Column("at_area", sa.SmallInteger),
    sa.Column("at_alignment", sa.SmallInteger),
    # After the others, so that SQLite reaches them without reading through it.
    sa.Column("entry", sa.LargeBinary, nullable=False),
    # Its first candidate is not served. Read only through the index.
    sa.Column("overridden", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("uses", sa.BigInteger, nullable=False, server_default="0"),  # Its look-ups.
    # It wants no second opinion.
    sa.Column("settled", sa.Boolean, nullable=False, server_default=sa.false()),
)

POSITION_COLUMNS = {field: f"at_{field}" for field in Position._fields}

# A covering index for the neighbour search, which then reads only the rows that it returns.
sa.Index(
    "entries_nearby",
    *(entries.c[name] for name in ("environment_id", *POSITION_COLUMNS.values(), "fingerprint")),
)
# A covering index for the pages, filters and Diff, which read a whole environment.
AGGREGATES_INDEX = sa.Index(
    "entries_survey",
    *entries.c["environment_id", "fingerprint", "winner", "seconds"],
    *entries.c["kind", "dtype", "input_shape", "filter_shape"],
    *entries.c["workspace", "has_pin", "overridden", "settled"],
)

# An environment with neither an entry nor a block exists only for its leases, and is not listed.
# The alias keeps this from correlating with a query that joins the entries itself.
IS_LISTED = (environments.c.blocks != b"") | sa.exists().where(
    entries.alias().c.environment_id == environments.c.id
)

changes = sa.Table(
    "changes",
    metadata,
    _environment_id(),
    sa.Column("slot", sa.Integer, primary_key=True),
    sa.Column("from_revision", sa.BigInteger, nullable=False),
    sa.Column("to_revision", sa.BigInteger, nullable=False),
    sa.Column("fingerprints", sa.LargeBinary),  # Joined. NULL means that any may have changed.
)

leases = sa.Table(
    "leases",
    metadata,
    _environment_id(),
    sa.Column("fingerprint", sa.LargeBinary, primary_key=True),
    sa.Column("holder", sa.Text, nullable=False),
    sa.Column("granted_at", sa.Double, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
)

wanted = sa.Table(
    "wanted",
    metadata,
    sa.Column("namespace_id", sa.ForeignKey(namespaces.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("digest", sa.LargeBinary, primary_key=True),  # As in `environments`.
    sa.Column("fingerprint", sa.LargeBinary, primary_key=True),
    sa.Column("asks", sa.BigInteger, nullable=False),
    sa.Column("asked_at", sa.Double, nullable=False),
    sa.Column("environment", sa.LargeBinary, nullable=False),  # An Environment message.
    sa.Column("problem", sa.LargeBinary, nullable=False),  # A Problem message.
)

# It refers to no other table, since it tells of what has been deleted too.
history = sa.Table(
    f"history_{SCHEMA}",
    metadata,
    sa.Column("id", _SERIAL, primary_key=True),
    sa.Column("namespace", sa.Text, nullable=False),
    sa.Column("digest", sa.LargeBinary, nullable=False),  # Its environment's, or empty.
    # Its problem's, or empty. For an import, 8 bytes by which later batches find the row.
    sa.Column("fingerprint", sa.LargeBinary, nullable=False),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("event", sa.LargeBinary, nullable=False),  # An Event message, without its time.
    sa.Index("history_order", "namespace", "id"),
    sa.Index("history_problem", "namespace", "fingerprint"),
)

# Each namespace's look-ups of the last days, in all its environments.
days = sa.Table(
    "days",
    metadata,
    sa.Column("namespace_id", sa.ForeignKey(namespaces.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("day", sa.Integer, primary_key=True),  # Since 1970, in UTC.
    *_counts(),
)

jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("id", _SERIAL, primary_key=True),
    sa.Column("namespace_id", sa.ForeignKey(namespaces.c.id, ondelete="CASCADE"), nullable=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("heard_at", sa.Double, nullable=False),
    sa.Column("runs", sa.BigInteger, nullable=False, server_default="0"),
    *_counts(),
    sa.UniqueConstraint("namespace_id", "name", name="jobs_name"),
    sa.Index("jobs_order", "namespace_id", "heard_at", "id"),
)

runs = sa.Table(
    "runs",
    metadata,
    sa.Column("id", _SERIAL, primary_key=True),
    sa.Column("job_id", sa.ForeignKey(jobs.c.id, ondelete="CASCADE"), nullable=False),
    sa.Column("launch", sa.Text, nullable=False),
    sa.Column("heard_at", sa.Double, nullable=False),
    # 2 if it needs a restart, 1 if it is running, and otherwise 0, as of `heard_at`.
    sa.Column("urgency", sa.SmallInteger, nullable=False),
    sa.Column("run", sa.LargeBinary, nullable=False),  # A Run message, without its state.
    sa.Index("runs_order", "job_id", "id"),
    sa.Index("runs_launch", "job_id", "launch", "id"),
    sa.Index("runs_urgency", "job_id", "urgency", "heard_at"),
)

# The last report of each launcher, which tells what its next one adds to the run.
launchers = sa.Table(
    "launchers",
    metadata,
    sa.Column("job_id", sa.ForeignKey(jobs.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("digest", sa.LargeBinary, primary_key=True),  # Of its id.
    sa.Column("run_id", sa.ForeignKey(runs.c.id, ondelete="CASCADE"), nullable=False),
    sa.Column("host", sa.Text, nullable=False),
    sa.Column("rank", sa.Text, nullable=False),
    sa.Column("heard_at", sa.Double, nullable=False),
    sa.Column("launcher", sa.LargeBinary, nullable=False),  # A Launcher message.
    sa.Index("launchers_host", "run_id", "host"),
    sa.Index("launchers_rank", "run_id", "rank"),
    sa.Index("launchers_age", "heard_at"),
)

job_environments = sa.Table(
    "job_environments",
    metadata,
    sa.Column("job_id", sa.ForeignKey(jobs.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("digest", sa.LargeBinary, primary_key=True),  # As in `environments`.
    sa.Column("environment", sa.LargeBinary, nullable=False),  # An Environment message.
)

job_problems = sa.Table(
    "job_problems",
    metadata,
    sa.Column("job_id", sa.ForeignKey(jobs.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("digest", sa.LargeBinary, primary_key=True),
    sa.Column("fingerprint", sa.LargeBinary, primary_key=True),
    sa.Column("used_at", sa.Double, nullable=False),  # It lags by up to an hour.
    sa.Column("seconds", sa.Double, nullable=False),  # The time of its algorithm, or 0.
    sa.Column("problem_use", sa.LargeBinary, nullable=False),  # A ProblemUse message.
    sa.Index("job_problems_problem", "fingerprint", "digest"),
)

blocks_everywhere = sa.Table(
    "blocks_everywhere",
    metadata,
    sa.Column("library", sa.Text, primary_key=True),
    sa.Column("blocks", sa.LargeBinary, nullable=False),  # A Blocks message.
    # Set from a change until each of the library's environments has its own `blocking_at`.
    sa.Column("blocking_at", sa.Double),
)

tokens = sa.Table(
    "tokens",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("digest", sa.LargeBinary, nullable=False),  # The token's SHA-256.
    sa.Column("role", sa.Text, nullable=False),
    sa.Column("namespaces", sa.Text, nullable=False),  # A JSON array. Empty means all.
    sa.Column("created_at", sa.Double, nullable=False),
    sa.UniqueConstraint("digest", name="tokens_digest"),
)

# A token that was revoked or replaced can never be stored again.
revoked_tokens = sa.Table(
    "revoked_tokens", metadata, sa.Column("digest", sa.LargeBinary, primary_key=True)
)
