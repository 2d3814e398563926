"""Blocks reach restricted environments, and an entry that they empty is tuned once more."""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace

import pytest
import sqlalchemy as sa

import convcache
from convcache._core.answer import as_reply, look_up
from convcache._core.environment import environment_to_proto
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.service import Services, sweeping
from convcache_server.service.usage import UsageCounter
from convcache_server.store import EnvironmentKey, LeaseTerms, Store, migrate, open_database
from convcache_server.store.schema import entries, environments
from support.processes import Server
from support.samples import ENV, algo_id, conv, timed

RESTRICTED = replace(ENV, tags={"restricted": "CUDNN_CONV_WSCAP_DBG=256"})
LATER = replace(ENV, tags={"restricted": "NVIDIA_TF32_OVERRIDE=0"})
UNRELATED = replace(ENV, tags={"restricted": "CUDNN_CONV_WSCAP_DBG=256", "threads": "8"})
FAST, SLOW, SLOWEST = timed(22, 1.0), timed(1, 2.0), timed(2, 3.0)


@pytest.fixture
def server(each_server):
    return each_server


def served(cache, *envs):
    return [algo_id(cache.lookup(env, conv())) for env in envs]


def tune(cache, *results, **options):
    """Returns the algorithm that a new job gets, and how many times it had to tune."""
    tuned = []
    answer = cache.get_or_tune(ENV, conv(), lambda _: tuned.append(1) or list(results), **options)
    return algo_id(answer), len(tuned)


def test_a_restricted_environment_obeys_its_ordinary_twins_blocks(connect, cache, cli, namespace):
    for env in (RESTRICTED, UNRELATED):
        cache.record(env, conv(), [FAST, SLOW])
    assert served(connect(), RESTRICTED) == [22]
    cache.block(ENV, FAST.algorithm)
    cache.record(LATER, conv(), [FAST, SLOW])
    assert served(connect(), RESTRICTED, LATER, UNRELATED) == [1, 1, 22]
    assert cache.blocks(RESTRICTED) == []

    cache.freeze(frozen := f"{namespace}-frozen")
    cli("export", "--output", "all.jsonl")
    assert served(convcache.load("all.jsonl"), RESTRICTED, LATER, UNRELATED) == [1, 1, 22]
    assert not cache.unblock(RESTRICTED, FAST.algorithm)
    assert cache.unblock(ENV, FAST.algorithm)
    assert served(connect(), RESTRICTED, LATER) == [22, 22]
    assert served(connect(namespace=frozen), RESTRICTED, LATER) == [1, 1]


def test_a_restricted_environments_block_stays_its_own(connect, cache):
    for env in (ENV, RESTRICTED, LATER):
        cache.record(env, conv(), [FAST, SLOW])
    cache.block(RESTRICTED, FAST.algorithm)
    cache.block(ENV, FAST.algorithm)
    cache.unblock(ENV, FAST.algorithm)
    assert served(connect(), ENV, RESTRICTED, LATER) == [22, 1, 22]


def test_a_dry_run_of_forgetting_a_source_knows_the_inherited_blocks(connect, cache):
    connect(source="a").record(RESTRICTED, conv(), [FAST])
    connect(source="b").record(RESTRICTED, conv(), [SLOW])
    cache.block(ENV, FAST.algorithm)
    assert cache.forget_source("b", dry_run=True).lost_answers == 1


def test_an_inherited_block_is_shown_and_keeps_suggestions_out(sqlite_url, connect):
    with Server(sqlite_url) as server:
        cache = connect(server.address)
        runs = [
            convcache.Measurement(name=name, seconds=n) for n, name in ((1, "fft"), (2, "gemm"))
        ]
        cache.record(replace(RESTRICTED, version="9.0"), conv(), runs)
        cache.block(ENV, "fft")
        assert [each.name for each in cache.suggest(RESTRICTED, conv(16))] == ["gemm"]
        cache.record(RESTRICTED, conv(), runs)
        assert "Blocked here" in server.get("/environments/3")[1]


def test_an_interrupted_block_is_finished_in_the_restricted_twins(database_url, monkeypatch):
    with closing(open_database(database_url)) as database:
        migrate(database)
        store = Store(database)
        services = Services(store, UsageCounter(store), LeaseTerms())
        with store.writing(twin := EnvironmentKey("default", RESTRICTED)):
            pass
        monkeypatch.setattr(sweeping.Sweep, "finish", lambda *_, **__: None)
        request = rpc.BlockRequest(environment=environment_to_proto(ENV), selector={"name": "a"})
        services.blocking.block(request)
        with store.read() as tables:
            assert tables.environments.half_blocked(-1) == [twin, EnvironmentKey("default", ENV)]


def test_a_block_waits_for_a_restricted_twin_that_is_being_made(postgres):
    with closing(open_database(postgres.new_database())) as database, ThreadPoolExecutor() as pool:
        migrate(database)
        store = Store(database)
        services = Services(store, UsageCounter(store), LeaseTerms())
        request = rpc.BlockRequest(environment=environment_to_proto(ENV), selector={"name": "a"})
        with store.writing(EnvironmentKey("default", ENV)):
            pass  # Makes the namespace, for which the block would wait in any case.
        with store.writing(EnvironmentKey("default", RESTRICTED)) as contents:
            entry = pb.Entry(problem=conv().to_proto(), candidates=[{"name": "a"}])
            contents.entries.save({conv().fingerprint: entry})
            wait([blocking := pool.submit(services.blocking.block, request)], timeout=0.5)
        assert blocking.result().entries_with_no_alternative == 1


def test_an_entry_that_a_block_empties_is_tuned_once_more(connect, cache):
    assert tune(connect(), FAST) == (22, 1)
    cache.block(ENV, FAST.algorithm)
    assert [each.reason for each in cache.wanted(ENV)] == [rpc.Wanted.REASON_MISSED]
    assert [tune(connect(), FAST, SLOW), tune(connect(), SLOWEST)] == [(1, 1), (1, 0)]
    cache.block(ENV, SLOW.algorithm)
    assert tune(connect(), SLOWEST) == (2, 1)
    cache.unblock(ENV, FAST.algorithm)
    assert tune(connect()) == (22, 0)


def test_it_is_not_tuned_for_ever_if_only_blocked_algorithms_are_found(connect, cache):
    tune(connect(), FAST)
    for _ in range(2):
        cache.block(ENV, FAST.algorithm)
        assert [tune(connect(), FAST), tune(connect(), FAST)] == [(None, 1), (None, 0)]
        cache.unblock(ENV, FAST.algorithm)
        assert tune(connect()) == (22, 0)


def test_only_a_limit_that_lost_its_answer_wants_tuning(connect, cache):
    tune(connect(), timed(22, 1.0, 100), timed(1, 2.0, 1000), max_workspace=1000)
    tune(connect(), max_workspace=0)
    cache.block(ENV, FAST.algorithm)
    tunings = [tune(connect(), max_workspace=limit) for limit in (1000, 0, 100)]
    assert tunings == [(1, 0), (None, 0), (None, 1)]


def test_an_import_is_not_that_tuning(connect, cache):
    cache.block(ENV, FAST.algorithm)
    connect(source="sha256:0123456789abcdef").record(ENV, conv(), [FAST])
    assert tune(connect(), SLOW) == (1, 1)


def test_an_upgrade_applies_the_blocks_that_0_2_0_stored(database_url, connect):
    with Server(database_url) as server:
        cache = connect(server.address, namespace="default")
        cache.record(RESTRICTED, conv(), [FAST, SLOW])
        cache.record(ENV, conv(), [FAST])
        cache.freeze("frozen")
    # That release applied a block to one environment, and its replies then asked for no tuning.
    blocks = pb.Blocks(selectors=[pb.Selector(algorithm=FAST.algorithm)]).SerializeToString()
    with closing(open_database(database_url)) as database:
        migrate(database, "0004")
        with database.write() as sql:
            ordinary = sa.select(environments.c.id).where(environments.c.tags == "{}")
            sql.execute(
                environments.update().where(environments.c.tags == "{}"), {"blocks": blocks}
            )
            is_ordinary = entries.c.environment_id.in_(ordinary)
            entry = pb.Entry.FromString(sql.scalar(sa.select(entries.c.entry).where(is_ordinary)))
            entry.candidates[0].withheld = pb.WITHHELD_BLOCKED
            (result := look_up(entry)).wants_tuning = False
            stored = {"entry": entry.SerializeToString(), "lookup_reply": as_reply(result)}
            sql.execute(entries.update().where(is_ordinary), stored)
    with Server(database_url) as server:
        for name in ("default", "frozen"):
            assert served(connect(server.address, namespace=name), RESTRICTED) == [1]
        assert tune(connect(server.address, namespace="default"), SLOW) == (1, 1)
