"""Maps each RPC to its service method, its thread pool and the role that it needs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import Message

from convcache_server import metrics
from convcache_server.access import Authenticator
from convcache_server.rpc.calls import SERVICE, CallPool, Method, Unary
from convcache_server.rpc.quick import QuickCalls
from convcache_server.rpc.streams import OpenStreams, Streams
from convcache_server.rpc.watching import Watching
from convcache_server.service import Services
from convcache_server.store import EnvironmentKey, Role


class Route(NamedTuple):
    method: Callable[[Any], Message | bytes]
    pool: str
    role: Role = Role.ADMIN


def handler(
    services: Services,
    authenticator: Authenticator,
    pools: dict[str, CallPool],
    open_streams: OpenStreams,
) -> grpc.GenericRpcHandler:
    """Returns the handler of every RPC of ConvCacheService."""
    quick = QuickCalls(services, pools)
    watching = Watching(services)
    streams = Streams(services, quick, watching, open_streams)

    def on_commit(env_key: EnvironmentKey) -> None:
        metrics.commits.inc()
        watching.poke(env_key)

    def method(name: str, pool: str, role: Role) -> Method:
        return Method(name, role, authenticator, pools[pool])

    services.store.on_commit = on_commit
    handlers = {
        name: Unary(method(name, pool, role), partial(pools[pool].finish, work)).handler
        for name, (work, pool, role) in _on_threads(services).items()
    }
    lookup = method("Lookup", "read", Role.READ)
    acquire = method("AcquireLeases", "lease", Role.WRITE)
    for each, answer in (
        (lookup, quick.lookup),
        (acquire, quick.acquire_leases),
        (method("ListChanges", "read", Role.READ), quick.list_changes),
        (method("ReportUsage", "read", Role.READ), quick.report_usage),
    ):
        handlers[each.name] = Unary(each, answer).handler
    # A stream's requests count as calls of the unary method that they stand for.
    for name, body, counted_as in (
        ("LookupStream", streams.look_up, lookup),
        ("AwaitLeases", streams.await_leases, acquire),
        ("Follow", streams.follow, method("Follow", "read", Role.READ)),
    ):
        handlers[name] = streams.handler(name, counted_as, body)
    return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)


def _on_threads(services: Services) -> dict[str, Route]:
    writes, leases, catalog = services.writes, services.leases, services.catalog
    controls, wanted = services.controls, services.wanted
    return {
        "ListNamespaces": Route(catalog.list_namespaces, "read", Role.READ),
        "ListEnvironments": Route(catalog.list_environments, "read", Role.READ),
        "ListEntries": Route(catalog.list_entries, "read", Role.READ),
        "ListBlocks": Route(catalog.list_blocks, "read", Role.READ),
        "ListHistory": Route(catalog.list_history, "read", Role.READ),
        "Want": Route(wanted.want, "read", Role.READ),
        "ListWanted": Route(wanted.list_wanted, "survey", Role.READ),
        "Suggest": Route(services.suggestions.suggest, "search", Role.READ),
        "Diff": Route(services.comparisons.diff, "survey", Role.READ),
        "GetStats": Route(catalog.get_stats, "write", Role.READ),  # It saves the counts first.
        "LeaseWanted": Route(wanted.lease_wanted, "lease", Role.WRITE),
        "RenewLeases": Route(leases.renew_leases, "lease", Role.WRITE),
        "ReleaseLeases": Route(leases.release_leases, "lease", Role.WRITE),
        "Record": Route(writes.record, "write", Role.WRITE),
        "RecordTuning": Route(leases.record_tuning, "write", Role.WRITE),
        "MergeEntries": Route(writes.merge_entries, "write"),  # Admin, as an entry can hold a pin.
        "Pin": Route(controls.pin, "write"),
        "Unpin": Route(controls.unpin, "write"),
        "Block": Route(controls.block, "write"),
        "Unblock": Route(controls.unblock, "write"),
        "ForgetSource": Route(controls.forget_source, "write"),
        "BlockSource": Route(controls.block_source, "write"),
        "UnblockSource": Route(controls.unblock_source, "write"),
        "Freeze": Route(controls.freeze, "write"),
        "Forget": Route(controls.forget, "write"),
        "Prune": Route(controls.prune, "write"),
        "DeleteNamespace": Route(controls.delete_namespace, "write"),
    }
