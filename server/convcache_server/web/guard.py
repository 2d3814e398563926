"""Access control, the concurrency limit and error pages for the web pages."""

import enum
import logging
import secrets
import threading
from contextlib import ExitStack
from http import HTTPStatus
from urllib.parse import urlsplit

import flask
from werkzeug.exceptions import HTTPException

from convcache._core.checks import InvalidInputError, is_loopback
from convcache_server.access import Authenticator
from convcache_server.errors import DatabaseUnavailableError, UnauthenticatedError
from convcache_server.service import events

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
        case HTTPException(code=404):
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
