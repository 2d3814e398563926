"""Brings the host copy's entries up to date from the server's change feed."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from convcache._core import limits
from convcache._core.environment import Environment
from convcache._errors import Error
from convcache._run.host_copy.database import Database
from convcache._run.host_copy.entries import Entries, State
from convcache._transport.fail_open import FailOpen
from convcache.v1 import service_pb2 as rpc

# How long a `run` waits for another on this host to make a call that both need.
_PATIENCE_SECONDS = 1.0
_LOOK_AGAIN_SECONDS, _RETRY_SECONDS = 1.0, 5.0


class Feed:
    """Keeps the host copy up to date, and leaves it as it is in an outage. It is thread-safe.

    A job must see every change that was made before it began. Any call that a `run` on this host
    began since then is as good as its own, so ranks that start together share their calls.
    """

    def __init__(
        self, database: Database, entries: Entries, origin: str, fail_open: FailOpen, began: float
    ) -> None:
        self._database, self._entries, self._origin = database, entries, origin
        self._fail_open, self._server = fail_open, fail_open.server
        self._began = began
        self._turns: defaultdict[Environment, threading.RLock] = defaultdict(threading.RLock)
        self._followers: dict[Environment, threading.Thread] = {}
        self._too_large: set[Environment] = set()
        self.is_closed = threading.Event()

    def listing(self) -> tuple[rpc.ListEnvironmentsResponse, bool]:
        """Returns the namespace's environments, and whether that list is up to date."""
        with self._database.turn(self._origin, _PATIENCE_SECONDS):
            if not self.is_recent(self._entries.listing()[1]):
                self.list_again()
        listing, synced_at = self._entries.listing()
        return listing, self.is_recent(synced_at)

    def list_again(self) -> None:
        def fetch() -> None:
            began, merged = time.time(), rpc.ListEnvironmentsResponse()
            for page in self._server.pages(self._server.request(rpc.ListEnvironmentsRequest, None)):
                merged.MergeFrom(page)
            self._entries.set_listing(merged, began)

        self._fail_open.call(fetch, problems=0)

    @property
    def followed(self) -> set[Environment]:
        return set(self._followers)

    def sync(self, environment: Environment, listed_cursor: str | None = None) -> State:
        """Returns an environment's state, with every change up to the job's start applied.

        No call is needed if the copy is at the cursor that `listing` gave.
        """
        state = self._entries.state(environment)
        if self.is_recent(state.synced_at) or not self._fail_open.can_read:
            return state
        if state.cursor == listed_cursor:
            return state
        name = f"sync {self._origin} {environment}"
        with self._turns[environment], self._database.turn(name, _PATIENCE_SECONDS):
            if not self.is_recent(self._entries.state(environment).synced_at):
                self.catch_up(environment)
        return self._entries.state(environment)

    def catch_up(self, environment: Environment) -> None:
        """Applies every change up to now."""
        self._fail_open.call(partial(self._catch_up, environment), problems=0)

    def complete(self, environment: Environment, is_over: Callable[[], bool]) -> None:
        """Fetches the entries that the copy lacks, page by page, until `is_over`."""
        self._fail_open.call(partial(self._complete, environment, is_over), problems=0)

    def follow(self, environment: Environment) -> None:
        """Fetches a first page of an environment's entries, and the rest in the background.

        From then on, it applies each change as it happens.
        """
        if environment in self._followers:
            return
        with self._turns[environment]:
            if environment not in self._followers:
                with self._database.turn(f"list {self._origin} {environment}", _PATIENCE_SECONDS):
                    if not self.sync(environment).listed_to:
                        self.complete(environment, lambda: True)
                thread = threading.Thread(target=self._follow, args=[environment], daemon=True)
                self._followers[environment] = thread
                thread.start()

    def is_recent(self, synced_at: float) -> bool:
        return self._began <= synced_at <= time.time()

    def _catch_up(self, environment: Environment) -> None:
        with self._turns[environment]:
            while True:
                began, cursor = time.time(), self._entries.state(environment).cursor
                changes = self._server.call(rpc.ListChangesRequest, environment, cursor=cursor)
                if (
                    self._entries.apply(environment, cursor, changes, began)
                    and not changes.has_more
                ):
                    return

    def _complete(self, environment: Environment, is_over: Callable[[], bool]) -> None:
        while environment not in self._too_large:
            if (state := self._entries.state(environment)).is_complete:
                return
            if not state.cursor:  # The copy was dropped, or made again.
                self._catch_up(environment)
                continue
            fields = {"page_size": limits.PAGE_ITEMS, "page_token": state.page_token}
            page = self._server.call(rpc.ListEntriesRequest, environment, **fields)
            if not self._entries.add_page(environment, state, page):
                self._too_large.add(environment)
            if is_over():
                return

    def _follow(self, environment: Environment) -> None:
        """Follows the feed while no other `run` on this host does. A failure is no outage."""
        pause = 0.0
        while not self.is_closed.wait(pause):
            pause, name = _LOOK_AGAIN_SECONDS, f"follow {self._origin} {environment}"
            is_our_turn = not self._database.is_shared or self._database.try_lock(name)
            if is_our_turn and self._fail_open.can_read:
                with suppress(Error):
                    self._apply_stream(environment)
                pause = _RETRY_SECONDS

    def _apply_stream(self, environment: Environment) -> None:
        is_over = self.is_closed.is_set
        self._complete(environment, is_over)
        cursor = self._entries.state(environment).cursor
        with closing(self._server.follow(environment, cursor, is_over)) as stream:
            for changes in stream:
                if changes.cursor == cursor:
                    continue
                if not self._entries.apply(environment, cursor, changes, began=0):
                    self._catch_up(environment)
                self._complete(environment, is_over)
                cursor = changes.cursor
