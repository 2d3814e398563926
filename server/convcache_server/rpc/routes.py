"""Which method of the service answers each RPC, and in which lane."""

from collections.abc import Callable
from typing import Any

from google.protobuf.message import Message

from convcache_server.service import Services

Method = Callable[[Any], Message | bytes]
"""From a request to its response, which may be serialized already."""
Routes = dict[str, dict[str, Method]]


def routes(services: Services) -> Routes:
    """Each lane has its own threads, so that writers who wait their turn starve no look-up."""
    writes, leases, catalog = services.writes, services.leases, services.catalog
    controls, deletions = services.controls, services.deletions
    return {
        "read": {
            "Lookup": services.lookups.lookup,
            "ListNamespaces": catalog.list_namespaces,
            "ListEnvironments": catalog.list_environments,
            "ListEntries": catalog.list_entries,
            "ListBlocks": catalog.list_blocks,
        },
        "search": {"Suggest": services.suggestions.suggest},
        "survey": {"Diff": services.comparisons.diff},
        "lease": {
            "AcquireLeases": leases.acquire_leases,
            "RenewLeases": leases.renew_leases,
            "ReleaseLeases": leases.release_leases,
        },
        "write": {
            "Record": writes.record,
            "MergeEntries": writes.merge_entries,
            "RecordTuning": leases.record_tuning,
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
