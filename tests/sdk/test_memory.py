import pytest

from convcache import Environment
from convcache._memory import Known, Memory
from support.samples import ENV


def keep(memory, key, answer, limit=None, settled=True, meanwhile=lambda: None):
    with memory.fetching(ENV, [key], limit) as remember:
        meanwhile()
        return remember(key, Known(answer, settled))


def recall(memory, key, limit=None):
    known = memory.recall(ENV, [key], limit).get(key)
    return known and known.answer


def test_the_problem_least_lately_used_goes_first():
    memory = Memory(capacity=2)
    keep(memory, b"a", "A")
    keep(memory, b"b", "B")
    recall(memory, b"a")
    keep(memory, b"c", "C")
    assert [recall(memory, key) for key in (b"a", b"b", b"c")] == ["A", None, "C"]


def test_limits_count_towards_the_capacity():
    memory = Memory(capacity=10)
    for limit in range(25):
        keep(memory, b"a", "A", limit)
    assert 0 < sum(bool(recall(memory, b"a", limit)) for limit in range(25)) <= 10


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


def test_two_threads_that_ask_at_once_get_one_answer():
    memory = Memory()
    assert keep(memory, b"a", "second", meanwhile=lambda: keep(memory, b"a", "first")) == "first"


def test_a_settled_answer_replaces_one_that_wanted_tuning():
    memory = Memory()
    keep(memory, b"a", "narrow", settled=False)
    assert keep(memory, b"a", "tuned") == "tuned"
