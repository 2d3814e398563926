"""The channel to the local cache, whose server runs only while it is needed."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import Message

from convcache._local.server import LocalServer
from convcache._transport.channel import Channel
from convcache._transport.credentials import Credentials
from convcache._transport.replicas import StreamOptions
from convcache.v1 import service_pb2 as rpc


class LocalChannel(Channel):
    """Only this user can reach the socket, so it needs no token and no TLS."""

    _if_late = "If that lasts, kill `convcache_server local`, and the next call starts it again"

    def __init__(self, address: str, compression: str | None) -> None:
        super().__init__("unix:", Credentials(), compression)
        self.server, self._name = LocalServer(address), "the local cache"

    def send(self, request: Message, timeout: float, *, wait_for_ready: bool = False) -> Any:
        if (saved := self._saved_response(request)) is not None:
            return saved
        with self.server.in_use(timeout):
            return super().send(request, timeout, wait_for_ready=wait_for_ready)

    def _listen(
        self, method: str, request: Message, timeout: float, options: StreamOptions
    ) -> Iterator[Any]:
        with self.server.in_use(timeout):
            yield from super()._listen(method, request, timeout, options)

    def _target(self) -> str:
        return f"unix:{self.server.socket}"

    def _hint(self, details: str) -> str:
        return ". Its server has stopped, and the next call starts it again"

    def _saved_response(self, request: Message) -> Message | None:
        """Answers the calls that `run` makes before its job, if that needs no server."""
        match request:
            case rpc.ListEnvironmentsRequest(page_token="") if (
                saved := self.server.saved_listings()
            ):
                return saved.environments.get(request.namespace, rpc.ListEnvironmentsResponse())
            case rpc.ListNamespacesRequest(page_token="", without_counts=True):
                return saved.namespaces if (saved := self.server.saved_listings()) else None
        return None
