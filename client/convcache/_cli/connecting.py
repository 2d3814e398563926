"""Connects a command to the cache that `--server` and `--namespace` name, or imply."""

import sys
from contextlib import suppress

import click

from convcache import Client, connect
from convcache._client import DEFAULT_ADDRESS
from convcache._core import local_cache
from convcache._display.units import printable
from convcache._transport.rpc_client import RpcClient

_TIMEOUT_SECONDS = 30


def server_address() -> str:
    """Returns the address that was given or, the first time that it is asked, chooses one."""
    options = click.get_current_context().find_root().params
    if options["server"] is None and sys.platform == "linux":
        from convcache._local.choice import choose_address

        options["server"] = choose_address(DEFAULT_ADDRESS, say)
    return str(options["server"] or DEFAULT_ADDRESS)


def open_cache(*, namespace: str | None = None) -> Client:
    """Returns a strict client for `--server` and `--namespace`. It closes when the command ends."""
    context = click.get_current_context()
    address, namespace = server_address(), namespace or context.find_root().params["namespace"]
    cache = connect(address, namespace=namespace, timeout=_TIMEOUT_SECONDS, strict=True)
    if address == local_cache.ADDRESS:
        from convcache._run.origin import send_local_results

        send_local_results(RpcClient(address, namespace, _TIMEOUT_SECONDS))
    return context.with_resource(cache)


def say(message: str) -> None:
    """Prints a line about convcache itself on standard error."""
    with suppress(OSError):  # As when the terminal has hung up.
        click.echo(f"convcache: {printable(message)}", err=True)
