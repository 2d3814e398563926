"""The cache as the tuner of a running job uses it."""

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

    def look_up(
        self, env: Environment, problem: Problem, limit: int | None, *, is_reproducible: bool
    ) -> Answer | None:
        """Returns the answer for a job that will not tune. A miss does not become wanted.

        A job that `is_reproducible` gets only what no tuning can change: a pin, or a frozen answer.
        """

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
        return any(
            each.frozen for each in namespaces if each.name == self._session.server.namespace
        )


class SnapshotCache:
    """A `TuningCache` over an export, which is read-only: it never tunes, and keeps no misses."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def is_reachable(self) -> bool:
        return True

    def look_up(
        self,
        env: Environment,
        problem: Problem,
        limit: int | None,
        *,
        is_reproducible: bool = False,
    ) -> Answer | None:
        return self._snapshot.lookup(env, problem, max_workspace=limit)

    def get_or_tune_some(
        self, env: Environment, problems: list[Problem], tune: Tune | None, limit: int | None
    ) -> dict[Problem, Answer | None]:
        return {each: self.look_up(env, each, limit) for each in problems}

    def want(self, env: Environment, problem: Problem) -> None:
        """Does nothing, since an export has no wanted list."""
