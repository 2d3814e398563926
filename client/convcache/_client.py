"""The client that jobs use."""

import logging
import os
import socket
from collections.abc import Iterable
from typing import TypeVar

from convcache._arguments import Results, check_scope, problem_list, record_item
from convcache._connection import DEFAULT_ADDRESS, Connection, Error, raise_refusal
from convcache._core import checks
from convcache._core.answer import Answer, answer_from_proto
from convcache._core.checks import InvalidInputError
from convcache._core.environment import DEFAULT_NAMESPACE, Environment
from convcache._core.problem import Problem
from convcache._memory import Memory
from convcache.v1 import service_pb2 as rpc

log = logging.getLogger("convcache")

Self = TypeVar("Self", bound="Client")


def connect(
    address: str | None = None,
    *,
    namespace: str | None = None,
    source: str | None = None,
    timeout: float = 5.0,
    strict: bool = False,
) -> "Client":
    """Makes a client, which connects at its first call.

    Args:
        address: HOST:PORT. Defaults to $CONVCACHE_SERVER, then 127.0.0.1:7411.
        namespace: Defaults to $CONVCACHE_NAMESPACE, then "default".
        source: Who is measuring; each source has one vote on a candidate's time. Defaults to
            $CONVCACHE_SOURCE, then the host name.
        timeout: Seconds that one call to the server may take.
        strict: Raise `convcache.Error` when the server fails, instead of logging a warning and
            carrying on with misses.
    """
    if checks.duration("timeout", timeout) == 0:
        raise InvalidInputError("timeout must be above 0")
    connection = Connection(
        address or os.environ.get("CONVCACHE_SERVER") or DEFAULT_ADDRESS,
        namespace or os.environ.get("CONVCACHE_NAMESPACE") or DEFAULT_NAMESPACE,
        timeout,
    )
    return Client(connection, checks.text("source", source or default_source()), strict)


def default_source() -> str:
    return os.environ.get("CONVCACHE_SOURCE") or socket.gethostname()


class Client:
    """A thread-safe client. Make one with `connect`. Bad input always raises `ValueError`."""

    def __init__(self, connection: Connection, source: str, strict: bool) -> None:
        self._connection = connection
        self._source = source
        self._strict = strict
        self._memory = Memory()
        self._warned = False

    def lookup(
        self, env: Environment, problem: Problem, *, max_workspace: int | None = None
    ) -> Answer | None:
        """The best algorithm whose workspace is at most `max_workspace` bytes, or None.

        The client remembers the answer, and gives it again until `refresh` or its own write.
        """
        return self.lookup_many(env, [problem], max_workspace=max_workspace)[0]

    def lookup_many(
        self, env: Environment, problems: Iterable[Problem], *, max_workspace: int | None = None
    ) -> list[Answer | None]:
        """As `lookup`, for any number of problems at once. The answers are in the same order."""
        limit = check_scope(env, max_workspace)

        def fetch(fingerprints: list[bytes]) -> dict[bytes, Answer]:
            try:
                results = self._connection.lookup(env, fingerprints, limit)
            except Error as error:
                self._failed(error)
                return {}
            return {
                fingerprint: answer_from_proto(result.answer)
                for fingerprint, result in zip(fingerprints, results, strict=True)
                if result.HasField("answer")
            }

        fingerprints = [problem.fingerprint for problem in problem_list(problems)]
        return self._memory.answers(env, fingerprints, limit, fetch)

    def record(
        self,
        env: Environment,
        problem: Problem,
        results: Results,
        *,
        max_workspace: int | None = None,
    ) -> bool:
        """Stores measurements, or one bare `AlgorithmConfigProto`. True once it is committed.

        `max_workspace` is the limit that the problem was tuned under, if any.
        """
        return self.record_many(env, [(problem, results)], max_workspace=max_workspace)

    def record_many(
        self,
        env: Environment,
        pairs: Iterable[tuple[Problem, Results]],
        *,
        max_workspace: int | None = None,
    ) -> bool:
        """As `record`, for any number of (problem, results). True once all are committed.

        A bad pair raises `ValueError`, but only after the others were sent.
        """
        limit = check_scope(env, max_workspace)
        items: list[rpc.RecordItem] = []
        touched, invalid = [], []
        for problem, results in pairs:
            try:
                items.append(record_item(problem, results))
                touched.append(problem.fingerprint)
            except InvalidInputError as error:
                invalid.append(InvalidInputError(f"{error} (in {problem!r})"))
        try:
            raise_refusal(self._connection.record(env, items, self._source, limit))
        except Error as error:
            self._failed(error)
            return False
        finally:
            self._memory.drop(env, touched)
            if invalid:
                raise invalid[0]
        return True

    def refresh(self) -> None:
        """Forgets every remembered answer, so that look-ups ask the server again."""
        self._memory.clear()

    def close(self) -> None:
        self._connection.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _failed(self, error: Error) -> None:
        if self._strict:
            raise error
        if not self._warned:
            self._warned = True
            log.warning("carrying on without the cache: %s", error)
