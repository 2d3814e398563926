"""Has PyTorch search in cuDNN, in a child that the preloaded library watches as it would a job."""

import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from convcache import Client, Environment, Measurement, Problem
from convcache._core.checks import InvalidInputError
from convcache._core.summary import summarize
from convcache._errors import CannotTuneError
from convcache._run import folder
from convcache._run.cudnn.library import Cudnn
from convcache._run.fleet import blocks_in_force
from convcache._run.preload import build
from convcache._run.preload.hooks import Hooks
from convcache._run.preload.tensors import KINDS
from convcache._run.searcher import PROBE, as_measurement, last_line
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc

_REPLAY = Path(__file__).with_name("replay.py")
_PATIENCE_SECONDS = 60


class _Capture:
    """A `Claim` that is served nothing, takes no lease, and keeps the search for the worker."""

    is_known_miss = False

    def __init__(self, cache: Client, environment: Environment, problem: Problem) -> None:
        self._cache, self.environment, self.problem = cache, environment, problem
        self.runs: Sequence[pb.Measurement] = ()
        self.lacked_room = False

    def blocks(self) -> list[pb.Selector]:
        return blocks_in_force(self._cache, self.environment)

    def look_up(self, *, will_tune: bool) -> rpc.LookupResult:
        return rpc.LookupResult()

    def take_turn(self, limit: int | None = None) -> rpc.LookupResult:
        return rpc.LookupResult()

    def record(self, runs: Sequence[pb.Measurement], limit: int | None) -> rpc.LookupResult:
        self.runs, self.lacked_room = runs, limit is not None
        return rpc.LookupResult()

    def report(self, runs: Sequence[pb.Measurement], limit: int | None = None) -> None:
        """Does nothing: only a served engine's failure is reported."""

    def close(self) -> None:
        """Does nothing: the lease is the worker's."""


class CudnnSearcher:
    """It also stands in for the `Fleet` of the hook. Close it to end the child."""

    is_up = True

    def __init__(self, cache: Client, program: list[str]) -> None:
        self._cache, self._program = cache, program
        self._captured: list[_Capture] = []
        self._warning = ""
        self._child: subprocess.Popen[str] | None = None
        self._running = ExitStack()
        try:
            self._library = build.library(folder.default_root(), with_cudnn=True)
            self.environment = self._replay(PROBE).environment
        except (CannotTuneError, OSError) as error:
            self.close()
            raise InvalidInputError(f"cannot tune with cuDNN: {error}") from None

    def search(self, problem: Problem) -> list[Measurement]:
        found = self._replay(problem)
        if (found.environment, found.problem) != (self.environment, problem):
            raise CannotTuneError(f"PyTorch runs it as {found.problem}")
        if found.lacked_room:
            raise CannotTuneError("the GPU has no room for the workspace of some engines")
        return list(map(as_measurement, found.runs))

    def close(self) -> None:
        self._child = None
        self._running.close()

    def claim(self, pid: int, environment: Environment, problem: Problem) -> _Capture:
        self._captured.append(capture := _Capture(self._cache, environment, problem))
        return capture

    def warn(self, message: str, /) -> None:
        self._warning = message

    def _replay(self, problem: Problem) -> _Capture:
        if problem.kind not in KINDS:
            raise CannotTuneError("it is not one plain convolution")
        child, self._captured, self._warning = self._child or self._start(), [], ""
        assert child.stdin
        assert child.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(_call_of(problem)), file=child.stdin, flush=True)
        if (reply := child.stdout.readline()) != "\n":
            self._errors.seek(0)
            cause = reply.strip() or last_line(self._errors.read()) or "it died"
            self.close()
            raise CannotTuneError(f"PyTorch failed: {cause}")
        if not (found := next((each for each in self._captured if each.runs), None)):
            raise CannotTuneError(self._warning or "PyTorch did not search for it in cuDNN")
        return found

    def _start(self) -> subprocess.Popen[str]:
        hook = Cudnn(self, lambda _: True)
        hooks = Hooks(self._library, [hook], _PATIENCE_SECONDS, self.warn)
        self._running.callback(hooks.close)
        hooks.prepare(variables := dict(os.environ))
        self._errors = self._running.enter_context(tempfile.TemporaryFile("a+", errors="replace"))  # noqa: SIM115
        # With -c, its folder is not on the path, where our modules would hide Python's own.
        child = subprocess.Popen(
            [*self._program, "-c", _REPLAY.read_text()],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )
        self._running.enter_context(suppress(BrokenPipeError))
        self._running.enter_context(child)
        self._running.callback(child.kill)
        self._child = child
        return child


def _call_of(problem: Problem) -> dict[str, object]:
    summary, conv = summarize(problem.to_proto()), problem.conv
    return {
        "kind": summary.kind,
        "dtype": summary.dtype,
        "layout": summary.layout,
        "shapes": [each.dimensions[:] for each in (problem.input, problem.filter, problem.output)],
        "window": [conv.strides[:], conv.paddings[:], conv.dilations[:]],
        "groups": conv.group_count,
        "variant": dict(each.partition("=")[::2] for each in problem.variant.split()),
    }
