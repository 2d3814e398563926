"""`convcache run`."""

import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import click

from convcache._cli.connection import open_cache
from convcache._cli.options.environment import EnvironmentFilter, environment_options
from convcache._display.text import printable

# Shorter than for other commands, since the job waits for the pull.
_TIMEOUT_SECONDS = 5


@click.command(context_settings={"allow_interspersed_args": False})
@environment_options
@click.option(
    "--folder",
    metavar="PATH",
    type=Path,
    envvar="CONVCACHE_FOLDER",
    show_envvar=True,
    help="Where the job's files go: on this host, and the same for all ranks."
    " The default is /tmp/convcache-UID.",
)
@click.option(
    "--shared-dump/--own-dump",
    default=None,
    help="Whether jobs on this host give XLA one path to dump to, as JAX's compilation cache needs"
    " of a job's ranks. By default they do if they look like such ranks.",
)
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
def run(
    where: EnvironmentFilter,
    folder: Path | None,
    shared_dump: bool | None,
    command: tuple[str, ...],
) -> None:
    """Run a JAX, TensorFlow or ROCm job on the cache's results, and record what it tunes.

    It pulls every XLA and MIOpen user environment that matches. If the server is down, the job runs
    on the last pull. The exit status is the job's.
    """
    if sys.platform != "linux":
        _say("warning: the job runs without the cache, which needs Linux")
        os.execvp(command[0], command)
    from convcache._run.wrapper import wrap  # Imported late, since it needs Linux.

    wrap(command, partial(open_cache, timeout=_TIMEOUT_SECONDS), where, folder, shared_dump, _say)


def _say(message: str) -> None:
    with suppress(OSError):  # As when the terminal has hung up.
        click.echo(f"convcache: {printable(message)}", err=True)
