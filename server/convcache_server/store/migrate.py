"""Works on a whole database, while servers keep using it: migrates, backs up, restores, copies."""

import functools
import os
import re
import sqlite3
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.util import CommandError

from convcache_server.errors import DatabaseUnavailableError, StartupError
from convcache_server.store import schema
from convcache_server.store.database import Database, SQLite
from convcache_server.store.tokens import Tokens

# Not Alembic's default name, which another program in the same database may use.
VERSION_TABLE = "convcache_version"

# Alembic keeps a running migration in module globals.
_alembic_lock = threading.Lock()

# An entry can take 3 MiB.
_ROWS_AT_ONCE = 100


def migrate(database: Database, to: str | None = None) -> str:
    """Migrates in one transaction, under a lock, to a schema or else the newest. Returns it."""
    known = _revisions()
    if (to := to or known[0]) not in known:
        raise StartupError(f"there is no schema {to!r}; this release knows {', '.join(known)}")
    with _explained(database):
        # Check the version on a reader first: a writer changes a SQLite file just by connecting.
        with database.read() as connection:
            _revision(connection)
        with _alembic_lock, database.write() as connection:
            database.lock_schema(connection)
            if (current := _revision(connection) or "") not in (to, ""):
                database.lock_tables(connection, _our_tables(connection))
            move = command.downgrade if to < current else command.upgrade
            move(_config(connection=connection, version_table=VERSION_TABLE), to)
    return to


def require_current(database: Database) -> None:
    """Raises StartupError unless the database exists and has the current schema."""
    database.require_existing()
    with _explained(database), database.read() as connection:
        if _revision(connection) != _revisions()[0]:
            raise StartupError(
                f"{database} is empty, or from an older release; run `convcache-server migrate`"
            )


def _our_tables(connection: sa.Connection) -> list[str]:
    """Returns the names of convcache's tables, with whichever schema's number they have now."""

    def stem(name: str) -> str:
        return re.sub(r"_\d{4}$", "", name)

    ours = set(map(stem, schema.metadata.tables))
    return [name for name in sa.inspect(connection).get_table_names() if stem(name) in ours]


def _revision(connection: sa.Connection) -> str | None:
    """Returns the database's schema revision. Raises if it is from a newer release."""
    context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
    current, known = context.get_current_revision(), _revisions()
    if current is not None and current not in known:
        raise StartupError(
            f"the database has schema {current}, from a newer release of convcache;"
            f" this one knows up to {known[0]}. Upgrade convcache"
        )
    return current


@functools.cache
def _revisions() -> list[str]:
    """Returns the revisions that this release knows, newest first."""
    return [script.revision for script in ScriptDirectory.from_config(_config()).walk_revisions()]


def _config(**attributes: object) -> Config:
    config = Config(attributes=attributes)
    config.set_main_option("script_location", "convcache_migrations:")
    return config


@contextmanager
def _explained(database: Database) -> Iterator[None]:
    try:
        yield
    except DatabaseUnavailableError as error:
        raise StartupError(f"cannot use the database {database}: {error.__cause__}") from None
    except sa.exc.DBAPIError as error:
        raise StartupError(f"cannot use the database {database}: {error.orig}") from None
    except CommandError as error:
        raise StartupError(f"cannot migrate {database}: {error}") from None


def back_up(database: Database, path: Path) -> None:
    """Copies a SQLite database into one file, page by page, so any schema version works."""
    if not isinstance(database, SQLite):
        raise StartupError("backup is for SQLite. For PostgreSQL, use pg_dump")
    database.require_existing()
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        _copy_file(database.path, draft)
        draft.replace(path)
        _sync_folder(path.parent)
    except (sqlite3.Error, OSError) as error:
        raise StartupError(f"cannot back {database} up to {path}: {error}") from None
    finally:
        draft.unlink(missing_ok=True)


def restore(database: Database, path: Path) -> None:
    """Replaces all that a SQLite database holds with a backup, apart from its revocations.

    It goes through SQLite's backup API, in one transaction. Copying the file instead would leave
    the old `-wal` beside it, whose pages SQLite would then mix into the backup's.
    """
    if not isinstance(database, SQLite):
        raise StartupError("restore is for SQLite. For PostgreSQL, use pg_restore or psql")
    try:
        with tempfile.TemporaryDirectory(".tmp", ".restoring-", database.path.parent) as folder:
            _copy_file(path, draft_path := Path(folder, "draft.db"))
            with closing(SQLite(sa.URL.create("sqlite", database=str(draft_path)))) as draft:
                with draft.read() as connection:
                    if not sa.inspect(connection).has_table(VERSION_TABLE):
                        raise sqlite3.DatabaseError("it is not a database of convcache")
                migrate(draft)  # So that a running server can go on.
                with database.sole_writer():
                    Tokens(draft).revoke_all(_revoked_in(database))
                    _overwrite(database.path, draft_path)
    except (sqlite3.Error, OSError) as error:
        raise StartupError(f"cannot restore {path} to {database}: {error}") from None


def copy(source: Database, target: Database) -> int | None:
    """Copies everything at once. Returns the number of entries, or None if `target` has data."""
    require_current(source)
    migrate(target)
    with source.snapshot() as reader, target.write() as writer:
        kept = schema.environments, schema.tokens, schema.revoked_tokens, schema.blocks_everywhere
        if any(writer.scalar(sa.select(sa.exists().select_from(table))) for table in kept):
            return None
        writer.execute(schema.namespaces.delete())  # They only count look-ups that found nothing.
        writer.execute(schema.history.delete())
        for table in schema.metadata.sorted_tables:
            rows = reader.execute(table.select().execution_options(yield_per=_ROWS_AT_ONCE))
            for some in rows.mappings().partitions():
                writer.execute(table.insert(), [dict(row) for row in some])
            if "id" in table.c:
                target.skip_used_ids(writer, table)
        return writer.execute(sa.select(sa.func.count()).select_from(schema.entries)).scalar_one()


def _copy_file(original: Path, new: Path) -> None:
    """Copies a SQLite database, with its `-wal`, into one new file, and checks that."""
    with (
        closing(sqlite3.connect(f"{original.absolute().as_uri()}?mode=ro", uri=True)) as source,
        closing(sqlite3.connect(new)) as target,
    ):
        source.backup(target)
        target.execute("PRAGMA journal_mode = DELETE")
        [verdict] = target.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        raise sqlite3.DatabaseError(f"it is damaged: {verdict}")


def _revoked_in(database: Database) -> list[bytes]:
    """Returns the revoked tokens' digests, or none if the database is new, old or damaged."""
    with suppress(DatabaseUnavailableError, sa.exc.DBAPIError), database.read() as connection:
        return list(connection.scalars(schema.revoked_tokens.select()))
    return []


def _overwrite(path: Path, replacement: Path) -> None:
    with closing(sqlite3.connect(replacement)) as source, closing(sqlite3.connect(path)) as target:
        try:
            source.backup(target)
        except sqlite3.OperationalError:
            raise  # A full disk, say, which moving the file would not mend.
        except sqlite3.DatabaseError as error:
            raise sqlite3.DatabaseError(
                f"{error}. Stop its server, move {path} away, and restore again"
            ) from None


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
