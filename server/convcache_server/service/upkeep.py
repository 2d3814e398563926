"""Finishes what a server left half done when it died, and deletes what is past its limits."""

import itertools
import logging
import threading

from convcache_server.errors import DatabaseUnavailableError
from convcache_server.service import sweeping
from convcache_server.store import Store

log = logging.getLogger(__name__)

EVERY_SECONDS = 10
_TRIM_EVERY = 30  # Turns.
# Above the longest that a live server waits for a lock.
BLOCK_IDLE_SECONDS, DRAFT_IDLE_SECONDS = 30, 600


def keep_up(store: Store, stop: threading.Event) -> None:
    for turn in itertools.takewhile(lambda _: not stop.wait(EVERY_SECONDS), itertools.count()):
        try:
            sweeping.resume(store, idle_seconds=BLOCK_IDLE_SECONDS)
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
        with store.write(draft, shared=False) as tables:
            tables.namespaces.delete(draft)
