"""Builds the service's requests, splits them into batches, and follows pages."""

import functools
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from google.protobuf.message import Message

from convcache._core import checks, limits, local_cache
from convcache._core.answer import Answer, Reply
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment, environment_to_proto
from convcache._core.fingerprint import FINGERPRINT_VERSION
from convcache._core.problem import Problem
from convcache._errors import UnreachableError
from convcache._transport.credentials import Credentials
from convcache._transport.replicas import Replicas, StreamOptions, split_address
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc

if TYPE_CHECKING:
    from convcache._local.server import LocalServer

M = TypeVar("M", bound=Message)

_LONG_CALL_SECONDS = 3600
_RECONNECT_SECONDS = 0.25

_as_proto = functools.lru_cache(64)(environment_to_proto)


class RpcClient:
    """Sends requests about one namespace. Every failure raises `Error`. Thread-safe."""

    def __init__(
        self,
        address: str,
        namespace: str,
        timeout: float,
        credentials: Credentials | None = None,
        compression: str | None = None,
    ) -> None:
        # Imported here, since gRPC doubles the import time and many processes never connect: data
        # loaders, for example, or readers of a snapshot.
        from convcache._transport.channel import Channel

        self.address = checks.required_text("address", address, limit=limits.MiB)
        self.namespace = checks.required_text("namespace", namespace)
        self.timeout = timeout
        self.credentials = credentials or Credentials()
        self.compression = compression
        if not (targets := split_address(address)):
            raise InvalidInputError("address must be HOST:PORT, or several with commas between")
        channels = [Channel(target, self.credentials, compression) for target in targets]
        self.local: LocalServer | None = None
        """The server, if the address is the local cache's."""
        if local_cache.is_local(address):
            if sys.platform != "linux":
                raise InvalidInputError("the local cache needs Linux; use `convcache-server serve`")
            from convcache._transport.local import LocalChannel

            channels = [channel := LocalChannel(address, compression)]
            self.local = channel.server
        self._replicas = Replicas(channels, self.probe())

    def request(self, kind: type[M], environment: Environment | None, **fields: Any) -> M:
        """Returns a request of type `kind` for this namespace, and any environment of it."""
        fields["namespace"] = self.namespace
        if environment is not None:
            fields["environment"] = _as_proto(environment)
        return kind(**fields)

    def send(self, request: Message, *, wait_for_ready: bool = False) -> Any:
        return self._replicas.send(request, self.timeout, wait_for_ready=wait_for_ready)

    def call(self, kind: type[Message], environment: Environment | None, **fields: Any) -> Any:
        return self.send(self.request(kind, environment, **fields))

    def send_long(self, request: Message) -> Any:
        """Sends a request that may take minutes. A silent server still fails within `timeout`."""
        long = max(self.timeout, _LONG_CALL_SECONDS)
        return self._replicas.send_long(request, self.timeout, long)

    def call_long(self, kind: type[Message], environment: Environment | None, **fields: Any) -> Any:
        return self.send_long(self.request(kind, environment, **fields))

    def await_leases(
        self, request: rpc.AcquireLeasesRequest, is_over: Callable[[], bool]
    ) -> Iterator[rpc.AcquireLeasesResponse]:
        """Yields responses until there is no reason to wait, `is_over`, or the stream breaks."""
        # Waits out a restart: workers that gave up now would each tune alone, and disagree.
        options = StreamOptions(is_over, wait_for_ready=True)
        return self._replicas.listen("await_leases", request, self.timeout, options)

    def follow(
        self, environment: Environment, cursor: str, is_over: Callable[[], bool]
    ) -> Generator[rpc.FollowResponse, None, None]:
        """Yields an environment's changes since a cursor, across reconnects, until `is_over`."""
        request = self.request(rpc.FollowRequest, environment, cursor=cursor)
        give_up = time.monotonic() + self.timeout
        while not is_over():
            try:
                for change in self._replicas.listen(
                    "follow", request, self.timeout, StreamOptions(is_over)
                ):
                    if change.HasField("blocks"):
                        yield change
                        request.cursor = change.cursor
                give_up = time.monotonic() + self.timeout
            except UnreachableError:
                if time.monotonic() > give_up:
                    raise
            time.sleep(0 if is_over() else _RECONNECT_SECONDS)

    def probe(self) -> Message:
        """Returns a cheap request that any token may send."""
        return rpc.ListEnvironmentsRequest(namespace=self.namespace, page_size=1)

    def pages(self, request: Any, size: int | None = None) -> Iterator[Any]:
        """Yields each page of a listing."""
        request.page_size = size or limits.PAGE_ITEMS
        while True:
            yield (page := self.send(request))
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def close(self) -> None:
        self._replicas.close()

    def lookup_request(
        self, environment: Environment, fingerprints: Sequence[bytes], max_workspace: int | None
    ) -> rpc.LookupRequest:
        fields = {"fingerprints": fingerprints, "fingerprint_version": FINGERPRINT_VERSION}
        return self.request(rpc.LookupRequest, environment, max_workspace=max_workspace, **fields)

    def lookup(
        self,
        environment: Environment,
        fingerprints: Sequence[bytes],
        max_workspace: int | None,
        *,
        will_tune: bool = False,
        repeated: bool = False,
        read: Callable[[Reply], list[Any]] = Reply.results,
    ) -> list[Any]:
        """Returns each fingerprint's `LookupResult`, or whatever else `read` takes from a reply."""
        results: list[Any] = []
        size = limits.BATCH_ITEMS
        # A reply may answer only the start of a batch, so go on from wherever it ended. Asking for
        # far more than fits would have the server read the same keys again and again.
        while batch := fingerprints[len(results) : len(results) + size]:
            request = self.lookup_request(environment, batch, max_workspace)
            request.will_tune, request.repeated = will_tune, repeated
            results += (answered := read(self.send(request)))
            size = min(2 * len(answered), limits.BATCH_ITEMS)
        return results

    def answers(
        self, environment: Environment, fingerprints: Sequence[bytes], max_workspace: int | None
    ) -> list[Answer | None]:
        """Looks problems up like `lookup`, but returns only the answers, which is faster."""
        return self.lookup(environment, fingerprints, max_workspace, read=Reply.answers)

    def blocks(self, environment: Environment, *, inherited: bool = False) -> list[pb.Selector]:
        pages = self.pages(self.request(rpc.ListBlocksRequest, environment, inherited=inherited))
        return [block for page in pages for block in page.blocks.selectors]

    def want(
        self, environment: Environment, asks: Iterable[tuple[Problem, int]], *, durable: bool
    ) -> None:
        for batch in want_batches(asks):
            self.call(rpc.WantRequest, environment, items=batch, durable=durable)

    def wanted(
        self,
        environment: Environment,
        limit: int,
        source: str = "",
        like_version: str | None = None,
        job: str = "",
    ) -> list[rpc.Wanted]:
        fields = {"limit": limit, "source": source, "like_version": like_version, "job": job}
        return list(self.call_long(rpc.ListWantedRequest, environment, **fields).wanted)


def want_batches(
    asks: Iterable[tuple[Problem, int]], *, guessed: bool = False
) -> Iterator[list[rpc.WantRequest.Item]]:
    """Yields the items of requests for these misses, without those that the list cannot hold."""
    items = (
        rpc.WantRequest.Item(problem=p.to_proto(), asks=min(n, 2**32 - 1), guessed=guessed)
        for p, n in asks
    )
    small = (item for item in items if item.ByteSize() <= limits.WANTED_BYTES)
    return limits.batches(small, rpc.WantRequest.Item.ByteSize, limits.PAGE_ITEMS)
