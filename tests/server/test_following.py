"""A follower misses no change, or is told to start over."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest
import sqlalchemy as sa

import convcache
from convcache import Measurement, Problem
from convcache._core.fingerprint import fingerprint
from convcache._session import Session
from convcache.v1.dnn_pb2 import AlgorithmProto
from convcache_server.store import EnvironmentKey, Store, changes, migrate, open_database
from support.entries import entry_of
from support.processes import Server
from support.samples import ENV, conv, eventually, timed


def since(cache, cursor=""):
    """Returns the first response to a cursor."""
    with closing(Session.of(cache).server.follow(ENV, cursor, lambda: False)) as responses:
        return next(responses)


class Mirror:
    """A copy of an environment, kept as the proto says to."""

    def __init__(self, cache):
        self.entries, self.blocks, self.starts, self.stop = {}, [], 0, threading.Event()
        self._cache = cache

    def run(self):
        for change in Session.of(self._cache).server.follow(ENV, "", self.stop.is_set):
            entries = {} if change.start_over else dict(self.entries)
            changed = self._cache.entries(ENV) if change.start_over else change.entries
            entries |= {fingerprint(entry.problem): entry for entry in changed}
            self.entries = {k: e for k, e in entries.items() if k not in change.deleted}
            self.blocks = list(change.blocks.selectors)
            self.starts += change.start_over

    def matches(self, cache):
        stored = {fingerprint(entry.problem): entry for entry in cache.entries(ENV)}
        return (self.entries, self.blocks) == (stored, cache.blocks(ENV))


def test_a_mirror_keeps_up_with_every_kind_of_write_as_replicas_restart(database_url, connect):
    chance = random.Random(1)
    with (
        Server(database_url) as written,
        Server(database_url) as one,
        Server(database_url) as other,
        ThreadPoolExecutor(1) as pool,
    ):
        cache, mirror = connect(written.address), Mirror(connect([one.address, other.address]))
        following = pool.submit(mirror.run)
        writes = [
            lambda n: cache.record(ENV, conv(n), [timed(n % 3, chance.random()), timed(5, 0.5)]),
            lambda n: cache.get_or_tune(ENV, conv(n + 20), lambda _: [timed(n, 1.0)]),
            lambda n: cache.pin(ENV, conv(n), AlgorithmProto(algo_id=99, workspace_size={})),
            lambda n: cache.unpin(ENV, conv(n)),
            lambda n: cache.block(ENV, timed(n % 6, 1).algorithm),
            lambda n: cache.unblock(ENV, timed(n % 6, 1).algorithm),
            lambda n: cache.forget(ENV, [conv(n)]),
            lambda n: cache.prune(timedelta(seconds=0.5)),
        ]
        try:
            eventually(lambda: mirror.starts)
            cache.block(ENV, "keeps the environment when its entries go")
            eventually(lambda: mirror.starts == 2)
            for replica in (one, other) * 2:
                replica.kill()
                for _ in range(30):
                    chance.choice(writes)(chance.randint(1, 8))
                eventually(lambda: mirror.matches(cache) or following.done())
                replica.start()
            assert mirror.starts == 2
            cache.forget(ENV)
            eventually(lambda: mirror.matches(cache) or following.done())
        finally:
            mirror.stop.set()
        following.result()


def test_changes_that_fill_several_messages_arrive_whole(cache):
    cache.block(ENV, "makes the environment")
    cursor = since(cache).cursor
    large = [Measurement(name="n", native=bytes(2**20))]
    problems = [Problem.opaque(str(n)) for n in range(1200)]
    cache.record_many(ENV, [(p, large if n < 8 else []) for n, p in enumerate(problems)])
    seen = []
    while (change := since(cache, cursor)).entries:
        assert change.ByteSize() < 4 * 2**20
        seen, cursor = [*seen, *change.entries], change.cursor
    assert sorted(entry.problem.variant for entry in seen) == sorted(p.variant for p in problems)


def test_a_cursor_that_is_not_on_the_chain_starts_over(sqlite_url, connect, namespace):
    with Server(sqlite_url) as server, closing(open_database(sqlite_url)) as database:
        cache = connect(server.address)
        cache.record(ENV, conv(), [])
        first = since(cache).cursor
        assert not since(cache, first).start_over
        with database.write() as connection:  # As a restore does.
            connection.execute(sa.text("UPDATE environments SET revision = revision + 4096"))
        cache.record(ENV, conv(1), [])
        assert (second := since(cache, first)).start_over

        cache.delete_namespace(namespace)
        assert since(cache, second.cursor).start_over
        with pytest.raises(convcache.BadRequestError, match="cursor did not come from"):
            since(cache, "yesterday")


def test_an_environment_that_came_and_went_is_noticed(cache):
    cursor = since(cache).cursor
    cache.record(ENV, conv(), [])
    cache.forget(ENV)
    assert since(cache, cursor).start_over


def test_the_log_is_a_ring(database_url, monkeypatch):
    monkeypatch.setattr(changes, "KEPT", 100)
    env_key, revisions = EnvironmentKey("default", ENV), []
    with closing(open_database(database_url)) as database:
        migrate(database)
        store = Store(database)
        for number in range(250):
            with store.writing(env_key) as contents:
                revisions.append(contents.row.revision)
                contents.entries.save({number.to_bytes(16, "big"): entry_of([])})
        for behind, is_known in ((1, True), (70, True), (100, True), (101, False), (200, False)):
            expected = {number.to_bytes(16, "big") for number in range(250 - behind, 250)}
            found = store.changes(store.find(env_key), revisions[-behind])
            assert found == (expected if is_known else None)
        with database.read() as connection:
            assert connection.scalar(sa.text("SELECT count(*) FROM changes")) == 100
