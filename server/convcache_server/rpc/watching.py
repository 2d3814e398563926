"""Wakes the streams that wait on an environment: for leases, or for changes.

One task polls each such environment, however many streams wait on it. That sees the writes of
every replica and the leases that expire, and needs no LISTEN. This server's own commits wake it.
"""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from convcache.v1 import service_pb2 as rpc
from convcache_server import metrics
from convcache_server.errors import DatabaseUnavailableError
from convcache_server.service import Services
from convcache_server.service.following import cursor_of
from convcache_server.service.leases import Plan
from convcache_server.service.lookups import Query
from convcache_server.store import EnvironmentKey

POLL_SECONDS = 0.05
_SECONDS_PER_ENVIRONMENT = 0.005
_SHORTEST_POLL = 0.002
_DATABASE_SECONDS = 10

_Keys = dict[int | None, set[bytes]]
"""Fingerprints, by workspace limit."""


class _Waiter(NamedTuple):
    limit: int | None
    keys: list[bytes]
    max_leases: int


class _News(NamedTuple):
    revision: int
    untuned: _Keys
    taken: set[bytes]
    changes: dict[str, rpc.FollowResponse]
    """By cursor."""


class _Watch:
    """The streams that wait on one environment."""

    def __init__(self, env_key: EnvironmentKey, services: Services) -> None:
        self.env_key, self._services = env_key, services
        self.waiters: dict[asyncio.Future[None], _Waiter] = {}
        self.followers: dict[asyncio.Future[rpc.FollowResponse], str] = {}
        self.joined: _Keys = {}
        """What the waiters that came since the last poll wait for."""
        self.poked = asyncio.Event()
        self._untuned: _Keys = {}
        self._revision = 0

    async def poll(self, threads: ThreadPoolExecutor) -> None:
        joined, self.joined, waiters = self.joined, {}, self.waiters.copy()
        cursors = {cursor for each, cursor in self.followers.items() if not each.done()}
        reading = asyncio.get_running_loop().run_in_executor(threads, self._read, joined, cursors)
        try:
            news = await asyncio.wait_for(reading, _DATABASE_SECONDS)
        except Exception as error:
            cause = DatabaseUnavailableError() if isinstance(error, asyncio.TimeoutError) else error
            for each in list[asyncio.Future[Any]]([*waiters, *self.followers]):
                if not each.done():
                    each.set_exception(cause)
            return
        is_news = bool(joined) or news.untuned != self._untuned
        self._revision, self._untuned = news.revision, news.untuned
        free = {limit: keys - news.taken for limit, keys in news.untuned.items()}
        if is_news or any(free.values()):
            _wake(waiters, news.untuned, free)
            # Whatever is still free is of no interest to those who wait now.
            self._untuned = {limit: keys - free[limit] for limit, keys in news.untuned.items()}
        for follower, cursor in self.followers.items():
            if cursor in news.changes and not follower.done():
                follower.set_result(news.changes[cursor])

    def _read(self, joined: _Keys, cursors: set[str]) -> _News:
        services, untuned = self._services, dict(self._untuned)
        found = services.lookups.catch_up(self.env_key)
        revision = found.revision
        for limit in joined.keys() | untuned.keys():
            known, added = untuned.pop(limit, set()), joined.get(limit, set())
            if revision != self._revision or not added <= known:
                known = services.leases.untuned(Query(self.env_key, limit, [*known | added], {}))
            untuned |= {limit: known} if known else {}
        taken = set(services.store.holders(found)) if untuned else set()
        changes = {}
        if cursors and not (found and cursors == {cursor_of(found)}):
            found = services.following.find(self.env_key)
            behind = cursors - {cursor_of(found)}
            changes = {each: services.following.next(self.env_key, found, each) for each in behind}
        return _News(revision, untuned, taken, changes)


def _wake(waiters: dict[asyncio.Future[None], _Waiter], untuned: _Keys, free: _Keys) -> None:
    """Wakes those with nothing left to wait for, and only as many more as the free leases need."""
    for woken, (limit, keys, max_leases) in waiters.items():
        if woken.done():
            continue
        offered = [key for key in keys if key in free[limit]] if free.get(limit) else []
        if offered or untuned.get(limit, set()).isdisjoint(keys):
            free.get(limit, set()).difference_update(offered[:max_leases])
            woken.set_result(None)


class Watching:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._watches: dict[EnvironmentKey, _Watch] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._threads = ThreadPoolExecutor(2, "watch")
        self._loop = asyncio.get_running_loop()
        services.store.on_commit = self._on_commit

    def _on_commit(self, env_key: EnvironmentKey) -> None:
        """Counts a commit, and has its environment polled now. Any thread may call it."""
        metrics.commits.inc()
        if watch := self._watches.get(env_key):
            with suppress(RuntimeError):  # The server has stopped.
                self._loop.call_soon_threadsafe(watch.poked.set)

    @contextmanager
    def turn(self, plan: Plan, max_leases: int) -> Iterator[asyncio.Future[None]]:
        """Yields a future for when the plan's problems are all tuned, or a lease is free."""
        watch, woken = self._watch(plan.query.env_key), self._loop.create_future()
        watch.waiters[woken] = _Waiter(plan.query.limit, list(plan.leases), max_leases)
        watch.joined.setdefault(plan.query.limit, set()).update(plan.leases)
        try:
            yield woken
        finally:
            del watch.waiters[woken]

    @contextmanager
    def change(
        self, env_key: EnvironmentKey, cursor: str
    ) -> Iterator[asyncio.Future[rpc.FollowResponse]]:
        """Yields a future for the next changes after a cursor. Followers share the response."""
        watch, changed = self._watch(env_key), self._loop.create_future()
        watch.followers[changed] = cursor
        try:
            yield changed
        finally:
            del watch.followers[changed]

    def _watch(self, env_key: EnvironmentKey) -> _Watch:
        if env_key not in self._watches:
            watch = self._watches[env_key] = _Watch(env_key, self._services)
            task = asyncio.create_task(self._keep_polling(watch))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return self._watches[env_key]

    async def _keep_polling(self, watch: _Watch) -> None:
        while watch.waiters or watch.followers:
            watch.poked.clear()
            began = self._loop.time()
            await watch.poll(self._threads)
            # However often it is poked, polling takes at most a fifth of the time.
            await asyncio.sleep(min(max(4 * (self._loop.time() - began), _SHORTEST_POLL), 0.25))
            pause = max(POLL_SECONDS, _SECONDS_PER_ENVIRONMENT * len(self._watches))
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(watch.poked.wait(), pause)
        del self._watches[watch.env_key]
