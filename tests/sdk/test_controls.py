"""Pins, blocks, deletions and frozen copies, on both databases."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest
import sqlalchemy as sa

import convcache
from convcache import Environment, Measurement, Problem
from convcache._transport.rpc_client import RpcClient
from convcache.v1 import service_pb2 as rpc
from convcache.v1.dnn_pb2 import AlgorithmProto
from convcache_server.store import open_database
from support.processes import Server
from support.samples import ENV, algo_id, conv, timed

OTHER = Environment("other", "cudnn")
ONE, TWO = AlgorithmProto(algo_id=1), AlgorithmProto(algo_id=2)
RESULTS = [timed(1, 1.0, workspace=0), timed(2, 2.0, workspace=100)]


@pytest.fixture
def server(each_server):
    return each_server


@pytest.fixture
def connection(server, namespace):
    with closing(RpcClient(server.address, namespace, 60)) as opened:
        yield opened


def served(cache, *batches, env=ENV, **options):
    return list(map(algo_id, cache.lookup_many(env, map(conv, batches), **options)))


def test_a_pin_and_its_reverse(cache):
    cache.record(ENV, conv(1), RESULTS)
    assert served(cache, 1) == [1]
    cache.pin(ENV, conv(1), TWO)
    assert (served(cache, 1), cache.lookup(ENV, conv(1)).pinned) == ([2], True)
    assert served(cache, 1, max_workspace=99) == [1]
    assert [cache.unpin(ENV, conv(n)) for n in (1, 1, 2)] == [True, False, False]
    assert served(cache, 1) == [1]


def test_a_pin_on_what_the_entry_lacks(cache):
    with pytest.raises(ValueError, match="no candidate fft") as refusal:
        cache.pin(ENV, conv(1), "fft")
    assert isinstance(refusal.value, convcache.Error)
    assert cache.environments() == []
    cache.pin(ENV, conv(1), AlgorithmProto(algo_id=9, workspace_size={"value": 5}))
    assert cache.lookup(ENV, conv(1)).workspace == 5


def test_a_block_covers_old_and_new_entries_of_one_environment(cache):
    cache.record_many(ENV, [(conv(1), RESULTS), (conv(2), RESULTS[:1]), (conv(3), RESULTS[1:])])
    cache.record(OTHER, conv(1), RESULTS)
    cache.pin(ENV, conv(1), ONE)
    assert served(cache, 1, 2, 3) == [1, 1, 2]

    assert cache.block(ENV, ONE) == cache.block(ENV, ONE) == 1
    cache.record(ENV, conv(4), RESULTS)
    assert served(cache, 1, 2, 3, 4) == [2, None, 2, 2]
    assert served(cache, 1, max_workspace=0) == [None]
    assert not cache.lookup(ENV, conv(1)).config.HasField("algorithm_no_scratch")
    assert served(cache, 1, env=OTHER) == [1]

    assert [cache.unblock(ENV, algorithm) for algorithm in (TWO, ONE, ONE)] == [False, True, False]
    assert served(cache, 1, 2, 3, 4) == [1, 1, 2, 1]


def test_a_block_reaches_every_page_and_every_concurrent_write(cache):
    problems = [Problem.opaque(str(n)) for n in range(2300)]
    cache.record_many(ENV, [(problem, RESULTS) for problem in problems[:2200]])
    with ThreadPoolExecutor(4) as pool:
        writes = pool.map(lambda problem: cache.record(ENV, problem, RESULTS), problems[2200:])
        cache.block(ENV, ONE)
        assert all(writes)
    assert set(map(algo_id, cache.lookup_many(ENV, problems))) == {2}


def test_a_failure_report_withholds(connect):
    connect(source="tuner").record(ENV, conv(1), RESULTS)
    job = connect(source="job")
    ran = job.lookup(ENV, conv(1)).config.algorithm
    job.record(ENV, conv(1), [Measurement(ran, failed=True)])
    assert served(job, 1) == [2]


def test_forgetting(cache):
    for env in (ENV, OTHER):
        cache.record_many(env, [(conv(n), RESULTS) for n in (1, 2, 3)])
    assert served(cache, 1, 2, 3) == [1, 1, 1]
    assert cache.forget(ENV, []) == 0
    assert cache.forget(ENV, [conv(1), conv(1), conv(9)]) == 1
    assert served(cache, 1, 2, 3) == [None, 1, 1]
    assert [cache.forget(ENV), cache.forget(ENV)] == [2, 0]
    assert served(cache, 2) == [None]
    assert cache.environments() == [OTHER]


def test_blocks_outlast_forgetting(cache):
    cache.record(ENV, conv(1), RESULTS)
    cache.block(ENV, ONE)
    cache.forget(ENV)
    cache.record(ENV, conv(1), RESULTS)
    assert served(cache, 1) == [2]


def test_pruning_keeps_what_is_used_or_pinned(database_url, connect, namespace):
    with Server(database_url) as server, closing(open_database(database_url)) as database:
        cache = connect(server.address)
        cache.record_many(ENV, [(conv(n), RESULTS) for n in range(1, 7)])
        cache.record(OTHER, conv(1), RESULTS)
        cache.pin(ENV, conv(1), TWO)
        cache.freeze("frozen")
        with database.write() as sql:
            sql.execute(
                sa.text("UPDATE entries SET used_at = :then"), {"then": time.time() - 91 * 86400}
            )

        with database.write() as sql:
            # A look-up that needed a write would wait here for ever.
            sql.execute(sa.text("UPDATE environments SET hits = hits"))
            cache.lookup(ENV, conv(2))
            cache.get_or_tune(ENV, conv(3), print)
        cache.record(ENV, conv(4), [timed(3, 3.0)])
        cache.block(ENV, AlgorithmProto(algo_id=2))  # Rewrites entries, but is no use of them.

        age = timedelta(days=90)
        assert cache.prune(timedelta(days=92)) == 0
        assert [cache.prune(age, dry_run=True), cache.prune(age, env=OTHER), cache.prune(age)] == [
            3,
            1,
            2,
        ]
        assert served(connect(server.address), 1, 2, 3, 4, 5, 6) == [1, 1, 1, 1, None, None]

        frozen = connect(server.address, namespace="frozen")
        with pytest.raises(convcache.Error, match="is frozen"):
            frozen.prune(age)
        assert all(served(frozen, 5, 6))


class TestFreezing:
    @pytest.fixture
    def name(self, cache, namespace):
        cache.record_many(ENV, [(conv(n), RESULTS) for n in (1, 2)])
        cache.record(OTHER, conv(1), RESULTS)
        cache.pin(ENV, conv(2), TWO)
        cache.block(OTHER, ONE)
        assert cache.freeze(namespace + "-v1") == 3
        return namespace + "-v1"

    def test_the_copy_is_whole_and_stays_so(self, name, cache, cli, namespace):
        original = cli("export", "--output", "-").stdout
        cache.record(ENV, conv(1), [timed(3, 0.1)])
        cache.delete_namespace(namespace)
        assert cli("export", "--output", "-", namespace=name).stdout == original

    @pytest.mark.parametrize("env", [ENV, Environment("new", "new")])
    def test_every_write_is_refused_with_the_cause(self, name, connect, env):
        frozen = connect(namespace=name)
        for write in (
            lambda: frozen.record(env, conv(1), RESULTS),
            lambda: frozen.get_or_tune(env, conv(1), lambda _: RESULTS, retune=True),
            lambda: frozen.pin(env, conv(1), TWO),
            lambda: frozen.unpin(env, conv(2)),
            lambda: frozen.block(env, TWO),
            lambda: frozen.unblock(env, ONE),
            lambda: frozen.forget(env),
            lambda: frozen.forget(env, [conv(1)]),
            lambda: frozen.prune(timedelta(seconds=1), env=env),
        ):
            with pytest.raises(convcache.Error, match=f"'{name}' is frozen"):
                write()
        assert served(frozen, 1, 2) == [1, 2]

    def test_a_name_is_taken_once_and_a_source_needs_entries(self, name, cache, connect, namespace):
        for taken in (name, namespace):
            with pytest.raises(ValueError, match="is taken"):
                cache.freeze(taken)
        with pytest.raises(ValueError, match="is empty"):
            connect(namespace=name + "-empty").freeze(name + "-2")

    def test_a_retry_succeeds(self, name, connection, namespace):
        request = rpc.FreezeRequest(namespace=namespace, name=name + "-2", request_id="once")
        assert connection.send(request).entries == connection.send(request).entries == 3

    def test_a_frozen_namespace_can_be_deleted_and_its_name_used_again(self, name, cache, connect):
        assert [cache.delete_namespace(name), cache.delete_namespace(name)] == [3, 0]
        assert served(connect(namespace=name), 1) == [None]
        assert cache.freeze(name) == 3
