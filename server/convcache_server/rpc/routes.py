"""Maps each RPC to its service method, its thread pool and the role that it needs."""

from collections.abc import Callable
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, NamedTuple

import grpc

from convcache_server.access import Authenticator
from convcache_server.rpc.calls import SERVICE, CallPool, Method, unary_handler
from convcache_server.rpc.quick import QuickCalls
from convcache_server.rpc.streams import OpenStreams, Streams
from convcache_server.service import Services
from convcache_server.store import Role


class Route(NamedTuple):
    method: Callable[[Any], Any]
    """A coroutine function runs on the event loop, and any other on one of the pool's threads."""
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
    methods, handlers = {}, {}
    for name, (work, pool, role) in _unary_routes(services, quick).items():
        methods[name] = Method(name, role, authenticator, pools[pool])
        answer = work if iscoroutinefunction(work) else partial(pools[pool].finish, work)
        handlers[name] = unary_handler(methods[name], answer)
    streams = Streams(services, quick, open_streams)
    # A stream's requests count as calls of the unary method that they stand for.
    for name, body, counted_as in (
        ("LookupStream", streams.look_up, methods["Lookup"]),
        ("AwaitLeases", streams.await_leases, methods["AcquireLeases"]),
        ("Follow", streams.follow, Method("Follow", Role.READ, authenticator, pools["read"])),
    ):
        handlers[name] = streams.handler(name, counted_as, body)
    return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)


def _unary_routes(services: Services, quick: QuickCalls) -> dict[str, Route]:
    writes, leases, catalog = services.writes, services.leases, services.catalog
    controls, wanted = services.controls, services.wanted
    return {
        "Lookup": Route(quick.lookup, "read", Role.READ),
        "ListChanges": Route(quick.list_changes, "read", Role.READ),
        "ReportUsage": Route(services.jobs.report_usage, "read", Role.READ),
        "ListNamespaces": Route(catalog.list_namespaces, "read", Role.READ),
        "ListEnvironments": Route(catalog.list_environments, "read", Role.READ),
        "ListEntries": Route(catalog.list_entries, "read", Role.READ),
        "ListBlocks": Route(catalog.list_blocks, "read", Role.READ),
        "ListHistory": Route(catalog.list_history, "read", Role.READ),
        "Want": Route(wanted.want, "read", Role.READ),
        "ListWanted": Route(wanted.list_wanted, "survey", Role.READ),
        "Suggest": Route(services.suggest, "search", Role.READ),
        "Diff": Route(services.comparisons.diff, "survey", Role.READ),
        "GetStats": Route(catalog.get_stats, "write", Role.READ),  # It saves the counts first.
        "ListJobs": Route(services.jobs.list_jobs, "write", Role.READ),  # So do these two.
        "GetJob": Route(services.jobs.get_job, "write", Role.READ),
        "AcquireLeases": Route(quick.acquire_leases, "lease", Role.WRITE),
        "LeaseWanted": Route(wanted.lease_wanted, "lease", Role.WRITE),
        "RenewLeases": Route(leases.renew_leases, "lease", Role.WRITE),
        "ReleaseLeases": Route(leases.release_leases, "lease", Role.WRITE),
        "Record": Route(writes.record, "write", Role.WRITE),
        "RecordTuning": Route(leases.record_tuning, "write", Role.WRITE),
        "MergeEntries": Route(writes.merge_entries, "write"),  # Admin, as an entry can hold a pin.
        "Pin": Route(controls.pin, "write"),
        "Unpin": Route(controls.unpin, "write"),
        "ClearReports": Route(controls.clear_reports, "write"),
        "Block": Route(services.blocking.block, "write"),
        "Unblock": Route(services.blocking.unblock, "write"),
        "ForgetSource": Route(controls.forget_source, "write"),
        "BlockSource": Route(controls.block_source, "write"),
        "UnblockSource": Route(controls.unblock_source, "write"),
        "Freeze": Route(controls.freeze, "write"),
        "Forget": Route(controls.forget, "write"),
        "Prune": Route(controls.prune, "write"),
        "DeleteNamespace": Route(controls.delete_namespace, "write"),
    }
