import re
import signal
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress

import grpc
import pytest

import convcache
from convcache.v1.service_pb2 import LookupResponse
from convcache_server.store import open_database
from support.faults import FaultyRelay
from support.processes import Server, patched_server, plain_channel
from support.samples import ENV, algo_id, conv, eventually, timed


def calls_to(server):
    counts = re.findall(
        r'^convcache_calls_total\{code="OK".* (\S+)$', server.get("/metrics")[1], re.M
    )
    return sum(map(float, counts))


@contextmanager
def name_server(*hosts):
    """A DNS server on loopback, for which every name has these addresses."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            query, sender = self.request
            question = query[12 : query.index(b"\0", 12) + 5]
            wanted = hosts if question[-4:-2] == b"\0\1" else ()
            header = query[:2] + bytes([0x81, 0x80, 0, 1, 0, len(wanted), 0, 0, 0, 0])
            record = bytes.fromhex("c00c 0001 0001 0000003c 0004")
            answers = b"".join(record + socket.inet_aton(host) for host in wanted)
            sender.sendto(header + question + answers, self.client_address)

    with socketserver.UDPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield "{}:{}".format(*server.server_address)
        finally:
            server.shutdown()


@pytest.fixture(params=["list", "dns"])
def replicas(request, database_url):
    """Two servers, and the one address that names both."""
    with Server(database_url, listen="127.0.0.2:0") as first:
        port = first.address.rpartition(":")[2]
        with (
            Server(database_url, listen=f"127.0.0.3:{port}") as second,
            name_server("127.0.0.2", "127.0.0.3") as dns,
        ):
            listed = [first.address, second.address]
            yield (
                first,
                second,
                listed if request.param == "list" else f"dns://{dns}/cache.test.:{port}",
            )


@pytest.mark.slow
def test_strict_clients_see_no_error_as_replicas_come_and_go(replicas, connect):
    first, second, address = replicas
    done = threading.Event()

    def work(worker):
        cache, step = connect(address), 0
        while not done.is_set():
            step += 1
            problem = conv(step, variant=str(worker))
            assert (
                algo_id(cache.get_or_tune(ENV, problem, lambda _, n=step: [timed(n, 1.0)])) == step
            )
            cache.refresh()
            assert algo_id(cache.lookup(ENV, problem)) == step
        return cache.stats

    def until_busy(server):
        before = calls_to(server)
        eventually(lambda: calls_to(server) > before + 40 or any(w.done() for w in workers))

    with ThreadPoolExecutor(4) as pool:
        workers = [pool.submit(work, worker) for worker in range(4)]
        try:
            until_busy(first)
            until_busy(second)
            first.kill()
            until_busy(second)
            first.start()
            time.sleep(2)  # As the docs ask: each client reconnects after a back-off of its own.
            until_busy(first)
            second.process.send_signal(signal.SIGTERM)
            second.process.wait()
            until_busy(first)
        finally:
            done.set()
        assert [worker.result().errors for worker in workers] == [0] * 4


@pytest.mark.parametrize(
    "call", [lambda c: c.lookup(ENV, conv()), lambda c: c.block(ENV, "x")], ids=["short", "long"]
)
def test_a_call_to_a_silent_replica_goes_to_another(server, connect, call):
    with FaultyRelay(server.address) as relay:
        relay.fault = "silent"
        cache, slow_calls = connect(f"{relay.address}, {server.address}", timeout=2), 0
        for _ in range(10):
            began = time.monotonic()
            assert not call(cache)
            slow_calls += time.monotonic() - began >= 2
        cache.close()
    assert slow_calls <= 1


def test_workers_agree_though_a_replica_falls_silent(replicas, database_url, connect, caplog):
    """Some workers are waiting on its streams as it stops, and the others have yet to ask."""
    silent, healthy, address = replicas
    problems, tuned, may_tune = [conv(n) for n in range(1, 4)], [], threading.Event()

    def work(number):
        def tune(problem):
            tuned.append(problem)
            may_tune.wait()
            return [timed(number, 1.0)]

        return list(map(algo_id, caches[number].get_or_tune_many(ENV, problems, tune)))

    def has_called_both(cache):
        before = calls_to(silent), calls_to(healthy)
        cache.environments(), cache.environments()
        return calls_to(silent) > before[0] and calls_to(healthy) > before[1]

    def waiters():
        return [each.metrics["convcache_streams", "AwaitLeases"] for each in (silent, healthy)]

    caches = [connect(address, strict=False, timeout=3) for _ in range(24)]
    for cache in caches:
        eventually(lambda cache=cache: has_called_both(cache))
    with ThreadPoolExecutor(24) as pool:
        try:
            workers = [pool.submit(work, number) for number in range(16)]
            eventually(lambda: (len(tuned), sum(waiters())) == (3, 13))
            with closing(open_database(database_url)) as database, database.write():
                silent.process.send_signal(signal.SIGSTOP)  # Not while it has SQLite's lock.
            workers += [pool.submit(work, number) for number in range(16, 24)]
        finally:
            may_tune.set()
        first, *others = (worker.result() for worker in workers)
    assert (len(tuned), others) == (3, [first] * 23)
    assert not caplog.records


@pytest.mark.parametrize("names", ["127.0.0.1", "127.0.0.1,127.0.0.1", "dns://{dns}/cache.test."])
def test_if_every_replica_is_silent_a_call_waits_only_a_little_longer(server, connect, names):
    with FaultyRelay(server.address) as relay, name_server("127.0.0.1") as dns:
        relay.fault, port = "silent", relay.address.rpartition(":")[2]
        address = [f"{name}:{port}" for name in names.format(dns=dns).split(",")]
        with connect(address, timeout=5) as cache:
            began = time.monotonic()
            with pytest.raises(convcache.UnavailableError, match="did not answer within 5 s"):
                cache.environments()
            waited = time.monotonic() - began
    assert waited == pytest.approx(5 if names == "127.0.0.1" else 7, abs=1)


@pytest.mark.slow
def test_a_long_call_outlasts_its_pings_but_not_a_silent_server(sqlite_url, connect):
    with (
        Server(sqlite_url) as server,
        closing(open_database(sqlite_url)) as database,
        ThreadPoolExecutor(1) as pool,
        database.write(),  # Holds the call up.
    ):
        call = pool.submit(connect(server.address).block, ENV, "x")
        assert not wait([call], timeout=25).done
        server.process.send_signal(signal.SIGSTOP)
        assert "unavailable" in str(call.exception(timeout=120))


def test_a_call_that_a_stopping_server_cancels_is_made_again(connect):
    calls = []

    def look_up(_request, context):
        calls.append(context)
        if len(calls) == 1:
            context.cancel()
        return LookupResponse(results=[{"miss": "MISS_NOT_TUNED"}]).SerializeToString()

    methods = {"Lookup": grpc.unary_unary_rpc_method_handler(look_up)}
    handler = grpc.method_handlers_generic_handler("convcache.v1.ConvCacheService", methods)
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [handler])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            assert connect(f"127.0.0.1:{port}").lookup(ENV, conv()) is None
        finally:
            server.stop(None).wait()
    assert len(calls) == 2


def test_with_every_replica_down_the_job_goes_on(connect, nobody):
    with pytest.raises(convcache.Error, match="unavailable"):
        connect([nobody, nobody]).lookup(ENV, conv())
    assert connect([nobody, nobody], strict=False).lookup(ENV, conv()) is None
    for empty in ([], ",", [""]):
        with pytest.raises(ValueError, match="address"):
            connect(empty)


def test_an_overloaded_replicas_clients_move_to_the_other(database_url, connect):
    def reaches_the_free_one():
        with suppress(convcache.UnavailableError):
            return cache.lookup(ENV, conv()) is None

    done, patient = threading.Event(), patched_server("s.rpc.calls.UPLOAD_SECONDS = 600")
    with (
        Server(database_url, "--max-calls", "1", listen="127.0.0.2:0", command=patient) as full,
        Server(database_url, listen=full.address.replace("0.2:", "0.3:")) as free,
        name_server("127.0.0.2", "127.0.0.3") as dns,
        plain_channel(full.address) as channel,
    ):
        stall = channel.stream_unary("/convcache.v1.ConvCacheService/Lookup").future
        stalled = stall(iter(done.wait, True))
        eventually(lambda: full.metrics["convcache_calls_in_flight", "read"] == 1)
        named = f"dns://{dns}/cache.test.:{full.address.rpartition(':')[2]}"
        try:
            for address in [named, [full.address, free.address]] * 8:
                cache = connect(address)
                if address == named:  # gRPC uses only the replicas that it has connected to so far.
                    eventually(reaches_the_free_one)
                assert [cache.lookup(ENV, conv()) for _ in range(3)] == [None] * 3
            assert not stalled.done()
        finally:
            done.set()
        assert full.metrics["convcache_calls_total", "RESOURCE_EXHAUSTED", "Lookup"] > 0
