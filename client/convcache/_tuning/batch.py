"""One call of `get_or_tune_many`: tunes its share of the problems, and waits for the rest."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial

from convcache._arguments import Results, record_item
from convcache._core import limits
from convcache._core.answer import Answer, answer_in
from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache._memory import Keep, Memory, MemoryKey
from convcache._stats import Counters
from convcache._transport.fail_open import FailOpen
from convcache._transport.rpc_client import RpcClient
from convcache._tuning.leases import Leases, LeasesRefusedError
from convcache._tuning.local import LocalEntries
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc

Tune = Callable[[Problem], Results | None]

# A worker leases about this much work per round. More saves calls; less balances workers better.
_ROUND_SECONDS = 0.25
_MAX_LEASES = 4
# How many pending problems one round asks about. Fewer would lighten the server's load, but the
# worker would learn of others' answers late, and in an outage tune those problems again.
_WINDOW = 500

_NOTHING_FOUND = (
    "`tune` returned no algorithm that works and fits max_workspace (an unknown workspace never"
    " fits). That result is cached like any other; to tune the problem again, `convcache forget` it"
)


@dataclass(kw_only=True)
class TuningBatch:
    """Moves problems from `pending` to `answers`, each with an answer or None. Used once."""

    fail_open: FailOpen
    memory: Memory
    local: LocalEntries
    counters: Counters
    source: str

    environment: Environment
    limit: int | None
    tune: Tune
    pending: dict[bytes, Problem]
    answers: dict[bytes, Answer | None]
    on_answer: Callable[[], None]

    # Answers that want tuning, kept as a fallback in case no lease can be had.
    _provisional: dict[bytes, rpc.LookupResult] = field(default_factory=dict)
    _leases_wanted: int = 1
    _may_wait: bool = True
    """False while leases are known to be free. A unary call costs less than a stream."""

    def share(self) -> None:
        """Resolves each problem by a look-up, by tuning under a lease, or by waiting."""
        self.look_up()
        with self._leases(alone=len(self.pending)) as leases:
            is_idle = False
            while left := len(self.pending):
                self._run_round(leases, waits=is_idle or (left <= _WINDOW and self._may_wait))
                is_idle = len(self.pending) == left

    def look_up(self) -> None:
        """Resolves the problems that are already tuned."""
        self._look_up(
            list(self.pending), repeated=self.local.note_asked(self.environment, self.pending)
        )

    def step(self) -> None:
        """Resolves those that are already tuned, and tunes the first whose lease is free."""
        self.look_up()
        with self._leases(alone=1) as leases:
            if self.pending:
                self._run_round(leases, waits=False)

    def retune(self) -> None:
        """Tunes every pending problem here, without leases, and records the results."""
        for key in list(self.pending):
            self._tune_and_record(key)

    @contextmanager
    def _leases(self, *, alone: int) -> Iterator[Leases]:
        """Yields this worker's leases. If it may have none, it tunes `alone` problems itself."""
        try:
            with closing(Leases(self.fail_open, self.environment, self.limit)) as leases:
                yield leases
        except LeasesRefusedError as refusal:
            self.fail_open.warn_once(f"tuning for this process alone: {refusal}")
            for key in list(self.pending)[:alone]:
                self.fail_open.misses.add(self.environment, [self.pending[key]])
                self.counters.add(**{"hits" if key in self._provisional else "misses": 1})
                self._resolve_locally(key, read_only=True)

    def _look_up(self, keys: list[bytes], *, repeated: bool = True) -> None:
        """Resolves the problems that are already tuned. It works even while writes are blocked."""
        call = partial(
            self.fail_open.server.lookup,
            self.environment,
            keys,
            self.limit,
            will_tune=True,
            repeated=repeated,
        )
        with self.memory.fetching(self._memory_key) as keep:
            results = dict(zip(keys, self.fail_open.call(call, problems=0) or (), strict=False))
            self._accept({key: r for key, r in results.items() if not r.wants_tuning}, keep)
        for key in self.pending.keys() & results:
            if results[key].HasField("answer"):
                self._provisional[key] = results[key]

    def _run_round(self, leases: Leases, *, waits: bool) -> None:
        """Acquires a few leases and tunes those problems. In an outage, tunes one locally."""
        keys = list(itertools.islice(self.pending, limits.BATCH_ITEMS if waits else _WINDOW))
        with self.memory.fetching(self._memory_key) as keep:
            on_results, until = partial(self._take_news, keep), (lambda: False) if waits else None
            is_up = leases.acquire(keys, self._leases_wanted, on_results, until)
        if not is_up:
            keys = [key for key in keys if key in self.pending][:_WINDOW]
            self._look_up(keys)  # After an outage, reads resume before writes do.
            if keys and keys[0] in self.pending:
                # One at a time, since the server may be back for the next.
                self.counters.add(errors=1)
                self._resolve_locally(keys[0], read_only=False)
            return

        start, granted = time.monotonic(), [key for key in keys if key in leases.granted]
        self.counters.add(misses=len(granted))
        for done, key in enumerate(granted, 1):
            self._tune_and_record(key, leases)
            spent = max(time.monotonic() - start, 1e-6)
            self._leases_wanted = min(max(int(_ROUND_SECONDS * done / spent), 1), _MAX_LEASES)
            if spent > 4 * _ROUND_SECONDS:
                leases.release()  # These problems are slow, and other workers may be idle.
                return

    def _take_news(self, keep: Keep, results: dict[bytes, rpc.LeaseResult]) -> None:
        """Resolves the problems that others have tuned."""
        final = {}
        for key, result in results.items():
            if (lease := result.lease) == rpc.LEASE_TAKEN and key in self.pending:
                self.pending[key] = self.pending.pop(key)  # To the back of the queue.
            elif lease == rpc.LEASE_NOT_NEEDED and key in self.pending:
                final[key] = result.lookup
        self._accept(final, keep)
        self._may_wait = all(each.lease != rpc.LEASE_AVAILABLE for each in results.values())

    def _resolve_locally(self, key: bytes, *, read_only: bool) -> None:
        """Resolves a problem without a lease, because the server is down or refuses writes."""
        if key in self._provisional:
            self._resolve(key, self._provisional[key], is_final=read_only)
            return
        with self.local.lock_for((self.environment, key)):
            result = self._look_up_locally(key)
            if not result.wants_tuning:
                self._resolve(key, result)
            elif read_only:
                self._resolve_tuned(key, self._record_locally(key, self._measure(key)))
            else:
                self._tune_and_record(key)

    def _tune_and_record(self, key: bytes, leases: Leases | None = None) -> None:
        request = self._measure(key)
        if leases:
            result = leases.record(request)
        else:
            response = self.fail_open.write(request)
            result = response.result if response else None
        self._resolve_tuned(key, result or self._record_locally(key, request))

    def _measure(self, key: bytes) -> rpc.RecordTuningRequest:
        server, problem = self.fail_open.server, self.pending[key]
        tuned = measure(server, self.source, self.environment, self.limit, self.tune, problem)
        self.counters.add(tuned=1)
        return tuned

    def _record_locally(self, key: bytes, tuned: rpc.RecordTuningRequest) -> rpc.LookupResult:
        self.local.add_tuning((self.environment, key), tuned.item.measurements, self.limit)
        return self._look_up_locally(key)

    def _look_up_locally(self, key: bytes) -> rpc.LookupResult:
        return self.local.look_up((self.environment, key), self.limit, self._blocks)

    @cached_property
    def _blocks(self) -> list[pb.Selector]:
        call = partial(self.fail_open.server.blocks, self.environment)
        return self.fail_open.call(call, problems=0) or []

    @property
    def _memory_key(self) -> MemoryKey:
        return self.environment, self.limit

    def _accept(self, results: dict[bytes, rpc.LookupResult], keep: Keep) -> None:
        """Resolves problems with the server's final results."""
        found = keep({key: a for key, result in results.items() if (a := answer_in(result))})
        self.counters.add(hits=len(found), misses=len(results) - len(found))
        for key in results:
            self._finish(key, found.get(key))

    def _resolve_tuned(self, key: bytes, result: rpc.LookupResult) -> None:
        if not result.HasField("answer"):
            self.fail_open.warn_once(_NOTHING_FOUND)
        self.memory.drop(self.environment, [key])
        self._resolve(key, result)

    def _resolve(self, key: bytes, result: rpc.LookupResult, *, is_final: bool = True) -> None:
        result.wants_tuning = not is_final
        if answer := answer_in(result):
            with self.memory.fetching(self._memory_key) as keep:
                answer = keep({key: answer})[key]
        self._finish(key, answer)

    def _finish(self, key: bytes, answer: Answer | None) -> None:
        self.answers[key] = answer
        del self.pending[key]
        self.on_answer()


def measure(
    server: RpcClient,
    source: str,
    environment: Environment,
    limit: int | None,
    tune: Tune,
    problem: Problem,
) -> rpc.RecordTuningRequest:
    """Runs `tune`, and returns the request that records its results and how long it took."""
    start = time.perf_counter()
    results = tune(problem)
    item = record_item(problem, [] if results is None else results)  # It may be a generator.
    return server.request(
        rpc.RecordTuningRequest,
        environment,
        source=source,
        max_workspace=limit,
        item=item,
        tuning_seconds=time.perf_counter() - start,
    )
