"""Writers share commits, and do not wait for a whole block or freeze."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from convcache._arguments import record_item
from convcache._core.environment import environment_to_proto
from convcache.v1 import service_pb2 as rpc
from convcache_server.service import Services, deleting, sweeping
from convcache_server.service.usage import UsageCounter
from convcache_server.store import (
    EnvironmentKey,
    LeaseTerms,
    Store,
    freezing,
    migrate,
    open_database,
)
from convcache_server.store.group_commit import GroupCommit
from support.processes import Server
from support.samples import ENV, conv, eventually, timed

WHERE = {"environment": environment_to_proto(ENV)}
FIRST = {"selector": {"algorithm": {"algo_id": 1}}, **WHERE}


class Harness:
    """The service, on 30 entries. `between` runs whenever a block or a freeze pauses."""

    def __init__(self, database):
        self._database, self.store, self.between = database, Store(database), lambda: None
        self.services = Services(self.store, UsageCounter(self.store), LeaseTerms())
        self.record(*range(1, 31))

    def record(self, *batches):
        items = [record_item(conv(n), [timed(1, 1.0), timed(2, 2.0)]) for n in batches]
        self.services.writes.record(rpc.RecordRequest(items=items, source="host", **WHERE))

    def served(self, namespace="default"):
        with self.store.reading(EnvironmentKey(namespace, ENV)) as contents:
            page = contents.entries.page(rpc.EntryFilter(), b"", 1000)
        usable = (
            [c for c in entry.candidates if not c.withheld] for entry in page.entries.values()
        )
        return [candidates[0].algorithm.algo_id for candidates in usable]

    def half_blocked(self):
        with self.store.read() as tables:
            return tables.environments.half_blocked(-1)

    def rows(self, table):
        with self._database.read() as connection:
            return connection.exec_driver_sql(f"SELECT count(*) FROM {table}").scalar()

    def drafts(self):
        with self.store.read() as tables:
            return tables.namespaces.drafts(-1)

    def sleep(self, _):
        between, self.between = self.between, lambda: None
        between()
        self.between = between


@pytest.fixture
def harness(database_url, monkeypatch):
    with closing(open_database(database_url)) as database:
        migrate(database)
        made = Harness(database)
        monkeypatch.setattr(sweeping, "PAGE_ENTRIES", 7)
        monkeypatch.setattr(freezing, "_ROWS_AT_ONCE", 7)
        monkeypatch.setattr(sweeping, "time", made)
        monkeypatch.setattr(freezing, "time", made)
        monkeypatch.setattr(deleting, "_AT_ONCE", 7)
        monkeypatch.setattr(deleting, "time", made)
        yield made


def die():
    raise SystemExit


def test_writes_go_on_during_a_block_and_obey_it(harness):
    added = iter(range(100, 200))
    harness.between = lambda: harness.record(next(added))
    counts = harness.services.blocking.block(rpc.BlockRequest(**FIRST))
    assert len(served := harness.served()) >= 34
    assert set(served) == {2}
    assert 30 <= counts.matching_entries <= len(served)
    assert harness.half_blocked() == []


@pytest.mark.parametrize("finisher", ["a retry", "a freeze", "any server"])
def test_an_interrupted_block_is_finished(harness, finisher, monkeypatch):
    harness.between = die
    with pytest.raises(SystemExit):
        harness.services.blocking.block(rpc.BlockRequest(**FIRST))
    assert set(harness.served()) == {1, 2}

    if finisher == "a retry":
        harness.services.blocking.block(rpc.BlockRequest(**FIRST))
    elif finisher == "a freeze":
        harness.services.controls.freeze(rpc.FreezeRequest(name="v1"))
        assert set(harness.served("v1")) == {2}
    else:
        with kept_up(harness.store, monkeypatch):
            eventually(lambda: not harness.half_blocked())
    assert set(harness.served()) == {2}


def test_an_unblock_in_the_middle_of_a_block_wins(harness):
    harness.between = lambda: harness.services.blocking.unblock(rpc.UnblockRequest(**FIRST))
    harness.services.blocking.block(rpc.BlockRequest(**FIRST))
    assert set(harness.served()) == {1}
    assert harness.half_blocked() == []


@pytest.mark.parametrize("way", ["forget", "prune", "delete_namespace"])
def test_writes_go_on_during_a_deletion(harness, way):
    def between():
        items = [record_item(conv(), [])]
        elsewhere = rpc.RecordRequest(namespace="other", items=items, source="host", **WHERE)
        harness.services.writes.record(elsewhere)
        left.append(harness.rows("entries") - 1)

    left, harness.between = [], between
    request = {
        "forget": rpc.ForgetRequest(everything=True, **WHERE),
        "prune": rpc.PruneRequest(unused_seconds=1e-6, **WHERE),
        "delete_namespace": rpc.DeleteNamespaceRequest(namespace="default"),
    }[way]
    assert getattr(harness.services.controls, way)(request).entries == 30
    assert (left[:4], harness.rows("entries"), harness.drafts()) == ([23, 16, 9, 2], 1, [])


def test_the_view_does_not_list_a_freeze_that_is_under_way(harness):
    seen = []
    harness.between = lambda: seen.append(harness.rows("best_algorithms"))
    harness.services.controls.freeze(rpc.FreezeRequest(name="v1"))
    assert (set(seen), harness.rows("best_algorithms")) == ({30}, 60)


def test_a_freeze_copies_one_instant_while_writes_go_on(harness):
    added = iter(range(100, 200))

    def between():
        assert harness.services.catalog.namespaces() == ["default"]
        infos = harness.services.catalog.environment_infos()
        assert [info.key.namespace for info in infos] == ["default"]
        harness.record(next(added))
        harness.services.blocking.block(rpc.BlockRequest(**FIRST))

    harness.between = between
    assert harness.services.controls.freeze(rpc.FreezeRequest(name="v1")).entries == 30
    assert harness.served("v1") == [1] * 30
    assert len(harness.served()) >= 33
    with harness.store.read() as tables:
        listed = [(info.name, info.frozen) for info in tables.namespaces.infos()]
    assert listed == [("default", False), ("v1", True)]


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_interrupted_freeze_leaves_nothing(harness, is_killed, monkeypatch):
    if is_killed:
        monkeypatch.setattr(freezing.Freeze, "_discard_draft", lambda _: None)
    harness.between = die
    with pytest.raises(SystemExit):
        harness.services.controls.freeze(rpc.FreezeRequest(name="v1"))
    assert len(harness.drafts()) == is_killed
    with kept_up(harness.store, monkeypatch):
        eventually(lambda: not harness.drafts())
    assert harness.services.catalog.namespaces() == ["default"]


@contextmanager
def kept_up(store, monkeypatch):
    for name in ("EVERY_SECONDS", "BLOCK_IDLE_SECONDS", "DRAFT_IDLE_SECONDS"):
        monkeypatch.setattr(sweeping, name, 0.01)
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(sweeping.keep_up, store, stop)
        try:
            yield
        finally:
            stop.set()


def test_concurrent_writes_share_a_commit(sqlite_url, connect):
    with (
        Server(sqlite_url) as server,
        closing(open_database(sqlite_url)) as database,
        ThreadPoolExecutor(12) as pool,
    ):
        cache = connect(server.address)
        with database.write():  # Holds the server's writes up.
            writes = [pool.submit(cache.record, ENV, conv(n), []) for n in range(1, 13)]
            eventually(lambda: server.metrics["convcache_calls_in_flight", "write"] == 12)
        assert all(write.result() for write in writes)
        assert server.metrics["convcache_commits_total",] <= 4
        assert len(list(cache.entries(ENV))) == 12


def test_a_write_that_fails_takes_none_of_its_group_with_it():
    committed, may_commit = [], threading.Event()

    @contextmanager
    def transaction(_key, _rows):
        yield (written := [])
        may_commit.wait()
        committed.append(written)

    def write(number):
        return group.run("key", (), lambda written: written.append(number) or 1 / (number - 3))

    group = GroupCommit(transaction)
    with ThreadPoolExecutor(6) as pool:
        writes = [pool.submit(write, 0)]
        eventually(lambda: group._gathering.get("key") == [])
        writes += [pool.submit(write, number) for number in range(1, 6)]
        eventually(lambda: len(group._gathering["key"]) == 5)
        may_commit.set()
    assert [each.exception() is None for each in writes] == [True, True, True, False, True, True]
    assert sorted(committed) == [[0], [1], [2], [4], [5]]
