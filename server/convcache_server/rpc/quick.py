"""The calls that every host of a fleet makes, whether they come on a stream or alone.

They run on the event loop where they can, since a thread would double the cost of a look-up.
"""

import asyncio
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from convcache._core import checks
from convcache.v1 import service_pb2 as rpc
from convcache_server.rpc.calls import THREADS, CallPool
from convcache_server.service import Services
from convcache_server.service.leases import Plan, check_lookup
from convcache_server.service.lookups import Query
from convcache_server.service.requests import env_key_of
from convcache_server.store import EnvironmentRow

A = TypeVar("A", bound=Hashable)
T = TypeVar("T")


class QuickCalls:
    def __init__(self, services: Services, pools: dict[str, CallPool]) -> None:
        self._lookups, self._leases = services.lookups, services.leases
        self._following, self._store = services.following, services.store
        self._pool, self._lease_pool = pools["read"], pools["lease"]
        self._granting = asyncio.Semaphore(THREADS["lease"])
        self._latest: dict[Hashable, asyncio.Task[Any]] = {}
        self._unstarted: set[Hashable] = set()

    async def lookup(self, request: rpc.LookupRequest) -> bytes:
        """Returns a serialized LookupResponse."""
        query = await self._query(Query.of, request)
        return self._lookups.respond(request, query, *await self._replies(query))

    async def list_changes(
        self, request: rpc.ListChangesRequest | rpc.FollowRequest
    ) -> rpc.FollowResponse:
        env_key = env_key_of(request)
        found = await self._read(self._following.find, env_key)
        if (response := self._following.recall(found, request.cursor)) is None:
            response = await self._pool.run(self._following.next, env_key, found, request.cursor)
        return response

    async def acquire_leases(self, request: rpc.AcquireLeasesRequest) -> bytes:
        """Returns a serialized AcquireLeasesResponse."""
        return self._leases.respond(request, await self.acquire(request))

    async def acquire(self, request: rpc.AcquireLeasesRequest) -> Plan:
        """Grants the leases that the holder can have, and returns how its problems then stand."""
        holder = checks.required_text("holder", request.holder)
        plan = await self.plan(await self._query(check_lookup, request.lookup), holder)
        # Most calls find everything tuned or taken, and those need no lock.
        if plan.could_get(request.max_leases):
            is_queued = self._granting.locked()
            async with self._granting:
                if is_queued:  # Those ahead in the queue may have taken the last lease.
                    plan = await self.plan(plan.query, holder)
                if plan.could_get(request.max_leases):
                    plan = await self._lease_pool.run(self._leases.grant, request, plan)
        return plan

    async def plan(self, query: Query, holder: str) -> Plan:
        """Returns how the problems stand, and grants nothing."""
        found, replies = await self._replies(query)
        plan = Plan.of(query, replies)
        holders = await self._read(self._store.holders, found) if plan.leases else {}
        return plan.given(holders, holder)

    async def _query(
        self, check: Callable[[rpc.LookupRequest], Query], request: rpc.LookupRequest
    ) -> Query:
        # Hashing thousands of problems would hold up every other call.
        return await self._pool.run(check, request) if request.problems else check(request)

    async def _replies(self, query: Query) -> tuple[EnvironmentRow, list[bytes]]:
        found = await self._read(self._lookups.catch_up, query.env_key)
        if (replies := self._lookups.recall(query, found)) is None:
            replies = await self._pool.run(self._lookups.replies, query, found)
        return found, replies

    async def _read(self, read: Callable[[A], T], argument: A) -> T:
        """Makes a small query. Calls share the next one, since one that has begun may be stale."""
        if self._store.is_local:
            return read(argument)
        if (key := (read, argument)) not in self._unstarted:
            self._unstarted.add(key)
            self._latest[key] = asyncio.create_task(self._read_after(self._latest.get(key), key))
        result: T = await asyncio.shield(self._latest[key])
        return result

    async def _read_after(self, earlier: asyncio.Task[Any] | None, key: tuple[Any, Any]) -> Any:
        if earlier:  # Briefly, in case its connection hangs.
            await asyncio.wait([earlier], timeout=0.1)
        self._unstarted.remove(key)
        try:
            return await self._pool.run(*key)
        finally:
            if self._latest.get(key) is asyncio.current_task():
                del self._latest[key]
