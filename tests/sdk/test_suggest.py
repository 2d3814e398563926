"""Guesses, from real servers on both databases."""

import pickle
from contextlib import closing
from dataclasses import replace

import pytest

from convcache import Environment, Measurement, Problem
from convcache._core.environment import environment_to_proto
from convcache._core.position import position
from convcache.v1 import service_pb2 as rpc
from convcache.v1.dnn_pb2 import AlgorithmConfigProto, AlgorithmProto
from convcache_server.service.suggestions import other_versions
from convcache_server.store import open_database
from support.processes import Server
from support.samples import ENV, conv, timed

NEWER = replace(ENV, version="9.24.0")


@pytest.fixture
def cache(connect, each_server):
    return connect(each_server.address)


def named(name, seconds, workspace=0, algo_id=None, **options):
    algorithm = None if algo_id is None else AlgorithmProto(algo_id=algo_id)
    return Measurement(algorithm, name=name, seconds=seconds, workspace=workspace, **options)


def image(side, taps=3, **options):
    return Problem.convolution((1, 64, side, side), (64, 64, taps, taps), **options)


def guesses(cache, problem, env=ENV, **options):
    found = cache.suggest(env, problem, **options)
    return [each.name or each.config.algorithm.algo_id for each in found]


def test_near_shapes_decide_and_say_so(cache):
    for batch in (1, 2, 4):
        cache.record(ENV, conv(batch), [named("small", 1.0), named("large", 3.0)])
    for batch in (64, 128, 256):
        cache.record(ENV, conv(batch), [named("small", 3.0), named("large", 1.0)])
    assert guesses(cache, conv(3)) == ["small", "large"]

    best, other = cache.suggest(ENV, conv(100))
    assert (best.name, best.environment) == ("large", ENV)
    assert pytest.approx(other.confidence, abs=0.05) == 0
    assert 0.8 < best.confidence < 1
    assert [n.problem for n in best.neighbours] == list(map(conv, (128, 64, 256, 4, 2)))
    assert [(n.seconds, n.slowdown) for n in other.neighbours[:1]] == [(3.0, 3.0)]
    assert best.neighbours[0].distance == pytest.approx(0.45, abs=0.05)
    assert pickle.loads(pickle.dumps(best)) == best


def test_a_close_second_everywhere_beats_a_winner_that_can_be_terrible(cache):
    for batch, risky in ((14, 1.0), (15, 1.0), (17, 1.0), (18, 9.0)):
        cache.record(ENV, conv(batch), [named("risky", risky), named("steady", 1.04)])
    assert guesses(cache, conv(16)) == ["steady", "risky"]


def test_a_guess_has_no_size_and_leaves_no_trace(cache):
    engine = AlgorithmProto(algo_id=28, tuning_knobs={2: 4})
    cache.record(ENV, conv(32), [Measurement(engine, seconds=1, workspace=1000, native=b"plan")])
    before = cache.namespace_stats()
    [guess] = cache.suggest(ENV, conv(33))
    assert guess.config == AlgorithmConfigProto(algorithm=engine)
    assert cache.namespace_stats() == before
    assert cache.lookup(ENV, conv(33)) is None


def test_the_limit_is_compared_with_an_estimate(cache):
    runs = [named("big", 1.0, 1000), named("unknown", 2.0, None), named("none", 3.0, 0)]
    cache.record(ENV, conv(8), runs)
    assert [s.estimated_workspace for s in cache.suggest(ENV, conv(16))] == [2000, None, 0]
    assert guesses(cache, conv(16), max_workspace=2000) == ["big", "none"]
    assert guesses(cache, conv(16), max_workspace=1999) == ["none"]
    assert guesses(cache, conv(16), max_workspace=0) == ["none"]


def test_extreme_numbers_still_give_a_guess(cache):
    cache.record(ENV, conv(1), [timed(1, 1e-300, 2**63 - 1), timed(2, 1e300)])
    assert [s.estimated_workspace for s in cache.suggest(ENV, conv(2))] == [2**63 - 1, 0]
    assert guesses(cache, Problem.convolution([2**62] * 5, [2**62] * 5)) == []


def test_bare_configs_are_neighbours_too(cache):
    config = AlgorithmConfigProto(
        algorithm={"algo_id": 7}, scratch_size=8, algorithm_no_scratch={"algo_id": 1}
    )
    cache.record(ENV, conv(8), config)
    assert guesses(cache, conv(9)) == [7, 1]


@pytest.mark.parametrize(
    "problem",
    [
        image(56, dtype="f16"),
        image(56, layout="NHWC"),
        image(56, kind="backward_data"),
        image(56, variant="bias"),
        image(56, taps=31),
        image(56 * 64),
        Problem.convolution((1, 64, 56, 56), (64, 1, 3, 3), groups=64),
        Problem.convolution((1, 64, 3136), (64, 64, 9)),
        Problem.opaque("key"),
    ],
    ids=str,
)
def test_with_nothing_near_the_list_is_empty(cache, problem):
    cache.record_many(ENV, [(each, [timed(1, 1.0)]) for each in (image(56), Problem.opaque("key"))])
    assert (guesses(cache, image(60)), guesses(cache, problem)) == ([1], [])


def test_a_variant_comes_back_in_the_neighbours(cache):
    cache.record(ENV, conv(8, variant="v" * 2**20), [timed(n, n) for n in range(1, 9)])
    first, *_ = cache.suggest(ENV, conv(9, variant="v" * 2**20))
    assert first.neighbours[0].problem == conv(8, variant="v" * 2**20)


def test_the_nearest_are_found_among_more_than_a_search_weighs(cache):
    crowd = [(conv(batch), [timed(1, 1.0)]) for batch in range(1, 1200)]
    cache.record_many(ENV, [*crowd, (conv(4000), [timed(2, 1.0)])])
    assert [n.problem for n in cache.suggest(ENV, conv(2))[0].neighbours[:2]] == [conv(2), conv(3)]
    assert cache.suggest(ENV, conv(5000))[0].neighbours[0].problem == conv(4000)


class TestWhatWentWrong:
    @pytest.fixture(autouse=True)
    def tuned(self, cache):
        runs = [named("fast", 1.0, algo_id=1), named("slow", 2.0, algo_id=2)]
        cache.record_many(ENV, [(conv(batch), runs) for batch in (8, 9, 64)])

    @pytest.mark.parametrize("algorithm", ["fast", AlgorithmProto(algo_id=1)])
    @pytest.mark.parametrize(("blocked_in", "asked_in"), [(ENV, ENV), (ENV, NEWER), (NEWER, NEWER)])
    def test_a_block(self, cache, algorithm, blocked_in, asked_in):
        cache.block(blocked_in, algorithm)
        assert guesses(cache, conv(10), asked_in) == ["slow"]
        cache.unblock(blocked_in, algorithm)
        assert guesses(cache, conv(10), asked_in) == ["fast", "slow"]

    @pytest.mark.parametrize("batch", [10, 64], ids=["on the problem", "on a far neighbour"])
    @pytest.mark.parametrize("env", [ENV, NEWER])
    def test_a_failure(self, cache, batch, env):
        cache.record(env, conv(batch), [Measurement(name="fast", failed=True)])
        assert guesses(cache, conv(10), env) == ["slow"]

    def test_a_failure_on_the_problem_counts_even_if_others_are_as_near(self, cache):
        twins = sorted((conv(10_000 + n) for n in range(20)), key=lambda each: each.fingerprint)
        assert len({position(twin.to_proto()) for twin in twins}) == 1
        cache.record_many(ENV, [(twin, [named("fast", 1.0)]) for twin in twins])
        cache.record(ENV, twins[-1], [Measurement(name="fast", failed=True)])
        assert guesses(cache, twins[-1]) == []


class TestOtherVersions:
    def test_names_cross_and_numbers_do_not(self, cache):
        engine = Measurement(AlgorithmProto(algo_id=3, tuning_knobs={2: 4}), name="eng3_k2=4")
        spelled = [named(name, 1.0) for name in ("eng7", "ConvFwd_eng8_k2=4", "9")]
        winograd = named("winograd", 2.0, algo_id=53)
        cache.record(ENV, conv(8), [timed(28, 1.0), engine, *spelled, winograd])
        [guess] = cache.suggest(NEWER, conv(8))
        assert (guess.name, guess.environment) == ("winograd", ENV)
        assert guess.config == AlgorithmConfigProto(algorithm={"algo_id": -1})

    def test_its_own_environment_comes_first(self, cache):
        cache.record(ENV, conv(8), [named("old", 1.0), named("both", 2.0)])
        cache.record(NEWER, conv(64), [named("both", 1.0)])
        found = [(each.name, each.environment) for each in cache.suggest(NEWER, conv(8))]
        assert found == [("both", NEWER), ("old", ENV)]

    def test_nothing_else_may_differ(self, cache, connect, each_server):
        for other in ({"device": "A100"}, {"library": "torch"}, {"tags": {"tf32": "on"}}):
            cache.record(replace(ENV, **other), conv(8), [named("a", 1.0)])
        elsewhere = connect(each_server.address, namespace=cache.namespace + "x")
        elsewhere.record(ENV, conv(8), [named("a", 1.0)])
        assert guesses(cache, conv(8), NEWER) == []

    def test_a_version_with_nothing_to_offer_is_passed_over(self, cache):
        cache.record(ENV, conv(8), [timed(28, 1.0), Measurement(name="a", failed=True)])
        cache.record(ENV, conv(8, dtype="f16"), [named("a", 1.0)])
        cache.record(older := replace(ENV, version="8"), conv(8), [named("b", 1.0)])
        assert [each.environment for each in cache.suggest(NEWER, conv(8))] == [older]

    def test_so_is_one_whose_offers_are_blocked_or_too_large(self, cache):
        cache.record(ENV, conv(8), [named("large", 1.0, 1000)])
        cache.record(replace(ENV, version="8"), conv(8), [named("small", 1.0)])
        assert guesses(cache, conv(8), NEWER) == ["large"]
        assert guesses(cache, conv(8), NEWER, max_workspace=10) == ["small"]
        cache.block(NEWER, "large")
        assert guesses(cache, conv(8), NEWER) == ["small"]

    def test_what_went_wrong_in_a_version_that_is_passed_over_still_counts(self, cache):
        runs = [named(name, n, algo_id=n) for n, name in enumerate(("fails", "blocked", "ok"), 1)]
        cache.record(replace(ENV, version="8"), conv(8), runs)
        cache.record(ENV, conv(9), [Measurement(name="fails", failed=True)])
        cache.block(ENV, "blocked")
        cache.block(ENV, AlgorithmProto(algo_id=3))  # Another version's number for something else.
        assert guesses(cache, conv(9), NEWER) == ["ok"]


def test_the_closest_version_comes_first():
    known = [Environment("d", "l", version) for version in ("", "9.9", "9.10", "9.12", "10.0")]
    in_order = other_versions(Environment("d", "l", "9.11"), known)
    assert [each.version for each in in_order] == ["9.10", "9.12", "9.9", "10.0", ""]
    assert other_versions(Environment("d", "l", "9.0"), known)[0].version == "9.9"


def test_each_item_has_its_own_status(stub, connect, namespace):
    connect().record(ENV, conv(8), [timed(1, 1.0)])
    problems = [conv(9).to_proto(), {"kind": "FORWARD"}]
    request = rpc.SuggestRequest(
        namespace=namespace, environment=environment_to_proto(ENV), problems=problems
    )
    good, bad = stub.Suggest(request).results
    assert (len(good.suggestions), good.HasField("error")) == (1, False)
    assert (bad.error.code, bad.error.message[:13]) == (3, "problem.input")


def test_with_no_server_there_is_no_guess_but_bad_input_raises(connect, nobody):
    cache = connect(nobody, strict=False)
    assert (cache.suggest(ENV, conv()), cache.stats.errors) == ([], 1)
    with pytest.raises(ValueError, match="problem must be Problem"):
        cache.suggest(ENV, "key")


def test_a_pin_leads_but_earns_no_confidence(cache):
    cache.record(ENV, conv(8), [named("fast", 1.0), named("pinned", 10.0)])
    cache.pin(ENV, conv(8), "pinned")
    confidence = {each.name: each.confidence for each in cache.suggest(ENV, conv(9))}
    assert (confidence["pinned"], confidence["fast"] > 0.9) == (0, True)
    assert guesses(cache, conv(9)) == ["pinned", "fast"]


def test_suggestions_that_time_out_leave_lookups_alone(postgres, connect, caplog):
    url = postgres.new_database()
    with Server(url) as server, closing(open_database(url)) as database:
        connect(server.address).record(ENV, conv(8), [timed(1, 1.0)])
        assert connect(server.address).lookup(ENV, conv(8))  # Now the server remembers it.
        cache = connect(server.address, strict=False, timeout=2)
        with database.write() as connection:
            connection.exec_driver_sql("LOCK TABLE entries")
            assert cache.suggest(ENV, conv(9)) == []
            assert cache.lookup(ENV, conv(8))
        assert cache.suggest(ENV, conv(9)) == []
    assert caplog.text.count("without suggestions") == 1
