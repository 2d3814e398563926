"""Real servers, on both databases, under the faults that real ones meet."""

import itertools
import random
import resource
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

import convcache
from convcache._arguments import record_item
from convcache._core.environment import environment_to_proto
from convcache.v1 import service_pb2 as rpc
from convcache.v1.service_pb2_grpc import ConvCacheServiceStub
from convcache_server.errors import DatabaseUnavailableError
from convcache_server.store import open_database
from convcache_server.store.schema import metadata
from support.entries import entry_of
from support.faults import FaultyRelay
from support.processes import Server, plain_channel, status_of
from support.samples import ENV, ROOT, algo_id, conv, eventually, failed, timed


def check_integrity(request, url):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as database:
            assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            assert database.execute("PRAGMA foreign_key_check").fetchall() == []
    else:
        request.getfixturevalue("postgres").check(urlsplit(url).path[1:])


@pytest.mark.slow
def test_twenty_kills_lose_no_acknowledged_write(request, database_url, connect, namespace):
    chance, numbers, acknowledged = random.Random(0), itertools.count(1), []

    def write(cache):
        for number in numbers:
            # All writers share the second entry, so they contend for it.
            pairs = [
                (conv(number), [timed(number, 1.0)]),
                (conv(number // 8 + 1, dtype="f16"), [timed(number, 1.0)]),
            ]
            try:
                cache.record_many(ENV, pairs)
            except convcache.Error:
                break
            acknowledged.append(number)
        cache.close()

    with Server(database_url) as server, ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            writers = [pool.submit(write, connect(server.address)) for _ in range(4)]
            eventually(lambda enough=len(acknowledged) + 10: len(acknowledged) > enough)  # noqa: B008
            time.sleep(chance.random() / 10)
            server.kill()
            for writer in writers:
                writer.result()
            server.start()
        with convcache.connect(server.address, namespace=namespace, timeout=60) as connection:
            stored = [
                (e.problem.input.data_type, c.algorithm.algo_id)
                for e in connection.entries(ENV)
                for c in e.candidates
            ]
    own, shared = (
        {number for kind, number in stored if bool(kind) == is_half} for is_half in (False, True)
    )
    assert own == shared  # Even a batch that was never acknowledged is whole, or absent.
    assert own >= set(acknowledged)
    check_integrity(request, database_url)


def test_a_failure_at_any_statement_of_any_write_changes_nothing(
    database_url, tmp_path, monkeypatch
):
    countdown = tmp_path / "countdown"
    monkeypatch.setenv("FAULT", str(countdown))
    where = {"environment": environment_to_proto(ENV)}
    items = [record_item(conv(n), [timed(n, 1.0), timed(9, 2.0)]) for n in (1, 2, 3)]
    one, nine = {"problem": conv(1).to_proto()}, {"selector": {"algorithm": {"algo_id": 9}}}
    lookup = {"problems": [conv(4).to_proto(), conv(5).to_proto()], **where}
    writes = [
        rpc.RecordRequest(items=items[:2], **where),
        rpc.RecordRequest(items=items, source="another", **where),
        rpc.MergeEntriesRequest(entries=[entry_of([timed(5, 1.0)])], **where),
        rpc.AcquireLeasesRequest(lookup=lookup, holder="h", max_leases=2),
        rpc.RenewLeasesRequest(holder="h", **where),
        rpc.RecordTuningRequest(item=record_item(conv(4), [timed(4, 1.0)]), holder="h", **where),
        rpc.ReleaseLeasesRequest(holder="h", **where),
        rpc.LeaseWantedRequest(problems=[conv(6).to_proto()], source="idle", holder="i", **where),
        rpc.PinRequest(**one, **nine, **where),
        rpc.BlockRequest(**nine, **where),
        rpc.FreezeRequest(name="v1"),
        rpc.UnblockRequest(**nine, **where),
        rpc.UnpinRequest(**one, **where),
        rpc.RecordRequest(items=[record_item(conv(1), [failed(9)])], **where),
        rpc.ClearReportsRequest(**one, **where),
        rpc.ForgetSourceRequest(source="another", **where),
        rpc.BlockSourceRequest(source="broken"),
        rpc.UnblockSourceRequest(source="broken"),
        rpc.ForgetRequest(problems=[conv(1).to_proto()], **where),
        rpc.PruneRequest(unused_seconds=1e-6, **where),
        rpc.DeleteNamespaceRequest(namespace="v1"),
    ]
    service = rpc.DESCRIPTOR.services_by_name["ConvCacheService"].methods_by_name
    names = [type(write).__name__.removesuffix("Request") for write in writes]
    reads = "List", "Lookup", "Get", "Suggest", "Diff", "Follow", "Await", "Want", "Report"
    assert set(names) == {name for name in service if not name.startswith(reads)}

    # These work a page at a time, and repeating the call finishes them.
    paged = "Block", "Unblock", "ForgetSource", "BlockSource", "DeleteNamespace"
    faulty = [sys.executable, ROOT / "tests/support/faulty_server.py"]
    with (
        Server(database_url, command=faulty) as server,
        closing(open_database(database_url)) as database,
        plain_channel(server.address) as channel,
    ):

        def rows():
            with database.snapshot() as connection:
                return [set(connection.execute(table.select())) for table in metadata.sorted_tables]

        stub = ConvCacheServiceStub(channel)
        for name, write in zip(names, writes, strict=True):
            countdown.write_text("0")
            stub.GetStats(rpc.GetStatsRequest())  # Or the counts would be saved in the meantime.
            old = rows()
            for statement in itertools.count(1):
                countdown.write_text(str(statement))
                status = status_of(getattr(stub, name), write)
                if int(countdown.read_text()) > 0:
                    break
                assert status == "UNAVAILABLE", (name, statement)
                assert name in paged or rows() == old, (name, statement)
            assert (status, statement > 3, rows() != old) == ("OK", True, True), name


def test_a_reply_lost_after_the_commit_and_then_a_retry_counts_once(
    each_server, connect, namespace
):
    def stored():
        with convcache.connect(each_server.address, namespace=namespace, timeout=60) as connection:
            return list(connection.entries(ENV))

    with FaultyRelay(each_server.address) as relay:
        cache = connect(relay.address, strict=False)
        relay.fault = "cut"
        assert not cache.record(ENV, conv(), [timed(1, 1.0), timed(2, 1.01)])
        [committed] = stored()
        relay.fault = None
        eventually(lambda: cache.stats.held == 0)
        cache.close()
    assert stored() == [committed]
    assert ([len(c.samples) for c in committed.candidates], cache.stats.lost) == ([1, 1], 0)


def test_a_postgresql_restart_is_unavailable_and_then_over(postgres, connect):
    with Server(postgres.new_database()) as server, plain_channel(server.address) as channel:

        def readiness():
            health = HealthStub(channel).Check(HealthCheckRequest()).status
            return server.get("/readyz")[0], health == HealthCheckResponse.SERVING

        cache = connect(server.address)
        cache.record(ENV, conv(), [timed(1, 1.0)])
        postgres.stop()
        try:
            with pytest.raises(convcache.Error, match=r"the server cannot use its database$"):
                cache.lookup(ENV, conv())
            eventually(lambda: readiness() == (503, False))
            assert server.get("/healthz")[0] == 200
        finally:
            postgres.start()
        assert cache.record(ENV, conv(), [timed(2, 0.5)])
        assert cache.lookup(ENV, conv()).seconds == 0.5
        eventually(lambda: readiness() == (200, True))


def test_a_primary_that_became_a_standby_is_unavailable_until_there_is_another(postgres, connect):
    url = postgres.new_database()

    def set_read_only(value):
        setting = (
            f"ALTER DATABASE {urlsplit(url).path[1:]} SET default_transaction_read_only = {value}"
        )
        postgres.tool("psql", url, "-c", "SET default_transaction_read_only = off", "-c", setting)

    with Server(url) as server:
        cache = connect(server.address)
        set_read_only("on")
        postgres.stop()
        postgres.start()
        with pytest.raises(convcache.Error, match=r"unavailable: .* it is read-only"):
            cache.record(ENV, conv(), [timed(1, 1.0)])
        set_read_only("off")
        assert cache.record(ENV, conv(), [timed(1, 1.0)])


def test_a_sqlite_file_that_cannot_grow_refuses_writes_until_it_can(request, sqlite_url, connect):
    large = [(convcache.Problem.opaque(f"{n}" * 200_000), [timed(2, 1.0)]) for n in range(10)]
    with Server(sqlite_url) as server:
        cache = connect(server.address)
        cache.record(ENV, conv(), [timed(1, 1.0)])
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1 << 20, -1))
        with pytest.raises(convcache.Error, match=r"unavailable: .* over a quota"):
            cache.record_many(ENV, large)
        assert list(map(algo_id, cache.lookup_many(ENV, [conv(), large[0][0]]))) == [1, None]
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (-1, -1))
        assert cache.record_many(ENV, large)
    check_integrity(request, sqlite_url)


def test_a_full_disk_is_called_that(sqlite_url):
    def fill(connection):
        connection.exec_driver_sql("PRAGMA max_page_count = 1")
        connection.exec_driver_sql("CREATE TABLE more AS SELECT zeroblob(100000)")

    with (
        closing(open_database(sqlite_url)) as database,
        pytest.raises(DatabaseUnavailableError, match="its disk is full"),
        database.write() as connection,
    ):
        fill(connection)
