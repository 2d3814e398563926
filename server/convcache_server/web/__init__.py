"""The HTTP port: health checks, metrics, and read-only pages."""

import re
import socket
import threading
from typing import Any
from urllib.parse import quote, unquote

import flask
import prometheus_client
from waitress.server import create_server
from werkzeug.exceptions import NotFound
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from convcache_server.server import Address, Running
from convcache_server.web import filters, guard, views

# More threads than the pages may use, so that a health check never waits behind them.
_THREADS = guard.MAX_ADMITTED + 4


def start_http(address: Address, running: Running, pages: guard.Pages, secret: str = "") -> Address:
    """Starts the HTTP server, and returns its address.

    It runs until the process ends, so that `/readyz` can still answer during shutdown. With a
    `secret`, it serves only the paths that begin with that.
    """
    host = address.host.strip("[]")
    try:
        # As in gRPC, either wildcard means both families, so that probes reach an IPv6-only pod.
        has_both = host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if has_both or ":" in host else socket.AF_INET
        place = "::" if has_both else host, address.port
        listener = socket.create_server(place, family=family, dualstack_ipv6=has_both)
    except OSError:
        raise address.cannot_listen() from None
    application: Any = _application(running, pages)
    hidden = DispatcherMiddleware(NotFound(), {f"/{secret}": application})
    application = hidden if secret else _under_prefix(application)
    server = create_server(
        application, sockets=[listener], threads=_THREADS, max_request_body_size=1024
    )
    threading.Thread(target=server.run, name="http", daemon=True).start()
    return address._replace(port=listener.getsockname()[1])


def _application(running: Running, pages: guard.Pages) -> flask.Flask:
    app = flask.Flask(__name__)
    app.jinja_options = {"autoescape": True, "trim_blocks": True, "lstrip_blocks": True}
    app.jinja_env.finalize = filters.visible
    app.jinja_env.filters |= filters.FILTERS
    blueprint = views.blueprint(running)
    guard.protect(app, blueprint, running.authenticator, pages)
    app.register_blueprint(blueprint)

    @app.get("/healthz")
    def healthz() -> flask.Response:
        return flask.Response("ok\n", mimetype="text/plain")

    @app.get("/readyz")
    def readyz() -> flask.Response:
        why = running.readiness.why_not_ready
        return flask.Response(f"{why or 'ok'}\n", 503 if why else 200, mimetype="text/plain")

    @app.get("/metrics")
    def metrics() -> flask.Response:
        text = prometheus_client.generate_latest()
        return flask.Response(text, content_type="text/plain; version=0.0.4; charset=utf-8")

    return app


def _under_prefix(application: Any) -> Any:
    """Makes links start with the path that a proxy serves the pages under."""

    def prefixed(environ: dict[str, Any], start_response: Any) -> Any:
        # A chain of proxies lists its prefixes. A second slash would make a link name another host.
        prefix = unquote(environ.get("HTTP_X_FORWARDED_PREFIX", ""), "latin-1")
        parts = filter(None, re.split(r"[/\\,\s]", prefix))
        environ["SCRIPT_NAME"] = "".join(f"/{quote(part, encoding='latin-1')}" for part in parts)
        return application(environ, start_response)

    return prefixed
