"""Brings a database up to this release's schema, or back to an earlier one."""

import functools
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.util import CommandError

from convcache_server.errors import DatabaseUnavailableError, StartupError
from convcache_server.store.database import Database
from convcache_server.store.schema import metadata

# Not Alembic's default name, which another program in the same database may use.
VERSION_TABLE = "convcache_version"

# Alembic keeps a running migration in module globals.
_alembic_lock = threading.Lock()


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

    ours = set(map(stem, metadata.tables))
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
