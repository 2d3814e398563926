"""Maps each RPC to its service method, its thread pool and the role that it needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from google.protobuf.message import Message

from convcache_server.service import Services
from convcache_server.store import Role

# Each pool has its own threads, so that writers waiting for a lock cannot starve look-ups. Searches
# and diffs keep a connection and a core busy, so they get few. The names appear in metrics.
POOL_THREADS = {"read": 16, "search": 2, "survey": 1, "lease": 16, "write": 16}


class Route(NamedTuple):
    method: Callable[[Any], Message | bytes]
    """Takes the request and returns the response, which may already be serialized."""
    pool: str
    role: Role = Role.ADMIN


def routes(services: Services) -> dict[str, Route]:
    """Returns the route of each RPC, by name."""
    writes, leases, catalog = services.writes, services.leases, services.catalog
    controls, deletions = services.controls, services.deletions
    return {
        "Lookup": Route(services.lookups.lookup, "read", Role.READ),
        "ListNamespaces": Route(catalog.list_namespaces, "read", Role.READ),
        "ListEnvironments": Route(catalog.list_environments, "read", Role.READ),
        "ListEntries": Route(catalog.list_entries, "read", Role.READ),
        "ListBlocks": Route(catalog.list_blocks, "read", Role.READ),
        "Suggest": Route(services.suggestions.suggest, "search", Role.READ),
        "Diff": Route(services.comparisons.diff, "survey", Role.READ),
        "GetStats": Route(catalog.get_stats, "write", Role.READ),  # It saves the counts first.
        "AcquireLeases": Route(leases.acquire_leases, "lease", Role.WRITE),
        "RenewLeases": Route(leases.renew_leases, "lease", Role.WRITE),
        "ReleaseLeases": Route(leases.release_leases, "lease", Role.WRITE),
        "Record": Route(writes.record, "write", Role.WRITE),
        "RecordTuning": Route(leases.record_tuning, "write", Role.WRITE),
        "MergeEntries": Route(writes.merge_entries, "write"),  # Admin, as an entry can hold a pin.
        "Pin": Route(controls.pin, "write"),
        "Unpin": Route(controls.unpin, "write"),
        "Block": Route(controls.block, "write"),
        "Unblock": Route(controls.unblock, "write"),
        "Freeze": Route(controls.freeze, "write"),
        "Forget": Route(deletions.forget, "write"),
        "Prune": Route(deletions.prune, "write"),
        "DeleteNamespace": Route(deletions.delete_namespace, "write"),
    }
