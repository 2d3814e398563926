"""Look-ups share one stream, which keeps every promise of a unary call."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import convcache
from convcache._session import Session
from convcache.v1 import service_pb2 as rpc
from convcache.v1.service_pb2_grpc import ConvCacheServiceStub
from support.faults import FaultyRelay
from support.processes import Server, administer, new_token, patched_server, plain_channel
from support.samples import ENV, algo_id, conv, eventually, timed

OPEN = "convcache_streams", "LookupStream"


def served(cache, batch=32):
    cache.refresh()
    return algo_id(cache.lookup(ENV, conv(batch)))


def hold_a_stream(channel):
    """Opens a stream that sends nothing."""
    done = threading.Event()
    call = ConvCacheServiceStub(channel).LookupStream(iter(done.wait, True))
    call.add_done_callback(lambda _: done.set())
    return call


def test_it_opens_at_the_first_look_up_and_closes_when_idle(sqlite_url, connect):
    with Server(sqlite_url) as server:
        cache = connect(server.address)
        cache.record(ENV, conv(), [timed(7, 1.0)])
        assert server.metrics[OPEN] == 0
        eventually(lambda: served(cache) == 7 and server.metrics[OPEN] == 1)
        eventually(lambda: server.metrics[OPEN] == 0)
        before = server.metrics
        assert [served(cache) for _ in range(20)] == [7] * 20
        counted = server.metrics - before
    assert counted["convcache_calls_total", "OK", "Lookup"] == 20
    assert counted["convcache_lookups_total", "hit"] == 20


def test_threads_each_get_their_own_answers(cache):
    cache.record_many(ENV, [(conv(n), [timed(n, 1.0)]) for n in range(1, 9)])
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda n: {served(cache, n) for _ in range(50)}, range(1, 9))
    assert list(found) == [{n} for n in range(1, 9)]


@pytest.mark.parametrize("count", [1, 10_000])
def test_an_open_stream_keeps_the_deadline(server, connect, count):
    with FaultyRelay(server.address) as relay:
        cache = connect(relay.address)
        cache.record(ENV, conv(), [timed(7, 1.0)])
        problems = [convcache.Problem.opaque(str(n)) for n in range(count)]
        assert served(cache) == 7
        relay.fault, Session.of(cache).server.timeout = "silent", 2
        with pytest.raises(convcache.UnavailableError, match="did not answer within 2 s"):
            cache.lookup_many(ENV, problems)
        relay.fault, Session.of(cache).server.timeout = None, 60
        assert served(cache) == 7
        cache.close()


def test_a_restart_between_two_look_ups_shows_no_error(sqlite_url, connect):
    with Server(sqlite_url) as server, plain_channel(server.address) as channel:
        cache = connect(server.address)
        cache.record(ENV, conv(), [timed(7, 1.0)])
        idle = hold_a_stream(channel)
        eventually(lambda: server.metrics[OPEN] == 1)
        assert served(cache) == 7
        server.process.send_signal(signal.SIGTERM)
        assert (idle.code(), idle.details()) == (
            grpc.StatusCode.UNAVAILABLE,
            "the server is stopping",
        )
        assert server.process.wait() == 0
        server.start()
        Session.of(cache).server.send(
            Session.of(cache).server.probe(), wait_for_ready=True
        )  # Until it reconnects.
        assert served(cache) == 7
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_stop_in_the_middle_of_a_streams_first_response_is_clean(sqlite_url, connect):
    for _ in range(25):
        with Server(sqlite_url) as server:
            assert served(connect(server.address)) is None
            server.process.send_signal(signal.SIGTERM)
            assert (server.process.wait(), "Traceback" in server.log) == (0, False)


def test_a_revoked_token_stops_working_on_an_open_stream(sqlite_url, connect):
    token = new_token(sqlite_url, "read", name="job")
    with Server(sqlite_url, "--auth", "token") as server:
        cache = connect(server.address, token=token)
        assert served(cache) is None
        administer("token", "revoke", "job", "--database", sqlite_url)
        with pytest.raises(convcache.Error, match="was revoked"):
            eventually(lambda: served(cache))


def test_streams_have_a_limit_of_their_own_and_a_silent_one_ends(sqlite_url, connect):
    command = patched_server("s.rpc.streams.SILENT_SECONDS = 3")
    with (
        Server(sqlite_url, "--max-streams", "3", "--max-calls", "1", command=command) as server,
        plain_channel(server.address) as channel,
    ):
        held = [hold_a_stream(channel) for _ in range(4)]
        eventually(lambda: any(call.done() for call in held))
        assert served(connect(server.address)) is None  # By a unary call.
        assert sorted(call.details() for call in held) == [
            "overloaded: 3 streams are open (--max-streams)",
            *["the stream was idle"] * 3,
        ]
        eventually(lambda: server.metrics[OPEN] == 0)


def test_a_burst_of_calls_is_answered_or_refused_but_never_cancelled(sqlite_url):
    request = rpc.LookupRequest(environment={"device": "d", "library": "l"})
    with Server(sqlite_url) as server, plain_channel(server.address) as channel:
        look_up = ConvCacheServiceStub(channel).Lookup
        look_up(request)
        server.process.send_signal(signal.SIGSTOP)
        calls = [look_up.future(request) for _ in range(4000)]
        time.sleep(0.2)
        server.process.send_signal(signal.SIGCONT)
        assert {call.code().name for call in calls} <= {"OK", "RESOURCE_EXHAUSTED"}


def test_a_replica_with_no_room_for_streams_is_asked_once_and_left(sqlite_url, connect):
    with (
        Server(sqlite_url, "--max-streams", "1") as full,
        Server(sqlite_url) as free,
        plain_channel(full.address) as channel,
    ):
        held = hold_a_stream(channel)
        eventually(lambda: full.metrics[OPEN] == 1)
        for _ in range(8):
            cache = connect([full.address, free.address])
            assert [served(cache) for _ in range(10)] == [None] * 10
        assert full.metrics["convcache_calls_total", "RESOURCE_EXHAUSTED", "Lookup"] <= 16
        assert free.metrics["convcache_calls_total", "OK", "Lookup"] >= 64
        held.cancel()
