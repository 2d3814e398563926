"""A page's request: who may make it, what it asks for, and the page that tells of its failure."""

import enum
import logging
import re
import secrets
import threading
from collections.abc import Callable
from contextlib import ExitStack
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar, cast
from urllib.parse import urlsplit

import flask
from werkzeug.exceptions import HTTPException, NotFound

from convcache._core.checks import InvalidInputError, is_loopback
from convcache._core.environment import environment_to_proto
from convcache_server.access import Authenticator
from convcache_server.errors import DatabaseUnavailableError, UnauthenticatedError
from convcache_server.service import Services, events
from convcache_server.store import EnvironmentInfo

log = logging.getLogger(__name__)

# A page can read a whole environment, and must leave look-ups their connections and cores.
MAX_ADMITTED, _MAX_WORKING = 12, 2

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self';"
        " base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}
_SIGN_IN = (
    "These pages need a valid token. Reload, leave the user name empty, and give the token as the"
    " password. `convcache-server token create NAME --role read` makes one."
)
_NOT_FOUND = (
    "There is nothing at this address. What it showed may have been forgotten, pruned or deleted."
)

T = TypeVar("T")

ROWS = 50
_MAX_PAGES = 10**7


class Pages(enum.Enum):
    OFF = enum.auto()
    LOCAL = enum.auto()
    """Only with a loopback name in the Host header, which prevents DNS rebinding."""
    ON = enum.auto()


def protect(
    app: flask.Flask, views: flask.Blueprint, authenticator: Authenticator, pages: Pages
) -> None:
    """Guards the views. Each view then finds the caller's `Grant` in `flask.g.grant`."""
    admitted, working = threading.Semaphore(MAX_ADMITTED), threading.Semaphore(_MAX_WORKING)

    @views.before_request
    def admit() -> None:
        if pages is Pages.OFF:
            flask.abort(403, "This server shows no pages. `--pages on` turns them on.")
        if pages is Pages.LOCAL and not _is_local(flask.request.host):
            flask.abort(403, "Open this as localhost, or start the server with `--pages on`.")
        if not admitted.acquire(blocking=False):
            flask.abort(503, "Too many pages are being made. Try again in a moment.")
        flask.g.cleanup = cleanup = ExitStack()
        cleanup.callback(admitted.release)
        flask.g.grant = authenticator.identify(_authorization())
        cleanup.callback(events.caller.reset, events.caller.set(events.Caller(flask.g.grant)))
        cleanup.enter_context(working)

    @views.after_request
    def reload_on_back(response: flask.Response) -> flask.Response:
        # Chrome keeps even a no-store page for the Back button, with its form as the user left it,
        # until a cookie changes. The form would then contradict the results below it.
        path = flask.request.script_root or "/"
        response.set_cookie(
            "convcache_page", secrets.token_hex(4), path=path, httponly=True, samesite="Strict"
        )
        return response

    @views.teardown_request
    def leave(_error: BaseException | None) -> None:
        flask.g.pop("cleanup", ExitStack()).close()

    @app.after_request
    def add_headers(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    app.register_error_handler(Exception, _error_page)


def _is_local(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


def _authorization() -> str:
    """Returns the request's token as a bearer header.

    Browsers sign in with Basic authentication, which is tied to one port. A cookie would be sent to
    every port of the host.
    """
    given = flask.request.authorization
    token = given and (given.token or given.password or given.username)
    return f"Bearer {token.strip()}" if token else ""


def _error_page(error: Exception) -> tuple[str, int, list[tuple[str, str]]]:
    headers = []
    match error:
        case HTTPException(code=404, description=NotFound.description):
            status, message = 404, _NOT_FOUND
        case HTTPException():
            status, message = error.code or 500, error.description or ""
            headers = error.get_headers()
        case UnauthenticatedError():
            status, message = 401, _SIGN_IN
            headers = [("WWW-Authenticate", 'Basic realm="convcache: a token is the password"')]
        case InvalidInputError():
            status, message = 400, str(error)
        case DatabaseUnavailableError():
            log.error("a page failed: %s", error.__cause__)
            status, message = 503, str(error)
        case _:
            log.error("a page failed", exc_info=error)
            status, message = 500, "The server's log has the details."
    facts = {"title": HTTPStatus(status).phrase, "message": message, "status": status}
    return flask.render_template("error.html", **facts), status, headers


class Pager(NamedTuple):
    page: int
    total: int = 0

    @classmethod
    def requested(cls) -> "Pager":
        text = flask.request.args.get("page") or "1"
        if not (re.fullmatch("[0-9]{1,9}", text) and 1 <= int(text) <= _MAX_PAGES):
            flask.abort(404)
        return cls(int(text))

    @property
    def offset(self) -> int:
        return (self.page - 1) * ROWS

    @property
    def pages(self) -> int:
        return max(-(-self.total // ROWS), 1)


def services() -> Services:
    return cast(Services, flask.g.running.services)


def visible_environments() -> list[EnvironmentInfo]:
    """Returns the environments that the caller's token covers."""
    envs = services().catalog.environment_infos()
    return [env for env in envs if flask.g.grant.covers(env.key.namespace)]


def visible_namespaces() -> list[str]:
    """Returns the namespaces that the caller's token covers, including emptied ones."""
    return list(filter(flask.g.grant.covers, services().catalog.namespaces()))


def request_fields(env: EnvironmentInfo) -> dict[str, Any]:
    namespace, environment = env.key
    return {"namespace": namespace, "environment": environment_to_proto(environment)}


def field(name: str, parse: Callable[[str], T], errors: dict[str, str]) -> T | None:
    """Parses a form field. If it is invalid, adds the message to `errors` and returns None."""
    text = flask.request.args.get(name, "").strip()
    try:
        return parse(text) if text else None
    except InvalidInputError as error:
        errors[name] = str(error)
        return None
