"""One call of `get_or_tune_many`: tunes its share of the problems, and waits for the rest."""

import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from google.protobuf.timestamp_pb2 import Timestamp

from convcache._arguments import Results, record_item
from convcache._core import limits
from convcache._core.answer import Answer, answer_in, look_up
from convcache._core.entry import record
from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache._core.withholding import withhold
from convcache._errors import Error, UnavailableError
from convcache._leases import Leases
from convcache._link import Link
from convcache._memory import Keep, Known, Memory
from convcache._stats import Counters
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc

Tune = Callable[[Problem], Results | None]

# A worker takes about this much work at a time: more saves calls, and less shares it out better.
_TURN_SECONDS = 0.25
_MOST_LEASES = 4
# How many problems it asks about at a time, once it has found some that want tuning.
_WINDOW = 500
_SHORTEST_POLL, _LONGEST_POLL = 0.02, 2.0


@dataclass
class Tuning:
    link: Link
    memory: Memory
    counters: Counters
    source: str
    environment: Environment
    limit: int | None
    tune: Tune
    pending: dict[bytes, Problem]
    on_answer: Callable[[], None]
    answers: dict[bytes, Answer | None] = field(default_factory=dict)

    def share(self) -> dict[bytes, Answer | None]:
        """Settles every pending problem, by tuning it under a lease or waiting for another."""
        window, most = limits.BATCH_ITEMS, 1
        waiting_since = time.monotonic()
        with closing(Leases(self.link, self.environment, self.limit)) as leases:
            while self.pending:
                asked = list(itertools.islice(self.pending, window))
                left = len(self.pending)
                reply = self.link.ask(partial(self._acquire, leases, asked, most), problems=0)
                if isinstance(reply, Error):
                    self.link.refused(reply)
                    self._work_read_only()
                elif reply is None:
                    # One at a time, since the server may be back for the next.
                    self.counters.add(errors=1)
                    self._tune_and_record(asked[0])
                elif reply:
                    most = self._take_turn(leases, reply)
                if any(key in self.pending for key in asked):
                    window = _WINDOW

                if len(self.pending) < left:
                    waiting_since = time.monotonic()
                else:
                    # So a wait lasts a tenth longer than the tuning that it waits for, at most.
                    waited = time.monotonic() - waiting_since
                    time.sleep(min(max(waited / 10, _SHORTEST_POLL), _LONGEST_POLL))
        return self.answers

    def retune(self) -> dict[bytes, Answer | None]:
        """Adds this source's own sample to each, so there is nothing to share."""
        for key in list(self.pending):
            self._tune_and_record(key)
        return self.answers

    def _acquire(self, leases: Leases, keys: list[bytes], most: int) -> list[bytes] | Error:
        """Settles what is tuned. Gives what was granted or, if leases are refused, why."""
        with self.memory.fetching(self.environment, keys, self.limit) as keep:
            try:
                results = leases.acquire(keys, most)
            except UnavailableError:
                raise
            except Error as refusal:
                return refusal
            for key, result in results.items():
                if result.lease == rpc.LEASE_TAKEN:
                    self.pending[key] = self.pending.pop(key)  # To the back of the queue.
                elif not result.lease:
                    self._accept(key, result.lookup, keep)
        self.counters.add(misses=len(leases.held))
        return [key for key in keys if key in leases.held]

    def _take_turn(self, leases: Leases, granted: list[bytes]) -> int:
        """Tunes what was granted, and returns how many to ask for next."""
        start, done = time.monotonic(), 0
        for key in granted:
            self._tune_and_record(key, leases.holder)
            leases.held.discard(key)
            done += 1
            if time.monotonic() - start > 4 * _TURN_SECONDS:
                leases.release()  # These are slower than the last; others may be idle.
                break
        each = max(time.monotonic() - start, 1e-6) / done
        return min(max(int(_TURN_SECONDS / each), 1), _MOST_LEASES)

    def _work_read_only(self) -> None:
        """Takes any answer that the namespace has, and tunes the rest for this process alone."""
        connection, keys = self.link.connection, list(self.pending)
        with self.memory.fetching(self.environment, keys, self.limit) as keep:
            results = self.link.ask(
                lambda: connection.lookup(self.environment, keys, self.limit), problems=len(keys)
            )
            for key, result in zip(keys, results or (), strict=False):
                if result.HasField("answer") or not result.wants_tuning:
                    self._accept(key, result, keep)
                else:
                    self.counters.add(misses=1)
        if self.pending:
            blocks = self.link.ask(lambda: connection.blocks(self.environment), problems=0)
            for key in list(self.pending):
                self._finish(key, self._rank_locally(self._measure(key).item, blocks or ()))

    def _tune_and_record(self, key: bytes, holder: str = "") -> None:
        request = self._measure(key)
        request.holder = holder
        response: rpc.RecordTuningResponse | None = self.link.write(request)
        self._finish(key, response.result if response else self._rank_locally(request.item))

    def _measure(self, key: bytes) -> rpc.RecordTuningRequest:
        problem = self.pending[key]
        self.counters.add(tuned=1)
        start = time.perf_counter()
        results = self.tune(problem)
        item = record_item(problem, [] if results is None else results)  # It may be a generator.
        return self.link.connection.request(
            rpc.RecordTuningRequest,
            self.environment,
            source=self.source,
            max_workspace=self.limit,
            item=item,
            tuning_seconds=time.perf_counter() - start,
        )

    def _rank_locally(
        self, item: rpc.RecordItem, blocks: Sequence[pb.Selector] = ()
    ) -> rpc.LookupResult:
        entry = pb.Entry()
        record(entry, item.measurements, source="", max_workspace=self.limit, now=Timestamp())
        withhold(entry, blocks)
        return look_up(entry, self.limit)

    def _accept(self, key: bytes, result: rpc.LookupResult, keep: Keep) -> None:
        """Settles a problem that needed no tuning here."""
        answer = answer_in(result)
        self.counters.add(**{"hits" if answer else "misses": 1})
        self._settle(key, answer and keep(key, Known(answer, settled=True)).answer)

    def _finish(self, key: bytes, result: rpc.LookupResult) -> None:
        """Settles a problem that was tuned here.

        Even "nothing" is remembered, or with no server each later call would tune it again.
        """
        self.memory.drop(self.environment, [key])
        with self.memory.fetching(self.environment, [key], self.limit) as keep:
            self._settle(key, keep(key, Known(answer_in(result), settled=True)).answer)

    def _settle(self, key: bytes, answer: Answer | None) -> None:
        self.answers[key] = answer
        del self.pending[key]
        self.on_answer()
