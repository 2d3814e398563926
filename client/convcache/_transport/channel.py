"""One gRPC channel to one address, and the translation of its failures into `Error`."""

import json
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from convcache import _forks
from convcache._core import limits
from convcache._core.answer import Reply
from convcache._core.checks import InvalidInputError
from convcache._errors import (
    BadRequestError,
    Error,
    ForbiddenError,
    SilenceError,
    UnavailableError,
    UnreachableError,
)
from convcache._transport.credentials import Credentials
from convcache._transport.replicas import StreamOptions
from convcache._transport.streams import ChannelClosedError, LookupStream, NoThreadError, Stream
from convcache.v1 import service_pb2 as rpc

# Every call is safe to repeat. One deadline covers all attempts.
_RETRY_POLICY = {
    "maxAttempts": 3,
    "initialBackoff": "0.05s",
    "maxBackoff": "0.2s",
    "backoffMultiplier": 2,
    # Not CANCELLED: a fork cancels the calls under way, and a retry then crashes the child.
    # Behind one DNS name, the retry of a call that an overloaded replica refused goes to another.
    "retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED"],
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
# How long we make only unary calls, once this process or the server had no room for a stream.
_NO_THREAD_SECONDS, _CROWDED_SECONDS = 60, 5
_STREAMS = {
    "LookupStream": "stream_stream",
    "AwaitLeases": "unary_stream",
    "Follow": "unary_stream",
}
_SERVICE = rpc.DESCRIPTOR.services_by_name["ConvCacheService"]
_HUNG_UP = "last error.*(Socket closed|reset by peer|Broken pipe|End of TCP|CERTIFICATE_REQUIRED)"
_CAUSES = {
    "Connection refused|No such file or directory": "nothing listens there",
    "Network is unreachable|No route to host|Cannot assign": "this host has no route to it",
    "DNS resolution failed|errors resolving|lookup failed": "its name cannot be resolved",
}
_ONE_SERVER = r"unix(-abstract)?:.*|(ipv[46]:|dns:///)?(localhost|[0-9.]+|\[.*\])(:[0-9]+)?"
_CLOSED = "another thread closed the convcache client"
_COMPRESSIONS = {None: None, "gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}

Stub = dict[str, Callable[..., Any]]
"""The service's methods, by name."""


class Channel(_forks.ForkAware):
    """A thread-safe gRPC channel that connects at its first call."""

    _if_late = (
        "Check that it runs and that this host can reach it, or set CONVCACHE_SERVER to another"
        " address, or to 'local' for a cache on this host"
    )

    def __init__(self, address: str, credentials: Credentials, compression: str | None) -> None:
        if compression not in _COMPRESSIONS:
            raise InvalidInputError("compression must be 'gzip', 'deflate' or None")
        self._address, self._name = address, f"the convcache server at {address}"
        self._credentials = credentials
        self._compression = _COMPRESSIONS[compression]
        self._open: tuple[grpc.Channel, Stub] | None = None
        self._replaced: grpc.Channel | None = None
        self._replaced_at = 0.0
        self._lookups: LookupStream | None = None
        self._unary_until = self.crowded_until = 0.0
        super().__init__()

    def send(self, request: Message, timeout: float, *, wait_for_ready: bool = False) -> Any:
        """Calls the RPC that takes this type of request, and returns its response.

        With `wait_for_ready`, a refused connection is retried until the timeout, so the call
        survives a server restart.
        """
        deadline = time.monotonic() + timeout
        if isinstance(request, rpc.LookupRequest) and (reply := self._look_up(request, timeout)):
            return reply
        return self._call(request, timeout, deadline, wait_for_ready)

    def await_leases(
        self, request: rpc.AcquireLeasesRequest, timeout: float, options: StreamOptions
    ) -> Iterator[rpc.AcquireLeasesResponse]:
        """Yields the responses of AwaitLeases, or else the one of AcquireLeases."""
        deadline = time.monotonic() + timeout
        has_begun = False
        if time.monotonic() >= self._unary_until:
            # If the stream breaks later, the caller asks again, and perhaps another replica.
            with suppress(grpc.RpcError, NoThreadError):
                for response in self._listen("AwaitLeases", request, timeout, options):
                    has_begun = True
                    yield response
        if not has_begun:
            yield self._call(request, timeout, deadline, options.wait_for_ready)

    def follow(
        self, request: rpc.FollowRequest, timeout: float, options: StreamOptions
    ) -> Iterator[rpc.FollowResponse]:
        """Yields the responses of Follow. It raises only if the first fails, or one is late."""
        has_begun = False
        try:
            for response in self._listen("Follow", request, timeout, options):
                has_begun = True
                yield response
        except grpc.RpcError as error:
            if not has_begun:
                raise self._translate(error, timeout, was_closed=False) from error
        except NoThreadError:
            raise UnavailableError("this process cannot start the threads of a stream") from None

    def _listen(
        self, method: str, request: Message, timeout: float, options: StreamOptions
    ) -> Iterator[Any]:
        """Yields a stream's responses. After the first, it ends when the caller says so."""
        stream = Stream(
            partial(self._opener(method), request, wait_for_ready=options.wait_for_ready)
        )
        try:
            stream.start()
            with self._stream_errors(timeout):
                response = stream.receive(timeout)
            while response:
                yield response
                if not response.next_seconds:
                    return
                with self._stream_errors(timeout):
                    response = stream.await_next(
                        response.next_seconds + timeout, options.should_stop
                    )
        finally:
            stream.cancel()

    def _look_up(self, request: rpc.LookupRequest, timeout: float) -> Any:
        """Returns the stream's reply. On None, a unary call gets the reply or the real error."""
        # Other threads make unary calls, and so never queue behind the one that has the stream.
        if time.monotonic() < self._unary_until or not self._looking_up.acquire(blocking=False):
            return None
        try:
            if not ((lookups := self._lookups) and lookups.is_usable):
                if lookups:
                    lookups.close()
                lookups = self._lookups = LookupStream(self._opener("LookupStream"))
            with suppress(grpc.RpcError, NoThreadError), self._stream_errors(timeout):
                try:
                    return lookups.exchange(request, timeout)
                except Exception:
                    lookups.close()
                    # The call is also the error, which holds the job's frames.
                    self._lookups = None
                    raise
        finally:
            self._looking_up.release()

    def _opener(self, method: str) -> Callable[..., Any]:
        metadata = self._credentials.metadata(self._address)
        return partial(self._stub()[method], metadata=metadata)

    @contextmanager
    def _stream_errors(self, timeout: float) -> Iterator[None]:
        """Lets a `grpc.RpcError` through only if the request is worth making again."""
        try:
            yield
        except queue.Empty:
            raise self._late(timeout) from None
        except (grpc.RpcError, ChannelClosedError) as error:
            if self._open is None or isinstance(error, ChannelClosedError):
                raise UnavailableError(_CLOSED) from error
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                self._unary_until = self.crowded_until = time.monotonic() + _CROWDED_SECONDS
            raise
        except NoThreadError:
            # Closing the channel would wait for the thread that never started.
            with self._lock:
                _forks.keep_forever(self._open)
                self._open, self._unary_until = None, time.monotonic() + _NO_THREAD_SECONDS
            raise

    def _call(self, request: Message, timeout: float, deadline: float, wait_for_ready: bool) -> Any:
        metadata, stub = self._credentials.metadata(self._address), self._stub()
        method = stub[request.DESCRIPTOR.name.removesuffix("Request")]
        call = partial(method, request, wait_for_ready=wait_for_ready, metadata=metadata)
        try:
            try:
                return call(timeout=deadline - time.monotonic())
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.CANCELLED or self._has_closed(stub):
                    raise
            # A server that is stopping cancels the calls that it has not started, so try once more.
            return call(timeout=deadline - time.monotonic())
        except grpc.RpcError as error:
            raise self._translate(error, timeout, self._has_closed(stub)) from error
        except ValueError as error:
            if not self._has_closed(stub):
                raise  # It is not gRPC's. A signal handler of the job may have raised it.
            raise UnavailableError(_CLOSED) from error

    def close(self) -> None:
        """Cancels the calls in flight. A later call connects again."""
        with self._lock:
            opened, self._open, self._lookups = self._open, None, None
            replaced, self._replaced = self._replaced, None
            for channel in filter(None, (opened and opened[0], replaced)):
                channel.close()

    @property
    def may_reach_several(self) -> bool:
        """Whether the address is a DNS name, or a list in gRPC's syntax, and not one server."""
        return "," in self._address or not re.fullmatch(_ONE_SERVER, self._address)

    def reconnect(self, unless_since: float) -> None:
        """Sends later calls over new connections, unless another thread has just seen to that.

        gRPC goes on giving calls to a replica that has fallen silent, until a ping times out. But
        such a replica completes no new handshake. The calls in flight stay where they are.
        """
        with self._lock:
            if self._open and self._replaced_at < unless_since:
                channel = self._connect()
                if self._replaced:
                    self._replaced.close()
                self._replaced, self._replaced_at = self._open[0], time.monotonic()
                self._open, self._lookups = (channel, _stub_of(channel)), None

    def reset_for_process(self) -> None:
        self._lock, self._looking_up = threading.Lock(), threading.Lock()
        if self._open or self._replaced:
            # Their sockets are the parent's too.
            _forks.keep_forever((self._open, self._replaced, self._lookups))
            self._open = self._replaced = self._lookups = None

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

    def _target(self) -> str:
        return self._address

    def _connect(self) -> grpc.Channel:
        # round_robin spreads calls over all addresses of a DNS name. For localhost it would keep
        # retrying the IP version that the server does not listen on, and likewise a closed socket.
        target = self._target()
        policy = "pick_first" if target.startswith(("localhost:", "unix:")) else "round_robin"
        config = {
            "methodConfig": [
                {"name": [{}], "retryPolicy": _RETRY_POLICY},
                {"name": [{"service": _SERVICE.full_name, "method": name} for name in _STREAMS]},
            ],
            "loadBalancingConfig": [{policy: {}}],
        }
        options = [*_OPTIONS, ("grpc.service_config", json.dumps(config))]
        if (pems := self._credentials.pems()) is None:
            return grpc.insecure_channel(target, options, self._compression)
        if name := self._credentials.tls_server_name:
            options.append(("grpc.ssl_target_name_override", name))
        tls = grpc.ssl_channel_credentials(*pems)
        return grpc.secure_channel(target, tls, options, self._compression)

    def _translate(self, error: grpc.RpcError, timeout: float, was_closed: bool) -> Error:
        server, code = self._name, error.code()
        match code:
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                return self._late(timeout)
            case grpc.StatusCode.RESOURCE_EXHAUSTED if "larger than max" in (error.details() or ""):
                return Error(f"a message to or from {server} is too large: {error.details()}")
            case (
                grpc.StatusCode.UNAVAILABLE
                | grpc.StatusCode.CANCELLED
                | grpc.StatusCode.RESOURCE_EXHAUSTED
                | grpc.StatusCode.UNKNOWN
            ):
                kind = UnavailableError if was_closed else UnreachableError
                details = error.details() or ""
                plain = (text for sign, text in _CAUSES.items() if re.search(sign, details))
                return kind(f"{server} is unavailable: {next(plain, details)}{self._hint(details)}")
            case grpc.StatusCode.INVALID_ARGUMENT:
                return BadRequestError(error.details())
            case grpc.StatusCode.FAILED_PRECONDITION | grpc.StatusCode.PERMISSION_DENIED:
                return ForbiddenError(f"{server} refused the call: {error.details()}")
        return Error(f"{server} refused the call ({code.name}): {error.details()}")

    def _late(self, timeout: float) -> Error:
        return SilenceError(f"{self._name} did not answer within {timeout:g} s. {self._if_late}")

    def _hint(self, details: str) -> str:
        """Says what to do about an absent server, or one that hung up, as on a TLS mismatch."""
        credentials = self._credentials
        if any(re.search(sign, details) for sign in _CAUSES):
            return (
                ". Start it (convcache-server serve), or set CONVCACHE_SERVER to another address,"
                " or to 'local' for a cache on this host"
            )
        if credentials.tls_cert or not re.search(_HUNG_UP, details):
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
    """Returns a stub like the generated one, except that look-ups return a `Reply`."""
    return {
        method.name: getattr(channel, _STREAMS.get(method.name, "unary_unary"))(
            f"/{_SERVICE.full_name}/{method.name}",
            getattr(rpc, method.input_type.name).SerializeToString,
            Reply
            if method.output_type.name == "LookupResponse"
            else getattr(rpc, method.output_type.name).FromString,
        )
        for method in _SERVICE.methods
    }
