import subprocess
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from convcache_server.errors import StartupError
from convcache_server.store import migrate, open_database
from convcache_server.store.migrate import VERSION_TABLE
from convcache_server.store.schema import metadata
from support.processes import SERVER, run


@pytest.fixture
def database(database_url):
    with closing(open_database(database_url)) as opened:
        yield opened


def tables(database):
    with database.read() as connection:
        return sa.inspect(connection).get_table_names()


def test_the_migrations_build_the_declared_schema(database):
    assert migrate(database) == migrate(database)
    with database.read() as connection:
        options = {"version_table": VERSION_TABLE, "compare_type": True}
        assert (
            compare_metadata(MigrationContext.configure(connection, opts=options), metadata) == []
        )


def test_a_migration_waits_for_the_lock(database, database_url):
    with database.write() as connection:
        database.lock_schema(connection)
        command = [*SERVER, "migrate", "--database", database_url]
        rivals = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(3)]
        with pytest.raises(subprocess.TimeoutExpired):
            rivals[0].wait(5)
    # Let go together, they now race for the empty database.
    assert [rival.wait() for rival in rivals] == [0, 0, 0]
    assert set(metadata.tables) < set(tables(database))


def test_a_failed_migration_leaves_nothing(database):
    with database.write() as connection:
        connection.exec_driver_sql("CREATE TABLE entries (someone_elses TEXT)")
    with pytest.raises(StartupError, match="already exists"):
        migrate(database)
    assert tables(database) == ["entries"]


def test_a_database_from_a_newer_release_is_refused(database, database_url):
    migrate(database)
    with database.write() as connection:
        connection.exec_driver_sql(f"UPDATE {VERSION_TABLE} SET version_num = '9999'")
    done = run(*SERVER, "serve", "--database", database_url, "--listen", "127.0.0.1:0")
    assert done.returncode == 1
    assert "newer release" in done.stderr
