"""Consistent copies of a whole database, made while servers keep using it."""

import os
import sqlite3
import uuid
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from convcache_server.errors import StartupError
from convcache_server.store.database import Database, SQLite
from convcache_server.store.migrate import migrate, require_current
from convcache_server.store.schema import (
    entries,
    environments,
    history,
    metadata,
    namespaces,
    revoked_tokens,
    tokens,
)

# An entry can take 3 MiB.
_ROWS_AT_ONCE = 100


def back_up(database: Database, path: Path) -> None:
    """Copies a SQLite database into one file, page by page, so any schema version works."""
    if not isinstance(database, SQLite):
        raise StartupError("backup is for SQLite. For PostgreSQL, use pg_dump")
    database.require_existing()
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        read_only = f"{database.path.absolute().as_uri()}?mode=ro"
        with (
            closing(sqlite3.connect(read_only, uri=True)) as source,
            closing(sqlite3.connect(draft)) as target,
        ):
            source.backup(target)
            target.execute("PRAGMA journal_mode = DELETE")
            [verdict] = target.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise sqlite3.DatabaseError(f"it is damaged: {verdict}")
        draft.replace(path)
        _sync_folder(path.parent)
    except (sqlite3.Error, OSError) as error:
        raise StartupError(f"cannot back {database} up to {path}: {error}") from None
    finally:
        draft.unlink(missing_ok=True)


def copy(source: Database, target: Database) -> int:
    """Copies everything into an empty database in one transaction. Returns the entry count."""
    require_current(source)
    migrate(target)
    with source.snapshot() as reader, target.write() as writer:
        kept = environments, tokens, revoked_tokens
        if any(writer.scalar(sa.select(sa.exists().select_from(table))) for table in kept):
            raise StartupError(f"{target} has entries or tokens, and a copy merges nothing")
        writer.execute(namespaces.delete())  # They only count look-ups that found nothing.
        writer.execute(history.delete())
        for table in metadata.sorted_tables:
            rows = reader.execute(table.select().execution_options(yield_per=_ROWS_AT_ONCE))
            for some in rows.mappings().partitions():
                writer.execute(table.insert(), [dict(row) for row in some])
            if "id" in table.c:
                target.skip_used_ids(writer, table)
        return writer.execute(sa.select(sa.func.count()).select_from(entries)).scalar_one()


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
