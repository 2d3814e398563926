"""`Session`, which `Client`, the commands, `convcache.torch` and `run` all build on."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, cast

from convcache._bulk import Bulk
from convcache._core import checks
from convcache._core.answer import Answer
from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache._memory import LocalEntries, Memory
from convcache._stats import Counters
from convcache._transport.fail_open import FailOpen
from convcache._transport.rpc_client import RpcClient
from convcache._transport.write_queue import WriteQueue
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc

if TYPE_CHECKING:
    from convcache._client import Client


class Session:
    """One process's use of a namespace: its connection, its breaker and the answers it has had.

    It is thread-safe. Unlike `Client`, it is internal, so it trusts its arguments.
    """

    def __init__(
        self, server: RpcClient, source: str, *, strict: bool, queue: WriteQueue | None = None
    ) -> None:
        self.server = server
        self.source = source
        self.counters = Counters()
        self.fail_open = FailOpen(server, self.counters, strict=strict, queue=queue)
        self.memory = Memory()
        self.local = LocalEntries()
        weakref.finalize(self, self.fail_open.abandon)

    @staticmethod
    def of(client: Client) -> Session:
        """Returns the session behind a client."""
        return client._session

    def close(self) -> None:
        """Tries once more to send queued results, and then disconnects."""
        self.fail_open.close()

    def bulk(self) -> Bulk:
        """Starts a reading of whole environments."""
        return Bulk(self.server)

    def look_up(
        self, env: Environment, problems: list[Problem], limit: int | None, *, want_misses: bool
    ) -> list[Answer | None]:
        """Returns an answer or None for each problem, from memory or the server. It fails open.

        With `want_misses`, the problems that the server lacks go on the wanted list.
        """
        keys = [problem.fingerprint for problem in problems]
        answers = self.memory.recall((env, limit), keys)
        if missing := [key for key in dict.fromkeys(keys) if key not in answers]:
            with self.memory.fetching((env, limit)) as keep:
                call = partial(self.server.answers, env, missing, limit)
                served = self.fail_open.call(call, problems=len(missing)) or []
                found = keep({key: a for key, a in zip(missing, served, strict=False) if a})
            answers |= found
            if misses := len(served) - len(found):
                self.counters.add(misses=misses)
                if want_misses:
                    missed = {each for each in problems if each.fingerprint not in answers}
                    self.fail_open.misses.add(env, missed)
        self.counters.add(hits=len(answers))
        return list(map(answers.get, keys))

    # The commands report more of a write than `Client`'s methods return, so they call these.
    # None of them fails open.

    def record_batch(
        self,
        env: Environment,
        items: Iterable[rpc.RecordItem],
        source: str,
        limit: int | None = None,
    ) -> list[rpc.WriteResult]:
        """Records one of `limits.write_batches` as `source`. Returns each item's result."""
        fields = {"items": items, "source": checks.text("source", source), "max_workspace": limit}
        with self.changing(env):
            return list(self.server.call(rpc.RecordRequest, env, **fields).results)

    def merge_batch(self, env: Environment, entries: Iterable[pb.Entry]) -> list[rpc.WriteResult]:
        """Merges one of `limits.write_batches` of whole entries. Returns each entry's result."""
        with self.changing(env):
            return list(self.server.call(rpc.MergeEntriesRequest, env, entries=entries).results)

    def block(
        self, env: Environment | None, selector: pb.Selector, *, dry_run: bool = False
    ) -> rpc.BlockResponse:
        """Blocks an algorithm in `env`, or with None everywhere. Returns what that affects."""
        with self.changing(env):
            response = self.server.call_long(
                rpc.BlockRequest, env, selector=selector, dry_run=dry_run
            )
        return cast(rpc.BlockResponse, response)

    def unblock(self, env: Environment | None, selector: pb.Selector) -> bool:
        with self.changing(env):
            return bool(
                self.server.call_long(rpc.UnblockRequest, env, selector=selector).was_blocked
            )

    def forget_wanted(self, env: Environment) -> int:
        return int(self.server.call(rpc.ForgetRequest, env, wanted=True).entries)

    @contextmanager
    def changing(self, env: Environment | None, keys: list[bytes] | None = None) -> Iterator[None]:
        """Wraps a write, and afterwards drops the answers that it may have changed from memory.

        Those are the answers for `keys`, or else all of `env`, or else all of the namespace. A
        write that fails may still have been committed, so they are dropped then too.
        """
        try:
            yield
        finally:
            if env is None or keys is None:
                self.memory.clear(env)
            else:
                self.memory.drop(env, keys)
