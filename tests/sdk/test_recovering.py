"""Controls, reports and failed tunings leave nothing behind that would give a wrong answer."""

import json
from dataclasses import replace

import pytest

from convcache import Measurement
from convcache._arguments import record_item
from convcache._core.environment import environment_to_proto
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache.v1.dnn_pb2 import AlgorithmProto
from support.samples import ENV, Tuner, algo_id, conv, failed, timed


def sized(number, workspace=0):
    return AlgorithmProto(algo_id=number, workspace_size={"value": workspace})


@pytest.fixture
def where(namespace):
    return {"namespace": namespace, "environment": environment_to_proto(ENV)}


class TestUnpinning:
    def test_the_entry_is_as_it_was_before_the_pins(self, cache):
        cache.record(ENV, conv(), [timed(1, 1.0, workspace=100)])
        before = list(cache.entries(ENV))
        for number in (5, 6, 6):
            assert algo_id(cache.pin(ENV, conv(), sized(number))) == number
            assert len(next(cache.entries(ENV)).candidates) == 2
        assert cache.unpin(ENV, conv())
        assert list(cache.entries(ENV)) == before
        assert cache.lookup(ENV, conv(), max_workspace=0) is None

    def test_an_entry_that_the_pin_made_goes_with_it(self, cache):
        cache.pin(ENV, conv(), sized(5))
        assert cache.unpin(ENV, conv())
        assert cache.environments() == []

    @pytest.mark.parametrize("seconds", [1.0, None])
    def test_what_was_recorded_meanwhile_stays(self, cache, seconds):
        cache.pin(ENV, conv(), sized(5, 999))
        cache.record(ENV, conv(), [timed(5, seconds, workspace=7)])
        cache.unpin(ENV, conv())
        assert cache.lookup(ENV, conv()).workspace == 7

    def test_an_imported_pin_that_loses_adds_nothing(self, cache, connect, cli, namespace):
        connect(namespace=namespace + "x").pin(ENV, conv(), sized(5))
        cli("export", "--output", "theirs", namespace=namespace + "x")
        cache.pin(ENV, conv(), sized(6, 100))
        cli("import", "theirs")
        assert cache.lookup(ENV, conv(), max_workspace=0) is None


@pytest.mark.parametrize("limit", [None, 100])
@pytest.mark.parametrize("whole_tuning", [False, True])
def test_running_out_of_memory_is_not_a_tuning(cache, stub, where, limit, whole_tuning):
    run = pb.Measurement(name="fft", outcome=pb.OUTCOME_OUT_OF_MEMORY)
    item = rpc.RecordItem(problem=conv().to_proto(), measurements=[run])
    if whole_tuning:
        stub.RecordTuning(rpc.RecordTuningRequest(item=item, max_workspace=limit, **where))
    else:
        stub.Record(rpc.RecordRequest(items=[item], max_workspace=limit, **where))
    assert cache.environments() == []
    assert algo_id(cache.get_or_tune(ENV, conv(), Tuner(), max_workspace=limit)) == 1


class TestFailureReports:
    @pytest.mark.parametrize("limit", [None, 100])
    def test_one_worker_tunes_again_when_the_last_candidate_fails(self, connect, limit):
        tune = Tuner(timed(1, 1.0), timed(2, 0.5, workspace=None if limit else 0))
        tune.results = tune.results[: 2 if limit else 1]  # The second fits no limit.
        connect(source="first").get_or_tune(ENV, conv(), tune, max_workspace=limit)
        for _ in range(2):
            connect(source="second").record(ENV, conv(), [failed(1)], max_workspace=limit)
        tune.results = [*tune.results, timed(3, 2.0)]
        for source in ("third", "fourth"):
            answer = connect(source=source).get_or_tune(ENV, conv(), tune, max_workspace=limit)
            assert algo_id(answer) == 3
        assert len(tune.calls) == 2

    def test_a_tuning_that_fails_too_is_the_last(self, connect):
        connect(source="first").get_or_tune(ENV, conv(), Tuner(timed(1, 1.0)))
        tune = Tuner(failed(1))
        for source in "abc":
            connect(source=source).record(ENV, conv(), [failed(1)])
            assert connect(source=source).get_or_tune(ENV, conv(), tune) is None
        assert len(tune.calls) == 1

    def test_a_limit_that_never_had_an_answer_hides_no_loss(self, cache):
        for limit in (100, 0):
            cache.get_or_tune(ENV, conv(), Tuner(timed(1, 1.0, 50)), max_workspace=limit)
        cache.record(ENV, conv(), [failed(1)])
        assert cache.explain(ENV, conv(), max_workspace=100).wants_tuning

    def test_a_pin_hides_no_loss(self, cache):
        cache.record(ENV, conv(), [timed(1, 1.0)])
        cache.pin(ENV, conv(), sized(5))
        cache.record(ENV, conv(), [failed(1)])
        assert not cache.explain(ENV, conv()).wants_tuning
        cache.unpin(ENV, conv())
        assert cache.explain(ENV, conv()).wants_tuning

    def test_old_results_do_not_cancel_the_tuning(self, cache, connect, cli):
        cache.record(ENV, conv(), [timed(1, 1.0)])
        cli("export", "--output", "before")
        connect(source="other").record(ENV, conv(), [failed(1)])
        cli("import", "before")
        cache.record(ENV, conv(), [timed(1, 1.0)])
        assert cache.explain(ENV, conv()).wants_tuning

    def test_an_alternative_spares_the_tuning_unless_it_is_blocked(self, cache):
        cache.record_many(ENV, [(conv(n), [timed(1, 1.0), timed(n, 2.0)]) for n in (2, 3)])
        cache.block(ENV, AlgorithmProto(algo_id=3))
        cache.record_many(ENV, [(conv(n), [failed(1)]) for n in (2, 3)])
        assert [cache.explain(ENV, conv(n)).wants_tuning for n in (2, 3)] == [False, True]


def test_an_environment_is_listed_only_once_it_holds_something(cache, cli):
    def tune(_problem):
        assert cache.environments() == [ENV]  # As it would stay if this worker were killed.
        raise KeyError

    cache.record(ENV, conv(), [timed(1, 1.0)])
    with pytest.raises(KeyError):
        cache.get_or_tune(other := replace(ENV, version="other"), conv(), tune)
    assert len(json.loads(cli("list", "--json").stdout)) == 1
    assert cache.explain(other, conv()).miss == "unknown_environment"


def test_a_lease_alone_neither_fills_a_namespace_nor_takes_its_name(
    each_server, connect, namespace
):
    tuning, other = (connect(each_server.address, namespace=namespace + end) for end in "ab")
    other.record(ENV, conv(), [])

    def tune(_problem):
        with pytest.raises(ValueError, match="empty"):
            tuning.freeze(namespace + "c")
        assert other.freeze(tuning.namespace) == 1
        raise KeyError

    with pytest.raises(KeyError):
        tuning.get_or_tune(ENV, conv(), tune)


def test_no_max_leases_means_one(stub, where):
    lookup = rpc.LookupRequest(problems=[conv(1).to_proto(), conv(2).to_proto()], **where)
    results = stub.AcquireLeases(rpc.AcquireLeasesRequest(lookup=lookup, holder="h")).results
    assert [result.lease for result in results] == [rpc.LEASE_GRANTED, rpc.LEASE_AVAILABLE]


def test_the_algorithm_of_an_answer_with_only_a_name_selects_nothing(cache, cli):
    cache.record(ENV, conv(), [Measurement(name="fft", seconds=1, workspace=0)])
    algorithm = cache.lookup(ENV, conv()).config.algorithm
    with pytest.raises(ValueError, match="by name"):
        cache.block(ENV, algorithm)
    with pytest.raises(ValueError, match="by name"):
        cache.pin(ENV, conv(), algorithm)
    assert "by name" in cli("block", "--algo-id", -1, status=1).stderr
    assert cache.blocks(ENV) == []
    cache.record(ENV, conv(), [Measurement(algorithm, failed=True)])
    assert cache.explain(ENV, conv()).miss == "all_withheld"


@pytest.mark.parametrize(
    "runs",
    [
        [[timed(1, 1.0)], [timed(1, 2.0)]],
        [[timed(1, 9.0), timed(2, 1.0)], [timed(1, 1.01)], [timed(1, None)]],
        [[timed(1, 1.0), timed(2, 2.0)], [failed(1)]],
        [[failed(1)], [timed(1, 1.0, workspace=5)]],
        [[Measurement(AlgorithmProto(algo_id=1), name="n", seconds=1.0)], [failed(1)]],
        [[failed(1)], [Measurement(AlgorithmProto(algo_id=1), name="n", seconds=1.0)]],
    ],
)
def test_repeating_a_record_of_several_items_for_one_problem_changes_nothing(
    cache, stub, where, runs
):
    request = rpc.RecordRequest(items=[record_item(conv(), each) for each in runs], **where)
    stub.Record(request)
    before = list(cache.entries(ENV))
    assert [result.changed for result in stub.Record(request).results] == [False] * len(runs)
    assert list(cache.entries(ENV)) == before


def test_time_saved_counts_each_skipped_tuning_once(connect):
    tuner, warm = connect(), connect()
    tuner.get_or_tune(ENV, conv(), Tuner())
    took = next(tuner.entries(ENV)).tuning_seconds
    for limit in (None, 100, 101):
        for cache in (tuner, warm):
            cache.refresh()
            cache.get_or_tune(ENV, conv(), Tuner(), max_workspace=limit)
        connect().lookup(ENV, conv())
    [counts] = tuner.namespace_stats().environments
    assert (counts.hits, counts.seconds_saved) == (9, took)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            lambda p: p.filter.ClearField("filter_layout"),
            "filter.filter_layout (unset there, kOutputInputYX here)",
        ),
        (
            lambda p: setattr(p.conv, "compute_mode", "kHalf"),
            "conv.compute_mode (kHalf there, kFloat here)",
        ),
    ],
)
def test_a_miss_names_the_field_in_which_the_nearest_entry_differs(cache, cli, change, named):
    change(theirs := conv().to_proto())
    others = conv(kind="backward_data"), conv(dtype="f16"), conv(8), type(conv())(theirs)
    cache.record_many(ENV, [(problem, [timed(1, 1.0)]) for problem in others])
    assert cache.explain(ENV, conv()).reason.endswith(f"differs in {named}")
    for command in ("lookup", "show"):
        shapes = "--input", "32x64x56x56", "--filter", "64x64x3x3", "--padding", 1
        assert named in cli(command, *shapes, status=1).output
