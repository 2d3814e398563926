"""Server processes that start, fail and stop."""

import signal
import sys
from concurrent import futures
from contextlib import closing

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

import convcache
from convcache_server.store import open_database
from support.processes import SERVER, Server, fail_to_serve, plain_channel
from support.samples import ENV, conv, eventually, timed


@pytest.mark.parametrize("service", ["", "convcache.v1.ConvCacheService"])
def test_health(server, service):
    with plain_channel(server.address) as channel:
        reply = HealthStub(channel).Check(HealthCheckRequest(service=service))
    assert reply.status == HealthCheckResponse.SERVING


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_finishes_calls_under_way_and_saves_statistics(
    sqlite_url, connect, namespace, number
):
    with (
        Server(sqlite_url, command=SERVER) as server,
        closing(open_database(sqlite_url)) as database,
        plain_channel(server.address) as channel,
        futures.ThreadPoolExecutor(1) as pool,
    ):
        cache, health = connect(server.address), HealthStub(channel).Watch(HealthCheckRequest())
        assert next(health).status == HealthCheckResponse.SERVING
        assert cache.lookup(ENV, conv()) is None
        with database.write():  # Holds the server's write up.
            under_way = pool.submit(cache.record, ENV, conv(), [timed(7, 1.0)])
            eventually(lambda: 'in_flight{lane="write"} 1' in server.get("/metrics")[1])
            server.process.send_signal(number)
            assert next(health).status == HealthCheckResponse.NOT_SERVING
            assert server.get("/readyz") == (503, "the server is stopping\n")
        assert (list(health), health.code()) == ([], grpc.StatusCode.OK)
        assert under_way.result()
        assert server.process.wait() == 0
        assert "Traceback" not in server.log

        server.start()
        with convcache.connect(server.address, namespace=namespace, timeout=60) as connection:
            stats = connection.namespace_stats()
        assert (stats.environments[0].entries, stats.unknown_environment_misses) == (1, 1)


def test_writers_that_wait_for_a_lock_delay_no_look_up(sqlite_url, connect):
    with (
        Server(sqlite_url) as server,
        closing(open_database(sqlite_url)) as database,
        futures.ThreadPoolExecutor(100) as pool,
    ):
        cache = connect(server.address)
        cache.record(ENV, conv(), [timed(1, 1.0)])
        with database.write():
            writes = [pool.submit(cache.record, ENV, conv(n), []) for n in range(100, 200)]
            assert not futures.wait(writes, timeout=1).done
            assert connect(server.address, timeout=10).lookup(ENV, conv())
        assert all(write.result() for write in writes)


def test_no_exception_text_reaches_a_client(database_url, connect):
    with Server(database_url) as server, closing(open_database(database_url)) as database:
        cache = connect(server.address)
        cache.record(ENV, conv(), [timed(1, 1.0)])
        with database.write() as connection:
            connection.exec_driver_sql("UPDATE entries SET entry = 'not a message'")
        with pytest.raises(convcache.Error, match=r"\(INTERNAL\): internal error; [\w' ]+$"):
            cache.lookup(ENV, conv(), max_workspace=0)
        assert "Traceback" in server.log


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            ["--database", "mysql://user:hunter2@localhost/x"],
            "must be sqlite:///FILE or postgresql",
        ),
        (["--database", "cache.db"], "must be sqlite:///FILE or postgresql"),
        (["--database", "sqlite://"], "needs a file"),
        (["--database", "sqlite:///missing/x.db"], "unable to open"),
        (["--database", "sqlite:///notes.txt"], "not a database"),
        (["--database", "postgresql://user:hunter2@/x?host=/missing"], "cannot use the database"),
        (["--database", "postgresql://user:a@hunter2@/x"], "as %40"),
        (["--listen", "7411"], "HOST:PORT"),
        (["--listen", "0.0.0.0:0"], "--auth none"),
        (["--http", "0.0.0.0:0"], "--auth token"),
        (["--http", "on"], "HOST:PORT"),
        (["--tls-client-ca", "notes.txt"], "needs both --tls-cert and --tls-key"),
        (["--tls-cert", "notes.txt", "--tls-key", "notes.txt"], "must be a PEM certificate"),
    ],
)
def test_a_server_that_cannot_start_says_why(tmp_path, monkeypatch, options, message):
    (tmp_path / "notes.txt").write_text("Not a database. " * 100)
    monkeypatch.chdir(tmp_path)
    done = fail_to_serve("serve", "--listen", "127.0.0.1:0", *options)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert "hunter2" not in done.stderr


@pytest.mark.parametrize("option", ["--listen", "--http"])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_second_server_on_a_port_fails(server, sqlite_url, option, host):
    taken = server.address.replace("127.0.0.1", host)
    command = ["serve", "--database", sqlite_url, "--listen", "127.0.0.1:0"]
    done = fail_to_serve(*command, option, taken)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"cannot listen on {taken}" in done.stderr


def test_only_the_default_http_port_may_be_taken(server, sqlite_url, monkeypatch):
    monkeypatch.delenv("CONVCACHE_HTTP")
    program = (
        "from convcache_server.cli import cli, serve;"
        f"serve._DEFAULT_HTTP = serve.Address.parse({server.address!r}); cli()"
    )
    with Server(sqlite_url, command=[sys.executable, "-c", program]) as second:
        assert "serving no HTTP" in second.log
