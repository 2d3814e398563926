"""Pins and blocks, by the rules of docs/concepts.md."""

import pytest
from google.protobuf.timestamp_pb2 import Timestamp
from hypothesis import assume, given
from hypothesis import strategies as st

from convcache import Measurement
from convcache._arguments import selector
from convcache._core.answer import fits, look_up
from convcache._core.entry import merge
from convcache._core.pins import pin, unpin
from convcache._core.withholding import withhold
from convcache.v1.dnn_pb2 import AlgorithmProto
from support import strategies
from support.entries import copy, entry_of, order, replay, served, write
from support.samples import timed


def numbered(algo_id, **fields):
    return selector(AlgorithmProto(algo_id=algo_id, **fields))


def pinned(entry, chosen):
    entry = copy(entry)
    pin(entry, chosen, Timestamp())
    return entry


@given(strategies.histories, st.data(), strategies.limits)
def test_a_pin_is_first_but_overrides_neither_withholding_nor_a_limit(history, data, limit):
    before = replay(history)
    assume(before.candidates)
    candidate = data.draw(st.sampled_from(before.candidates[:]))
    after = pinned(before, numbered(candidate.algorithm.algo_id))

    wins = not candidate.withheld and fits(candidate, limit)
    assert served(after, limit) == (candidate.algorithm.algo_id if wins else served(before, limit))
    assert look_up(after, limit).answer.pinned == wins
    unpin(after)
    assert after == before


def test_a_pin_outlasts_faster_results_and_replaces_an_earlier_pin():
    entry = pinned(entry_of([timed(1, 1.0), timed(2, 2.0), timed(3, 3.0)]), numbered(2))
    assert served(write(entry, [timed(4, 0.1)])) == 2
    assert [c.pinned for c in pinned(entry, numbered(3)).candidates] == [False, False, False, True]


def test_pinning_what_the_entry_lacks_needs_its_workspace():
    for lacking in (numbered(9), selector("fft")):
        with pytest.raises(ValueError, match="workspace_size"):
            pinned(entry_of(), lacking)
    result = look_up(pinned(entry_of(), numbered(9, workspace_size={"value": 64})))
    assert (result.answer.config.scratch_size, result.wants_tuning) == (64, False)


def test_a_number_pins_a_named_candidate_unless_it_is_ambiguous():
    named = [
        Measurement(AlgorithmProto(algo_id=n), name=name)
        for name, n in zip("abc", (1, 2, 2), strict=True)
    ]
    assert look_up(pinned(entry_of(named[::-1]), numbered(1))).answer.name == "a"
    with pytest.raises(ValueError, match="several candidates"):
        pinned(entry_of(named), numbered(2))


def test_a_merge_brings_a_pin_only_to_an_entry_that_has_none():
    ours, theirs = entry_of([timed(1, 1.0)]), pinned(entry_of([timed(2, 2.0)]), numbered(2))
    for entry, expected in ((copy(ours), 2), (pinned(ours, numbered(1)), 1)):
        merge(entry, theirs)
        assert [c.algorithm.algo_id for c in entry.candidates if c.pinned] == [expected]


@given(strategies.histories, st.sets(st.integers(0, 5)), strategies.limits)
def test_a_block_withholds_its_algorithm_and_nothing_else(history, blocked, limit):
    before = replay(history)
    after = copy(before)
    withhold(after, [numbered(algo_id) for algo_id in blocked])

    allowed = [c for c in before.candidates if not c.withheld and fits(c, limit)]
    expected = [c.algorithm.algo_id for c in allowed if c.algorithm.algo_id not in blocked]
    assert served(after, limit) == (expected[0] if expected else None)
    assert order(after) == order(before)
    withhold(after, [])
    assert after == before


@pytest.mark.parametrize(
    ("block", "withheld"),
    [
        (numbered(28), [True, True, True, False]),
        (numbered(28, tuning_knobs={2: 4}), [True, False, False, False]),
        (numbered(28, tuning_knobs={3: 0}), [True, False, False, False]),
        (numbered(28, tuning_knobs={2: 4, 5: 1}), [False, False, False, False]),
        (numbered(0), [False, False, False, False]),
        (selector("fft"), [False, False, False, True]),
    ],
)
def test_a_block_matches_by_name_or_by_number_and_the_knobs_that_it_gives(block, withheld):
    results = [
        Measurement(AlgorithmProto(algo_id=28, tuning_knobs={2: 4, 3: 0})),
        Measurement(AlgorithmProto(algo_id=28, tuning_knobs={2: 5}, math_type="TENSOR_OP_MATH")),
        Measurement(AlgorithmProto(algo_id=28), name="named"),
        Measurement(name="fft"),
    ]
    assert [bool(c.withheld) for c in entry_of(results, blocks=[block]).candidates] == withheld
