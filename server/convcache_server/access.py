"""Authentication and authorization: who is calling, and what their token allows."""

import hashlib
import re
import secrets
import time
from collections.abc import Iterator

from google.protobuf.message import Message

from convcache._core import checks
from convcache._core.checks import InvalidInputError
from convcache._core.environment import DEFAULT_NAMESPACE
from convcache.v1 import service_pb2 as rpc
from convcache_server.errors import ForbiddenError, UnauthenticatedError
from convcache_server.store import Grant, Role, Tokens

# How long a valid token is cached, and so how long it still works after it is revoked.
RECHECK_SECONDS = 2

ANYONE = Grant("anyone", Role.ADMIN, ())

_PREFIX = "cct_"
_BEARER = re.compile(rf"(?i:bearer) +({_PREFIX}[\w-]{{43}})", re.ASCII)


def issue(tokens: Tokens, grant: Grant, given: str | None = None) -> str | None:
    """Creates a token and returns it. The database stores only its hash.

    A `given` token replaces any other of that name, so each start of a pod can store it. If it
    was revoked, nothing changes, and this returns None.
    """
    if given is not None and not _BEARER.fullmatch(f"Bearer {given}"):
        raise InvalidInputError(f"a token must be {_PREFIX} and 43 characters of base64url")
    checks.required_text("name", grant.name)
    for pattern in grant.namespaces:
        if "*" in checks.required_text("namespace", pattern)[:-1]:
            raise InvalidInputError("namespace may have a * only at its end")
        if "," in pattern:
            raise InvalidInputError("namespace has a comma; give --namespace once for each")
    token = given or _PREFIX + secrets.token_urlsafe(32)
    return token if tokens.add(_digest(token), grant, replace=given is not None) else None


class Authenticator:
    """Checks bearer tokens. With `tokens=None`, every caller is an admin. Thread-safe."""

    def __init__(self, tokens: Tokens | None) -> None:
        self._tokens = tokens
        self._checked: dict[bytes, tuple[float, Grant]] = {}

    def identify(self, authorization: str) -> Grant:
        """Returns what an `authorization` header allows, or raises UnauthenticatedError."""
        if grant := self.recall(authorization):
            return grant
        if not authorization:
            raise UnauthenticatedError("this server needs a token; set CONVCACHE_TOKEN")
        if self._tokens and (bearer := _BEARER.fullmatch(authorization)):
            now = time.monotonic()
            if grant := self._tokens.find(_digest(bearer[1])):
                self._checked[_digest(bearer[1])] = now, grant
                return grant
        raise UnauthenticatedError("the token is unknown, or was revoked")

    def recall(self, authorization: str) -> Grant | None:
        """Returns what `identify` would, if that needs no call to the database."""
        if self._tokens is None:
            return ANYONE
        bearer = _BEARER.fullmatch(authorization)
        when, grant = self._checked.get(_digest(bearer[1]) if bearer else b"", (0.0, None))
        return grant if time.monotonic() - when < RECHECK_SECONDS else None


def check_role(grant: Grant, method: str, needed: Role) -> None:
    """Raises ForbiddenError unless the grant has the role that the RPC needs."""
    if grant.role < needed:
        raise ForbiddenError(
            f"{method} needs the role {needed}, and the token {grant.name!r} has {grant.role}"
        )


def check_namespaces(grant: Grant, request: Message) -> None:
    """Raises ForbiddenError unless the grant covers every namespace in the request."""
    if not grant.namespaces or isinstance(request, rpc.ListNamespacesRequest):
        return  # The reply to ListNamespaces is filtered instead.
    touched = list(namespaces_in(request))
    if not touched:
        raise ForbiddenError("this call needs a token that is not limited to namespaces")
    for namespace in touched:
        if not grant.covers(namespace):
            raise ForbiddenError(
                f"the token {grant.name!r} does not cover the namespace {namespace[:100]!r}"
            )


def namespaces_in(request: Message) -> Iterator[str]:
    """Yields the namespaces that a request reads or writes."""
    if isinstance(request, rpc.AcquireLeasesRequest):
        request = request.lookup
    if isinstance(request, rpc.DiffRequest):
        yield from (side.namespace or DEFAULT_NAMESPACE for side in (request.before, request.after))
    if hasattr(request, "namespace"):
        yield request.namespace or DEFAULT_NAMESPACE
    if isinstance(request, rpc.FreezeRequest):
        yield request.name


def _digest(token: str) -> bytes:
    # A token is 256 random bits, so it needs neither salt nor a slow hash.
    return hashlib.sha256(token.encode()).digest()
