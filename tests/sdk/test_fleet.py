"""Real worker processes, sharing the tuning through real servers."""

import json
import signal
from contextlib import ExitStack

import pytest

from support.forks import Fork
from support.processes import Server
from support.samples import ROOT


class Fleet:
    def __init__(self, stack, log, **settings):
        self._stack, self._log, self._settings = stack, log, settings | {"log": str(log)}
        self._count = 0

    def start(self, settings_of_each):
        workers = []
        for settings in settings_of_each:
            argument = json.dumps(self._settings | settings | {"number": self._count})
            worker = Fork(ROOT / "tests/support/worker.py", argument)
            workers.append(self._stack.enter_context(worker))
            self._stack.callback(workers[-1].kill)
            self._count += 1
        for worker in workers:
            assert worker.stdout.readline() == "ready\n"
        for worker in workers:
            print(file=worker.stdin, flush=True)
        return workers

    def tunings(self):
        """The worker and the problem of each call of `tune`."""
        return [tuple(map(int, line.split())) for line in self._log.read_text().splitlines()]


def answers_of(worker):
    printed = worker.stdout.readline()
    assert worker.wait() == 0
    return json.loads(printed)


@pytest.fixture(scope="module")
def addresses(new_database):
    """Two servers on one PostgreSQL, or one on SQLite."""
    url = new_database()
    with ExitStack() as stack:
        count = 1 if url.startswith("sqlite") else 2
        yield [stack.enter_context(Server(url)).address for _ in range(count)]


@pytest.fixture
def fleet(tmp_path, namespace):
    with ExitStack() as stack:
        yield Fleet(stack, tmp_path / "tunings", namespace=namespace)


@pytest.mark.parametrize(
    ("size", "outcome", "limit", "answered"),
    [
        (16, "good", None, True),
        (4, "good", 2**30, True),
        (4, "nothing", None, False),
        (4, "too large", 2**30, False),
        (4, "failing", None, False),
    ],
)
def test_workers_tune_each_problem_once_and_agree(addresses, fleet, size, outcome, limit, answered):
    problems = size * 25 // 2
    workers = fleet.start(
        {
            "address": addresses[n % len(addresses)],
            "problems": problems,
            "outcome": outcome,
            "limit": limit and limit + n,
        }
        for n in range(size)
    )
    first, *others = map(answers_of, workers)
    assert others == [first] * (size - 1)
    assert [answer is not None for answer in first] == [answered] * problems
    assert sorted(problem for _, problem in fleet.tunings()) == list(range(problems))
    assert len({worker for worker, _ in fleet.tunings()}) > 1


def test_a_killed_worker_and_a_stopped_one_change_no_answer(database_url, fleet):
    with Server(database_url, "--lease-seconds", "3") as server:
        job = {"address": server.address, "problems": 20}
        killed, stopped = fleet.start([job | {"stall": True, "speed": 0.01}] * 2)
        for worker in (killed, stopped):
            assert worker.stdout.readline() == "stalling\n"
        killed.kill()
        stopped.send_signal(signal.SIGSTOP)

        first, *others = map(answers_of, fleet.start([job] * 4))
        stopped.send_signal(signal.SIGCONT)
        print(file=stopped.stdin, flush=True)
        [latecomer] = fleet.start([job])

        assert all(first)
        assert [*others, answers_of(stopped), answers_of(latecomer)] == [first] * 5
        assert len(fleet.tunings()) == 20 + 2


def test_a_worker_that_hangs_costs_the_others_a_bounded_wait(sqlite_url, fleet):
    with Server(sqlite_url, "--lease-seconds", "1", "--max-lease-seconds", "3") as server:
        job = {"address": server.address, "problems": 1}
        [hanging] = fleet.start([job | {"stall": True, "speed": 0.01}])
        assert hanging.stdout.readline() == "stalling\n"
        answers = answers_of(*fleet.start([job]))
        print(file=hanging.stdin, flush=True)
        assert answers_of(hanging) == answers
        assert answers[0].endswith("-1")
