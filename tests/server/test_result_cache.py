"""A server remembers results, and must still give exactly what the database holds."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest
import sqlalchemy as sa

from convcache._core.answer import Reply, answer_in, as_reply, look_up
from convcache.v1 import cache_pb2 as pb
from convcache_server.service.result_cache import ResultCache
from convcache_server.store import open_database
from support.entries import entry_of
from support.processes import Server
from support.samples import ENV, algo_id, conv, timed

FAST, SLOW = timed(1, 1.0, 0), timed(2, 2.0, 0)


@pytest.fixture(scope="module")
def replicas(new_database):
    url = new_database()
    with Server(url) as one, Server(url) as other:
        yield one, other, url


def served(cache, limit):
    cache.refresh()
    answers = cache.lookup_many(ENV, [conv(1), conv(2)], max_workspace=limit)
    return [answer and answer.config.algorithm.algo_id for answer in answers]


def prune(cache):
    time.sleep(0.05)
    cache.prune(timedelta(milliseconds=1))


@pytest.mark.parametrize("limit", [None, 100])
@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda cache: cache.record(ENV, conv(1), [timed(3, 0.5, 0)]), [3, None]),
        (lambda cache: cache.get_or_tune(ENV, conv(2), lambda _: [SLOW]), [1, 2]),
        (lambda cache: cache.pin(ENV, conv(1), SLOW.algorithm), [2, None]),
        (lambda cache: cache.block(ENV, FAST.algorithm), [2, None]),
        (lambda cache: cache.forget(ENV, [conv(1)]), [None, None]),
        (lambda cache: cache.forget(ENV), [None, None]),
        (prune, [None, None]),
    ],
)
def test_a_write_through_one_replica_shows_at_once_on_another(
    replicas, connect, write, expected, limit
):
    reader, writer = (connect(server.address) for server in replicas[:2])
    writer.block(ENV, "keeps the environment when its entries go")
    writer.record(ENV, conv(1), [FAST, SLOW])
    assert served(reader, limit) == served(reader, limit) == [1, None]
    reader.namespace_stats()  # Saves its counts, which a prune would otherwise race.
    write(writer)
    assert served(reader, limit) == expected


def test_a_write_drops_from_memory_only_what_it_changed(replicas, connect):
    server, other, url = replicas
    cache = connect(server.address)
    cache.record_many(ENV, [(conv(n), [FAST, timed(2, 0.5, 1000)]) for n in (1, 2)])
    assert (served(cache, None), served(cache, 0)) == ([2, 2], [1, 1])
    with closing(open_database(url)) as database, database.write() as connection:
        connection.execute(sa.text("DELETE FROM entries"))  # So only memory can answer.
    for step in range(70):
        connect(other.address).record(ENV, conv(2), [timed(3 + step, 0.1 / 2**step, 0)])
    assert (served(cache, None), served(cache, 0)) == ([2, 72], [1, 72])


def test_what_was_least_lately_used_makes_room():
    hot = ResultCache(max_bytes=35_000)
    for key in range(10):
        hot.add(key, 1, None, {b"key": bytes(10_000)})
        assert hot.get(0, 1, None)
    assert [key for key in range(10) if hot.get(key, 1, None)] == [0, 8, 9]


def test_one_large_environment_is_bounded_too():
    hot = ResultCache(max_bytes=35_000)
    for key in range(100):
        hot.add(0, 1, None, {bytes([key]): bytes(10_000)})
        assert len(hot.get(0, 1, None)) <= 3


def test_a_result_that_was_read_before_a_change_is_not_kept_after_it():
    hot = ResultCache()
    hot.add(0, 1, None, {b"same": b"1"})
    hot.advance(0, 1, 2, {b"changed"})
    hot.add(0, 1, None, {b"changed": b"stale"})
    hot.advance(0, 1, 3, set())
    assert (hot.get(0, 2, None), hot.get(0, 3, None)) == ({b"same": b"1"}, {})


def test_replicas_serve_nothing_stale_under_concurrent_writes(replicas, connect):
    def work(number):
        writer, reader = (connect(replicas[(number + n) % 2].address) for n in (0, 1))
        for step in range(1, 40):
            writer.record(ENV, conv(number), [timed(step, 0.5**step)])
            reader.refresh()
            answers = reader.lookup_many(ENV, map(conv, range(1, 7)))
            assert algo_id(answers[number - 1]) == step

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(1, 7)))


@pytest.mark.parametrize("other", [entry_of([SLOW]), pb.Entry(), pb.Entry(candidates=[{}])])
def test_columns_say_what_the_results_do(other):
    entries = [entry_of([timed(n, 1.0, n)]) for n in range(3)]
    entries[0].tuning_seconds, entries[2].tuning_seconds = 1, 2
    results = list(map(look_up, [*entries, other, *entries]))
    reply = Reply(b"".join(map(as_reply, results)))

    assert reply.results() == results
    assert reply.is_all_hits == other.HasField("tuned_under")
    assert reply.tuning_seconds() == 6
    expected = list(map(answer_in, results))
    assert reply.answers() == expected
    assert [a and a.config for a in reply.answers()] == [a and a.config for a in expected]
