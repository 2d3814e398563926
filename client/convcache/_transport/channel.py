"""One gRPC channel to one address, and the translation of its failures into `Error`."""

import json
import re
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from convcache import _forks
from convcache._core import limits
from convcache._core.checks import InvalidInputError
from convcache._core.reply import Reply
from convcache._errors import (
    BadRequestError,
    Error,
    ForbiddenError,
    UnavailableError,
    UnreachableError,
)
from convcache._transport.credentials import Credentials
from convcache.v1 import service_pb2 as rpc

# Every call is safe to repeat. One deadline covers all attempts.
_RETRY_POLICY = {
    "maxAttempts": 3,
    "initialBackoff": "0.05s",
    "maxBackoff": "0.2s",
    "backoffMultiplier": 2,
    # Not CANCELLED: a fork cancels the calls under way, and a retry then crashes the child.
    "retryableStatusCodes": ["UNAVAILABLE"],
}
_OPTIONS = [
    # One reply of suggestions can repeat an environment with large tags 32 times.
    ("grpc.max_receive_message_length", 16 * limits.MiB),
    # gRPC would send even loopback traffic to `http_proxy`.
    ("grpc.enable_http_proxy", 0),
    # By default the back-off grows to two minutes, during which a restarted server is not used.
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.initial_reconnect_backoff_ms", 200),
    # Pings during a call detect a server that has gone silent, so that it gets no more calls.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Otherwise a new channel inherits the connection, and the back-off, of any other.
    ("grpc.use_local_subchannel_pool", 1),
]
_HUNG_UP = "last error.*(Socket closed|reset by peer|Broken pipe|End of TCP|CERTIFICATE_REQUIRED)"
_COMPRESSIONS = {None: None, "gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}

Stub = dict[str, Callable[..., Any]]
"""The service's methods, keyed by the name of their request message."""


class Channel:
    """A thread-safe gRPC channel that connects at its first call."""

    def __init__(self, address: str, credentials: Credentials, compression: str | None) -> None:
        if compression not in _COMPRESSIONS:
            raise InvalidInputError("compression must be 'gzip', 'deflate' or None")
        self._address = address
        self._credentials = credentials
        self._compression = _COMPRESSIONS[compression]
        self._lock = threading.Lock()
        self._open: tuple[grpc.Channel, Stub] | None = None
        _forks.watch(self)

    def send(self, request: Message, timeout: float, *, wait_for_ready: bool = False) -> Any:
        """Calls the RPC that takes this type of request, and returns its response.

        With `wait_for_ready`, a refused connection is retried until the timeout, so the call
        survives a server restart.
        """
        metadata, stub = self._credentials.metadata(self._address), self._stub()
        method = stub[request.DESCRIPTOR.name]
        call = partial(method, request, wait_for_ready=wait_for_ready, metadata=metadata)
        deadline = time.monotonic() + timeout
        try:
            try:
                return call(timeout=timeout)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.CANCELLED or self._has_closed(stub):
                    raise
            # A server that is stopping cancels the calls that it has not started, so try once more.
            return call(timeout=deadline - time.monotonic())
        except grpc.RpcError as error:
            raise self._translate(error, timeout, self._has_closed(stub)) from error
        except ValueError as error:
            raise UnavailableError("another thread closed the convcache client") from error

    def close(self) -> None:
        """Cancels the calls in flight. A later call connects again."""
        with self._lock:
            opened, self._open = self._open, None
            if opened:
                opened[0].close()

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        if self._open:
            _forks.keep_forever(self._open[0])  # Its socket is the parent's too.
            self._open = None

    def _has_closed(self, stub: Stub) -> bool:
        opened = self._open
        return opened is None or opened[1] is not stub

    def _stub(self) -> Stub:
        if _forks.grpc_is_inherited():
            raise Error(
                "this process was forked after gRPC had started, so it cannot safely reach the"
                " convcache server. Use multiprocessing's 'spawn' method, or fork before any call"
            )
        with self._lock:
            if self._open is None:
                _start_grpc()
                channel = self._connect()
                self._open = channel, _stub_of(channel)
            return self._open[1]

    def _connect(self) -> grpc.Channel:
        # round_robin spreads calls over all addresses of a DNS name. For localhost it would keep
        # retrying the IP version that the server does not listen on.
        policy = "pick_first" if self._address.startswith("localhost:") else "round_robin"
        config = {
            "methodConfig": [{"name": [{}], "retryPolicy": _RETRY_POLICY}],
            "loadBalancingConfig": [{policy: {}}],
        }
        options = [*_OPTIONS, ("grpc.service_config", json.dumps(config))]
        if (pems := self._credentials.pems()) is None:
            return grpc.insecure_channel(self._address, options, self._compression)
        if name := self._credentials.tls_server_name:
            options.append(("grpc.ssl_target_name_override", name))
        tls = grpc.ssl_channel_credentials(*pems)
        return grpc.secure_channel(self._address, tls, options, self._compression)

    def _translate(self, error: grpc.RpcError, timeout: float, was_closed: bool) -> Error:
        server, code = f"the convcache server at {self._address}", error.code()
        match code:
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                return UnavailableError(f"{server} did not answer within {timeout:g} s")
            case grpc.StatusCode.RESOURCE_EXHAUSTED if "larger than max" in (error.details() or ""):
                return Error(f"a message to or from {server} is too large: {error.details()}")
            case (
                grpc.StatusCode.UNAVAILABLE
                | grpc.StatusCode.CANCELLED
                | grpc.StatusCode.RESOURCE_EXHAUSTED
                | grpc.StatusCode.UNKNOWN
            ):
                kind = UnavailableError if was_closed else UnreachableError
                return kind(f"{server} is unavailable: {error.details()}{self._hint(error)}")
            case grpc.StatusCode.INVALID_ARGUMENT:
                return BadRequestError(error.details())
            case grpc.StatusCode.FAILED_PRECONDITION | grpc.StatusCode.PERMISSION_DENIED:
                return ForbiddenError(f"{server} refused the call: {error.details()}")
        return Error(f"{server} refused the call ({code.name}): {error.details()}")

    def _hint(self, error: grpc.RpcError) -> str:
        """Returns advice on TLS if the server hung up, which is all it does on a TLS mismatch."""
        credentials = self._credentials
        if credentials.tls_cert or not re.search(_HUNG_UP, error.details() or ""):
            return ""
        if credentials.tls:
            return ". If it wants mutual TLS, set CONVCACHE_TLS_CERT and CONVCACHE_TLS_KEY"
        return ". If it uses TLS, set CONVCACHE_TLS=1 or CONVCACHE_TLS_CA"


def _start_grpc() -> None:
    """Keeps gRPC running for the rest of the process, by holding an idle channel.

    gRPC shuts down when its last channel closes, and restarts with the next. After such a restart,
    a fork can deadlock the parent inside gRPC's fork handler.
    """
    if not _forks.grpc_has_started():
        _forks.keep_forever(grpc.insecure_channel("unix:never-connected"))


def _stub_of(channel: grpc.Channel) -> Stub:
    """Returns a stub like the generated one, except that Lookup returns a `Reply`."""
    service = rpc.DESCRIPTOR.services_by_name["ConvCacheService"]
    return {
        method.input_type.name: channel.unary_unary(
            f"/{service.full_name}/{method.name}",
            getattr(rpc, method.input_type.name).SerializeToString,
            Reply if method.name == "Lookup" else getattr(rpc, method.output_type.name).FromString,
        )
        for method in service.methods
    }
