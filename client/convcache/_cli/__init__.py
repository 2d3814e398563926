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

_SECTIONS = {
    "Run jobs": "run jobs stats pages build-preload",
    "Look into the cache": "list lookup show suggest diff environments namespaces sources history",
    "Fill it": "import export record wanted tune",
    "Control it": "pin unpin block unblock clear-reports freeze forget prune delete-namespace",
}


class _Group(click.Group):
    """Lists the commands by task, and turns each error that a user can cause into one message."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _SECTIONS.items():
            with formatter.section(title):
                listed = ((name, self.commands[name]) for name in names.split())
                formatter.write_dl([(name, each.get_short_help_str(200)) for name, each in listed])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            if error.option_name in ("--server", "--namespace"):
                raise click.UsageError("--server and --namespace go before the command") from None
            raise
        except (InvalidInputError, Error) as error:
            raise click.ClickException(printable(str(error), keep="\n")) from None
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise  # As under `| head`. click exits quietly.
            raise click.ClickException(printable(str(error))) from None


@click.group(cls=_Group, context_settings={"help_option_names": ["--help", "-h"]})
@click.option(
    "--server",
    metavar="HOST:PORT[,...]|local",
    envvar="CONVCACHE_SERVER",
    show_envvar=True,
    help=f"The server to use. The default is {DEFAULT_ADDRESS} if this host has used a server"
    " there, and otherwise your local cache.",
)
@click.option(
    "--namespace",
    metavar="NAME",
    default=DEFAULT_NAMESPACE,
    envvar="CONVCACHE_NAMESPACE",
    show_default=True,
    show_envvar=True,
    help="The part of the cache to use.",
)
@click.version_option(package_name="convcache")
def main(server: str | None, namespace: str) -> None:
    """Caches the tuning of convolutions. To begin, run a job twice:

        convcache run -- python train.py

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
