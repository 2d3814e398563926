import pickle

import pytest

from convcache import Environment
from convcache._core.answer import answer_in
from convcache._memory import Memory
from convcache.v1.service_pb2 import LookupResult
from support.samples import ENV


def keep(memory, key, name, limit=None, wants_tuning=False, meanwhile=lambda: None):
    answer = answer_in(LookupResult(answer={"name": name}, wants_tuning=wants_tuning))
    with memory.fetching((ENV, limit)) as remember:
        meanwhile()
        return remember({key: answer})[key].name


def recall(memory, key, limit=None):
    answer = memory.recall((ENV, limit), [key]).get(key)
    return answer and answer.name


def test_what_is_in_use_stays_and_the_rest_goes():
    memory = Memory(capacity=3)
    keep(memory, b"used", "A")
    keep(memory, b"unused", "B")
    for number in range(20):
        keep(memory, bytes([number]), "C")
        assert recall(memory, b"used") == "A"
    assert recall(memory, b"unused") is None


def test_limits_count_towards_the_capacity():
    memory = Memory(capacity=10)
    for limit in range(45):
        keep(memory, b"a", "A", limit)
    assert all(recall(memory, b"a", limit) is None for limit in range(25))
    assert all(recall(memory, b"a", limit) for limit in range(35, 45))


def test_what_was_dropped_takes_no_room():
    memory = Memory(capacity=3)
    keep(memory, b"a", "A")
    for limit in (None, 1, 2) * 10:
        keep(memory, b"b", "B", limit)
        memory.drop(ENV, [b"b"])
        assert recall(memory, b"b", limit) is None
    assert recall(memory, b"a") == "A"


@pytest.mark.parametrize("write", [lambda m: m.drop(ENV, [b"a"]), Memory.clear])
def test_a_write_reaches_an_answer_that_is_about_to_go(write):
    memory = Memory(capacity=1)
    keep(memory, b"a", "A", limit=5)
    write(memory)
    assert recall(memory, b"a", limit=5) is None


@pytest.mark.parametrize(
    ("write", "remembered"),
    [
        (lambda memory: memory.drop(ENV, [b"a"]), None),
        (lambda memory: memory.clear(), None),
        (lambda memory: memory.clear(ENV), None),
        (lambda memory: memory.drop(ENV, [b"b"]), "A"),
        (lambda memory: memory.clear(Environment("other", "other")), "A"),
    ],
)
def test_an_answer_that_a_write_overtook_is_given_but_not_kept(write, remembered):
    memory = Memory()
    assert keep(memory, b"a", "A", meanwhile=lambda: write(memory)) == "A"
    assert recall(memory, b"a") == remembered


@pytest.mark.parametrize("capacity", [1, 100])
def test_two_threads_that_ask_at_once_get_one_answer(capacity):
    memory = Memory(capacity)
    assert keep(memory, b"a", "second", meanwhile=lambda: keep(memory, b"a", "first")) == "first"


def test_a_settled_answer_replaces_one_that_wanted_tuning():
    memory = Memory()
    keep(memory, b"a", "narrow", wants_tuning=True)
    assert keep(memory, b"a", "tuned") == "tuned"


def test_an_answer_is_a_value():
    def answer(*knobs):
        config = {"algorithm": {"tuning_knobs": dict(knobs)}, "scratch_size": 0}
        return answer_in(LookupResult(answer={"name": "a", "config": config}))

    knobs = [(knob, 1) for knob in range(40)]
    one = answer(*knobs)
    assert {one} == {answer(*reversed(knobs)), pickle.loads(pickle.dumps(one))} != {answer()}
    assert repr(one) == "Answer(name='a', seconds=None, workspace=0, native=b'', pinned=False)"
    with pytest.raises(AttributeError):
        one.name = "b"
