"""The `convcache` command."""

import errno
import importlib
import pkgutil
from typing import Any

import click

from convcache._cli import commands
from convcache._client import DEFAULT_ADDRESS
from convcache._core import checks, limits
from convcache._core.checks import InvalidInputError
from convcache._core.environment import DEFAULT_NAMESPACE
from convcache._display.units import printable
from convcache._errors import Error


class _Group(click.Group):
    """Turns each error that a user can cause into one message, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (InvalidInputError, Error) as error:
            raise click.ClickException(printable(str(error), keep="\n")) from None
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise  # As under `| head`. click exits quietly.
            raise click.ClickException(printable(str(error))) from None


@click.group(cls=_Group)
@click.option(
    "--server",
    metavar="HOST:PORT[,...]|local",
    envvar="CONVCACHE_SERVER",
    show_envvar=True,
    help=f"The default is {DEFAULT_ADDRESS} on a host that has used a server there, and otherwise"
    " this user's local cache.",
)
@click.option(
    "--namespace",
    metavar="NAME",
    default=DEFAULT_NAMESPACE,
    envvar="CONVCACHE_NAMESPACE",
    show_default=True,
    show_envvar=True,
)
@click.version_option(package_name="convcache")
def main(server: str | None, namespace: str) -> None:
    """Looks up, records and moves convolution autotuning results.

    A token comes from $CONVCACHE_TOKEN. For TLS set $CONVCACHE_TLS=1 or $CONVCACHE_TLS_CA, and for
    mutual TLS $CONVCACHE_TLS_CERT and $CONVCACHE_TLS_KEY.
    """
    # The SDK takes an empty string for the default, so an unset shell variable would point a
    # command such as `forget --all` at the wrong data.
    if server is not None:
        checks.required_text("address", server, limit=limits.MiB)
    checks.required_text("namespace", namespace)


for _found in pkgutil.iter_modules(commands.__path__, f"{commands.__name__}."):
    for _member in vars(importlib.import_module(_found.name)).values():
        if isinstance(_member, click.Command):
            main.add_command(_member)
