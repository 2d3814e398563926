"""`convcache tune`, for a list of shapes or for what is wanted."""

import shlex
import shutil
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from convcache import Client, Environment, Measurement, Problem
from convcache._cli import output
from convcache._cli.connecting import open_cache
from convcache._cli.options import as_options, max_workspace_option
from convcache._core import limits
from convcache._core.checks import InvalidInputError
from convcache._core.summary import DTYPES
from convcache._display.units import format_seconds, plural
from convcache._errors import CannotTuneError
from convcache._formats import files
from convcache._formats.miopen.driver import is_other_operation
from convcache._formats.pasted import problems_in
from convcache._run.searcher import Searcher
from convcache._session import Session
from convcache.v1.service_pb2 import Wanted

_EXAMPLE = (
    Problem.convolution((4, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3),
    Problem.convolution((4, 64, 56, 56), (256, 64, 1, 1)),
    Problem.convolution((4, 256, 14, 14), (256, 256, 3, 3), padding=1),
    Problem.convolution((4, 96, 112, 112), (96, 1, 3, 3), stride=2, padding=1, groups=96),
    Problem.convolution((1, 32, 64, 64), (32, 1, 31, 31), padding=15, groups=32),
)

_REPORTED = "algorithm", "seconds", "speedup", "status", "note"
_LIBRARIES = "miopen", "cudnn", "torch"


@click.command()
@click.argument("path", metavar="[FILE]", type=Path, required=False)
@click.option("--torch-device", metavar="cpu|cuda[:N]", help="The default is a GPU, if any.")
@click.option("--batch", type=click.IntRange(1, 2**31), help="Replace each line's batch size.")
@click.option("--dtype", type=click.Choice(["f16", "bf16", "f32", "f64"]), help="Replace its type.")
@max_workspace_option
@click.option("--retune", is_flag=True, help="Measure here, whatever the cache holds.")
@click.option("--wanted", is_flag=True, help="In place of a FILE: work off `convcache wanted`.")
@click.option("--follow", is_flag=True, help="With --wanted: wait for more, until stopped.")
@click.option(
    "--library",
    type=click.Choice(_LIBRARIES),
    help="With --wanted: what searches. The default is miopen if MIOpenDriver is installed, cudnn"
    " on an NVIDIA GPU, and otherwise torch.",
)
@click.option(
    "--program",
    metavar="COMMAND",
    help="With --wanted: MIOpenDriver, or for cudnn the Python that has the jobs' PyTorch.",
)
@output.json_option
def tune(
    path: Path | None,
    torch_device: str | None,
    batch: int | None,
    dtype: str | None,
    max_workspace: int | None,
    retune: bool,
    wanted: bool,
    follow: bool,
    library: str | None,
    program: str | None,
) -> None:
    """Tune convolutions on this machine: a list of them with PyTorch, or those that are wanted.

    FILE holds MIOpenDriver lines, whose passes are tuned. Without it, a few example
    shapes are. Bad lines are reported, the good ones are tuned, and the exit status is then 1.

    With --wanted it tunes what jobs have missed on this kind of machine, and gives second opinions.
    Any number of workers share that, and any may be killed.
    """
    if wanted:
        library = library or _default_library()
        if path or batch or dtype or retune:
            raise click.UsageError("--wanted takes no FILE, --batch, --dtype or --retune")
        if program if library == "torch" else (torch_device or max_workspace is not None):
            unused = "--program" if library == "torch" else "--torch-device or --max-workspace"
            raise click.UsageError(f"--library {library} takes no {unused}")
        cache = open_cache()
        _exit_on_sigterm()
        searcher = _searcher(cache, library, program, torch_device, max_workspace)
        _tune_wanted(cache, searcher, max_workspace, follow)
        return
    if follow or library or program:
        raise click.UsageError("--follow, --library and --program need --wanted")
    _require_torch()
    shapes, has_bad_lines = _read(path) if path else (list(_EXAMPLE), False)
    from convcache.torch._serving import Finder  # It takes seconds to load.

    problems = list(dict.fromkeys(_override(p, batch, dtype) for p in shapes))
    finder = Finder(open_cache(), max_workspace, retune, progress=sys.stderr.isatty())
    environment, reports = finder.serve_problems(problems, torch_device)
    if skipped := len(problems) - len(reports):
        count = plural(skipped, "problem")
        output.warn(f"Skipped {count}: only plain convolutions in floating point are tuned.")

    rows = [
        {"problem": str(report.problem)} | {name: getattr(report, name) for name in _REPORTED}
        for report in reports
    ]
    if output.wants_json():
        output.print_json({"environment": output.environment_json(environment), "problems": rows})
    else:
        output.say(str(environment), "dim")
        numbers = map(output.number_column, ("time", "vs default"))
        output.print_table(["problem", "algorithm", *numbers, "status"], map(_cells, rows))
    if has_bad_lines or not reports or any(row["status"] == "not tuned" for row in rows):
        raise SystemExit(1)


def _require_torch() -> None:
    if find_spec("torch") is None:
        raise InvalidInputError("tune needs PyTorch: install convcache with its extra 'torch'")


def _read(path: Path) -> tuple[list[Problem], bool]:
    """Returns the problems in a file, and whether it had a bad line."""
    problems, has_bad_lines = [], False
    try:
        lines = list(files.read_lines(path))
    except InvalidInputError as error:
        raise InvalidInputError(f"{path} {error}") from None
    for number, line in lines:
        if line.startswith("#") or is_other_operation(line):
            continue
        try:
            if not (named := problems_in(line)):
                raise InvalidInputError("the line does not say all about a convolution")
            problems += named
        except InvalidInputError as error:
            has_bad_lines = True
            output.say(f"{path}:{number}: {error}", "red", stderr=True)
    if not problems:
        raise InvalidInputError(f"{path} has no MIOpenDriver line for a convolution")
    return problems, has_bad_lines


def _override(problem: Problem, batch: int | None, dtype: str | None) -> Problem:
    message = problem.to_proto()
    if message.kind and batch:
        message.input.dimensions[0] = message.output.dimensions[0] = batch
    if message.kind and dtype:
        for tensor in (message.input, message.filter, message.output):
            tensor.data_type = DTYPES.parse("--dtype", dtype)
    return Problem(message)


def _cells(row: dict[str, Any]) -> list[output.Cell]:
    speedup = f"{row['speedup']:.2f}x" if row["speedup"] else ""
    status = ": ".join(filter(None, (row["status"], row["note"])))
    return [row["problem"], row["algorithm"], format_seconds(row["seconds"]), speedup, status]


def _default_library() -> str:
    if shutil.which("MIOpenDriver") or shutil.which("/opt/rocm/bin/MIOpenDriver"):
        return "miopen"
    return "cudnn" if Path("/dev/nvidiactl").exists() else "torch"


def _exit_on_sigterm() -> None:
    """Makes a scheduler's SIGTERM release the lease and end the child, until the command ends."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    click.get_current_context().call_on_close(lambda: signal.signal(signal.SIGTERM, before))


def _tune_wanted(cache: Client, searcher: Searcher, limit: int | None, follow: bool) -> None:
    skipped: set[Problem] = set()
    output.say(f"Tuning what is wanted in {searcher.environment}", "dim", stderr=True)
    _warn_of_other_environments(cache, searcher.environment)

    def search(problem: Problem) -> list[Measurement] | None:
        try:
            results = searcher.search(problem)
        except CannotTuneError as error:
            if problem not in skipped:
                output.warn(f"Skipped {problem}: {error}")
            skipped.add(problem)
            return None
        output.say(f"Timed {plural(len(results), 'candidate')} of {problem}", stderr=True)
        return results

    tuned = cache.tune_wanted(searcher.environment, search, max_workspace=limit, follow=follow)
    waiting = {each.library for each in Session.of(cache).bulk().environments_with_misses()}
    if not tuned and (others := sorted(waiting - {searcher.environment.library})):
        output.warn(f"What is wanted belongs to {' and '.join(others)}. --library chooses that.")
    facts = {"tuned": tuned, "skipped": len(skipped)}
    output.report(
        f"Tuned {plural(tuned, 'problem')}, and skipped {len(skipped):,}.",
        {"environment": output.environment_json(searcher.environment), **facts},
    )


def _warn_of_other_environments(cache: Client, ours: Environment) -> None:
    """Names what waits for this device in another version or tags, as after a wrong `--queue`."""
    for other in Session.of(cache).bulk().environments_with_misses():
        if other != ours and (other.device, other.library) == (ours.device, ours.library):
            listed = cache.wanted(other, limit=limits.WANTED_PROBLEMS)
            count = sum(each.reason == Wanted.REASON_MISSED for each in listed)
            output.warn(
                f"This machine cannot tune the {plural(count, 'problem')} wanted in {other}. If"
                f" they were meant for it, queue them again with {as_options(ours)}, and remove"
                f" them with `convcache wanted --clear {as_options(other)}`."
            )


def _searcher(
    cache: Client, library: str, program: str | None, torch_device: str | None, limit: int | None
) -> Searcher:
    try:
        command = shlex.split(program or "")
    except ValueError as error:
        raise InvalidInputError(f"--program is no command: {error}") from None
    # Each is imported late, since it needs Linux or takes seconds to load.
    if library != "torch":
        from convcache._run.libraries import LIBRARIES

        [kind] = (each for each in LIBRARIES if each.name.lower() == library)
        return click.get_current_context().with_resource(kind.searcher(Session.of(cache), command))
    _require_torch()
    from convcache.torch._serving import TorchSearcher

    return TorchSearcher(torch_device, limit)
