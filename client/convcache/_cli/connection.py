"""The SDK client that a command works through."""

import click

from convcache import Client, connect

_TIMEOUT_SECONDS = 30


def open_cache(*, namespace: str | None = None) -> Client:
    """Returns a strict client for `--server` and `--namespace`. It closes when the command ends."""
    context = click.get_current_context()
    options = context.find_root().params
    namespace = namespace or options["namespace"]
    cache = connect(options["server"], namespace=namespace, timeout=_TIMEOUT_SECONDS, strict=True)
    return context.with_resource(cache)
