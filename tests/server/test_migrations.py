import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import grpc
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from convcache import Measurement
from convcache._core.answer import is_overridden
from convcache._core.environment import environment_to_proto
from convcache._core.sources import wants_second_opinion
from convcache._core.withholding import withhold
from convcache.v1 import service_pb2 as rpc
from convcache.v1.cache_pb2 import Selector
from convcache_migrations import rules_0004
from convcache_server.errors import StartupError
from convcache_server.store import migrate, open_database
from convcache_server.store.migrate import VERSION_TABLE
from convcache_server.store.schema import SCHEMA, metadata
from support.entries import entry_of, write
from support.forks import Fork
from support.postgres import dump
from support.processes import SERVER, Server, administer, fail_to_serve, plain_channel
from support.samples import ENV, conv, eventually, timed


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
        rivals = [Fork(*SERVER[1:], "migrate", "--database", database_url) for _ in range(3)]
        with pytest.raises(subprocess.TimeoutExpired):
            rivals[0].wait(2)
    # Let go together, they now race for the empty database.
    for rival in rivals:
        with rival:
            assert rival.wait() == 0
    assert set(metadata.tables) < set(tables(database))


def test_a_failed_migration_leaves_nothing(database):
    with database.write() as connection:
        connection.exec_driver_sql("CREATE TABLE entries (someone_elses TEXT)")
    with pytest.raises(StartupError, match="already exists"):
        migrate(database)
    assert tables(database) == ["entries"]


def test_four_servers_on_one_empty_database_all_come_up(database_url, connect):
    with ThreadPoolExecutor(4) as pool, ExitStack() as running:
        servers = [running.enter_context(s) for s in pool.map(Server, [database_url] * 4)]
        for number, server in enumerate(servers):
            assert connect(server.address).record(ENV, conv(number + 1), [timed(number, 1.0)])
        assert all(connect(servers[0].address).lookup_many(ENV, map(conv, range(1, 5))))


def test_a_database_from_a_newer_release_is_refused_untouched(
    request, database, database_url, tmp_path
):
    migrate(database)
    with database.write() as connection:
        connection.exec_driver_sql(f"UPDATE {VERSION_TABLE} SET version_num = '9999'")
    if database_url.startswith("sqlite"):
        # A backup is not in WAL mode, so even connecting to write would change it.
        administer("backup", tmp_path / "newer.db", "--database", database_url)
        database_url, contents = (
            f"sqlite:///{tmp_path}/newer.db",
            (tmp_path / "newer.db").read_bytes,
        )
    else:
        contents = partial(dump, request.getfixturevalue("postgres"), database_url)
    before = contents()
    for command in (["serve", "--listen", "127.0.0.1:0"], ["token", "list"]):
        done = fail_to_serve(*command, "--database", database_url)
        assert done.returncode == 1
        assert "newer release" in done.stderr
    assert contents() == before


def test_a_migration_gives_way_to_a_transaction_that_would_deadlock_with_it(postgres, caplog):
    with closing(open_database(postgres.new_database())) as database, ThreadPoolExecutor() as pool:
        migrate(database, "0003")
        with database.snapshot() as reader:
            reader.exec_driver_sql("SELECT FROM entries")
            migrating = pool.submit(migrate, database)
            eventually(lambda: "waits for a long transaction" in caplog.text)
            reader.exec_driver_sql("SELECT FROM namespaces")
        assert migrating.result() > "0003"


def test_the_tables_that_shut_other_releases_out_are_named_for_the_newest_schema(database):
    migrate(database, "0004")
    before = set(tables(database))
    assert migrate(database) == SCHEMA
    assert before - set(tables(database)) == {"namespaces", "history"}


def test_a_replica_fails_its_calls_once_a_newer_release_has_migrated(
    database, database_url, connect
):
    where = {"namespace": "default", "environment": environment_to_proto(ENV)}
    item, selector = {"problem": conv().to_proto()}, {"name": "fft"}
    lookup = {"problems": [item["problem"]], **where}
    valid = {
        **lookup,
        **item,
        "lookup": lookup,
        "item": item,
        "items": [item],
        "selector": selector,
        "holder": "h",
        "fingerprint": bytes(16),
        "source": "s",
        "name": "v1",
        "unused_seconds": 1,
        "durable": True,
        "entries": [entry_of([timed(1, 1.0)])],
    }

    def rows():
        with database.read() as connection:
            return [set(connection.exec_driver_sql(f"SELECT * FROM {t}")) for t in tables(database)]

    with Server(database_url) as server, plain_channel(server.address) as channel:
        cache = connect(server.address, namespace="default")
        cache.record(ENV, conv(), [timed(1, 1.0)])
        assert cache.lookup(ENV, conv())  # The server now has the answer in its memory.
        cache.namespace_stats()
        with database.write() as connection:
            for name in ("namespaces", "history"):
                connection.exec_driver_sql(f"ALTER TABLE {name}_{SCHEMA} RENAME TO {name}_9999")
        before = rows()
        for method in rpc.DESCRIPTOR.services_by_name["ConvCacheService"].methods:
            fields = {k: v for k, v in valid.items() if k in method.input_type.fields_by_name}
            if method.name == "ReportUsage":  # It touches no table until the report is saved.
                continue
            request = getattr(rpc, method.input_type.name)(**fields)
            call = channel.unary_stream(f"/convcache.v1.ConvCacheService/{method.name}")
            with pytest.raises(grpc.RpcError, match="another release has migrated") as failure:
                next(call(request.SerializeToString(), timeout=60))
            assert failure.value.code() == grpc.StatusCode.UNAVAILABLE, method.name
        eventually(lambda: server.get("/readyz")[0] == server.get("/")[0] == 503)
        assert rows() == before


def test_a_database_rolls_back_and_forward_again(database_url, connect):
    with Server(database_url) as server:
        connect(server.address).record(ENV, conv(), [timed(1, 1.0)])
        connect(server.address).block_source("broken")
    command = "migrate", "--database", database_url, "--to"
    assert "no schema '7'" in administer(*command, 7, status=1)
    assert "unblock it first" in administer(*command, "0001", status=1)
    with Server(database_url) as server:
        connect(server.address).unblock_source("broken")
    assert "schema 0001" in administer(*command, "0001")
    with Server(database_url) as server:
        assert connect(server.address).lookup(ENV, conv())


def test_a_rollback_restores_the_schema_exactly(postgres):
    with closing(open_database(url := postgres.new_database())) as database:
        migrate(database, "0004")
        before = dump(postgres, url)
        migrate(database)
        assert ("TRIGGER" in before, "TRIGGER" in dump(postgres, url)) == (True, False)
        migrate(database, "0004")
        assert dump(postgres, url) == before


def test_the_marks_of_the_triggers_are_recomputed(database, database_url, connect):
    with Server(database_url) as server:
        for source in ("a", "b"):
            cache = connect(server.address, source=source)
            cache.record_many(ENV, [(conv(n), [timed(1, 1.0), timed(2, 2.0)]) for n in (1, 2)])
        cache.pin(ENV, conv(2), timed(2, 2.0).algorithm)
        cache.record_many(ENV, [(conv(n), [timed(1, 1.0)]) for n in range(3, 203)])
    count = "SELECT overridden, settled, count(*) FROM entries GROUP BY 1, 2 ORDER BY 1, 2"
    migrate(database, "0004")
    with database.write() as connection:
        connection.exec_driver_sql("UPDATE entries SET overridden = true, settled = false")
    migrate(database)
    with database.read() as connection:
        assert connection.exec_driver_sql(count).all() == [(0, 0, 200), (0, 1, 1), (1, 1, 1)]


def test_the_derived_columns_rules_have_not_changed_since_their_last_migration():
    chance, seen = random.Random(0), set()
    for _ in range(2000):
        entry = entry_of()
        for source in chance.sample(["a", "sha256:12@a", *"bcde"], chance.randint(1, 6)):
            times = chance.choices([0, 1e-9, 1, 1, 1.04, 1.06, 1.4, 1.6, None], k=2)
            results = [
                Measurement(name=name, seconds=seconds or None, failed=seconds is None)
                for name, seconds in zip("xy", times, strict=True)
            ]
            write(entry, results, source)
        entry.candidates[-1].pinned = chance.random() < 0.1
        withhold(entry, [Selector(name="x")] * (chance.random() < 0.1))
        seen.add(frozen := (rules_0004.is_overridden(entry), rules_0004.is_settled(entry)))
        assert frozen == (is_overridden(entry), not wants_second_opinion(entry))
    assert len(seen) == 4
