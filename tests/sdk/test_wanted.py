"""The wanted list, and the idle workers that work it off. On both databases."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from subprocess import PIPE, Popen
from types import SimpleNamespace

import pytest

import convcache
from convcache._core import limits
from convcache._core.environment import environment_to_proto
from convcache._display.explanation import describe_want
from convcache._session import Session
from convcache._transport.rpc_client import RpcClient
from convcache._tuning import wanted
from convcache.v1 import service_pb2 as rpc
from convcache_server.store import Miss, Store, migrate, open_database
from support.processes import Server, new_token
from support.samples import ENV, Tuner, algo_id, conv, eventually, timed

NEW = replace(ENV, version="10")
LISTED = "convcache_calls_total", "OK", "ListWanted"


class Enough(BaseException):
    """Ends a follower."""


@pytest.fixture
def server(each_server):
    return each_server


def listed(cache, env=ENV, **options):
    """Returns the batch size, the reason and the asks of each."""
    found = cache.wanted(env, **options)
    return [(w.problem.input.dimensions[0], describe_want(w), w.asks) for w in found]


def test_misses_come_first_the_most_asked_first_and_then_what_one_source_timed(cache, connect):
    cache.get_or_tune_many(ENV, [conv(8), conv(9)], Tuner())
    with connect() as job:
        for batches in ([1, 2, 9], [2], [2, 3], [3]):
            job.lookup_many(ENV, map(conv, batches))
    assert listed(cache) == [
        *((2, "missed", 3), (3, "missed", 2), (1, "missed", 1)),
        *((9, "one source", 1), (8, "one source", 0)),
    ]
    cache.record(ENV, conv(2), [timed(1, 0)]), cache.get_or_tune(ENV, conv(3), lambda _: None)
    assert listed(cache, limit=2) == [(1, "missed", 1), (9, "one source", 1)]


def test_a_miss_in_an_unknown_environment_is_listed_and_does_not_create_it(cache, connect):
    (job := connect()).lookup(NEW, conv(1))
    assert eventually(lambda: listed(cache, NEW)) == [(1, "missed", 1)]
    assert (cache.environments(), Session.of(cache).bulk().environments_with_misses()) == (
        [],
        [NEW],
    )
    assert job.explain(NEW, conv(1)).miss == "unknown_environment"


def test_a_client_in_any_language_is_heard_by_its_descriptors(cache, stub, namespace):
    where = {"namespace": namespace, "environment": environment_to_proto(ENV)}
    unnormalized = conv(1).to_proto()
    unnormalized.conv.ClearField("strides")
    stub.Lookup(rpc.LookupRequest(**where, problems=[conv(1).to_proto(), {}, unnormalized]))
    stub.Lookup(rpc.LookupRequest(**where, problems=[conv(2).to_proto()], will_tune=True))
    stub.Want(
        rpc.WantRequest(**where, items=[{"problem": {}}, {"problem": {"variant": "x" * 9000}}])
    )
    assert listed(cache) == [(1, "missed", 2)]


def test_a_look_up_never_waits_for_the_list(cache, monkeypatch):
    is_stuck, is_over = threading.Event(), threading.Event()
    monkeypatch.setattr(RpcClient, "want", lambda *_, **__: is_stuck.set() or is_over.wait())
    cache.lookup(ENV, conv(1))
    is_stuck.wait()
    assert cache.lookup(ENV, conv(2)) is None
    is_over.set()


def test_a_readers_tuning_leaves_the_problem_wanted(sqlite_url, connect):
    token = new_token(sqlite_url, "read")
    with Server(sqlite_url, "--auth", "token") as guarded:
        reader = connect(guarded.address, token=token, strict=False)
        assert reader.get_or_tune(ENV, conv(1), Tuner())
        assert listed(reader) == [(1, "missed", 1)]


def test_the_list_keeps_the_most_asked_and_not_for_ever(database_url, monkeypatch):
    def kept():
        with store.read() as tables:
            return [miss.asks for _, miss in tables.wanted("default").misses(ENV)]

    monkeypatch.setattr(limits, "WANTED_PROBLEMS", 3)
    with closing(open_database(database_url)) as database:
        migrate(database)
        store = Store(database)

        def ask(batch, asks):
            time.sleep(0.002)  # SQLite's clock counts milliseconds.
            with store.write("default") as tables:
                tables.wanted("default").add(ENV, {conv(batch).fingerprint: Miss(b"", asks)})

        for asks in (4, 1, 7, 2, 6, 5, 3):
            ask(asks, asks)
        assert kept() == [7, 6, 5, 3]  # The three most asked, and the three last asked.
        for _ in range(8):  # A newcomer climbs, one ask at a time.
            ask(100, 1)
            store.trim()
        assert kept() == [8, 7, 6, 5, 3]
        with monkeypatch.context() as patch:
            patch.setattr(limits, "WANTED_SECONDS", -1)
            assert kept() == []
            store.trim()
        assert kept() == []


def test_an_upgrade_wants_what_the_old_version_has_the_most_used_first(cache, connect):
    cache.get_or_tune_many(ENV, map(conv, range(1, 5)), Tuner())
    cache.record(ENV, conv(5), [timed(1, 0)]), cache.record(NEW, conv(1), [timed(1, 1.0)])
    for batches in ([2, 3, 4], [3, 4], [3, 4], [3]):
        connect().lookup_many(ENV, map(conv, batches))
    lacking = listed(cache, NEW, like_version=ENV.version)
    assert lacking == [(3, "other version", 4), (4, "other version", 3), (2, "other version", 1)]
    cache.record(ENV, conv(3), [timed(7, 0.1)])
    assert listed(cache, replace(ENV, version="11"), like_version=ENV.version)[0] == lacking[0]
    with pytest.raises(convcache.BadRequestError, match="no environment"):
        cache.wanted(NEW, like_version="8")


def test_workers_share_the_list_and_two_sources_time_each_problem(cache, connect):
    problems, tuners = [conv(n) for n in range(1, 151)], [Tuner() for _ in range(4)]
    cache.want(ENV, problems)
    with ThreadPoolExecutor(4) as pool:
        counts = list(
            pool.map(lambda n: connect(source=f"h{n % 2}").tune_wanted(ENV, tuners[n]), range(4))
        )
    # A worker leaves once nothing is left for its source, though the other's may yet make more.
    counts += [connect(source=f"h{n}").tune_wanted(ENV, tuners[n]) for n in range(2)]
    assert (sum(counts), listed(cache)) == (300, [])
    for source in range(2):
        assert {*tuners[source].calls, *tuners[source + 2].calls} == set(problems)
    assert cache.namespace_stats().environments[0].hits == 0


def test_second_opinions_correct_a_broken_host(cache, connect):
    connect(source="broken").get_or_tune(ENV, conv(1), Tuner(timed(1, 9.0), timed(2, 1e-5)))
    [before] = cache.entries(ENV)
    assert connect(source="a").tune_wanted(ENV, Tuner()) == 1
    assert listed(cache) == [(1, "2 sources disagree", 0)]
    assert [connect(source=name).tune_wanted(ENV, Tuner()) for name in "abc"] == [0, 1, 0]
    assert (algo_id(cache.lookup(ENV, conv(1))), listed(cache)) == (1, [])
    assert cache.sources()[0].name == "broken"
    assert next(cache.entries(ENV)).tuning_seconds == before.tuning_seconds


def test_a_job_never_waits_for_a_second_opinion_even_to_tune_again(cache, connect):
    cache.get_or_tune(ENV, conv(1), Tuner(), max_workspace=10)

    def while_it_holds_the_lease(_):
        assert connect().get_or_tune(ENV, conv(1), wider := Tuner(timed(3, 0.5)))
        assert wider.calls == [conv(1)]
        return Tuner().results

    assert connect(source="idle").tune_wanted(ENV, while_it_holds_the_lease, max_workspace=10) == 1


def test_what_a_worker_cannot_tune_is_left_to_jobs(cache, connect):
    cache.want(ENV, {conv(1): 2, conv(2): 1})
    assert cache.tune_wanted(ENV, lambda _: None) == 0
    with pytest.raises(ZeroDivisionError):
        cache.tune_wanted(ENV, lambda _: 1 / 0)
    assert (len(listed(cache)), cache.environments()) == (2, [])
    assert connect(timeout=5).get_or_tune(ENV, conv(1), Tuner())


def test_a_killed_workers_problem_goes_to_another(sqlite_url, connect, namespace):
    script = (
        "import convcache, sys, time\n"
        f"cache = convcache.connect(sys.argv[1], namespace={namespace!r})\n"
        "tune = lambda _: print(flush=True) or time.sleep(600)\n"
        "[wanted] = convcache._session.Session.of(cache).bulk().environments_with_misses()\n"
        "cache.tune_wanted(wanted, tune)"
    )
    with Server(sqlite_url, "--lease-seconds", "1") as server:
        (cache := connect(server.address)).want(ENV, [conv(1), conv(2)])
        with Popen([sys.executable, "-c", script, server.address], stdout=PIPE) as worker:
            worker.stdout.readline()
            assert cache.tune_wanted(ENV, lambda _: worker.kill() or Tuner().results) == 2


def test_a_follower_waits_for_more_and_outlasts_an_outage(sqlite_url, connect, caplog):
    def tune(problem):
        if problem == conv(2):
            raise Enough
        return Tuner().results

    def follow():
        with suppress(Enough):
            cache.tune_wanted(ENV, tune, follow=True)
        has_had_enough.set()

    with Server(sqlite_url) as server:
        cache, has_had_enough = connect(server.address), threading.Event()
        threading.Thread(target=follow, daemon=True).start()
        job = connect(server.address)
        assert job.lookup(ENV, conv(1)) is None
        eventually(lambda: job.lookup(ENV, conv(1)))
        # It lists again only once it has heard that its result is stored.
        before = server.metrics[LISTED]
        eventually(lambda: server.metrics[LISTED] > before)
        server.kill()
        eventually(lambda: "waiting for the server" in caplog.text)
        server.start()
        connect(server.address).want(ENV, [conv(2)])
        assert has_had_enough.wait(60)
    assert cache.stats.tuned == 1


@pytest.mark.parametrize("uptime", [0, 1e6])
def test_a_follower_tries_a_problem_at_once_and_again_after_ten_minutes(cache, monkeypatch, uptime):
    def sleep(_):
        clock.now += 100

    def tune(_):
        tried_at.append(clock.now - uptime)
        if len(tried_at) == 2:
            raise Enough

    # The monotonic clock starts at about 0 when the host boots.
    clock, tried_at = SimpleNamespace(now=uptime, monotonic=lambda: clock.now, sleep=sleep), []
    monkeypatch.setattr(wanted, "time", clock)
    cache.want(ENV, [conv(1)])
    with pytest.raises(Enough):
        cache.tune_wanted(ENV, tune, follow=True)
    assert tried_at == [0, 600]
