"""The rules of docs/concepts.md, in its order."""

import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from convcache import Measurement
from convcache._core.answer import look_up, workspace_of
from convcache._core.entry import clear_reports, record
from convcache._core.withholding import withhold
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache.v1.dnn_pb2 import AlgorithmProto
from support import strategies
from support.entries import copy, entry_of, order, replay, served, write
from support.samples import failed, timed


def eligible(entry, limit):
    return [
        candidate
        for candidate in entry.candidates
        if not candidate.withheld
        and (limit is None or (candidate.HasField("workspace") and candidate.workspace <= limit))
    ]


class TestSamples:
    @given(st.lists(st.tuples(st.integers(0, 24), strategies.sizes), min_size=1, max_size=60))
    def test_the_latest_of_the_16_newest_sources_count(self, reports):
        entry, latest = entry_of(), {}
        for number, (source, workspace) in enumerate(reports):
            seconds = 1 + number * 37 % 61  # Never the same twice, and in no order.
            write(entry, [timed(1, seconds, workspace)], source=str(source))
            latest.pop(source, None)
            latest[source] = seconds, workspace
        kept = list(latest)[-16:]
        [candidate] = entry.candidates
        assert [sample.source for sample in candidate.samples] == list(map(str, kept))
        assert candidate.seconds == statistics.median_low(latest[source][0] for source in kept)
        assert candidate.workspace == max(latest[source][1] for source in kept)

    @given(strategies.histories, strategies.writes)
    def test_repeating_a_write_changes_nothing(self, history, last):
        entry = replay([*history, last])
        assert write(copy(entry), *last) == entry

    def test_a_repeat_changes_nothing_even_after_others_wrote(self):
        entry = entry_of([timed(1, 1.0)], source="a")
        write(entry, [timed(1, 2.0)], source="b")
        assert write(copy(entry), [timed(1, 1.0)], source="a") == entry

    @given(strategies.histories, strategies.measurements(st.none(), st.just(False)))
    def test_an_untimed_success_only_adds_what_is_missing(self, history, untimed):
        before = replay(history)
        after = write(copy(before), [untimed], source="a")
        assert after.candidates[: len(before.candidates)] == before.candidates[:]
        assert set(order(after)) == {*order(before), untimed.algorithm.algo_id}

    def test_a_file_that_has_grown_does_not_vote_again(self):
        entry = entry_of([timed(1, 1.0), timed(2, 2.0)], source="sha256:old")
        write(entry, [failed(1)], could_not_run=True)
        assert served(write(entry, [timed(1, 1.0), timed(2, 2.0)], source="sha256:grown")) == 2
        assert served(write(entry, [timed(1, 1.1)], source="sha256:measured-again")) == 1

    def test_in_one_write_the_last_run_counts_unless_it_is_untimed(self):
        entry = entry_of([timed(1, 3.0), timed(1, 2.0), timed(1, None)])
        assert entry.candidates[0].seconds == 2.0

    def test_a_time_of_zero_is_no_time(self):
        assert order(entry_of([timed(1, 0.0), timed(2, 5.0)])) == [2, 1]

    def test_a_clock_that_runs_behind_keeps_samples_in_order(self):
        entry = entry_of([timed(1, 1.0)], source="a", now=100)
        write(entry, [timed(1, 2.0)], source="b", now=50)
        assert [s.recorded_at.seconds for s in entry.candidates[0].samples] == [100, 100]


class TestIdentity:
    def test_the_name_comes_first_and_the_newest_report_describes_it(self):
        entry = entry_of(
            [Measurement(AlgorithmProto(algo_id=1), name="fft", seconds=1, native=b"x")]
        )
        write(entry, [Measurement(AlgorithmProto(algo_id=2), name="fft", seconds=1)])
        [candidate] = entry.candidates
        assert (candidate.algorithm.algo_id, candidate.native) == (2, b"x")

    def test_an_algorithm_counts_without_its_workspace_or_the_order_of_its_knobs(self):
        one = AlgorithmProto(algo_id=1, tuning_knobs={1: 2, 3: 4}, workspace_size={"value": 9})
        same = AlgorithmProto(algo_id=1, tuning_knobs={3: 4, 1: 2})
        others = [
            AlgorithmProto(algo_id=1, tuning_knobs={1: 2}),
            AlgorithmProto(algo_id=1, tuning_knobs={1: 2, 3: 4}, math_type="TENSOR_OP_MATH"),
            AlgorithmProto(algo_id=1, tuning_knobs={1: 2, 3: 4}, is_cudnn_frontend=True),
        ]
        assert len(entry_of([Measurement(a) for a in (one, same, *others)]).candidates) == 4

    def test_native_bytes_come_last(self):
        entry = entry_of([Measurement(native=native) for native in (b"a", b"b", b"a")])
        assert [candidate.native for candidate in entry.candidates] == [b"a", b"b"]


class TestOrder:
    @given(strategies.histories, strategies.writes)
    def test_each_place_goes_to_the_best_ranked_within_3_percent(self, history, last):
        before = replay(history)
        after = write(copy(before), *last)
        arrival = [measurement.algorithm.algo_id for measurement in last[0]]

        def seniority(candidate):
            algo_id = candidate.algorithm.algo_id
            if algo_id in order(before):
                return 0, order(before).index(algo_id)
            return 1, candidate.seconds, arrival.index(algo_id)

        ranked = [candidate for candidate in after.candidates if candidate.seconds]
        for place, candidate in enumerate(ranked):
            fastest = min(other.seconds for other in ranked[place:])
            close = [other for other in ranked[place:] if other.seconds <= fastest * 1.03]
            assert candidate == min(close, key=seniority)

    @given(st.lists(st.lists(st.floats(1.0, 1.029), min_size=3, max_size=3), min_size=2))
    def test_noise_never_flips_an_answer(self, rounds):
        entry, answers = entry_of(), set()
        for host, times in enumerate(rounds):
            write(entry, [timed(*pair) for pair in enumerate(times)], source=str(host))
            answers.add(served(entry))
        assert answers == {rounds[0].index(min(rounds[0]))}

    def test_a_clearly_faster_candidate_takes_over(self):
        entry = entry_of([timed(1, 1.031)])
        assert served(write(entry, [timed(2, 1.0)])) == 2

    @given(strategies.histories, strategies.limits)
    def test_an_answer_is_within_3_percent_of_the_best_that_fits(self, history, limit):
        entry = replay(history)
        times = [candidate.seconds for candidate in eligible(entry, limit) if candidate.seconds]
        if times:
            assert 0 < look_up(entry, limit).answer.seconds <= min(times) * 1.03

    @given(st.permutations(range(6)), st.sets(st.integers(0, 5)))
    def test_untimed_candidates_follow_in_order_of_arrival(self, arrival, with_time):
        entry = entry_of()
        for algo_id in arrival:
            write(entry, [timed(algo_id, 9.0 if algo_id in with_time else None)])
        assert order(entry) == sorted(arrival, key=lambda algo_id: algo_id not in with_time)


class TestFailures:
    @given(st.lists(st.booleans(), min_size=1, max_size=16))
    def test_withheld_while_failures_are_at_least_as_many_as_good_reports(self, reports):
        entry = entry_of([timed(2, 5.0)])
        for host, failure in enumerate(reports):
            search = [failed(1) if failure else timed(1, 1.0), timed(2, 5.0)]
            write(entry, search, source=str(host))
        assert served(entry) == (2 if reports.count(True) >= reports.count(False) else 1)

    def test_a_failure_finds_a_named_candidate_by_the_config_that_was_served(self):
        entry = entry_of([Measurement(AlgorithmProto(algo_id=1), name="a", seconds=1), timed(2, 2)])
        ran = look_up(entry).answer.config.algorithm
        write(entry, [Measurement(ran, failed=True)], source="job")
        assert (served(entry), [c.name for c in entry.candidates]) == (2, ["a", ""])

    def test_a_source_can_take_its_failure_back(self):
        entry = entry_of([failed(1)], could_not_run=True)
        assert served(write(entry, [timed(1, 1.0)])) == 1

    def test_a_wrong_result_withholds_until_it_is_cleared_whoever_times_it(self):
        search = [timed(1, 1.0), timed(2, 2.0)]
        entry = replay([(search, "a", None), (search, "b", None)])
        before = copy(entry)
        assert served(write(entry, [failed(1)], "c")) == 2
        clear_reports(cleared := copy(entry))
        withhold(cleared, [])
        assert cleared == before
        assert [served(write(entry, search, source)) for source in "cdef"] == [2] * 4

    def test_the_time_of_a_failed_run_does_not_count(self):
        entry = entry_of([Measurement(AlgorithmProto(algo_id=1), seconds=0.001, failed=True)])
        write(entry, [timed(1, 2.0)], source="b")
        write(entry, [timed(1, 3.0)], source="c")
        assert entry.candidates[0].seconds == 2.0

    def test_running_out_of_memory_is_no_failure(self):
        entry = entry_of([timed(1, 1.0)])
        before = copy(entry)
        starved = pb.Measurement(algorithm={"algo_id": 1}, outcome=pb.OUTCOME_OUT_OF_MEMORY)
        now = entry.candidates[0].samples[0].recorded_at
        record(entry, [starved], source="host", max_workspace=None, now=now)
        assert entry == before


class TestServing:
    @given(strategies.histories, strategies.limits)
    def test_the_first_candidate_that_is_not_withheld_and_fits_is_served(self, history, limit):
        entry = replay(history)
        fitting = eligible(entry, limit)
        assert served(entry, limit) == (fitting[0].algorithm.algo_id if fitting else None)

    def test_limits_of_none_and_zero_and_an_unknown_workspace(self):
        entry = entry_of([timed(1, 1.0, None), timed(2, 2.0, 100), timed(3, 3.0, 0)])
        assert [served(entry, limit) for limit in (None, 2**62, 100, 99, 0)] == [1, 2, 2, 3, 3]

    @pytest.mark.parametrize(
        ("results", "miss"),
        [
            (None, rpc.MISS_NOT_TUNED),
            ([], rpc.MISS_NOTHING_FITS),
            ([timed(1, 1.0, 11), failed(2)], rpc.MISS_NOTHING_FITS),
            ([failed(1), failed(2)], rpc.MISS_ALL_WITHHELD),
        ],
    )
    def test_a_miss_says_why(self, results, miss):
        assert look_up(entry_of(results), 10).miss == miss

    @given(strategies.histories, strategies.limits)
    def test_the_config_has_the_sizes_and_what_a_limit_of_zero_serves(self, history, limit):
        entry = replay(history)
        if not (fitting := eligible(entry, limit)):
            return
        config, size = look_up(entry, limit).answer.config, workspace_of(fitting[0])
        assert config.HasField("scratch_size") == (size is not None)
        assert config.algorithm.HasField("workspace_size") == (size is not None)
        assert config.scratch_size == config.algorithm.workspace_size.value == (size or 0)
        assert config.HasField("algorithm_no_scratch") == (served(entry, 0) is not None)
        assert config.algorithm_no_scratch == look_up(entry, 0).answer.config.algorithm

    def test_an_algorithm_known_only_by_name_has_the_id_minus_one(self):
        assert served(entry_of([Measurement(name="fft")])) == -1


class TestRetuning:
    @given(st.lists(strategies.limits, min_size=1), strategies.limits, st.booleans())
    def test_only_a_much_wider_or_a_fruitless_much_narrower_limit_wants_it(
        self, past, limit, found
    ):
        entry = entry_of()
        for past_limit in past:
            write(entry, [timed(1, 1.0, 100)] if found else [], limit=past_limit)
        *past, now = (float("inf") if x is None else x for x in (*past, limit))
        nothing_fits = not found or now < 100
        expected = now > 2 * max(past) or (nothing_fits and now < min(past) / 2)
        assert look_up(entry, limit).wants_tuning == expected

    def test_the_margins_are_exact(self):
        entry = entry_of([timed(1, 1.0, 100)], limit=100)
        wanted = [look_up(entry, limit).wants_tuning for limit in (49, 50, 200, 201, None)]
        assert wanted == [True, False, False, True, True]

    def test_a_failure_report_alone_is_not_a_tuning(self):
        entry = entry_of([timed(1, 1.0)], limit=0)
        write(entry, [failed(2)])
        assert look_up(entry).wants_tuning
