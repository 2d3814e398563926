"""Which method of the service answers each RPC, and in which lane."""

from collections.abc import Callable
from typing import Any

from google.protobuf.message import Message

from convcache_server import service
from convcache_server.store import LeaseTerms, Store
from convcache_server.usage import UsageCounter

Method = Callable[[Any], Message | bytes]
"""From a request to its response, which may be serialized already."""
Routes = dict[str, dict[str, Method]]


def routes(store: Store, usage: UsageCounter, terms: LeaseTerms) -> Routes:
    """Each lane has its own threads, so that writers who wait their turn starve no look-up."""
    writes = service.Writes(store)
    lookups = service.Lookups(store, usage)
    tuning = service.Tuning(store, lookups, usage, terms)
    controls = service.Controls(store)
    deletions = service.Deletions(store, usage)
    catalog = service.Catalog(store, usage)
    return {
        "read": {
            "Lookup": lookups.lookup,
            "ListNamespaces": catalog.list_namespaces,
            "ListEnvironments": catalog.list_environments,
            "ListEntries": catalog.list_entries,
            "ListBlocks": catalog.list_blocks,
        },
        "search": {"Suggest": service.Suggestions(store).suggest},
        "lease": {
            "AcquireLeases": tuning.acquire_leases,
            "RenewLeases": tuning.renew_leases,
            "ReleaseLeases": tuning.release_leases,
        },
        "write": {
            "Record": writes.record,
            "MergeEntries": writes.merge_entries,
            "RecordTuning": tuning.record_tuning,
            "Pin": controls.pin,
            "Unpin": controls.unpin,
            "Block": controls.block,
            "Unblock": controls.unblock,
            "Freeze": controls.freeze,
            "Forget": deletions.forget,
            "Prune": deletions.prune,
            "DeleteNamespace": deletions.delete_namespace,
            "GetStats": catalog.get_stats,  # It saves the counts first.
        },
    }
