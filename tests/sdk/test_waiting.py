"""A worker that waits for a lease makes no calls, and the server wakes it."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import convcache
from convcache._session import Session
from convcache._tuning.leases import Leases
from support.faults import FaultyRelay
from support.processes import Server, administer, new_token, patched_server
from support.proxies import grpc_nginx, pgbouncer
from support.samples import ENV, Tuner, algo_id, conv, eventually, timed

WAITING = "convcache_streams", "AwaitLeases"
ASKED = "convcache_calls_total", "OK", "AcquireLeases"


@pytest.fixture
def pool():
    with ThreadPoolExecutor(50) as threads:
        yield threads


@pytest.fixture
def hold(connect, pool):
    """Has a worker take the lease on `conv()`. Returns a function that lets it finish."""
    may_finish = threading.Event()

    def hold(address, results=lambda: [timed(7, 1.0)], **options):
        has_lease = threading.Event()

        def tune(_):
            has_lease.set()
            may_finish.wait()
            return results()

        pool.submit(connect(address, **options).get_or_tune, ENV, conv(), tune)
        assert has_lease.wait(60)
        return may_finish.set

    yield hold
    may_finish.set()


@pytest.fixture
def wait(connect, pool):
    def wait(address, tune=None, **options):
        cache = connect(address, **options)
        return pool.submit(lambda: algo_id(cache.get_or_tune(ENV, conv(), tune or Tuner())))

    return wait


def test_waiters_make_no_calls_and_take_no_room_from_others(sqlite_url, hold, wait):
    with Server(sqlite_url, "--max-calls", "50") as server:
        finish, waiters = hold(server.address), []
        for count in (20, 40):
            waiters += [wait(server.address) for _ in range(20)]
            eventually(lambda count=count: server.metrics[ASKED] == 1 + count)
        time.sleep(2.5)
        metrics = server.metrics
        assert (metrics[WAITING], metrics[ASKED]) == (40, 41)
        assert metrics["convcache_calls_in_flight", "lease"] == 0
        finish()
        assert {waiter.result() for waiter in waiters} == {7}
        assert server.metrics[ASKED] == 41


def test_a_waiter_is_woken_from_another_replica_behind_pgbouncer(postgres, hold, wait):
    with pgbouncer(postgres.new_database()) as url, Server(url) as one, Server(url) as other:
        finish, waiter = hold(one.address), wait(other.address)
        eventually(lambda: other.metrics[ASKED] == 1)
        finish()
        assert waiter.result() == 7
        assert other.metrics[ASKED] == 1


def test_when_the_holder_fails_one_waiter_takes_over(sqlite_url, hold, wait):
    with Server(sqlite_url, "--lease-seconds", "3000") as server:
        finish, tuner = hold(server.address, lambda: 1 / 0), Tuner(timed(3, 1.0))
        waiters = [wait(server.address, tuner) for _ in range(10)]
        eventually(lambda: server.metrics[ASKED] == 11)
        finish()
        assert {waiter.result() for waiter in waiters} == {3}
    assert len(tuner.calls) == 1


def test_a_waiter_that_has_frozen_takes_no_lease(sqlite_url, hold, wait):
    with (
        Server(sqlite_url, "--lease-seconds", "3000") as server,
        FaultyRelay(server.address) as relay,
    ):
        finish = hold(server.address, lambda: 1 / 0)
        frozen = wait(relay.address, Tuner(timed(4, 1.0)))
        eventually(lambda: server.metrics[ASKED] == 2)
        relay.fault = "silent"
        alive = wait(server.address, Tuner(timed(3, 1.0)))
        eventually(lambda: server.metrics[ASKED] == 3)
        finish()
        assert alive.result() == 3
        relay.fault = None
        assert frozen.result() == 3


def test_waiters_outlast_a_restart(sqlite_url, hold, wait):
    with Server(sqlite_url) as server:
        finish, waiter = hold(server.address), wait(server.address)
        eventually(lambda: server.metrics[ASKED] == 2)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait() == 0
        server.start()
        eventually(lambda: server.metrics[WAITING] == 1)
        finish()
        assert waiter.result() == 7
        assert "Traceback" not in server.log


def test_a_server_that_falls_silent_costs_a_waiter_its_timeout(sqlite_url, hold, wait):
    with Server(sqlite_url) as server, FaultyRelay(server.address) as relay:
        hold(server.address, timeout=5)
        waiter = wait(relay.address, timeout=2)
        eventually(lambda: server.metrics[ASKED] == 2)
        relay.fault = "silent"
        assert "did not answer within 2 s" in str(waiter.exception())


def test_a_revoked_token_ends_a_wait(sqlite_url, hold, wait):
    ours, theirs = (new_token(sqlite_url, "write", name=name) for name in ("ours", "theirs"))
    with Server(sqlite_url, "--auth", "token") as server:
        hold(server.address, token=theirs, timeout=5)
        waiter = wait(server.address, token=ours)
        eventually(lambda: server.metrics[ASKED] == 2)
        administer("token", "revoke", "ours", "--database", sqlite_url)
        assert "was revoked" in str(waiter.exception())


def test_a_waiter_learns_the_answers_so_far(sqlite_url, connect, hold, pool):
    with Server(sqlite_url) as server:
        other = convcache.Problem.opaque("other")
        cache = connect(server.address)
        lease = Leases(Session.of(connect(server.address)).fail_open, ENV, None)
        finish = hold(server.address)
        lease.acquire([other.fingerprint], 1, lambda _: None)
        waiter = pool.submit(cache.get_or_tune_many, ENV, [conv(), other], Tuner())
        eventually(lambda: server.metrics[ASKED] == 3)
        finish()
        eventually(lambda: cache.stats.hits == 1)
        lease.close()
        assert list(map(algo_id, waiter.result())) == [7, 1]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_streams_outlast_the_timeouts_of_nginx_and_their_own_pings(sqlite_url, connect, hold, wait):
    crowded = patched_server("s.rpc.streams._FEW_STREAMS = 0")
    with ExitStack() as stack:
        server = stack.enter_context(Server(sqlite_url, command=crowded))
        proxy = stack.enter_context(grpc_nginx(server.address))
        finish, waiters = hold(proxy), [wait(proxy, timeout=10), wait(server.address, timeout=10)]
        cache, until = connect(proxy), time.monotonic() + 70
        while time.monotonic() < until:
            assert cache.lookup(ENV, conv()) is None
            time.sleep(0.3)
        finish()
        assert [waiter.result() for waiter in waiters] == [7, 7]
        assert server.metrics[ASKED] == 3
