"""`convcache run`."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from convcache._cli.connecting import say, server_address
from convcache._cli.options import EnvironmentFilter, environment_options
from convcache._core import checks
from convcache._display.units import printable
from convcache._run.verdict import NOT_ALL_HITS
from convcache._transport.credentials import Credentials
from convcache._transport.rpc_client import RpcClient

# Shorter than for other commands, since the job may be waiting for the call.
_TIMEOUT_SECONDS = 5


@click.command(context_settings={"allow_interspersed_args": False})
@environment_options
@click.option(
    "--job",
    metavar="NAME",
    envvar="CONVCACHE_JOB",
    show_envvar=True,
    help="The name under which `convcache jobs` lists the job. The default is the scheduler's name"
    " for it, or else that of its script.",
)
@click.option(
    "--report",
    metavar="FILE",
    type=Path,
    help="When the job ends, write JSON with each problem's outcome, algorithm, cause and seconds.",
)
@click.option(
    "--folder",
    metavar="PATH",
    type=Path,
    envvar="CONVCACHE_FOLDER",
    show_envvar=True,
    help="The folder for the job's files and the host's copy of the cache. Keep it on the host's"
    " own disk. The default is /tmp/convcache-UID.",
)
@click.option(
    "--shared-dump/--own-dump",
    default=None,
    help="Have XLA dump its results to one path for all jobs on this host, which the ranks of a JAX"
    " job need without the preloaded library. By default, run detects such ranks.",
)
@click.option(
    "--preload/--no-preload",
    default=True,
    envvar="CONVCACHE_PRELOAD",
    show_envvar=True,
    help="Load a small library into the job, so that the fleet searches each problem once. This is"
    " the default. Without it, the job is served through files.",
)
@click.option(
    "--cudnn/--no-cudnn",
    default=None,
    envvar="CONVCACHE_CUDNN",
    show_envvar=True,
    help="Cache the engines that PyTorch picks in cuDNN. Use this for PyTorch on NVIDIA.",
)
@click.option(
    "--tune-torch/--no-tune-torch",
    default=None,
    envvar="CONVCACHE_TUNE_TORCH",
    show_envvar=True,
    help="Race convcache's own algorithms against PyTorch's, as for a job on a CPU. The job's"
    " Python must have convcache.",
)
@click.option(
    "--tune-budget",
    metavar="SHARE",
    type=click.FloatRange(0, 1),
    default=0.2,
    show_default=True,
    help="The share of a process's time that --tune-torch may spend on tuning.",
)
@click.option(
    "--suggest/--no-suggest",
    default=None,
    envvar="CONVCACHE_SUGGEST",
    show_envvar=True,
    help="For a new shape, run the algorithm that did best on similar shapes, and skip the search."
    " If no suggestion is confident, the job still searches.",
)
@click.option(
    "--max-wait",
    metavar="SECONDS",
    type=click.IntRange(0, 86_400),
    default=120,
    show_default=True,
    help="How long a process may wait for other workers' searches, in all. One wait takes at most a"
    " quarter of that.",
)
@click.option(
    "--snapshot",
    metavar="FILE",
    type=Path,
    envvar="CONVCACHE_SNAPSHOT",
    show_envvar=True,
    help="Serve the job from this native export alone. No server is used, and nothing is stored.",
)
@click.option(
    "--require-hits",
    is_flag=True,
    help=f"Exit with {NOT_ALL_HITS} unless every problem hits, and list those that did not. If the"
    " cache is empty, the job is not started.",
)
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
def run(where: EnvironmentFilter, command: tuple[str, ...], **options: Any) -> None:
    """Run a PyTorch, JAX or TensorFlow job on the cache's results, and record what it tunes.

    The job is served from a copy of the cache on this host, which `run` keeps up to date. So it
    keeps its hits while the server is down. With no server set, results go into this user's local
    cache. The exit status is the job's.
    """
    checks.text("--job", options["job"] or "")
    for name in ("job", "report", "snapshot", "folder"):
        if str(options[name]) == "--":
            raise click.UsageError(f"--{name} needs a value")
    if options["report"] and not options["report"].parent.is_dir():
        say(f"warning: there is no folder {options['report'].parent} to write the report in")
    if options["cudnn"] and not options["preload"]:
        say("warning: --cudnn does nothing with --no-preload")
    given = click.get_current_context().get_parameter_source("tune_budget")
    if given != click.core.ParameterSource.DEFAULT and not options["tune_torch"]:
        say("warning: --tune-budget does nothing without --tune-torch")
    if sys.platform != "linux":
        if options["require_hits"]:
            say("--require-hits: the job was not started, since the cache needs Linux")
            sys.exit(NOT_ALL_HITS)
        say("warning: the job runs without the cache, which needs Linux")
        os.execvp(command[0], command)
    # These are imported late, since they need Linux. The signals are taken before the slow part.
    from convcache._run.child import Child

    child = Child()
    from convcache._run.library import Options
    from convcache._run.wrapper import wrap

    namespace = click.get_current_context().find_root().params["namespace"]

    def connect() -> RpcClient:
        return RpcClient(server_address(), namespace, _TIMEOUT_SECONDS, Credentials.resolve())

    wrap(child, command, connect, where, Options(**options), say)


@click.command("build-preload")
def build_preload() -> None:
    """Compile the library that `run` loads into jobs, for an image that will have no compiler.

    It goes inside the installed package. Otherwise `run` compiles it on first use, with $CC or cc.
    """
    from convcache._run.libraries import hooks_for
    from convcache._run.library import Options
    from convcache._run.preload import build

    for with_cudnn in (False, True):
        click.echo(printable(str(build.build(build.PACKAGE, hooks_for(Options(cudnn=with_cudnn))))))
