"""The half of the client that operators use."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from google.protobuf.message import Message

from convcache._arguments import problem_list, selector
from convcache._core import checks
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache._memory import Memory
from convcache._transport.rpc_client import RpcClient
from convcache.v1 import service_pb2 as rpc


class Controls:
    """These go straight to the server, and so raise `Error` even if the client is not strict."""

    def __init__(self, server: RpcClient, memory: Memory) -> None:
        self._server = server
        self._memory = memory

    def pin(self, env: Environment, problem: Problem, algorithm: str | Message) -> None:
        """Serves a candidate first, unless it is withheld or does not fit.

        `algorithm` is a name or an `AlgorithmProto`. One that the entry lacks is added, and needs
        its `workspace_size`.
        """
        checks.instance("problem", problem, Problem)
        with self._changing(env, [problem.fingerprint]):
            self._server.call(
                rpc.PinRequest, env, problem=problem.to_proto(), selector=selector(algorithm)
            )

    def unpin(self, env: Environment, problem: Problem) -> bool:
        """Returns whether there was a pin."""
        checks.instance("problem", problem, Problem)
        with self._changing(env, [problem.fingerprint]):
            response = self._server.call(rpc.UnpinRequest, env, problem=problem.to_proto())
        return bool(response.was_pinned)

    def block(self, env: Environment, algorithm: str | Message) -> int:
        """Withholds an algorithm in the whole environment, now and in later entries.

        `algorithm` is a name, or an `AlgorithmProto`, which matches by `algo_id` and any knobs that
        it gives. Returns how many entries are left with no alternative.
        """
        with self._changing(env):
            return self._server.block(env, selector(algorithm)).entries_with_no_alternative

    def unblock(self, env: Environment, algorithm: str | Message) -> bool:
        """Takes `algorithm` as it was blocked. Returns whether there was such a block."""
        with self._changing(env):
            return self._server.unblock(env, selector(algorithm))

    def forget(self, env: Environment, problems: Iterable[Problem] | None = None) -> int:
        """Deletes those entries, or with None all, and returns how many. Blocks stay."""
        if problems is None:
            with self._changing(env):
                return self._server.forget(env, None)
        problems = problem_list(problems)
        with self._changing(env, [problem.fingerprint for problem in problems]):
            return self._server.forget(env, map(Problem.to_proto, problems))

    def prune(
        self, unused_for: timedelta, *, env: Environment | None = None, dry_run: bool = False
    ) -> int:
        """Deletes the entries that nobody looked up or changed for so long, and returns how many.

        It covers one environment, or with None all. Pinned entries stay. `dry_run` only counts.
        """
        seconds = checks.instance("unused_for", unused_for, timedelta).total_seconds()
        if seconds <= 0:
            raise InvalidInputError("unused_for must be above 0")
        if env is not None:
            checks.instance("env", env, Environment)
        environments = [env] if env else self._server.environments()
        return sum(self._server.prune(where, seconds, dry_run) for where in environments)

    def freeze(self, name: str) -> int:
        """Copies the namespace into a new one that never changes. Returns its count of entries."""
        return self._server.freeze(name)

    def delete_namespace(self, name: str) -> int:
        """Deletes any namespace, even a frozen one. Returns how many entries it had."""
        count = self._server.delete_namespace(name)
        if name == self._server.namespace:
            self._memory.clear()
        return count

    @contextmanager
    def _changing(self, env: Environment, keys: list[bytes] | None = None) -> Iterator[None]:
        """Drops what a write touches, even if it fails: it may have been committed all the same."""
        checks.instance("env", env, Environment)
        try:
            yield
        finally:
            if keys is None:
                self._memory.clear(env)
            else:
                self._memory.drop(env, keys)
