"""Calls to one namespace of a server. Any failure raises `Error`."""

import json
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import grpc

from convcache._core import checks, limits
from convcache._core.environment import Environment, environment_from_proto, environment_to_proto
from convcache._core.fingerprint import FINGERPRINT_VERSION
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache.v1.service_pb2_grpc import ConvCacheServiceStub

DEFAULT_ADDRESS = "127.0.0.1:7411"

# Other writers wait while a batch is applied, so writes go in smaller batches than they may.
WRITE_BATCH = 500

# Every call is safe to repeat. One deadline covers all attempts.
_RETRY_POLICY = {
    "maxAttempts": 3,
    "initialBackoff": "0.05s",
    "maxBackoff": "0.2s",
    "backoffMultiplier": 2,
    "retryableStatusCodes": ["UNAVAILABLE"],
}
_CHANNEL_OPTIONS = [
    (
        "grpc.service_config",
        json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": _RETRY_POLICY}]}),
    ),
    # gRPC would send even loopback traffic to `http_proxy`.
    ("grpc.enable_http_proxy", 0),
    # The default grows to two minutes, which a restarted server would spend unused.
    ("grpc.max_reconnect_backoff_ms", 2000),
    # Otherwise a new channel inherits the connection, and the back-off, of any other.
    ("grpc.use_local_subchannel_pool", 1),
]


class Error(Exception):
    """The server could not be reached in time, or refused a call."""


def raise_refusal(results: Iterable[rpc.WriteResult]) -> None:
    for result in results:
        if result.HasField("error"):
            raise Error(f"the convcache server refused a write: {result.error.message}")


class Connection:
    """Connects at its first call. Thread-safe."""

    def __init__(self, address: str, namespace: str, timeout: float) -> None:
        self.address = checks.required_text("address", address)
        self.namespace = checks.required_text("namespace", namespace)
        self.timeout = timeout
        self._lock = threading.Lock()
        self._open: tuple[grpc.Channel, ConvCacheServiceStub] | None = None

    def lookup(
        self, environment: Environment, fingerprints: Sequence[bytes], max_workspace: int | None
    ) -> list[rpc.LookupResult]:
        results: list[rpc.LookupResult] = []
        # A reply may answer only the start of a batch, so go on from wherever it ended.
        while batch := fingerprints[len(results) : len(results) + limits.BATCH_ITEMS]:
            request = rpc.LookupRequest(
                namespace=self.namespace,
                environment=environment_to_proto(environment),
                fingerprints=batch,
                fingerprint_version=FINGERPRINT_VERSION,
                max_workspace=max_workspace,
            )
            results += self._call("Lookup", request).results
        return results

    def record(
        self,
        environment: Environment,
        items: Iterable[rpc.RecordItem],
        source: str,
        max_workspace: int | None = None,
    ) -> list[rpc.WriteResult]:
        results: list[rpc.WriteResult] = []
        for batch in limits.batches(items, rpc.RecordItem.ByteSize, WRITE_BATCH):
            request = rpc.RecordRequest(
                namespace=self.namespace,
                environment=environment_to_proto(environment),
                source=source,
                max_workspace=max_workspace,
                items=batch,
            )
            results += self._call("Record", request).results
        return results

    def merge_entries(
        self, environment: Environment, entries: Iterable[pb.Entry]
    ) -> list[rpc.WriteResult]:
        results: list[rpc.WriteResult] = []
        for batch in limits.batches(entries, pb.Entry.ByteSize, WRITE_BATCH):
            request = rpc.MergeEntriesRequest(
                namespace=self.namespace,
                environment=environment_to_proto(environment),
                entries=batch,
            )
            results += self._call("MergeEntries", request).results
        return results

    def entries(
        self, environment: Environment, where: rpc.EntryFilter | None = None
    ) -> Iterator[pb.Entry]:
        request = rpc.ListEntriesRequest(
            namespace=self.namespace,
            environment=environment_to_proto(environment),
            filter=where,
            page_size=limits.PAGE_ITEMS,
        )
        while True:
            page: rpc.ListEntriesResponse = self._call("ListEntries", request)
            yield from page.entries
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def environments(self) -> list[Environment]:
        request = rpc.ListEnvironmentsRequest(namespace=self.namespace)
        return list(
            map(environment_from_proto, self._call("ListEnvironments", request).environments)
        )

    def stats(self) -> rpc.GetStatsResponse:
        request = rpc.GetStatsRequest(namespace=self.namespace)
        response: rpc.GetStatsResponse = self._call("GetStats", request)
        return response

    def close(self) -> None:
        """A later call connects again."""
        with self._lock:
            if self._open:
                self._open[0].close()
                self._open = None

    def _call(self, method: str, request: object) -> Any:
        with self._lock:
            if self._open is None:
                channel = grpc.insecure_channel(self.address, options=_CHANNEL_OPTIONS)
                self._open = channel, ConvCacheServiceStub(channel)
            stub = self._open[1]
        try:
            return getattr(stub, method)(request, timeout=self.timeout)
        except grpc.RpcError as error:
            raise Error(self._explain(error)) from error

    def _explain(self, error: grpc.RpcError) -> str:
        server = f"the convcache server at {self.address}"
        match error.code():
            case grpc.StatusCode.UNAVAILABLE:
                return f"{server} is unavailable: {error.details()}"
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                return f"{server} did not answer within {self.timeout:g} s"
            case code:
                return f"{server} refused the call ({code.name}): {error.details()}"
