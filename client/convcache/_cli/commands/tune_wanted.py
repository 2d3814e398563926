"""`convcache tune --wanted`."""

import shlex
import shutil
import signal
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from convcache import Client, Measurement, Problem
from convcache._cli import output
from convcache._core.checks import InvalidInputError
from convcache._display.units import plural
from convcache._errors import CannotTuneError
from convcache._run.searcher import Searcher
from convcache._session import Session

LIBRARIES = "miopen", "cudnn", "torch"


def default_library() -> str:
    if shutil.which("MIOpenDriver") or shutil.which("/opt/rocm/bin/MIOpenDriver"):
        return "miopen"
    return "cudnn" if Path("/dev/nvidiactl").exists() else "torch"


def tune_wanted(
    cache: Client,
    library: str,
    program: str | None,
    torch_device: str | None,
    max_workspace: int | None,
    follow: bool,
    as_json: bool,
) -> None:
    skipped: set[Problem] = set()
    # So that a scheduler's SIGTERM releases the lease, and ends the child.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with ExitStack() as cleanup:
        cleanup.callback(signal.signal, signal.SIGTERM, before)
        searcher = _searcher(cache, library, program, torch_device, max_workspace, cleanup)
        output.say(f"Tuning what is wanted in {searcher.environment}", "dim", stderr=True)

        def tune(problem: Problem) -> list[Measurement] | None:
            try:
                results = searcher.search(problem)
            except CannotTuneError as error:
                if problem not in skipped:
                    output.warn(f"Skipped {problem}: {error}")
                skipped.add(problem)
                return None
            output.say(f"Timed {plural(len(results), 'candidate')} of {problem}", stderr=True)
            return results

        tuned = cache.tune_wanted(
            searcher.environment, tune, max_workspace=max_workspace, follow=follow
        )
    facts = {"tuned": tuned, "skipped": len(skipped)}
    output.report(
        f"Tuned {plural(tuned, 'problem')}, and skipped {len(skipped):,}.",
        {"environment": output.environment_json(searcher.environment), **facts},
        as_json,
    )


def _searcher(
    cache: Client,
    library: str,
    program: str | None,
    torch_device: str | None,
    max_workspace: int | None,
    cleanup: ExitStack,
) -> Searcher:
    try:
        command = shlex.split(program or "")
    except ValueError as error:
        raise InvalidInputError(f"--program is no command: {error}") from None
    # Each is imported late, since it needs Linux or takes seconds to load.
    if library != "torch":
        from convcache._run.libraries import LIBRARIES

        [kind] = (each for each in LIBRARIES if each.name.lower() == library)
        return cleanup.enter_context(kind.searcher(Session.of(cache), command))
    if find_spec("torch") is None:
        raise InvalidInputError("tune needs PyTorch: install convcache with its extra 'torch'")
    from convcache.torch._searcher import TorchSearcher

    return TorchSearcher(torch_device, max_workspace)
