"""Deletes entries and namespaces a page at a time, so that other writers wait for one page only."""

import time
import uuid

from convcache.v1.service_pb2 import Event
from convcache_server.service import events
from convcache_server.store import EnvironmentKey, Store

_AT_ONCE = 1000
# SQLite's pool is not fair, so without a pause this thread would take the connection straight back.
PAUSE_SECONDS = 0.005


def delete_entries(
    store: Store, env_key: EnvironmentKey, cause: Event | None, unused_seconds: float | None = None
) -> int:
    """Deletes all of an environment's entries, or the unused ones. Returns how many."""
    after: bytes | None = b""
    count = 0
    while after is not None:
        if after:
            time.sleep(PAUSE_SECONDS)
        with store.writing(env_key, create=False) as contents:
            keys = contents.entries.keys(after, _AT_ONCE, unused_seconds)
            is_prune, entries = unused_seconds is not None, contents.entries
            count += entries.delete_unreported(keys) if is_prune else entries.delete(keys)
            after = keys[-1] if len(keys) == _AT_ONCE else None
            if after is None:
                contents.events += [events.of_many(cause, count)] if cause and count else []
                contents.drop_if_empty()
    return count


def delete_namespace(store: Store, name: str, cause: Event) -> int:
    """Hides a namespace at once, and then deletes what it held. Returns its number of entries."""
    hidden = f"deleting-{uuid.uuid4().hex}"
    with store.write(name, shared=False) as tables:
        was_there, count = (
            any(tables.environments.listing(name, b"")),
            tables.namespaces.count_entries(name),
        )
        # As a draft, it is deleted by any server if this one dies.
        tables.namespaces.update(
            name, name=hidden, frozen_by=None, drafted_at=tables.namespaces.now
        )
        if was_there:  # This event is all that is left of it.
            (history := tables.history(name)).clear()
            history.add([events.of_many(cause, count)])
    delete_draft(store, hidden)
    return count


def delete_draft(store: Store, name: str) -> None:
    with store.read() as tables:
        env_keys = tables.environments.of(name)
    for env_key in env_keys:
        delete_entries(store, env_key, None)
    has_jobs = True
    while has_jobs:
        with store.write(name) as tables:
            has_jobs = tables.jobs(name).trim(keep=0)
        if has_jobs:
            time.sleep(PAUSE_SECONDS)
    with store.write(name, shared=False) as tables:
        tables.namespaces.delete(name)
