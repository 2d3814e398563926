import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from convcache import Environment, Problem, Stats
from convcache._session import Session
from convcache._transport.fail_open import FailOpen
from convcache.v1.dnn_pb2 import AlgorithmProto
from convcache_server.store import open_database
from support.processes import Server
from support.samples import ENV, Tuner, algo_id, conv, eventually, timed


def test_only_what_is_missing_is_tuned_and_duplicates_once(connect):
    connect().record(ENV, conv(1), [timed(9, 1.0)])
    cache, tune = connect(), Tuner()
    answers = cache.get_or_tune_many(ENV, [conv(2), conv(1), conv(2), conv(3)], tune)
    assert list(map(algo_id, answers)) == [1, 9, 1, 1]
    assert tune.calls == [conv(2), conv(3)]
    assert cache.stats == Stats(hits=1, misses=2, tuned=2)
    assert connect().get_or_tune(ENV, conv(3), tune) == answers[3]
    assert len(tune.calls) == 2


def test_the_answer_is_the_servers_not_the_workers_own(connect):
    connect(source="other").record(ENV, conv(), [timed(9, 0.5)], max_workspace=0)
    tune = Tuner()
    assert algo_id(connect().get_or_tune(ENV, conv(), tune)) == 9
    assert tune.calls == [conv()]


def test_a_much_wider_limit_tunes_again_even_after_a_look_up(connect):
    starved, roomy = connect(source="starved"), connect(source="roomy")
    assert algo_id(starved.get_or_tune(ENV, conv(), Tuner(timed(2, 2.0)), max_workspace=0)) == 2
    assert algo_id(roomy.lookup(ENV, conv())) == 2
    assert algo_id(roomy.get_or_tune(ENV, conv(), Tuner())) == 1
    assert algo_id(roomy.lookup(ENV, conv())) == 1


def test_an_exception_frees_the_lease_and_keeps_earlier_results(connect, sqlite_url):
    def tune(problem):
        if problem == conv(3):
            raise KeyboardInterrupt
        return [timed(1, 1.0)]

    problems = [conv(n) for n in range(1, 6)]
    # With leases this long, one that was left behind would time the test out.
    with Server(sqlite_url, "--lease-seconds", "9999", "--max-lease-seconds", "9999") as server:
        with pytest.raises(KeyboardInterrupt):
            connect(server.address).get_or_tune_many(ENV, problems, tune)
        with pytest.raises(ValueError, match="Measurement"):
            connect(server.address).get_or_tune_many(ENV, problems, lambda _: ["fast"])
        second = Tuner()
        assert all(connect(server.address).get_or_tune_many(ENV, problems, second))
    assert second.calls == problems[2:]


def test_a_lease_is_renewed_while_tune_runs(connect, sqlite_url):
    def slow(_):
        with closing(open_database(sqlite_url)) as database, database.read() as connection:
            query = "SELECT expires_at - granted_at FROM leases"
            eventually(lambda: connection.exec_driver_sql(query).scalar_one() > 3)
        return [timed(7, 1.0)]

    with Server(sqlite_url, "--lease-seconds", "2") as server:
        assert algo_id(connect(server.address).get_or_tune(ENV, conv(), slow)) == 7


def test_a_fruitless_tuning_is_reported_and_not_remembered(connect, caplog):
    cache = connect()
    assert cache.get_or_tune(ENV, conv(), lambda _: None) is None
    assert "convcache forget" in caplog.text
    connect(source="operator").record(ENV, conv(), [timed(7, 1.0)])
    assert algo_id(cache.get_or_tune(ENV, conv(), print)) == 7


def test_workers_ride_out_a_restart_and_still_agree(connect, sqlite_url):
    problems, calls = [conv(n) for n in range(1, 41)], []
    under_way = threading.Barrier(5, timeout=60)

    def work(number):
        def tune(problem):
            calls.append(problem)
            if cache.stats.tuned == 1:
                under_way.wait()
            time.sleep(0.05)
            return [timed(number, 1.0)]

        cache = connect(server.address, strict=False, source=str(number))
        return cache.get_or_tune_many(ENV, problems, tune)

    with Server(sqlite_url) as server, ThreadPoolExecutor(4) as pool:
        results = pool.map(work, range(4))
        under_way.wait()
        server.kill()
        server.start()
        first, *others = results
    assert (others, len(calls)) == ([first] * 3, 40)


def test_an_outage_does_not_undo_what_others_had_tuned(connect, sqlite_url):
    problems, tuned = [conv(n) for n in range(1, 201)], []

    def tune(problem):
        tuned.append(problem)
        if len(tuned) == 1:
            connect(server.address).record_many(ENV, [(p, [timed(9, 1.0)]) for p in problems[10:]])
        elif len(tuned) == 2:
            server.kill()
        return [timed(1, 1.0)]

    with Server(sqlite_url) as server:
        cache = connect(server.address, strict=False, timeout=5)
        answers = cache.get_or_tune_many(ENV, problems, tune)
    assert list(map(algo_id, answers)) == [1] * 10 + [9] * 190


def test_a_worker_that_cannot_write_yet_still_takes_what_others_tune(connect, monkeypatch):
    problems, cache = [conv(n) for n in range(1, 6)], connect(strict=False)
    monkeypatch.setattr(
        FailOpen, "can_write", property(lambda self: self is not Session.of(cache).fail_open)
    )

    def tune(_):
        connect().record_many(ENV, [(p, [timed(9, 1.0)]) for p in problems[1:]])
        return [timed(1, 1.0)]

    assert list(map(algo_id, cache.get_or_tune_many(ENV, problems, tune))) == [1, 9, 9, 9, 9]


def test_threads_of_one_client_share_the_work(cache):
    problems, tune = [conv(n) for n in range(1, 41)], Tuner()
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: cache.get_or_tune_many(ENV, problems, tune), range(8)))
    assert results == [results[0]] * 8
    assert len(tune.calls) == 40


def test_more_problems_than_fit_one_call(connect):
    problems = [Problem.opaque(str(n)) for n in range(10_600)]
    connect().record_many(ENV, [(p, [timed(9, 1.0)]) for n, p in enumerate(problems) if n % 5000])
    tune = Tuner()
    assert all(connect().get_or_tune_many(ENV, problems, tune))
    assert tune.calls == problems[::5000]


def test_retune_adds_a_fresh_sample(connect, cli):
    first, second = connect(source="first"), connect(source="second")
    first.get_or_tune(ENV, conv(), Tuner(timed(1, 2.0)))
    assert second.get_or_tune(ENV, conv(), Tuner()).seconds == 2.0
    assert second.get_or_tune(ENV, conv(), Tuner(timed(1, 1.0)), retune=True).seconds == 1.0
    [shown] = json.loads(cli("show", conv().fingerprint.hex(), "--json").stdout)
    assert [s["source"] for s in shown["entry"]["candidates"][0]["samples"]] == ["first", "second"]


def test_the_time_saved_is_what_tune_really_took(connect, cli):
    took = []

    def tune(_):
        start = time.perf_counter()
        time.sleep(0.2)
        yield timed(1, 1e-6)
        took.append(time.perf_counter() - start)

    for _ in range(4):
        connect().get_or_tune(ENV, conv(), tune)
    stats = json.loads(cli("stats", "--json").stdout)
    [shown] = json.loads(cli("show", conv().fingerprint.hex(), "--json").stdout)
    assert (stats["entries"], stats["hits"], stats["searches"]) == (1, 3, 1)
    assert shown["entry"]["tuning_seconds"] >= took[0]
    assert stats["seconds_saved"] == pytest.approx(3 * shown["entry"]["tuning_seconds"])


def test_time_is_saved_in_each_of_two_environments_that_differ_only_in_tags(connect):
    environments = [Environment("cpu", "test", tags={"threads": n}) for n in "18"]
    for cache in (connect(), connect()):
        for env in environments:
            cache.get_or_tune(env, conv(), Tuner())
    took = [next(cache.entries(env)).tuning_seconds for env in environments]
    assert min(took) > 0
    assert [row.seconds_saved for row in cache.namespace_stats().environments] == took


def test_a_progress_bar_is_optional(cache, capsys):
    cache.get_or_tune_many(ENV, [conv(1)], Tuner())
    assert capsys.readouterr() == ("", "")
    cache.get_or_tune_many(ENV, [conv(2), conv(3)], Tuner(), progress=True)
    assert "2/2" in capsys.readouterr().err


class TestInAFrozenNamespace:
    @pytest.fixture
    def frozen(self, cache, namespace):
        cache.record(ENV, conv(1), [timed(9, 5.0)], max_workspace=0)
        cache.block(ENV, AlgorithmProto(algo_id=1))
        cache.freeze(namespace + "-frozen")
        return namespace + "-frozen"

    @pytest.mark.parametrize("strict", [False, True])
    def test_answers_stand_and_the_rest_is_tuned_locally_once(
        self, connect, frozen, caplog, strict
    ):
        cache, tune = connect(namespace=frozen, strict=strict), Tuner()
        for limit in (2**30, 2**30 + 512, 2**30):
            answers = cache.get_or_tune_many(ENV, [conv(1), conv(2)], tune, max_workspace=limit)
            assert list(map(algo_id, answers)) == [9, 2]  # The block holds here too.
        assert tune.calls == [conv(2)]
        assert ["is frozen" in message for message in caplog.messages] == [True]
        assert connect(namespace=frozen).lookup(ENV, conv(2)) is None

    def test_retuning_applies_the_blocks(self, connect, frozen):
        cache = connect(namespace=frozen, strict=False)
        assert algo_id(cache.get_or_tune(ENV, conv(2), Tuner(), retune=True)) == 2

    def test_a_restricted_environment_obeys_the_ordinary_ones_blocks(self, connect, frozen):
        restricted = replace(ENV, tags={**ENV.tags, "restricted": "SWITCH=0"})
        assert algo_id(connect(namespace=frozen).get_or_tune(restricted, conv(2), Tuner())) == 2

    def test_a_refused_write_is_not_queued_and_costs_no_look_ups(self, connect, frozen):
        cache = connect(namespace=frozen, strict=False)
        assert cache.record(ENV, conv(2), [timed(1, 1.0)]) is False
        assert algo_id(cache.lookup(ENV, conv(1))) == 9
        assert cache.stats == Stats(hits=1, errors=1, lost=1)
