"""`convcache-server serve`: checks its options, and sets up TLS and the pages."""

import logging
import ssl
import time
from contextlib import suppress
from pathlib import Path

import click
import grpc

from convcache_server.cli.options import database_option, opened, setting
from convcache_server.cli.process import LOG_FORMATS, set_up_process, tune_python
from convcache_server.errors import StartupError
from convcache_server.server import Address, Running, Settings, serving
from convcache_server.store import LeaseTerms, migrate
from convcache_server.web import start_http
from convcache_server.web.guard import Pages

log = logging.getLogger(__name__)

_DEFAULT_HTTP = Address("127.0.0.1", 7412)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_SECONDS = click.FloatRange(0.1, 86400)


@click.command()
@database_option
@setting("--listen", metavar="HOST:PORT", default="127.0.0.1:7411", help="Port 0 picks a free one.")
@setting(
    "--http",
    metavar="HOST:PORT|off",
    help=f"For pages, metrics and health. The default is {_DEFAULT_HTTP}, if that is free.",
)
@setting(
    "--pages",
    type=click.Choice(["on", "off"]),
    help="The web pages. By default they are on, unless they would be easier to reach than gRPC.",
)
@setting(
    "--auth",
    type=click.Choice(["none", "token"]),
    help="Required beyond loopback. With none, whoever reaches the port can write.",
)
@setting("--tls-cert", "cert", type=_FILE, envvar="CONVCACHE_SERVER_TLS_CERT", help="A PEM chain.")
@setting("--tls-key", "key", type=_FILE, envvar="CONVCACHE_SERVER_TLS_KEY", help="Its PEM key.")
@setting(
    "--tls-client-ca",
    "client_ca",
    type=_FILE,
    envvar="CONVCACHE_SERVER_TLS_CLIENT_CA",
    help="Admit only clients with a certificate from this authority.",
)
@setting(
    "--max-calls",
    type=click.IntRange(1, 1_000_000),
    default=Settings._field_defaults["max_calls"],
    help="How many calls of one kind, such as reads, may be in flight before more are refused.",
)
@setting(
    "--max-streams",
    type=click.IntRange(1, 1_000_000),
    default=Settings._field_defaults["max_streams"],
    help="How many streams may be open: those of look-ups, of waiting workers and of followers.",
)
@setting(
    "--lease-seconds",
    type=_SECONDS,
    default=LeaseTerms().seconds,
    help="How long others wait for a worker that dies while it tunes.",
)
@setting(
    "--max-lease-seconds",
    type=_SECONDS,
    default=LeaseTerms().max_seconds,
    help="How long others wait for a worker that hangs. Set it above your slowest tuning.",
)
@setting("--log-format", type=click.Choice(list(LOG_FORMATS)), default="text")
def serve(
    url: str,
    listen: str,
    http: str | None,
    pages: str | None,
    auth: str | None,
    cert: Path | None,
    key: Path | None,
    client_ca: Path | None,
    max_calls: int,
    max_streams: int,
    lease_seconds: float,
    max_lease_seconds: float,
    log_format: str,
) -> None:
    """Migrate the database, then serve until SIGTERM or Ctrl-C."""
    set_up_process(log_format)
    address = _address("--listen", listen, auth)
    http_address = None if http in (None, "off") else _address("--http", http or "", auth)
    if (cert or key or client_ca) and not (cert and key):
        raise click.UsageError("TLS needs both --tls-cert and --tls-key")
    if auth == "token" and not (cert or address.is_loopback):
        log.warning("without TLS, here or in a proxy, tokens cross the network in clear text")
    http_is_open = bool(http_address and not http_address.is_loopback)
    bypasses_grpc = bool(client_ca) or (http_is_open and address.is_loopback and auth != "token")
    shown = _pages(pages, auth, bypasses_grpc)
    if auth == "token" and http_is_open and shown is not Pages.OFF:
        log.warning("the pages have no TLS; behind no proxy, their tokens travel in clear text")

    with opened(url) as database:
        credentials = _credentials(cert, key, client_ca) if cert and key else None
        terms = LeaseTerms(lease_seconds, max_lease_seconds)
        settings = Settings(address, credentials, auth == "token", terms, max_calls, max_streams)
        revision = migrate(database)
        with serving(database, settings) as running, suppress(KeyboardInterrupt):
            if http != "off":
                _serve_http(http_address, running, shown)
            tune_python()
            log.info("using %s, schema %s", database, revision)
            click.echo(f"listening on {running.address}")
            _sleep_until_interrupted()
        log.info("stopped")


def _address(option: str, text: str, auth: str | None) -> Address:
    try:
        address = Address.parse(text)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint=option) from None
    if auth is None and not address.is_loopback:
        raise click.UsageError(
            f"{address} is open to the network, and whoever can write chooses the algorithms that"
            " your GPUs run. Add --auth token or, if you trust that network, --auth none"
        )
    return address


def _pages(choice: str | None, auth: str | None, bypasses_grpc: bool) -> Pages:
    """Decides who may see the pages. By default they are no easier to reach than gRPC."""
    if choice:
        return Pages[choice.upper()]
    if bypasses_grpc:
        return Pages.OFF
    return Pages.ON if auth else Pages.LOCAL


def _serve_http(address: Address | None, running: Running, pages: Pages) -> None:
    try:
        log.info("HTTP on %s", start_http(address or _DEFAULT_HTTP, running, pages))
    except StartupError as error:
        if address:
            raise
        # A second server on this host should still start, since nobody asked for HTTP.
        log.warning("serving no HTTP; --http chooses another port: %s", error)


def _sleep_until_interrupted() -> None:
    # A signal that lands on one of gRPC's threads does not wake this one, so wake often.
    while True:
        time.sleep(0.2)


def _credentials(cert: Path, key: Path, client_ca: Path | None) -> grpc.ServerCredentials:
    # gRPC reports a bad file only as a failure to bind the port, so let `ssl` name the cause.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, password=b"")
    except OSError as error:
        raise StartupError(
            f"{cert} and {key} must be a PEM certificate and its unencrypted key: {error}"
        ) from None
    try:
        if client_ca:
            context.load_verify_locations(cadata=client_ca.read_text())
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"{client_ca} must hold PEM certificates: {error}") from None
    return grpc.ssl_server_credentials(
        [(key.read_bytes(), cert.read_bytes())],
        root_certificates=client_ca.read_bytes() if client_ca else None,
        require_client_auth=client_ca is not None,
    )
