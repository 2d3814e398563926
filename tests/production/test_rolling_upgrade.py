"""Replaces two replicas, one at a time and under load, by the steps in the docs."""

import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

import convcache
from convcache import Problem
from support.processes import Server, administer
from support.samples import ENV, algo_id, conv, eventually, timed

WORKERS = 4


class Load:
    """Each worker makes its problem's answer better through one replica, and reads it from all."""

    def __init__(self, connect):
        self._connect, self.is_over = connect, threading.Event()
        self.replicas, self.acknowledged = {}, []
        self.reads = dict.fromkeys(itertools.product(("old", "new"), repeat=2), 0)

    def add(self, name, server):
        self.replicas = self.replicas | {name: self._connect(server.address)}

    def remove(self, name):
        self.replicas = {other: each for other, each in self.replicas.items() if other != name}

    def work(self, worker):
        for step in itertools.takewhile(lambda _: not self.is_over.is_set(), itertools.count(1)):
            # An entry holds only so many candidates.
            problem, rank = conv(1 + worker + WORKERS * (step // 20)), step % 20
            own = Problem.opaque(f"{worker} {step}")
            writer, cache = list(self.replicas.items())[(worker + step) % len(self.replicas)]
            with suppress(convcache.UnavailableError):  # Its replica is stopping.
                cache.record(ENV, problem, [timed(rank, 0.5**rank)])
                cache.get_or_tune(ENV, own, lambda _: [timed(1, 1.0)])
                self.acknowledged.append(own)
                for reader, other in self.replicas.items():
                    assert algo_id(other.explain(ENV, problem).answer) == rank
                    self.reads[writer[:3], reader[:3]] += 1


@pytest.mark.slow
def test_no_acknowledged_write_is_lost_and_no_stale_answer_is_served(postgres, connect):
    def for_a_while():
        enough = len(load.acknowledged) + 60
        eventually(lambda: len(load.acknowledged) > enough or any(w.done() for w in workers))

    url, load = postgres.new_database(), Load(connect)
    with ExitStack() as running, ThreadPoolExecutor(WORKERS) as pool:
        earlier = {f"old-{n}": running.enter_context(Server(url)) for n in range(2)}
        for name, server in earlier.items():
            load.add(name, server)
        workers = [pool.submit(load.work, number) for number in range(WORKERS)]
        try:
            for_a_while()
            administer("migrate", "--database", url)
            for number, (name, server) in enumerate(earlier.items()):
                for_a_while()
                load.add(f"new-{number}", running.enter_context(Server(url)))
                for_a_while()
                server.process.send_signal(signal.SIGTERM)
                load.remove(name)
                assert server.process.wait() == 0
            for_a_while()
        finally:
            load.is_over.set()
        for worker in workers:
            worker.result()
        assert all(load.reads.values())
        for cache in load.replicas.values():
            assert set(load.acknowledged) <= {
                Problem(entry.problem) for entry in cache.entries(ENV)
            }
