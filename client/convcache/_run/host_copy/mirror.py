"""The cache as one `convcache run` sees it: reads come from the host copy, and writes fail open."""

import fcntl
import logging
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from convcache._core import limits
from convcache._core.answer import look_up, served_candidate, without_blocks
from convcache._core.entry import record
from convcache._core.entry_set import EntrySet, Key
from convcache._core.environment import (
    Environment,
    blocked_by,
    environment_from_proto,
    environment_to_proto,
    unrestricted,
)
from convcache._core.fingerprint import fingerprint
from convcache._core.measurement import normalize_item
from convcache._core.problem import Problem
from convcache._core.summary import describe_candidate
from convcache._core.withholding import covering, is_same_block, withhold, wrong_results_in
from convcache._display.explanation import status_of
from convcache._errors import Error, refusals
from convcache._run.host_copy.database import Database
from convcache._run.host_copy.entries import Entries, State
from convcache._run.host_copy.feed import Feed
from convcache._run.host_copy.guesses import Guesses
from convcache._run.host_copy.queue import HostQueue
from convcache._run.host_copy.usage import Usage
from convcache._session import Session
from convcache._transport.rpc_client import RpcClient
from convcache._transport.write_queue import Write
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc

log = logging.getLogger("convcache")

# How long a host gathers its jobs' counts before it reports them, unless its last job ends first.
_REPORT_SECONDS = 10


class Found(NamedTuple):
    """What the cache has for one problem."""

    entry: pb.Entry
    """It has no candidates if nobody has tuned the problem."""
    blocks: Sequence[pb.Selector]
    """They include the algorithms that were reported to give a wrong result for this problem."""


class Listed(NamedTuple):
    has_blocks: bool
    cursor: str


class Mirror:
    """Serves look-ups from the host copy, and records results through it.

    It is thread-safe. No method raises because the server or the disk has failed.
    """

    def __init__(
        self, server: RpcClient, source: str, folder: Path | None, began: float | None = None
    ) -> None:
        """Opens the copy in `folder`, or else a new one in memory.

        It shows every change that was made before the time `began`, which is now by default.
        """
        self._origin = origin = ascii((server.address, server.namespace))
        self._database = database = Database(folder)
        self._entries, self.queue = Entries(database, origin), HostQueue(database, origin)
        self.session = Session(server, source, strict=False, queue=self.queue)
        self._fail_open = self.session.fail_open
        self._fail_open.outage_warning = (
            "the job runs on this host's copy of the cache, where its results wait: %s"
        )
        began = began or time.time()
        self.feed = Feed(database, self._entries, origin, self._fail_open, began)
        self.usage = Usage(database, origin, self._fail_open)
        self.guesses = Guesses(database, self._entries, self.usage, origin, began)
        self.is_up_to_date = False
        """Whether `environments` came from the server since the job began."""
        self.stored_searches = 0
        """How many results the server has stored from claims."""
        self._stored = Counter[Environment]()
        self._everywhere: list[pb.Selector] = []
        self._first_blocks: dict[Environment, list[pb.Selector]] = {}
        self._fetched: set[tuple[Environment, bytes]] = set()
        self._unshared: dict[tuple[Environment, bytes], list[Write]] = {}
        self._has_retried_refusals = False
        database.try_lock(f"use {origin}", fcntl.LOCK_SH)

    @classmethod
    def offline(cls, name: str = "offline") -> "Mirror":
        """Returns an empty copy in memory, which never calls a server."""
        mirror = cls(RpcClient(name, "offline", timeout=0), "offline", None)
        mirror.session.fail_open.go_offline()
        return mirror

    def fill(self, entries: EntrySet) -> None:
        """Gives an offline copy all that it will serve. It counts as frozen."""
        keys: dict[Environment, list[Key]] = {each: [] for each in entries.blocks}
        for key in entries:
            keys.setdefault(key[0], []).append(key)
        listing = rpc.ListEnvironmentsResponse(blocked_everywhere=entries.blocked_everywhere)
        for environment, its_keys in keys.items():
            blocks = pb.Blocks(selectors=entries.blocks.get(environment))
            changes = rpc.FollowResponse(blocks=blocks, frozen=True, cursor="whole")
            changes.entries.extend(entries[key] for key in its_keys)
            self._entries.apply(environment, "", changes, time.time())
            listing.environments.append(environment_to_proto(environment))
            listing.has_blocks.append(bool(blocks.selectors))
            listing.cursors.append(changes.cursor)
        self._entries.set_listing(listing, time.time())

    @property
    def is_offline(self) -> bool:
        """Whether it has no server at all. That is no outage."""
        return self._fail_open.is_offline

    @property
    def stored(self) -> int:
        """How many results the server has stored, including those that waited in the queue."""
        return self.stored_searches + self._stored.total() + self.queue.stored.total()

    @cached_property
    def environments(self) -> dict[Environment, Listed]:
        """The namespace's environments when the job began, with those of unsent results."""
        unsent = dict.fromkeys(self.queue.environments(), Listed(has_blocks=False, cursor=""))
        listing, self.is_up_to_date = self.feed.listing()
        self._everywhere = listing.blocked_everywhere[:]
        facts = map(Listed, listing.has_blocks, listing.cursors)
        listed = zip(map(environment_from_proto, listing.environments), facts, strict=True)
        return unsent | dict(listed)

    def list_again(self) -> None:
        """Has `environments` include those that were made since the job began."""
        self.feed.list_again()
        vars(self).pop("environments", None)

    def blocks(self, environment: Environment) -> list[pb.Selector]:
        """Returns the blocks that an environment obeys, even one that does not exist yet."""
        return self._with_everywhere(environment, map(self._own_blocks, blocked_by(environment)))

    def everywhere(self, library: str) -> list[pb.Selector]:
        """Returns a library's blocks that hold everywhere, whatever device or version they name."""
        self.environments  # noqa: B018 - they come with that listing.
        return [block for block in self._everywhere if block.everywhere.library == library]

    def new_blocks(self, environment: Environment) -> list[pb.Selector]:
        """Returns the blocks that were made since the job first used an environment."""
        for each in self._twins(environment):
            self.feed.follow(each)
        now = self.blocks(environment)
        first = self._first_blocks[environment]
        return [x for x in now if x not in first and not any(is_same_block(x, y) for y in first)]

    def find(
        self,
        environment: Environment,
        problem: Problem,
        *,
        is_reproducible: bool = False,
        doubts: bool = False,
    ) -> Found:
        """Returns a problem's entry. It calls the server only while the copy is still being filled.

        What this host has tuned fills the gaps until the server has it, but a job that
        `is_reproducible` gets only pins and frozen entries. A caller that `doubts` the copy, since
        the server has contradicted it, gets the entry fetched again.
        """
        key = problem.fingerprint
        self.feed.follow(environment)
        # The queue comes first, since a result may move from there to the entries meanwhile.
        own = self.queue.writes(environment, key).get(key, [])
        own += self._unshared.get((environment, key), [])
        state, stored = self._entries.get(environment, key)
        if not self.feed.is_recent(state.synced_at):
            self.feed.sync(environment)
            state, stored = self._entries.get(environment, key)
        if doubts or not (state.is_complete or (stored and (environment, key) in self._fetched)):
            where = rpc.EntryFilter(fingerprint_prefix=key.hex())
            if (fetched := self._fetch(environment, where, key)) is not None:
                stored = next(iter(fetched), None)
        states = [state]
        for twin in self._twins(environment) - {environment}:
            self.feed.follow(twin)
            states.append(self.feed.sync(twin))
        blocks = self._with_everywhere(environment, (each.blocks.selectors for each in states))
        entry = stored or pb.Entry(problem=problem.to_proto())
        # A reproducible job's view of the entry drops reports, and this host's queue may add some.
        avoided = blocks + wrong_results_in(entry)
        entry = (
            _unchanging(entry, state, blocks) if is_reproducible else _with_own(entry, own, blocks)
        )
        self._warn_if_overridden(state, entry)
        return Found(entry, avoided + wrong_results_in(entry))

    def pull(
        self,
        environment: Environment,
        seconds: float = limits.DAY,
        *,
        marks_used: bool = True,
        is_reproducible: bool = False,
    ) -> Iterator[pb.Entry]:
        """Yields all of an environment's entries, for a library that reads them from a file.

        With `marks_used`, `prune` keeps them all. Fetching what the copy lacks stops after so many
        `seconds`. `is_reproducible` is as for `find`.
        """
        give_up, blocks = time.monotonic() + seconds, self.blocks(environment)
        state = self.feed.sync(environment, self._listed_cursor(environment))
        self.feed.complete(environment, lambda: time.monotonic() > give_up)
        own, used = {} if is_reproducible else self.queue.writes(environment), []
        for _, key, entry in self._scan(environment, (False, True), 0):
            used.append(key)
            if is_reproducible:
                yield _unchanging(entry, state, blocks)
            else:
                yield _with_own(entry, own.pop(key, []), blocks)
            if marks_used:
                self._warn_if_overridden(state, entry)
        for writes in own.values():
            yield _with_own(pb.Entry(problem=_item_in(writes[0]).problem), writes, blocks)
        self.usage.mark_used(environment, used if marks_used else ())

    def mark(self) -> int:
        """Returns the mark from which `changed` lists what reaches the copy after this call."""
        return self._entries.last_serial()

    def changed(
        self, environment: Environment, after: int, *, only_opaque: bool = False
    ) -> tuple[list[pb.Entry], int]:
        """Returns the entries that have reached the copy since a mark, and the next mark."""
        rows = list(self._scan(environment, (True,) if only_opaque else (False, True), after))
        blocks = self.blocks(environment) if rows else []
        entries = [_with_own(entry, [], blocks) for _, _, entry in rows]
        return entries, max((serial for serial, _, _ in rows), default=after)

    def select(self, environment: Environment, where: rpc.EntryFilter) -> list[pb.Entry]:
        """Returns at least the entries that match a filter, without waiting for all the others."""
        state = self.feed.sync(environment, self._listed_cursor(environment))
        only_opaque = where.kind == "opaque"
        fetched = None if state.is_complete and only_opaque else self._fetch(environment, where)
        if fetched is None:
            fetched = self.changed(environment, 0, only_opaque=only_opaque)[0]
        own = self.queue.writes(environment) if only_opaque else {}
        empty = ((pb.Entry(problem=_item_in(each[0]).problem), each) for each in own.values())
        return fetched + [_with_own(entry, writes, []) for entry, writes in empty]

    def same_layer(self, environment: Environment, problem: pb.Problem) -> list[pb.Entry]:
        """Returns some of the copy's entries for the same layer at any size, with any settings."""
        return self._entries.same_layer(environment, problem) if problem.kind else []

    def served_among(self, environment: Environment, keys: Sequence[bytes]) -> list[bytes]:
        """Returns those problems that have an answer. It neither keeps nor marks their entries."""
        server, where = self.session.server, rpc.EntryFilter(fingerprints=keys)
        pages = server.pages(server.request(rpc.ListEntriesRequest, environment, filter=where))
        found = self._fail_open.call(lambda: [e for p in pages for e in p.entries], problems=0)
        if found is None:
            found = [entry for key in keys if (entry := self._entries.get(environment, key)[1])]
        return [fingerprint(each.problem) for each in found if served_candidate(each)]

    def controlled(self, environment: Environment) -> list[pb.Entry]:
        """Returns at least the entries that have a pin, or whose first candidate is withheld."""
        if not self.feed.sync(environment, self._listed_cursor(environment)).is_complete:
            for where in (rpc.EntryFilter(pinned=True), rpc.EntryFilter(overridden=True)):
                self._fetch(environment, where)
        return self.changed(environment, 0)[0]

    def record(
        self,
        environment: Environment,
        items: Iterable[rpc.RecordItem],
        limit: int | None = None,
        source: str = "",
        *,
        is_counted: bool = True,
    ) -> None:
        """Stores results that were found without a lease. The `source` defaults to this host.

        What only adds to a search is not counted as `stored`.
        """
        server, source = self.session.server, source or self.session.source
        for batch in limits.write_batches(items, rpc.RecordItem.ByteSize):
            fields = {"items": batch, "source": source, "max_workspace": limit}
            response = self._fail_open.write(
                server.request(rpc.RecordRequest, environment, **fields)
            )
            if response:
                for refusal in (refused := refusals(response.results)):
                    self._fail_open.refused(refusal)
                self._stored[environment] += len(batch) - len(refused) if is_counted else 0

    def keep_for_this_job(self, environment: Environment, request: rpc.RecordTuningRequest) -> None:
        """Serves a result that the server has dropped. No later job uses it, or sends it again."""
        key = environment, Problem(request.item.problem).fingerprint
        self._unshared.setdefault(key, []).append(request)

    def poll(self, stop: threading.Event) -> None:
        """Sends what waits on this host: results from outages, and the counts that are due."""
        if not self._has_retried_refusals and self._fail_open.can_write:
            self._has_retried_refusals = True
            with suppress(Error):  # If it is refused again, so are the others.
                if request := self.queue.oldest_refused():
                    self.session.server.send(request)
                    self.queue.retry_refused()
        self._fail_open.flush(stop)
        self.usage.save_marks()
        self.usage.send(older_than=_REPORT_SECONDS)

    def finish(self) -> None:
        """Makes the last calls of a job. What the server does not take stays for the next."""
        self.feed.is_closed.set()
        timer = threading.Timer(self.session.server.timeout, (stop := threading.Event()).set)
        timer.start()
        self.poll(stop)
        timer.cancel()
        sent = self.queue.stored.copy()
        self._keep_for_an_outage({*self._stored, *sent})
        self._database.try_lock(name := f"use {self._origin}", fcntl.LOCK_UN)
        if not self._database.is_shared or self._database.try_lock(name):
            self._database.try_lock(name, fcntl.LOCK_UN)
            self.usage.send(older_than=0)
        self.session.close()  # This tries the queue once more.
        if late := self.queue.stored - sent:
            self._keep_for_an_outage(set(late))

    def close(self) -> None:
        self.feed.is_closed.set()
        self._fail_open.go_offline()
        self.session.close()
        self._database.close()

    def _keep_for_an_outage(self, written: set[Environment]) -> None:
        """Fetches what the server has made of our results, since the next job may find it away."""
        for environment in written:
            self.feed.catch_up(environment)
            self.feed.complete(environment, lambda: True)
        listed = map(environment_from_proto, self._entries.listing()[0].environments)
        has_news = any(map(self.new_blocks, self._first_blocks.keys() & self.feed.followed))
        if has_news or (written | self.feed.followed).difference(listed):
            self.feed.list_again()

    def _twins(self, environment: Environment) -> set[Environment]:
        """Returns the environments to follow for blocks. Only 0.2.0 made any without `sms`."""
        usual = environment, unrestricted(environment)
        return {x for x in blocked_by(environment) if x in usual or x in self.environments}

    def _with_everywhere(
        self, environment: Environment, lists: Iterable[Iterable[pb.Selector]]
    ) -> list[pb.Selector]:
        blocks = [block for each in lists for block in each]
        blocks += (
            x
            for x in covering(self.everywhere(environment.library), environment)
            if x not in blocks
        )
        self._first_blocks.setdefault(environment, blocks)
        return blocks

    def _warn_if_overridden(self, state: State, entry: pb.Entry) -> None:
        if state.is_frozen and not self.is_offline:
            frozen = without_blocks(entry, lambda candidate: candidate.blocked_everywhere)
            if frozen and frozen.withheld:
                why = status_of(frozen, None, None).removeprefix("withheld: ")
                log.warning(
                    "a block overrides the frozen namespace: %s is %s",
                    describe_candidate(frozen),
                    why,
                )

    def _listed_cursor(self, environment: Environment) -> str | None:
        listed = self.environments.get(environment)
        return listed.cursor if listed and self.is_up_to_date else None

    def _own_blocks(self, environment: Environment) -> Sequence[pb.Selector]:
        listed, state = self.environments.get(environment), self._entries.state(environment)
        if self.is_up_to_date and not (listed and listed.has_blocks):
            return state.blocks.selectors if self.feed.is_recent(state.synced_at) else []
        return self.feed.sync(environment, self._listed_cursor(environment)).blocks.selectors

    def _fetch(
        self, environment: Environment, where: rpc.EntryFilter, *key: bytes
    ) -> list[pb.Entry] | None:
        """Gets some entries from the server, and keeps them. Returns None during an outage."""
        server, cursor = self.session.server, self._entries.state(environment).cursor
        pages = server.pages(server.request(rpc.ListEntriesRequest, environment, filter=where))
        found = self._fail_open.call(lambda: [e for p in pages for e in p.entries], problems=0)
        if found is not None and self._entries.add(environment, cursor, found, *key):
            self._fetched.update((environment, each) for each in key)
        return found

    def _scan(
        self, environment: Environment, opacities: Sequence[bool], after: int
    ) -> Iterator[tuple[int, bytes, pb.Entry]]:
        for is_opaque in opacities:
            serial = after
            while page := self._entries.page(environment, is_opaque, serial):
                yield from page
                serial = page[-1][0]


def _item_in(write: Write) -> rpc.RecordItem:
    return write.item if isinstance(write, rpc.RecordTuningRequest) else write.items[0]


def _unchanging(entry: pb.Entry, state: State, blocks: Sequence[pb.Selector]) -> pb.Entry:
    """Applies the blocks to an entry, and leaves of it only what never changes by itself."""
    withhold(entry, blocks)
    pins = [each for each in entry.candidates if each.pinned]
    return entry if state.is_frozen else pb.Entry(problem=entry.problem, candidates=pins)


def _with_own(entry: pb.Entry, writes: Iterable[Write], blocks: Sequence[pb.Selector]) -> pb.Entry:
    """Applies the blocks to an entry, and this host's unsent results where the entry lacks them.

    The fleet's answer goes before this host's, since other hosts' ranks run it.
    """
    withhold(entry, blocks)
    has_answer = served_candidate(entry) is not None
    for write in writes:
        limit = write.max_workspace if write.HasField("max_workspace") else None
        tuning = write if isinstance(write, rpc.RecordTuningRequest) else None
        if look_up(entry, limit).wants_tuning or not (has_answer or (tuning and tuning.holder)):
            normalize_item(item := _item_in(write))
            record(
                entry,
                item.measurements,
                source=write.source,
                max_workspace=limit,
                now=Timestamp(),
                tuning_seconds=tuning.tuning_seconds if tuning else None,
                could_not_run=item.could_not_run,
            )
            withhold(entry, blocks)
    return entry
