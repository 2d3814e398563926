"""Brings an environment's entries into line with its blocks, of algorithms and of sources.

Blocks are rare, so they are applied to the entries here, and not on each look-up. That also keeps
the derived columns correct for people who query them in SQL. It is done a page at a time, so that
other writers wait for one page only. They apply the new blocks themselves from the first page on.
"""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from convcache._core import limits
from convcache._core.answer import served_candidate
from convcache._core.sources import is_missing, remove_sources
from convcache._core.withholding import withhold
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.errors import DatabaseUnavailableError
from convcache_server.service import events
from convcache_server.service.deleting import PAUSE_SECONDS, delete_draft
from convcache_server.service.writes import Editor
from convcache_server.store import Contents, EnvironmentKey, Miss, Store

PAGE_ENTRIES = 500

log = logging.getLogger(__name__)

EVERY_SECONDS = 10
_TRIM_EVERY = 30  # Turns.
# Above the longest that a live server waits for a lock.
BLOCK_IDLE_SECONDS, DRAFT_IDLE_SECONDS = 30, 600


@dataclass
class Sweep:
    """One pass. It also removes the samples of `forgotten`, and shows each entry to `observe`."""

    env_key: EnvironmentKey
    cause: rpc.Event
    forgotten: Collection[str] = ()
    removal: rpc.Removal = field(default_factory=rpc.Removal)
    observe: Callable[[pb.Entry], None] = lambda _: None
    saves_all: bool = False
    """Whether it also saves unchanged entries, which rebuilds their derived columns."""
    _after: bytes | None = b""
    _first_blocks: object = None

    def step(self, contents: Contents) -> None:
        blocks, blocked_sources = contents.obeyed_blocks, contents.blocked_sources
        self._first_blocks = self._first_blocks or (blocks, blocked_sources)
        after, sources = self._after or b"", {*self.forgotten, *blocked_sources}
        page, self._after = contents.entries.page(rpc.EntryFilter(), after, PAGE_ENTRIES)
        stale = [key for key, entry in page.items() if update(entry, blocks, sources, self.removal)]
        _save(contents, page, stale, self.cause)
        if self.saves_all:
            contents.entries.save({k: page[k] for k in page.keys() - stale}, as_use=False)
        # If the blocks have changed meanwhile, a later sweep has taken the mark over.
        if self._first_blocks == (blocks, blocked_sources):
            mark = contents.entries.now if self._after else None
            contents.tables.environments.update(contents.row, blocking_at=mark)
        for entry in page.values():
            self.observe(entry)

    def finish(self, store: Store, *, even_frozen: bool = False) -> None:
        while self._after is not None:
            if self._after:
                time.sleep(PAUSE_SECONDS)
            with store.writing(self.env_key, create=False, even_frozen=even_frozen) as contents:
                self.step(contents)


def _save(
    contents: Contents, page: dict[bytes, pb.Entry], stale: list[bytes], cause: rpc.Event
) -> None:
    """Saves a page's changed entries, and puts those that now serve nothing on the wanted list."""
    editor = Editor(contents, stale, cause)
    for key in stale:
        editor.edit(key, page[key].problem, pb.Entry.CopyFrom, page[key])
    missing = {key: entry for key, entry in page.items() if is_missing(entry)}
    lost = {
        key: Miss(page[key].problem.SerializeToString(), uses or 1)
        for key, uses in contents.entries.uses(missing.keys() & stale).items()
    }
    if stale:
        editor.save(as_use=False)
    contents.tables.wanted(contents.env_key.namespace).add(contents.env_key.environment, lost)


def update(
    entry: pb.Entry, blocks: list[pb.Selector], sources: Collection[str], removal: rpc.Removal
) -> bool:
    """Applies the blocks to an entry, and counts removed samples. Returns whether it changed."""
    is_changed = withhold(entry, blocks)
    if not sources:
        return is_changed
    before = events.answer_of(entry)
    if not (samples := remove_sources(entry, sources)):
        return is_changed
    withhold(entry, blocks)
    removal.samples += samples
    removal.entries += 1
    if before != events.answer_of(entry):
        is_served = served_candidate(entry) is not None
        removal.changed_answers += is_served
        removal.lost_answers += not is_served
    return True


def entries_in(
    store: Store, env_keys: Iterable[EnvironmentKey], where: rpc.EntryFilter
) -> Iterator[tuple[list[pb.Selector], pb.Entry]]:
    """Lazily yields each matching entry, after the blocks that it obeys. It changes nothing."""
    for env_key in env_keys:
        after: bytes | None = b""
        while after is not None:
            with store.reading(env_key) as contents:
                page, after = contents.entries.page(where, after, limits.PAGE_ITEMS)
                blocks = contents.obeyed_blocks
            yield from ((blocks, entry) for entry in page.values())


def announce_everywhere(
    store: Store,
    library: str,
    blocks: list[pb.Selector],
    due: Mapping[EnvironmentKey, rpc.Event | None],
) -> None:
    """Marks environments as needing a sweep for a library's new `blocks`, each with any event.

    That tells their followers at once, however long the sweeps then take.
    """
    for env_key, event in due.items():
        with store.writing(env_key, create=False, even_frozen=True) as contents:
            contents.announce_blocks()
            contents.events += [event] if event else []
    with store.write("") as tables:
        tables.everywhere.lock(shared=False)
        if tables.everywhere.of(library) == blocks:  # Otherwise a later call has taken over.
            tables.everywhere.set(library, blocks, is_announced=True)


def resume(
    store: Store,
    namespace: str | None = None,
    idle_seconds: float = -1,
    cause: rpc.Event | None = None,
) -> None:
    """Sweeps the environments that are marked as needing it, in one namespace or in all.

    Without a `cause`, another call or a migration has left that work. A migration may have changed
    the rules for the derived columns, so every entry is then saved again.
    """
    with store.read() as tables:
        libraries = tables.everywhere.unannounced(idle_seconds)
    for library in libraries:
        with store.read() as tables:
            blocks, env_keys = tables.everywhere.of(library), tables.environments.using(library)
        announce_everywhere(store, library, blocks, dict.fromkeys(env_keys))
    with store.read() as tables:
        unfinished = tables.environments.half_blocked(-1 if libraries else idle_seconds)
    for env_key in unfinished:
        if namespace in (None, env_key.namespace):
            sweep = Sweep(env_key, cause or rpc.Event(action="block"), saves_all=not cause)
            sweep.finish(store, even_frozen=True)


def keep_up(store: Store, stop: threading.Event) -> None:
    """Finishes what a server left half done when it died, and deletes what is past its limits."""
    for turn in itertools.takewhile(lambda _: not stop.wait(EVERY_SECONDS), itertools.count()):
        try:
            resume(store, idle_seconds=BLOCK_IDLE_SECONDS)
            _delete_abandoned_drafts(store)
            if turn % _TRIM_EVERY == 0:
                store.trim()
        except DatabaseUnavailableError:
            pass  # The readiness probe logs that.
        except Exception:
            log.exception("could not finish an interrupted block or freeze, or trim the history")


def _delete_abandoned_drafts(store: Store) -> None:
    with store.read() as tables:
        drafts = tables.namespaces.drafts(DRAFT_IDLE_SECONDS)
    for draft in drafts:
        delete_draft(store, draft)
