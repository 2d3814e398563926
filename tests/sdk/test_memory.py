import pytest

from convcache._memory import Memory
from support.samples import ENV


def ask(memory, key, fetched=None, limit=None, meanwhile=lambda: None):
    def fetch(missing):
        meanwhile()
        return dict.fromkeys(missing, fetched) if fetched else {}

    return memory.answers(ENV, [key], limit, fetch)[0]


def test_the_problem_least_lately_used_goes_first():
    memory = Memory(capacity=2)
    for key in (b"a", b"b", b"a", b"c"):
        ask(memory, key, "answer")
    assert [ask(memory, key) for key in (b"a", b"b", b"c")] == ["answer", None, "answer"]


def test_limits_count_towards_the_capacity():
    memory = Memory(capacity=10)
    for limit in range(25):
        ask(memory, b"a", "answer", limit)
    assert sum(ask(memory, b"a", limit=limit) is not None for limit in range(25)) <= 10


@pytest.mark.parametrize("outdate", [Memory.clear, lambda memory: memory.drop(ENV, [b"a"])])
def test_an_answer_that_a_write_overtook_is_not_kept(outdate):
    memory = Memory()
    assert ask(memory, b"a", "stale", meanwhile=lambda: outdate(memory)) == "stale"
    assert ask(memory, b"a", "fresh") == "fresh"


def test_a_write_to_another_problem_does_not_matter():
    memory = Memory()
    ask(memory, b"a", "kept", meanwhile=lambda: memory.drop(ENV, [b"b"]))
    assert ask(memory, b"a") == "kept"


def test_two_threads_that_ask_at_once_get_one_answer():
    memory = Memory()
    assert ask(memory, b"a", "second", meanwhile=lambda: ask(memory, b"a", "first")) == "first"
