"""Brings a database up to this release's schema."""

import threading

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from convcache_server.errors import DatabaseUnavailableError, StartupError
from convcache_server.store.database import Database

# Not Alembic's default name, which another program in the same database may use.
VERSION_TABLE = "convcache_version"

# Alembic keeps a running migration in module globals.
_alembic_lock = threading.Lock()


def migrate(database: Database) -> str:
    """Migrates in one transaction, under a lock, and returns the revision reached."""
    try:
        with _alembic_lock, database.write() as connection:
            database.lock_schema(connection)
            return _upgrade(connection)
    except DatabaseUnavailableError as error:
        raise StartupError(f"cannot use the database {database}: {error.__cause__}") from None
    except sa.exc.DBAPIError as error:
        raise StartupError(f"cannot use the database {database}: {error.orig}") from None


def _upgrade(connection: sa.Connection) -> str:
    config = Config(attributes={"connection": connection, "version_table": VERSION_TABLE})
    config.set_main_option("script_location", "convcache_migrations:")
    newest_first = [
        script.revision for script in ScriptDirectory.from_config(config).walk_revisions()
    ]

    context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
    current = context.get_current_revision()
    if current is not None and current not in newest_first:
        raise StartupError(
            f"the database has schema {current}, from a newer release of convcache;"
            f" this one knows up to {newest_first[0]}. Upgrade convcache"
        )
    command.upgrade(config, "head")
    return newest_first[0]
