"""`tuning`, which serves whatever convolutions run inside it, from a server or a snapshot."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

from convcache import _forks
from convcache._client import Client, connect
from convcache._core import checks
from convcache._core.answer import Answer
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache._session import Session
from convcache._snapshot import Snapshot
from convcache._tuning.batch import Tune, TuningBatch
from convcache.torch import _override
from convcache.torch._report import LiveReport, Report
from convcache.torch._serving import check_options
from convcache.torch._tuner import Tuner, TuningCache
from convcache.torch._unseen import Advisor


def tuning(
    *,
    cache: Client | Snapshot | None = None,
    budget: float = 0.2,
    max_workspace: int | None = None,
    suggest: bool = False,
) -> AbstractContextManager[Report]:
    """Returns a context in which every convolution, and its gradients, run their fastest algorithm.

    A shape is looked up when it is first met, and tuned by one worker of the fleet when it recurs.
    The context covers all threads. It gives a report, which stays up to date. Entering it again
    carries on where it left off.

    A job that has asked PyTorch to be deterministic must run the same algorithms every time. It is
    served only pins, frozen namespaces and snapshots, and it tunes nothing.

    Args:
        cache: The client to use. Defaults to `convcache.connect()`. With a snapshot from
            `convcache.load`, nothing is tuned.
        budget: The share of this process's time that tuning may take, from 0 to 1. With 0, shapes
            are only looked up.
        max_workspace: The limit on the bytes that an algorithm may allocate beyond its result.
        suggest: Until a shape is tuned, run the cache's suggestion instead of PyTorch's default.

    Raises:
        ValueError: An argument is invalid.
        convcache.Error: Raised by a convolution, if the server failed and `cache` is strict.
    """
    limit = check_options(cache, max_workspace, suggest=suggest)
    if not 0 <= checks.finite("budget", budget) <= 1:
        raise InvalidInputError(f"budget is a share of the time, from 0 to 1; got {budget}")
    if isinstance(cache, Snapshot):
        return _Tuning(Tuner(_SnapshotCache(cache), 0, limit), None)
    client = connect() if cache is None else cache
    guess = Advisor(client, limit).guess if suggest else None
    tuner = Tuner(_ServerCache(Session.of(client)), budget, limit, guess)
    return _Tuning(tuner, client if cache is None else None)


class _Tuning(AbstractContextManager[Report]):
    def __init__(self, tuner: Tuner, own_client: Client | None) -> None:
        self._tuner, self._own_client = tuner, own_client

    def __enter__(self) -> Report:
        _override.add(self._tuner)
        return LiveReport(lambda: tuple(s.report() for s in self._tuner.shapes.copy().values()))

    def __exit__(self, *_: object) -> None:
        _override.remove(self._tuner)
        if self._own_client:
            self._own_client.close()


class _ServerCache(TuningCache):
    """A `TuningCache` that calls the server."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._is_frozen: bool | None = None

    def is_reachable(self) -> bool:
        return not _forks.grpc_is_inherited()

    def look_up(
        self, env: Environment, problem: Problem, limit: int | None, *, is_reproducible: bool
    ) -> Answer | None:
        [answer] = self._session.look_up(env, [problem], limit, want_misses=False)
        if answer and is_reproducible and not answer.pinned:
            if self._is_frozen is None:  # After a failed call it stays None, and is asked again.
                self._is_frozen = self._session.fail_open.call(self._ask_if_frozen, problems=0)
            return answer if self._is_frozen else None
        return answer

    def get_or_tune_some(
        self, env: Environment, problems: list[Problem], tune: Tune | None, limit: int | None
    ) -> dict[Problem, Answer | None]:
        how = TuningBatch.step if tune else TuningBatch.look_up
        found = TuningBatch(self._session, env, limit, tune or (lambda _: None)).run(problems, how)
        return {each: found[each.fingerprint] for each in problems if each.fingerprint in found}

    def want(self, env: Environment, problem: Problem) -> None:
        self._session.fail_open.misses.add(env, [problem])

    def _ask_if_frozen(self) -> bool:
        namespaces = self._session.bulk().namespaces(without_counts=True)
        return self._session.server.namespace in (each.name for each in namespaces if each.frozen)


@dataclass
class _SnapshotCache(TuningCache):
    snapshot: Snapshot

    def look_up(
        self, env: Environment, problem: Problem, limit: int | None, *, is_reproducible: bool
    ) -> Answer | None:
        return self.snapshot.lookup(env, problem, max_workspace=limit)
