"""Metrics, logs, overload, backups and moves."""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest

import convcache
from convcache._core import limits
from convcache.v1 import service_pb2 as rpc
from convcache.v1.service_pb2_grpc import ConvCacheServiceStub
from convcache_server.store import open_database
from support.processes import Server, administer, new_token, plain_channel, status_of
from support.samples import ENV, algo_id, conv, eventually, timed

WRITE = rpc.RecordRequest(
    environment={"device": "d", "library": "l"}, items=[{"problem": {"variant": "v"}}]
)


def test_metrics_health_and_json_logs(sqlite_url, connect):
    with Server(sqlite_url, "--log-format", "json") as server:
        cache = connect(server.address, namespace="private")
        cache.record(ENV, conv(), [timed(1, 1.0)])
        cache.lookup_many(ENV, [conv(), conv(1), conv(2)])
        cache.block(ENV, "two\nlines")
        with pytest.raises(convcache.Error):
            cache.pin(ENV, conv(), "unknown")
        assert (
            server.metrics.items()
            >= {
                ("convcache_calls_total", "OK", "Lookup"): 1,
                ("convcache_calls_total", "INVALID_ARGUMENT", "Pin"): 1,
                ("convcache_call_seconds_count", "Record"): 1,
                ("convcache_lookups_total", "hit"): 1,
                ("convcache_lookups_total", "miss"): 2,
                ("convcache_ready",): 1,
            }.items()
        )
        assert "private" not in server.get("/metrics")[1]
        assert server.get("/healthz") == server.get("/readyz") == (200, "ok\n")
        assert server.get("/elsewhere")[0] == 404
        lines = list(map(json.loads, server.log.splitlines()))
    assert lines[-1]["message"].startswith("Block 'two\\nlines' in ['private'")
    assert lines[-1].keys() == {"time", "level", "logger", "message"}


def test_overload_refuses_one_kind_of_call_until_it_ends(sqlite_url, connect):
    with (
        Server(sqlite_url, "--max-calls", "20") as server,
        closing(open_database(sqlite_url)) as database,
        plain_channel(server.address) as channel,
    ):
        record = ConvCacheServiceStub(channel).Record
        with database.write():  # Holds the server's writes up.
            calls = [record.future(WRITE) for _ in range(100)]
            eventually(lambda: sum(call.done() for call in calls) == 80)
            assert {call.details() for call in calls if call.done()} == {
                "overloaded: 20 write calls are in flight (--max-calls)"
            }
            assert connect(server.address).lookup(ENV, conv()) is None
            assert server.metrics["convcache_calls_in_flight", "write"] == 20
            for call in calls:  # Those that still wait never reach a handler.
                call.cancel()
        eventually(lambda: server.metrics["convcache_calls_in_flight", "write"] == 0)
        assert status_of(record, WRITE) == "OK"


def test_clients_that_stall_mid_call_hold_no_thread_for_long(sqlite_url):
    token, resume = new_token(sqlite_url, "read"), threading.Event()
    program = (
        "from convcache_server.rpc import calls; calls.UPLOAD_SECONDS = 1;"
        "from convcache_server.__main__ import main; main()"
    )
    with (
        Server(sqlite_url, "--auth", "token", command=[sys.executable, "-c", program]) as server,
        plain_channel(server.address) as channel,
    ):
        stall = channel.stream_unary("/convcache.v1.ConvCacheService/Lookup").future
        assert stall(iter(resume.wait, True)).code() == grpc.StatusCode.UNAUTHENTICATED
        metadata = [("authorization", f"Bearer {token}")]
        stalled = [stall(iter(resume.wait, True), metadata=metadata) for _ in range(20)]
        listing = ConvCacheServiceStub(channel).ListNamespaces
        assert status_of(listing, rpc.ListNamespacesRequest(), token) == "OK"
        assert {call.code() for call in stalled} == {grpc.StatusCode.UNAVAILABLE}
        resume.set()
        assert "Traceback" not in server.log


def test_a_control_whose_caller_gives_up_is_still_audited(sqlite_url):
    block = rpc.BlockRequest(environment=WRITE.environment, selector={"name": "slow"})
    with (
        Server(sqlite_url) as server,
        closing(open_database(sqlite_url)) as database,
        plain_channel(server.address) as channel,
    ):
        with database.write():  # Holds the server's write up.
            call = ConvCacheServiceStub(channel).Block.future(block)
            eventually(lambda: server.metrics["convcache_calls_in_flight", "write"] == 1)
            time.sleep(0.5)
            call.cancel()
            time.sleep(0.5)
            assert server.metrics["convcache_calls_in_flight", "write"] == 1
        eventually(lambda: "Block 'slow'" in server.log)
        eventually(lambda: server.metrics["convcache_calls_in_flight", "write"] == 0)
        assert "Traceback" not in server.log


def test_a_request_past_the_limit_is_told_the_limit(stub):
    with pytest.raises(grpc.RpcError) as refusal:
        stub.Lookup(rpc.LookupRequest(namespace="x" * limits.REQUEST_BYTES))
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert str(limits.REQUEST_BYTES) in refusal.value.details()


def test_a_backup_of_a_busy_file_holds_all_that_was_acknowledged(sqlite_url, connect, tmp_path):
    backup, done, written = tmp_path / "back up?.db", threading.Event(), []
    command = ["backup", backup, "--database", sqlite_url]
    assert "does not exist" in administer(*command, status=1)
    with Server(sqlite_url) as server, ThreadPoolExecutor(1) as pool:
        cache = connect(server.address)

        def write():
            while not done.is_set():
                problem = conv(len(written) + 1)
                cache.record(ENV, problem, [timed(1, 1.0)])
                written.append(problem)

        writing = pool.submit(write)
        before = eventually(lambda: written[:] if len(written) > 20 else None)
        administer(*command)
        done.set()
        writing.result()
    assert "give a new name" in administer(*command, status=1)
    assert "pg_dump" in administer(
        "backup", tmp_path / "b", "--database", "postgresql:///x", status=1
    )

    (tmp_path / "alone").mkdir()
    with Server(f"sqlite:///{backup.rename(tmp_path / 'alone/restored.db')}") as restored:
        assert all(connect(restored.address).lookup_many(ENV, before))


def test_a_move_to_postgresql_keeps_everything(
    sqlite_url, postgres, connect, cli, namespace, monkeypatch
):
    def contents(server):
        commands = (["export", "--output", "-"], ["stats", "--json"], ["namespaces", "--json"])
        return [
            cli(*command, address=server.address, namespace=name).stdout
            for command in commands
            for name in (namespace, "v1")
        ]

    monkeypatch.setenv("CONVCACHE_TOKEN", new_token(sqlite_url, "admin"))
    target = postgres.new_database()
    with Server(target) as tried_out:
        connect(tried_out.address).lookup(ENV, conv())
        cli("stats", address=tried_out.address)
    with Server(sqlite_url, "--auth", "token") as old:
        cache = connect(old.address)
        cache.record_many(ENV, [(conv(n), [timed(1, 1.0), timed(2, 2.0)]) for n in range(1, 251)])
        cache.pin(ENV, conv(), timed(2, 2.0).algorithm)
        cache.block(ENV, "bad")
        cache.freeze("v1")
        cache.lookup(ENV, conv())
        before = contents(old)
        assert "Entries: 500" in administer("copy", target, "--database", sqlite_url)
    assert "has entries" in administer("copy", target, "--database", sqlite_url, status=1)

    with Server(target, "--auth", "token") as new:
        assert contents(new) == before
        connect(new.address).freeze("v2")  # It needs ids beyond those that were copied.
        assert connect(new.address, namespace="later").record(ENV, conv(), [timed(3, 1.0)])
        assert algo_id(connect(new.address).lookup(ENV, conv())) == 2
    assert "Entries: 751" in administer("copy", sqlite_url + "-back", "--database", target)
