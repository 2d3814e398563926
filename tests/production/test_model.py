"""Random operations on a real server agree with docs/concepts.md, written out the slow way."""

import copy
import uuid
from dataclasses import dataclass, field
from statistics import median_low

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import convcache
from convcache import Measurement
from convcache.v1.dnn_pb2 import AlgorithmProto
from support.samples import ENV, algo_id, conv

BATCHES, SOURCES, LIMITS = (1, 2), ("a", "b", "c"), (None, 0, 10)
batches, algorithms = st.sampled_from(BATCHES), st.integers(1, 3)
runs = st.tuples(
    st.sampled_from([1.0, 1.02, 1.05, 2.0, None]),
    st.sampled_from([0, 10, 20, None]),
    st.sampled_from([False, False, False, True]),
)


@dataclass
class ModelEntry:
    samples: dict = field(default_factory=dict)
    """By algorithm, in rank order, and then by source: (seconds, workspace, failed)."""
    pin: int | None = None
    reported: set = field(default_factory=set)
    """The algorithms that were reported to give wrong results."""

    def record(self, source, results):
        old = list(self.samples)
        if len(results) == 1 and all(failed for _, _, failed in results.values()):
            self.reported |= results.keys()
            if results.keys() <= self.samples.keys():
                return
        for algorithm, (seconds, workspace, failed) in results.items():
            if seconds or failed or algorithm not in self.samples:
                self.samples.setdefault(algorithm, {})[source] = seconds, workspace, failed
        timed = [each for each in self.samples if self.seconds(each)]
        waiting = [a for a in old if a in timed] + sorted(
            (a for a in timed if a not in old), key=self.seconds
        )
        order = []
        while waiting:
            fastest = min(map(self.seconds, waiting))
            order.append(next(a for a in waiting if self.seconds(a) <= fastest * 1.03))
            waiting.remove(order[-1])
        self.samples = {algorithm: self.samples[algorithm] for algorithm in (*order, *self.samples)}

    def seconds(self, algorithm):
        times = [s for s, _, failed in self.samples[algorithm].values() if s and not failed]
        return median_low(times) if times else None

    def served(self, blocks, limit):
        for algorithm in sorted(self.samples, key=lambda each: each != self.pin):
            _, sizes, failures = zip(*self.samples[algorithm].values(), strict=True)
            workspace = max((size for size in sizes if size is not None), default=None)
            fits = limit is None or (workspace is not None and workspace <= limit)
            if (
                fits
                and algorithm not in blocks | self.reported
                and 2 * sum(failures) < len(failures)
            ):
                return algorithm, self.seconds(algorithm), workspace
        return None


def test_random_operations_agree_with_the_model(each_server):
    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.namespace, self.entries, self.blocks = uuid.uuid4().hex, {}, set()
            self.sources = {source: self.connect(self.namespace, source) for source in SOURCES}
            self.cache = self.sources["a"]
            self.frozen = None

        def connect(self, namespace, source=None):
            options = {"namespace": namespace, "source": source, "strict": True, "timeout": 60}
            return convcache.connect(each_server.address, **options)

        @rule(
            batch=batches,
            source=st.sampled_from(SOURCES),
            results=st.dictionaries(algorithms, runs, min_size=1),
        )
        def record(self, batch, source, results):
            self.entries.setdefault(batch, ModelEntry()).record(source, results)
            measurements = [
                Measurement(AlgorithmProto(algo_id=a), seconds=s, workspace=w, failed=failed)
                for a, (s, w, failed) in results.items()
            ]
            assert self.sources[source].record(ENV, conv(batch), measurements)

        @rule(batch=batches, algorithm=algorithms)
        def pin(self, batch, algorithm):
            entry = self.entries.get(batch, ModelEntry())
            if algorithm == entry.pin:
                entry.pin = None
                self.cache.unpin(ENV, conv(batch))
            elif algorithm in entry.samples:
                entry.pin = algorithm
                self.cache.pin(ENV, conv(batch), AlgorithmProto(algo_id=algorithm))
            else:
                with pytest.raises(ValueError, match="no candidate"):
                    self.cache.pin(ENV, conv(batch), AlgorithmProto(algo_id=algorithm))

        @rule(algorithm=algorithms)
        def block(self, algorithm):
            change = self.cache.unblock if algorithm in self.blocks else self.cache.block
            change(ENV, AlgorithmProto(algo_id=algorithm))
            self.blocks ^= {algorithm}

        @rule(batch=batches)
        def forget(self, batch):
            assert self.cache.forget(ENV, [conv(batch)]) == (batch in self.entries)
            self.entries.pop(batch, None)

        @rule()
        def freeze(self):
            if self.entries and not self.frozen:
                self.cache.freeze(self.namespace + "-frozen")
                state = copy.deepcopy((self.entries, self.blocks))
                self.frozen = self.connect(self.namespace + "-frozen"), *state

        @invariant()
        def answers_agree(self):
            for cache, entries, blocks in filter(
                None, [(self.cache, self.entries, self.blocks), self.frozen]
            ):
                cache.refresh()
                for limit in LIMITS:
                    answers = cache.lookup_many(ENV, map(conv, BATCHES), max_workspace=limit)
                    assert [a and (algo_id(a), a.seconds, a.workspace) for a in answers] == [
                        entries.get(batch, ModelEntry()).served(blocks, limit) for batch in BATCHES
                    ]

    run_state_machine_as_test(Machine, settings=settings(max_examples=8, stateful_step_count=25))
