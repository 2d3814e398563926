"""The cache as the tuner of a running job uses it."""

from functools import partial
from typing import Protocol

from convcache import _forks
from convcache._core.answer import Answer
from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache._session import Session
from convcache._snapshot import Snapshot
from convcache._tuning.batch import Tune, TuningBatch


class TuningCache(Protocol):
    """What `Tuner` asks of a cache. No method waits for another worker."""

    def is_reachable(self) -> bool:
        """Returns whether this process may call the other methods. A forked one may not."""

    def is_frozen(self) -> bool:
        """Returns whether its answers are fixed. If not, a reproducible job gets only pins."""

    def look_up(self, env: Environment, problem: Problem, limit: int | None) -> Answer | None:
        """Returns the answer for a job that will not tune. A miss does not become wanted."""

    def get_or_tune_some(
        self, env: Environment, problems: list[Problem], tune: Tune | None, limit: int | None
    ) -> dict[Problem, Answer | None]:
        """Returns the answers of the problems that want no more tuning, and leaves out the rest.

        Given `tune`, it first tunes one problem: the first whose lease is free. None stands for a
        tuning that found nothing to serve. An exception from `tune` frees the lease, and is raised.
        """

    def want(self, env: Environment, problem: Problem) -> None:
        """Puts a problem that missed on the wanted list."""


class ServerCache:
    """A `TuningCache` that calls the server."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._is_frozen: bool | None = None

    def is_reachable(self) -> bool:
        return not _forks.grpc_is_inherited()

    def is_frozen(self) -> bool:
        if self._is_frozen is None:  # After a failed call it stays None, and is asked again.
            call = partial(self._session.bulk().namespaces, without_counts=True)
            if (namespaces := self._session.fail_open.call(call, problems=0)) is not None:
                ours = self._session.server.namespace
                self._is_frozen = any(each.frozen for each in namespaces if each.name == ours)
        return bool(self._is_frozen)

    def look_up(self, env: Environment, problem: Problem, limit: int | None) -> Answer | None:
        return self._session.look_up(env, [problem], limit, want_misses=False)[0]

    def get_or_tune_some(
        self, env: Environment, problems: list[Problem], tune: Tune | None, limit: int | None
    ) -> dict[Problem, Answer | None]:
        how = TuningBatch.step if tune else TuningBatch.look_up
        found = self._session.get_or_tune(env, problems, tune or (lambda _: None), limit, how)
        return {each: found[each.fingerprint] for each in problems if each.fingerprint in found}

    def want(self, env: Environment, problem: Problem) -> None:
        self._session.fail_open.misses.add(env, [problem])


class SnapshotCache:
    """A `TuningCache` over an export, which is read-only: it never tunes, and keeps no misses."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def is_reachable(self) -> bool:
        return True

    def is_frozen(self) -> bool:
        return True

    def look_up(self, env: Environment, problem: Problem, limit: int | None) -> Answer | None:
        return self._snapshot.lookup(env, problem, max_workspace=limit)

    def get_or_tune_some(
        self, env: Environment, problems: list[Problem], tune: Tune | None, limit: int | None
    ) -> dict[Problem, Answer | None]:
        return {each: self.look_up(env, each, limit) for each in problems}

    def want(self, env: Environment, problem: Problem) -> None:
        """Does nothing, since an export has no wanted list."""
