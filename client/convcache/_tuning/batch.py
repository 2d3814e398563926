"""One call of `get_or_tune_many`: tunes its share of the problems, and waits for the rest."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property, partial

from convcache._arguments import Results, record_item
from convcache._core import limits
from convcache._core.answer import Answer, answer_in, is_provisional
from convcache._core.environment import OUR_TUNER, Environment
from convcache._core.problem import Problem
from convcache._memory import Keep
from convcache._progress import progress_bar
from convcache._session import Session
from convcache._tuning.leases import Leases, LeasesRefusedError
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


class TuningBatch:
    """Finds an answer or None for some problems. It fails open, and is used once."""

    def __init__(
        self, session: Session, environment: Environment, limit: int | None, tune: Tune
    ) -> None:
        self._session, self._fail_open = session, session.fail_open
        self._environment, self._limit, self._tune = environment, limit, tune
        self._memory_key = environment, limit
        self._pending: dict[bytes, Problem] = {}
        self._answers: dict[bytes, Answer | None] = {}
        # Answers that want tuning, kept as a fallback in case no lease can be had.
        self._provisional: dict[bytes, rpc.LookupResult] = {}
        self._leases_wanted = 1
        # False while leases are known to be free. A unary call costs less than a stream.
        self._may_wait = True

    def run(
        self,
        problems: list[Problem],
        how: Callable[["TuningBatch"], None],
        *,
        progress: bool = False,
    ) -> dict[bytes, Answer | None]:
        """Returns the answers, by fingerprint, that memory has or that `how` arrives at.

        `how` is one of the next four methods. It decides what to tune, and whether to wait.
        """
        self._pending = {problem.fingerprint: problem for problem in problems}
        if how is not TuningBatch.retune:
            known = self._session.memory.recall(self._memory_key, self._pending)
            self._answers = {key: each for key, each in known.items() if not is_provisional(each)}
            self._session.counters.add(hits=len(self._answers))
            for key in self._answers:
                del self._pending[key]
        if self._pending:
            with progress_bar("tuning", len(self._pending), shown=progress) as advance:
                self._on_answer = advance
                how(self)
        return self._answers

    def share(self) -> None:
        """Resolves each problem by a look-up, by tuning under a lease, or by waiting."""
        self.look_up()
        with self._leases(alone=len(self._pending)) as leases:
            is_idle = False
            while left := len(self._pending):
                self._run_round(leases, waits=is_idle or (left <= _WINDOW and self._may_wait))
                is_idle = len(self._pending) == left

    def look_up(self) -> None:
        """Resolves the problems that are already tuned."""
        is_repeat = self._session.local.note_asked(self._environment, self._pending)
        self._look_up(
            list(self._pending), repeated=is_repeat or self._environment.library == OUR_TUNER
        )

    def step(self) -> None:
        """Resolves those that are already tuned, and tunes the first whose lease is free."""
        self.look_up()
        with self._leases(alone=1) as leases:
            if self._pending:
                self._run_round(leases, waits=False)

    def retune(self) -> None:
        """Tunes every pending problem here, without leases, and records the results."""
        for key in list(self._pending):
            self._tune_and_record(key)

    @contextmanager
    def _leases(self, *, alone: int) -> Iterator[Leases]:
        """Yields this worker's leases. If it may have none, it tunes `alone` problems itself."""
        try:
            with closing(Leases(self._fail_open, self._environment, self._limit)) as leases:
                yield leases
        except LeasesRefusedError as refusal:
            self._fail_open.warn_once(f"tuning for this process alone: {refusal}")
            for key in list(self._pending)[:alone]:
                self._fail_open.misses.add(self._environment, [self._pending[key]])
                self._session.counters.add(**{"hits" if key in self._provisional else "misses": 1})
                self._resolve_locally(key, read_only=True)

    def _look_up(self, keys: list[bytes], *, repeated: bool = True) -> None:
        """Resolves the problems that are already tuned. It works even while writes are blocked."""
        look_up = partial(self._session.server.lookup, will_tune=True, repeated=repeated)
        call = partial(look_up, self._environment, keys, self._limit)
        with self._session.memory.fetching(self._memory_key) as keep:
            results = dict(zip(keys, self._fail_open.call(call, problems=0) or (), strict=False))
            self._accept({key: r for key, r in results.items() if not r.wants_tuning}, keep)
        for key in self._pending.keys() & results:
            if results[key].HasField("answer"):
                self._provisional[key] = results[key]

    def _run_round(self, leases: Leases, *, waits: bool) -> None:
        """Acquires a few leases and tunes those problems. In an outage, tunes one locally."""
        keys = list(itertools.islice(self._pending, limits.BATCH_ITEMS if waits else _WINDOW))
        with self._session.memory.fetching(self._memory_key) as keep:
            on_results, until = partial(self._take_news, keep), (lambda: False) if waits else None
            is_up = leases.acquire(keys, self._leases_wanted, on_results, until)
        if not is_up:
            keys = [key for key in keys if key in self._pending][:_WINDOW]
            self._look_up(keys)  # After an outage, reads resume before writes do.
            if keys and keys[0] in self._pending:
                # One at a time, since the server may be back for the next.
                self._session.counters.add(errors=1)
                self._resolve_locally(keys[0], read_only=False)
            return

        start, granted = time.monotonic(), [key for key in keys if key in leases.granted]
        self._session.counters.add(misses=len(granted))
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
            if (lease := result.lease) == rpc.LEASE_TAKEN and key in self._pending:
                self._pending[key] = self._pending.pop(key)  # To the back of the queue.
            elif lease == rpc.LEASE_NOT_NEEDED and key in self._pending:
                final[key] = result.lookup
        self._accept(final, keep)
        self._may_wait = all(each.lease != rpc.LEASE_AVAILABLE for each in results.values())

    def _resolve_locally(self, key: bytes, *, read_only: bool) -> None:
        """Resolves a problem without a lease, because the server is down or refuses writes."""
        if key in self._provisional:
            self._resolve(key, self._provisional[key], is_final=read_only)
            return
        with self._session.local.lock_for((self._environment, key)):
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
            response = self._fail_open.write(request)
            result = response.result if response else None
        self._resolve_tuned(key, result or self._record_locally(key, request))

    def _measure(self, key: bytes) -> rpc.RecordTuningRequest:
        tuned = measure(
            self._session, self._environment, self._limit, self._tune, self._pending[key]
        )
        self._session.counters.add(tuned=1)
        return tuned

    def _record_locally(self, key: bytes, tuned: rpc.RecordTuningRequest) -> rpc.LookupResult:
        self._session.local.add_tuning(
            (self._environment, key), tuned.item.measurements, self._limit
        )
        return self._look_up_locally(key)

    def _look_up_locally(self, key: bytes) -> rpc.LookupResult:
        return self._session.local.look_up((self._environment, key), self._limit, self._blocks)

    @cached_property
    def _blocks(self) -> list[pb.Selector]:
        call = partial(self._session.server.blocks, self._environment, inherited=True)
        return self._fail_open.call(call, problems=0) or []

    def _accept(self, results: dict[bytes, rpc.LookupResult], keep: Keep) -> None:
        """Resolves problems with the server's final results."""
        found = keep({key: a for key, result in results.items() if (a := answer_in(result))})
        self._session.counters.add(hits=len(found), misses=len(results) - len(found))
        for key in results:
            self._finish(key, found.get(key))

    def _resolve_tuned(self, key: bytes, result: rpc.LookupResult) -> None:
        if not result.HasField("answer"):
            self._fail_open.warn_once(_NOTHING_FOUND)
        self._session.memory.drop(self._environment, [key])
        self._resolve(key, result)

    def _resolve(self, key: bytes, result: rpc.LookupResult, *, is_final: bool = True) -> None:
        result.wants_tuning = not is_final
        if answer := answer_in(result):
            with self._session.memory.fetching(self._memory_key) as keep:
                answer = keep({key: answer})[key]
        self._finish(key, answer)

    def _finish(self, key: bytes, answer: Answer | None) -> None:
        self._answers[key] = answer
        del self._pending[key]
        self._on_answer()


def measure(
    session: Session, environment: Environment, limit: int | None, tune: Tune, problem: Problem
) -> rpc.RecordTuningRequest:
    """Runs `tune`, and returns the request that records its results and how long it took."""
    start = time.perf_counter()
    results = tune(problem)
    item = record_item(problem, [] if results is None else results)  # It may be a generator.
    return session.server.request(
        rpc.RecordTuningRequest,
        environment,
        source=session.source,
        max_workspace=limit,
        item=item,
        tuning_seconds=time.perf_counter() - start,
    )
