"""`convcache-server local`: the server of one user's local cache, which its clients start."""

import fcntl
import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from convcache._core import limits, local_cache
from convcache._core.local_cache import Listings
from convcache.v1 import service_pb2 as rpc
from convcache_server.access import ANYONE
from convcache_server.cli.options import opened
from convcache_server.cli.process import set_up_process, tune_python
from convcache_server.server import Address, Settings, serving
from convcache_server.service import events
from convcache_server.service.catalog import Catalog
from convcache_server.store import migrate
from convcache_server.web import start_http
from convcache_server.web.guard import Pages

IDLE_SECONDS = 60


@click.command(hidden=True)
@click.argument("socket", type=Path)
@click.option("--pages", "port", type=int, help="Show the pages on this port, and never idle.")
def local(socket: Path, port: int | None) -> None:
    """Serve the working directory's database on a Unix socket, until nobody needs it."""
    set_up_process("text")
    # These paths are relative, and so lead nowhere once the user has deleted the folder.
    file, listings = Path(local_cache.DATABASE), Path(local_cache.LISTINGS)
    listings.unlink(missing_ok=True)
    with opened(f"sqlite:///{file}") as database:
        migrate(database)
        with serving(database, Settings(socket)) as running, suppress(KeyboardInterrupt):
            tune_python()
            if port is not None:
                secret = secrets.token_urlsafe(16)
                address = start_http(Address("127.0.0.1", port), running, Pages.LOCAL, secret)
                click.echo(f"The pages are at http://{address}/{secret}/ until Ctrl-C.")
            while file.exists() and socket.exists():
                time.sleep(0.2)
                if port is None:
                    _hang_up_if_idle(socket)
        saved = _list(running.services.catalog) if file.exists() else None
    if saved:
        draft = Path(f"{listings}.{os.getpid()}")
        draft.write_text(saved._replace(written_ns=file.stat().st_mtime_ns).to_json())
        draft.replace(listings)


def _hang_up_if_idle(socket: Path) -> None:
    """Removes the socket while no client holds the lock, so that none is cut off in a call."""
    with suppress(OSError), socket.with_name(local_cache.USERS).open("a") as users:
        fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if abs(time.time() - os.fstat(users.fileno()).st_mtime) > IDLE_SECONDS:
            socket.unlink()


def _list(catalog: Catalog) -> Listings:
    def whole(method: Callable[[Any], Any], request: Any) -> Any:
        request.page_size = limits.PAGE_ITEMS
        merged = method(request)
        while merged.next_page_token:
            request.page_token, merged.next_page_token = merged.next_page_token, ""
            merged.MergeFrom(method(request))
        return merged

    events.caller.set(events.Caller(ANYONE))
    namespaces = whole(catalog.list_namespaces, rpc.ListNamespacesRequest(without_counts=True))
    environments = {
        each.name: whole(
            catalog.list_environments, rpc.ListEnvironmentsRequest(namespace=each.name)
        )
        for each in namespaces.namespaces
    }
    return Listings(0, namespaces, environments)
