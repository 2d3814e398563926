"""The rules by which a job's threads and processes wait for each other, and for other hosts."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from convcache._run.claims import Claims
from convcache._run.host_copy.mirror import Mirror
from convcache._transport.rpc_client import RpcClient
from convcache.v1.cache_pb2 import Measurement
from support.samples import ENV, conv, eventually

RANKS = os.getpid(), os.getppid()
OUTLASTED = "outlasted --max-wait"


@pytest.fixture
def host(server, namespace):
    """Makes one host's job. Calling that makes a claim of one of its two processes."""

    def host(max_wait=120, address=server.address):
        mirror = cleanup.enter_context(
            closing(Mirror(RpcClient(address, namespace, 60), "h", None))
        )
        claims = Claims(mirror, max_wait)
        return lambda batch=8, rank=0: cleanup.enter_context(
            closing(claims.claim(RANKS[rank], ENV, conv(batch)))
        )

    with ExitStack() as cleanup:
        yield host


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


def found(name, seconds=1):
    return [Measurement(name=name, seconds=seconds)]


@pytest.mark.parametrize("where", ["thread", "process", "host", "outage"])
def test_one_searches_and_the_other_waits_for_its_answer(host, pool, nobody, where):
    job = host(address=nobody) if where == "outage" else host()
    holder = job()
    waiter = host()() if where == "host" else job(rank=where != "thread")
    assert holder.take_turn()
    waiting = pool.submit(waiter.take_turn)
    eventually(lambda: waiter.has_waited)
    holder.record(found("first"), None)
    assert (waiting.result(), waiter.look_up().answer.name) == (False, "first")


def test_a_waiter_takes_over_from_a_holder_that_gives_up(host, pool):
    holder, waiter = host()(), host()()
    holder.take_turn()
    waiting = pool.submit(waiter.take_turn)
    eventually(lambda: waiter.has_waited)
    holder.close()
    assert (waiting.result(), waiter.holds_lease) == (True, True)


@pytest.mark.parametrize("is_same_host", [True, False])
def test_a_process_that_holds_a_lease_waits_for_no_other_process(host, is_same_host, caplog):
    ours = host()
    theirs = ours if is_same_host else host()
    assert [ours(1).take_turn(), theirs(2, rank=1).take_turn()] == [True, True]
    assert [ours(2).take_turn(), theirs(1, rank=1).take_turn()] == [True, True]
    assert OUTLASTED not in caplog.text


def test_it_still_waits_for_a_thread_of_its_own(host, pool):
    job = host()
    twin, other, late = job(), job(9), job()
    twin.take_turn(), other.take_turn()
    waiting = pool.submit(late.take_turn)
    eventually(lambda: late.has_waited)
    twin.record(found("twin's"), None)
    assert (waiting.result(), late.look_up().answer.name) == (False, "twin's")


@pytest.mark.parametrize("where", ["process", "host", "outage"])
def test_of_two_searches_the_first_stays(host, nobody, where, caplog):
    job = host(0, nobody) if where == "outage" else host(0)
    holder, hasty = job(), host(0)() if where == "host" else job(rank=1)
    assert [holder.take_turn(), hasty.take_turn()] == [True, True]
    assert OUTLASTED in caplog.text
    hasty.record(found("first", 2), None)
    holder.record(found("faster", 1), None)
    assert [each.look_up().answer.name for each in (holder, hasty)] == ["first"] * 2


def test_without_waiting_a_taken_problem_is_left_alone(host):
    host()().take_turn()
    assert not host()().take_turn(waits=False)


def test_a_process_keeps_its_answer_and_the_next_gets_the_new_one(host, cache):
    job = host()
    (first := job()).take_turn()
    first.record([*found("fast"), *found("pinned", 2)], None)
    cache.pin(ENV, conv(8), "pinned")
    first._mirror.feed.catch_up(ENV)
    assert [job(rank=rank).look_up().answer.name for rank in (0, 1)] == ["fast", "pinned"]


def test_the_ranks_of_a_blocked_host_agree(host, cache):
    cache.record(ENV, conv(1), [])
    cache.block_source("h")
    job = host()
    (first := job()).take_turn()
    first.record(found("own"), None)
    assert job(rank=1).look_up().answer.name == "own"
    assert cache.lookup(ENV, conv(8)) is None


def test_unblocking_a_host_brings_back_nothing_that_it_found_meanwhile(
    server, namespace, cache, tmp_path
):
    def new_run():
        return closing(Mirror(RpcClient(server.address, namespace, 60), "h", tmp_path))

    cache.block_source("h")
    with new_run() as broken:
        (claim := Claims(broken, 0).claim(RANKS[0], ENV, conv(8))).take_turn()
        claim.record(found("wrong"), None)
    cache.unblock_source("h")
    with new_run() as mended:
        mended.finish()
        assert not mended.find(ENV, conv(8)).entry.candidates
    assert (mended.stored, cache.lookup(ENV, conv(8))) == (0, None)
