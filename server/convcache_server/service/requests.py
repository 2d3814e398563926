"""Reads the fields that many requests share."""

import functools
from typing import Protocol

from google.protobuf.timestamp_pb2 import Timestamp

from convcache._core import checks, limits
from convcache._core.environment import DEFAULT_NAMESPACE, Environment, environment_from_proto
from convcache._core.fingerprint import fingerprint, normalize_problem
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.store import EnvironmentKey

_INVALID_ARGUMENT = 3  # gRPC's status code.
_DEFAULT_PAGE = 100


class _InNamespace(Protocol):
    namespace: str


class _InEnvironment(_InNamespace, Protocol):
    @property
    def environment(self) -> pb.Environment: ...


class _Paged(Protocol):
    page_size: int


def namespace_of(request: _InNamespace) -> str:
    return checks.text("namespace", request.namespace) or DEFAULT_NAMESPACE


def env_key_of(request: _InEnvironment) -> EnvironmentKey:
    request.environment.DiscardUnknownFields()  # Otherwise they would fill the lru_cache below.
    serialized = request.environment.SerializeToString()
    return EnvironmentKey(namespace_of(request), _environment(serialized))


@functools.lru_cache(256)
def _environment(serialized: bytes) -> Environment:
    return environment_from_proto(pb.Environment.FromString(serialized))


def limit_of(
    request: rpc.LookupRequest | rpc.SuggestRequest | rpc.RecordRequest | rpc.RecordTuningRequest,
) -> int | None:
    """Returns the request's workspace limit, or None if it has none."""
    if not request.HasField("max_workspace"):
        return None
    return checks.integer("max_workspace", request.max_workspace)


def page_size_of(request: _Paged) -> int:
    return min(request.page_size or _DEFAULT_PAGE, limits.PAGE_ITEMS)


def key_of(problem: pb.Problem) -> bytes:
    """Normalizes the problem in place, and returns its fingerprint."""
    with checks.within("problem"):
        normalize_problem(problem)
    return fingerprint(problem)


def now() -> Timestamp:
    instant = Timestamp()
    instant.GetCurrentTime()
    return instant


def refusal(error: Exception | str, code: int = _INVALID_ARGUMENT) -> rpc.Status:
    return rpc.Status(code=code, message=str(error))
