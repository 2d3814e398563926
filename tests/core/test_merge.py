import pytest
from hypothesis import given

from convcache._core.entry import merge, normalize_entry
from convcache._core.withholding import withhold
from support import strategies
from support.entries import copy, entry_of, order, replay, write
from support.samples import timed


def merged(ours, theirs):
    ours, theirs = copy(ours), copy(theirs)
    normalize_entry(theirs)
    merge(ours, theirs)
    withhold(ours, [])
    return ours


@given(strategies.histories)
def test_an_entry_arrives_whole(history):
    entry = replay(history)
    assert merged(entry_of(), entry) == entry


@given(strategies.histories, strategies.histories)
def test_merging_twice_changes_nothing_and_loses_no_candidate(ours, theirs):
    ours, theirs = replay(ours), replay(theirs)
    once = merged(ours, theirs)
    assert merged(once, theirs) == once
    assert set(order(once)) == {*order(ours), *order(theirs)}


@given(strategies.histories, strategies.histories)
def test_an_old_backup_changes_nothing(early, late):
    backup = replay(early)
    today = copy(backup)
    for step in late:
        write(today, *step)
    assert merged(today, backup) == today


def test_the_later_sample_of_a_source_wins():
    old, new = entry_of([timed(1, 1.0)]), entry_of([timed(1, 2.0)])
    assert merged(old, new) == merged(new, old) == new


def test_the_16_newest_sources_stay():
    ours, theirs = entry_of(), entry_of()
    for host in range(20):
        write(ours if host % 2 else theirs, [timed(1, 1.0)], source=str(host))
    samples = merged(ours, theirs).candidates[0].samples
    assert [int(sample.source) for sample in samples] == list(range(4, 20))


@pytest.mark.parametrize(
    ("spoil", "field"),
    [
        (lambda e: e.candidates.append(e.candidates[0]), "candidates holds"),
        (lambda e: e.candidates[0].samples.add(source="host"), r"candidates\[0\].samples holds"),
        (lambda e: e.candidates[0].samples.add(source="b", seconds=-1), r".*\[1\].seconds"),
        (lambda e: e.candidates[0].samples.add(source="b", outcome=9), r".*\[1\].outcome"),
        (lambda e: e.candidates[0].samples.add(source="b\0"), r".*\[1\].source"),
        (
            lambda e: setattr(e.candidates[0].samples[0].recorded_at, "seconds", 2**60),
            ".*recorded_at",
        ),
        (lambda e: setattr(e.tuned_under, "widest", -1), "tuned_under.widest"),
        (lambda e: e.problem.ClearField("output"), "problem.output"),
    ],
)
def test_a_bad_entry_names_the_field(spoil, field):
    entry = entry_of([timed(1, 1.0)])
    spoil(entry)
    with pytest.raises(ValueError, match=f"^{field}"):
        normalize_entry(entry)
