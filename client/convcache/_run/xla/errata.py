"""Turns blocks into cuDNN's errata, the only way to keep XLA from trying an engine."""

import json
from collections.abc import Iterable
from pathlib import Path

from convcache._core.environment import Environment
from convcache._formats.xla import environments
from convcache._run import folder
from convcache._run.library import Job, warn_of_unenforced
from convcache._run.preload.channel import Connection, Event
from convcache._run.processes import Process
from convcache._run.xla.context import Context
from convcache.v1 import cache_pb2 as pb

VARIABLE = "CUDNN_ERRATA_JSON_FILE"

_XLA = "/libtensorflow_cc.so", "/xla_cuda_plugin.so"
# A rule names a graph by its operations. XLA adds a bias, and may add a side input and activate.
# Older releases of cuDNN's frontend spell these in another way.
_SPELLINGS = {
    "_ADD": ("", "_RELU_FWD", "_ELU_FWD", "_IDENTITY"),
    "_Add": ("", "_ReluFwd", "_EluFwd", "_Identity"),
}
_FUSED = (
    f"ConvFwd{add * times}{activation}"
    for add, activations in _SPELLINGS.items()
    for times in (1, 2)
    for activation in activations
)
_OPERATIONS = "ConvFwd", "ConvBwdData", "ConvBwdFilter", *_FUSED


class Errata:
    """Names a file that does not exist. hook.c opens one of ours in its place, for XLA alone.

    So the rules mean nothing to a PyTorch in the same job.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._written: set[Path] = set()

    def prepare(self) -> None:
        job, blocks = self._job, self._job.blocks_of(environments.LIBRARY)
        if VARIABLE in job.variables.users:
            warn_of_unenforced(blocks, f"its own {VARIABLE} takes the place of ours in XLA")
        elif blocks and job.is_preloaded:
            job.variables.set(VARIABLE, str(job.slot.shared / "convcache-xla-none/errata.json"))

    def blocks_for(self, pid: int, described: Event) -> list[pb.Selector]:
        """Returns the blocks of a process's GPUs and its cuDNN, unless PyTorch might read them.

        It is for a process whose keys do not show when XLA is tuning.
        """
        process, context = Process(pid), Context.of(described, pid)
        if not any(map(process.has_mapped, _XLA)):
            return []
        job, library, cudnn = self._job, environments.LIBRARY, context.cudnn
        known = (x for x in job.environments if x.library == library and x.version in ("", cudnn))
        # A block that holds everywhere also covers an environment that has no entry yet.
        ours = [x for x in known if not context.rules_out(x.device)]
        ours += (Environment(x, library, cudnn) for x in context.devices or ["unknown"])
        blocks = [block for each in ours for block in job.mirror.blocks(each)]
        if process.has_mapped("/libtorch_cuda.so"):
            warn_of_unenforced(blocks, "XLA shares its process, and so its errata, with PyTorch")
            return []
        return blocks

    def poll(self, processes: Iterable[Process]) -> None:
        has_lost_the_hook = (x.uses_without_the_hook(each) for x in processes for each in _XLA)
        if self._job.is_preloaded and any(has_lost_the_hook):
            blocks = self._job.blocks_of(environments.LIBRARY)
            warn_of_unenforced(blocks, "a process uses XLA without the preloaded library")

    def reply(self, connection: Connection, blocks: Iterable[pb.Selector]) -> None:
        slot = self._job.slot
        path = slot.shared_in_memory() / f"errata-{slot.job_id}-{connection.pid}.json"
        folder.publish(path, rules_for(blocks))
        self._written.add(path)
        connection.reply(bytes(path) + bytes(8))

    def finish(self) -> None:
        for path in self._written:
            path.unlink(missing_ok=True)


def rules_for(blocks: Iterable[pb.Selector]) -> bytes:
    """Returns the file. A knob is matched as text, so a block on k2=1 also rules out k2=14."""
    rules = [
        {
            "rule_id": "convcache",
            "operation": operation,
            "engine": block.algorithm.algo_id,
            "knob": [f"_k{knob}={value}" for knob, value in block.algorithm.tuning_knobs.items()],
            "cudnn_version_start": 0,
            "cudnn_version_end": -1,
        }
        for block in blocks
        if not block.name
        for operation in _OPERATIONS
    ]
    return json.dumps({"version": 1, "rules": rules}).encode()
