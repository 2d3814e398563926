"""When an answer wants a second opinion, and what the sources' samples say of them."""

import pytest

from convcache import Measurement, Source
from convcache._core.answer import look_up
from convcache._core.pins import pin, unpin
from convcache._core.sources import (
    is_missing,
    remove_sources,
    summarize_sources,
    wants_second_opinion,
)
from convcache.v1.cache_pb2 import Selector
from support.entries import entry_of, order, replay, served, write
from support.samples import failed, timed


def timed_by(**times):
    """Returns an entry from each source's times of the algorithms 1, 2, ..., in milliseconds."""
    return replay(
        ([timed(n, ms / 1000) for n, ms in enumerate(each, 1) if ms], source, None)
        for source, each in times.items()
    )


@pytest.mark.parametrize(
    ("times", "is_wanted", "answer"),
    [
        ({"a": (1, 2)}, True, 1),
        ({"a": (1, 2), "b": (1.2, 2.5)}, False, 1),
        ({"a": (1, 1.02), "b": (1.02, 1)}, False, 1),
        ({"a": (1, 2), "b": (2, 4)}, True, 1),
        ({"a": (1, 1.2), "b": (1.3, 1.1)}, True, 1),
        ({"a": (9, 0.01), "b": (1, 2)}, True, 2),
        ({"a": (9, 0.01), "b": (1, 2), "c": (1, 2)}, False, 1),
        ({"a": (9, 0.01), "b": (9, 0.05), "c": (1, 2), "d": (1, 2)}, True, 2),
        ({"a": (1, 2), "b": (5, 2), "c": (5, 2)}, True, 2),
        ({"a": (1, 2), "b": (5, 2), "c": (5, 2), "d": (1, 2)}, False, 1),
        ({"a": (9, 1.9e-6), "b": (3, 1.9e-6)}, True, 2),
        ({"a": (9, 1.9e-6), "b": (5, 2), "c": (1, 2)}, True, 1),
        ({"a": (1,), "b": (2,), "c": (4,), "d": (8,)}, True, 1),
        ({"a": (1,), "b": (2,), "c": (4,), "d": (8,), "e": (16,)}, False, 1),
    ],
)
def test_sources_are_asked_until_two_agree_and_five_at_most(times, is_wanted, answer):
    entry = timed_by(**times)
    assert (wants_second_opinion(entry), served(entry)) == (is_wanted, answer)
    assert wants_second_opinion(entry, "another") == is_wanted
    assert not wants_second_opinion(entry, "a")


def test_an_impossible_time_that_nobody_else_has_counts_until_two_others_have_timed():
    entry = timed_by(broken=(0, 0, 1.9e-6), a=(1, 2))
    assert served(entry) == 3
    write(entry, [timed(1, 0.001), timed(2, 0.002)], "b")
    assert (order(entry), wants_second_opinion(entry)) == ([1, 2, 3], False)


@pytest.mark.parametrize(("failing", "answer"), [([1], 2), ([1, 2], None)])
@pytest.mark.parametrize("is_confirmed", [False, True])
def test_a_third_source_decides_between_a_time_and_a_failure(failing, answer, is_confirmed):
    entry, sound = timed_by(a=(1, 2)), [timed(1, 0.001), timed(2, 0.002)]
    report = [failed(n) if n in failing else sound[n - 1] for n in (1, 2)]
    write(entry, report, "b")
    assert (served(entry), wants_second_opinion(entry, "c")) == (answer, True)
    assert not wants_second_opinion(entry, "b")
    write(entry, report if is_confirmed else sound, "c")
    assert (served(entry), wants_second_opinion(entry)) == (answer if is_confirmed else 1, False)


def test_a_source_that_mostly_fails_where_others_do_not_is_a_suspect():
    write(entry := timed_by(a=(1, 2), slow=(3, 6)), [failed(1), failed(2), failed(3)], "z")
    assert summarize_sources([entry], ())[0] == Source("z", 3, failures=2)


def test_the_limit_that_a_removed_source_tuned_under_is_tuned_again():
    entry = replay([([timed(1, 1.0, 0)], "small", 0), ([timed(2, 0.1, 64)], "bad", None)])
    remove_sources(entry, ["bad"])
    assert (served(entry), look_up(entry).wants_tuning) == (1, True)


def test_a_files_hash_names_its_inherited_copies_too():
    assert remove_sources(timed_by(**{"sha256:12ab@a": (1,), "a": (2,)}), ["sha256:12ab"]) == 1


def test_a_hosts_own_database_is_no_second_source():
    entry = timed_by(**{"a": (1, 2), "sha256:12ab@a": (1.1, 2.1)})
    assert wants_second_opinion(entry)
    assert summarize_sources([entry], ()) == [Source("a", 4, 1, fastest=0.0011)]


def test_a_pin_or_an_untimed_answer_wants_none():
    pinned = timed_by(a=(1, 2))
    pin(
        pinned,
        Selector(algorithm=timed(2, 1).algorithm),
        pinned.candidates[0].samples[0].recorded_at,
    )
    assert not any(
        map(wants_second_opinion, (pinned, entry_of([Measurement(name="x")]), entry_of()))
    )


def test_removing_a_source_ranks_again_and_may_leave_the_problem_missing():
    entry = timed_by(**{"good": (1, 2), "bad": (9, 0.01, 0.02), "sha256:12ab@bad": (0, 0.03)})
    assert remove_sources(entry, ["bad"]) == 4
    assert order(entry) == [1, 2]
    assert not is_missing(entry)
    assert (remove_sources(entry, ["good"]), order(entry), is_missing(entry)) == (2, [], True)


def test_a_pin_outlives_its_only_source_until_it_is_removed():
    entry = entry_of([timed(1, 1.0), timed(2, 2.0, 64)], source="bad")
    pin(
        entry, Selector(algorithm=timed(2, 1).algorithm), entry.candidates[0].samples[0].recorded_at
    )
    remove_sources(entry, ["bad"])
    assert (served(entry, 64), served(entry, 63), summarize_sources([entry], ())) == (2, None, [])
    unpin(entry)
    assert is_missing(entry)


def test_impossible_times_come_first_and_then_the_farthest_from_the_others():
    entries = [timed_by(a=(1, 2), b=(1, 2), slow=(4, 8)), timed_by(alone=(1.9e-6,))]
    alone, slow, a, b, blocked = summarize_sources(entries, ["gone"])
    assert (alone.name, alone.sole_answers, alone.deviation) == ("alone", 1, None)
    assert slow == Source("slow", 2, 0, 2, pytest.approx(4), 0.004)
    assert (a.deviation, b.deviation, blocked) == (1, 1, Source("gone", blocked=True))


def deviations(entries):
    return [(each.name, each.deviation) for each in summarize_sources(entries, ())]


@pytest.mark.parametrize("problems", [3, 20])
@pytest.mark.parametrize(("broken", "factor"), [(0.001, 500), (51, 100)])
def test_one_broken_host_does_not_make_two_sound_ones_look_wrong(problems, broken, factor):
    entries = [timed_by(good1=(0.5,), good2=(0.51,), z=(broken,))] * problems
    first, *rest = deviations(entries)
    assert first == ("z", pytest.approx(factor))
    assert dict(rest) == pytest.approx({"good1": 1.02, "good2": 1.02})


def test_two_broken_hosts_that_agree_are_outvoted_by_three():
    found = deviations([timed_by(a=(1,), b=(1,), c=(1,), y=(0.01,), z=(0.01,))])
    assert [name for name, _ in found[:2]] == ["y", "z"]
    assert [deviation for _, deviation in found] == pytest.approx([100, 100, 1, 1, 1])


def test_a_host_that_was_mostly_compared_with_a_broken_one_is_not_blamed():
    with_broken = [timed_by(**{name: (1,), "z": (0.01,)}) for name in "abc" for _ in range(9)]
    found = deviations([*with_broken, timed_by(a=(1,), b=(1,))])
    assert found == [("z", pytest.approx(100)), ("a", 1), ("b", 1), ("c", None)]


def test_an_impossible_time_counts_against_nobody_else():
    entries = [timed_by(a=(1,), y=(1e-6,), z=(1e-6,))]
    assert deviations(entries)[-1] == ("a", None)


def test_hosts_are_not_blamed_for_a_failure_that_most_of_them_see():
    entry = timed_by(z=(1,))
    for source in "ab":
        write(entry, [failed(1)], source, could_not_run=True)
    assert [each.failures for each in summarize_sources([entry], ())] == [0, 0, 0]
