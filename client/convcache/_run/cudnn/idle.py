"""Has PyTorch search in cuDNN, in a child that the preloaded library watches as it would a job."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, suppress
from itertools import chain
from pathlib import Path

from convcache import Measurement, Problem
from convcache._core.checks import InvalidInputError
from convcache._core.environment import environment_from_proto
from convcache._core.summary import summarize
from convcache._errors import CannotTuneError
from convcache._local.folders import own_folder
from convcache._run.claims import Claims
from convcache._run.cudnn import graphs
from convcache._run.cudnn.search import Search
from convcache._run.host_copy.mirror import Mirror
from convcache._run.preload import build
from convcache._run.preload.channel import Channel, Connection, Event
from convcache._run.preload.tensors import KINDS
from convcache._run.searcher import PROBE, as_measurement, last_line
from convcache._run.variables import Variables
from convcache._session import Session
from convcache.v1 import service_pb2 as rpc

_REPLAY = Path(__file__).with_name("replay.py")
_PATIENCE_SECONDS = 60


class CudnnSearcher:
    """A `Searcher`. Close it to end the child.

    Each search runs on an empty copy of the cache that reaches no server. So it is served nothing,
    and its result stays in that copy's queue.
    """

    def __init__(self, session: Session, program: list[str]) -> None:
        self._server, self._program = session.server, program or [sys.executable]
        self._claims: Claims | None = None
        self._trouble = ""
        self._child: subprocess.Popen[str] | None = None
        self._running = ExitStack()
        try:
            self._library = build.library(own_folder(), [_REPLAY.parent])
            self.environment = environment_from_proto(self._replay(PROBE).environment)
        except (CannotTuneError, OSError) as error:
            self.close()
            raise InvalidInputError(f"cannot tune with cuDNN: {error}") from None

    def search(self, problem: Problem) -> list[Measurement]:
        found = self._replay(problem)
        ran = environment_from_proto(found.environment), Problem(found.item.problem)
        if ran != (self.environment, problem):
            raise CannotTuneError(f"PyTorch runs it as {ran[1]}")
        if found.HasField("max_workspace"):
            raise CannotTuneError("the GPU has no room for the workspace of some engines")
        return list(map(as_measurement, found.item.measurements))

    def close(self) -> None:
        self._child = None
        self._running.close()

    def _handle(self, connection: Connection, graph: Event) -> None:
        self._trouble = graphs.why_unreadable(graph)
        if self._trouble or not (self._claims and (problem := graphs.problem_of(graph))):
            return
        where = graphs.environment_of(graph, connection.pid)
        with closing(self._claims.claim(connection.pid, where, problem)) as claim:
            blocks = self._server.blocks(where, inherited=True)
            search = Search(claim, graphs.settings_of(graph), blocks)
            for event in chain([graph], connection):
                if (reply := search.reply_to(event)) is None:
                    break
                connection.reply(reply)

    def _replay(self, problem: Problem) -> rpc.RecordTuningRequest:
        if problem.kind not in KINDS:
            raise CannotTuneError("it is not one plain convolution")
        child = self._child or self._start()
        assert child.stdin
        assert child.stdout
        with closing(Mirror.offline()) as mirror:
            self._claims = Claims(mirror, max_wait=0)
            with suppress(BrokenPipeError):
                print(json.dumps(_call_of(problem)), file=child.stdin, flush=True)
            if (reply := child.stdout.readline()) != "\n":
                self._errors.seek(0)
                cause = reply.strip() or last_line(self._errors.read()) or "it died"
                self.close()
                raise CannotTuneError(f"PyTorch failed: {cause}")
            if not isinstance(found := mirror.queue.oldest(), rpc.RecordTuningRequest):
                raise CannotTuneError(self._trouble or "PyTorch did not search for it in cuDNN")
        return found

    def _start(self) -> subprocess.Popen[str]:
        channel = self._running.enter_context(closing(Channel(self._handle, _PATIENCE_SECONDS)))
        variables = Variables(os.environ, job_id="")
        variables.set(*channel.variable)
        build.preload(self._library, variables)
        self._errors = self._running.enter_context(tempfile.TemporaryFile("a+", errors="replace"))  # noqa: SIM115
        # With -c, its folder is not on the path, where our modules would hide Python's own.
        child = subprocess.Popen(
            [*self._program, "-c", _REPLAY.read_text()],
            env=variables.for_the_job(),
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
