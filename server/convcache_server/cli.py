"""The `convcache-server` command."""

import ipaddress
import logging
import signal
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import click

from convcache_server.errors import StartupError
from convcache_server.server import serving
from convcache_server.store import Database, LeaseTerms, migrate, open_database

log = logging.getLogger(__name__)

database_option = click.option(
    "--database",
    "url",
    metavar="URL",
    default="sqlite:///convcache.db",
    envvar="CONVCACHE_DATABASE",
    show_default=True,
    show_envvar=True,
    help="sqlite:///FILE or postgresql://USER:PASSWORD@HOST/NAME.",
)


@click.group()
@click.version_option(package_name="convcache")
def cli() -> None:
    """Keeps convolution autotuning results in SQL, and serves them over gRPC."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("convcache_server").setLevel(logging.INFO)


@cli.command()
@database_option
@click.option(
    "--listen",
    metavar="HOST:PORT",
    default="127.0.0.1:7411",
    envvar="CONVCACHE_LISTEN",
    show_default=True,
    show_envvar=True,
    help="Port 0 picks a free one.",
)
@click.option(
    "--auth",
    type=click.Choice(["none"]),
    envvar="CONVCACHE_AUTH",
    show_envvar=True,
    help="Required beyond loopback. With none, whoever reaches the port can write.",
)
@click.option(
    "--lease-seconds",
    type=click.FloatRange(0.1, 86400),
    default=LeaseTerms().seconds,
    envvar="CONVCACHE_LEASE_SECONDS",
    show_default=True,
    show_envvar=True,
    help="How long others wait for a worker that dies while it tunes.",
)
@click.option(
    "--max-lease-seconds",
    type=click.FloatRange(0.1, 86400),
    default=LeaseTerms().max_seconds,
    envvar="CONVCACHE_MAX_LEASE_SECONDS",
    show_default=True,
    show_envvar=True,
    help="How long they wait for one that hangs. Set it above your slowest tuning.",
)
def serve(
    url: str, listen: str, auth: str | None, lease_seconds: float, max_lease_seconds: float
) -> None:
    """Migrate the database, then serve until SIGTERM or Ctrl-C."""
    host, port = _split_address(listen)
    if auth is None and not _is_loopback(host):
        raise click.UsageError(
            f"whoever reaches {listen} could choose the algorithms that your GPUs run."
            " If you trust that network, add --auth none"
        )

    # Both signals now raise KeyboardInterrupt, also in a background job, which ignores SIGINT.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with _database(url) as database:
        revision = migrate(database)
        with serving(database, host, port, LeaseTerms(lease_seconds, max_lease_seconds)) as port:
            try:
                log.info("using %s, schema %s", database, revision)
                click.echo(f"listening on {host}:{port}")
                _sleep_until_interrupted()
            except KeyboardInterrupt:
                log.info("stopping")


@cli.command("migrate")
@database_option
def migrate_command(url: str) -> None:
    """Bring the database up to this release's schema. `serve` does so too."""
    with _database(url) as database:
        click.echo(f"{database} has schema {migrate(database)}")


@contextmanager
def _database(url: str) -> Iterator[Database]:
    try:
        with closing(open_database(url)) as database:
            yield database
    except StartupError as error:
        raise click.ClickException(str(error)) from None


def _sleep_until_interrupted() -> None:
    # A signal that lands on one of gRPC's threads does not wake this one, so wake often.
    while True:
        time.sleep(0.2)


def _split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise click.BadParameter(
            "it must be HOST:PORT, as in 127.0.0.1:7411", param_hint="--listen"
        )
    return host, int(port)


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False
