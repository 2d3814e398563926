"""The tuner of `convcache run --tune-torch`, which gets its answers from `run` over a socket.

../_run/pytorch/library.py is the other end, and lists the events.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from convcache._arguments import record_item
from convcache._core.answer import Answer, answer_in
from convcache._core.environment import Environment, environment_to_proto
from convcache._core.problem import Problem
from convcache._signals import SignalHandlers
from convcache._tuning.batch import Tune
from convcache.torch import _override
from convcache.torch._algorithms.candidate import Runner
from convcache.torch._conv import Conv
from convcache.torch._environment import environment
from convcache.torch._shape import Shape
from convcache.torch._tuner import Tuner
from convcache.torch._unseen import first_usable
from convcache.v1 import service_pb2 as rpc

Ask = Callable[[dict[str, object]], bytes]
Connect = Callable[[], AbstractContextManager[Ask]]

# Each try costs `run` a call to the server.
_MAX_LEASES_TRIED = 8


def tune_until_exit(budget: float, suggests: bool, connect: Connect) -> None:
    """Serves every convolution from now on."""
    cache = _RunCache(connect)
    tuner = Tuner(cache, budget, max_workspace=None, guess=cache.guess if suggests else None)
    tuner.on_event = cache.note
    _override.add(tuner)


class _RunCache:
    """A `TuningCache`. Once `run` has failed to reply, every problem is a miss."""

    wants_guesses_itself = True

    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._user: int | None = None
        self._is_abandoned = False

    def is_reachable(self) -> bool:
        # A process that is forked from one that convolves is a DataLoader's worker, or the like.
        return not self._is_abandoned and self._user in (None, os.getpid())

    def look_up(
        self, env: Environment, problem: Problem, limit: int | None, *, is_reproducible: bool
    ) -> Answer | None:
        with self._asking() as ask:
            asked = _event("look_up", env, problem, limit)
            return answer_in(ask(asked | {"is_reproducible": is_reproducible}).lookup)

    def get_or_tune_some(
        self, env: Environment, problems: list[Problem], tune: Tune | None, limit: int | None
    ) -> dict[Problem, Answer | None]:
        found: dict[Problem, Answer | None] = {}
        tries = _MAX_LEASES_TRIED
        with self._asking() as ask:
            for problem in problems:
                result = ask(
                    _event("lease" if tune and tries > 0 else "look_up", env, problem, limit)
                )
                tries -= result.lookup.wants_tuning
                if tune and result.lease == rpc.LEASE_GRANTED:
                    item, tries = record_item(problem, tune(problem) or []), 0
                    result = ask(_event("record", env, item, limit))
                if not result.lookup.wants_tuning:
                    found[problem] = answer_in(result.lookup)
        return found

    def guess(self, conv: Conv) -> tuple[str, Runner | None]:
        with self._asking() as ask:
            names = ask(_event("guess", environment(conv.device), conv.to_problem(), None))
        return first_usable(names.lookup.answer.name.split(), conv)

    def want(self, env: Environment, problem: Problem) -> None:
        with self._asking() as ask:
            ask(_event("want", env, problem, None))

    def note(self, note: str, shape: Shape) -> None:
        with self._asking() as ask:
            ask(_event("note", shape.environment, shape.problem, None) | {"note": note})

    @contextmanager
    def _asking(self) -> Iterator[Callable[[dict[str, object]], rpc.LeaseResult]]:
        """Yields a function that sends an event on one connection. With no reply, it is a miss."""
        self._user, connection = os.getpid(), None

        def ask(event: dict[str, object]) -> rpc.LeaseResult:
            nonlocal connection
            handlers = SignalHandlers()
            try:
                if not self._is_abandoned:
                    connection = connection or stack.enter_context(self._connect())
                    return rpc.LeaseResult.FromString(connection(event))
            except OSError as error:
                handlers.raise_if_theirs(error)
                self._is_abandoned = True
            return rpc.LeaseResult(lookup=rpc.LookupResult(wants_tuning=True))

        with ExitStack() as stack:
            yield ask


def _event(
    name: str, env: Environment, about: Problem | rpc.RecordItem, limit: int | None
) -> dict[str, object]:
    item = rpc.RecordItem(problem=about.to_proto()) if isinstance(about, Problem) else about
    where = environment_to_proto(env)
    request = rpc.RecordTuningRequest(environment=where, item=item, max_workspace=limit)
    return {"event": name, "request": request.SerializeToString().hex()}
