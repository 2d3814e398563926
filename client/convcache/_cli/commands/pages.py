"""`convcache pages`."""

import click

from convcache._cli.connecting import open_cache
from convcache._core.checks import InvalidInputError
from convcache._session import Session


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default, a free one.")
def pages(port: int) -> None:
    """Show the local cache's web pages, until Ctrl-C.

    It prints their address. That holds a secret, since other users of this host can reach the port.
    """
    server = Session.of(open_cache()).server
    if not (server.local and server.local.is_ours):
        raise InvalidInputError(
            f"the server at {server.address} shows its own pages, on port 7412 by default. For"
            " those of the local cache, run: convcache --server local pages"
        )
    server.local.show_pages(port)
