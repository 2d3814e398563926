"""Has `import torch` start `convcache.torch.tuning` in a job, and answers that tuner's events.

note     the tuner has started or failed, or counts a hit, a miss, a search, a change or a fallback
want     a problem missed
look_up  it wants a problem's answer
lease    it wants to race a problem, if no other worker is doing so
record   it has raced that problem
"""

import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from convcache._core.environment import environment_from_proto
from convcache._core.problem import Problem
from convcache._display.units import plural
from convcache._run import folder
from convcache._run.claims import Claim
from convcache._run.library import Job, Library
from convcache._run.preload.channel import Connection, Event
from convcache._run.processes import Process
from convcache._run.pytorch import autoload
from convcache._run.tally import Outcome, unserved
from convcache.v1 import service_pb2 as rpc

_MODULE = "_convcache_autoload"
_GPUS = "/dev/nvidia", "/dev/kfd", "/dev/dri/", "/libcudnn_heuristic.so"


class Pytorch(Library):
    name = "PyTorch"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._notes = Counter[str]()
        self._began = self._last_change = time.monotonic()
        self._uses_pytorch = self._uses_gpu = False

    def prepare(self) -> None:
        """Installs a distribution in a folder. PyTorch calls its entry point, as for a backend."""
        job, site = self.job, self.job.slot.path / "python"
        if not job.options.tune_torch:
            return
        if os.pathsep in str(site):
            raise OSError(f"PYTHONPATH cannot name {site}; give another --folder")
        info = site / f"{_MODULE[1:]}-0.dist-info"
        with folder.readable_by_the_job():
            info.mkdir(parents=True, exist_ok=True)
            (info / "METADATA").write_text(
                f"Metadata-Version: 2.1\nName: {_MODULE[1:]}\nVersion: 0\n"
            )
            (info / "entry_points.txt").write_text(
                f"[torch.backends]\nconvcache = {_MODULE}:start\n"
            )
            (site / f"{_MODULE}.py").write_bytes(Path(autoload.__file__).read_bytes())
        paths = job.variables.users.get("PYTHONPATH"), str(site)
        job.variables.set("PYTHONPATH", os.pathsep.join(filter(None, paths)))
        job.tell_the_sdk()
        job.variables.set(autoload.BUDGET, str(job.options.tune_budget))

    def poll(self, processes: Sequence[Process]) -> None:
        for each in processes if self.job.options.tune_torch is None and not self._uses_gpu else ():
            self._uses_pytorch |= each.has_mapped("/libtorch_cpu.so")
            self._uses_gpu |= any(map(each.has_mapped, _GPUS))

    def handle(self, connection: Connection, first: Event) -> None:
        event: Event | None = first
        while event:
            if event["event"] == "note":
                self._note(event["note"])
            else:
                self._answer(connection, event)
            connection.reply(rpc.LeaseResult(lease=rpc.LEASE_NOT_NEEDED).SerializeToString())
            event = next(iter(connection), None)

    def finish(self) -> None:
        notes = self._notes
        if self.job.options.tune_torch and not notes:
            unserved.warning(
                "--tune-torch did nothing: no process imported PyTorch with our folder on its"
                " PYTHONPATH, and with TORCH_DEVICE_BACKEND_AUTOLOAD on"
            )
        self.tally.counts += {
            Outcome.HIT: notes["hit"] + notes["late hit"],
            Outcome.SEARCH: notes["search"],
            Outcome.MISS: notes["miss"] - notes["late hit"] - notes["search"],
        }
        if notes["miss"]:
            unserved.info("PyTorch chose for itself in %s", plural(notes["miss"], "problem"))

    def summary(self) -> str:
        changes, seconds = self._notes["change"], self._last_change - self._began
        last = f", {plural(changes, 'change')} of algorithm, the last after {seconds:,.0f} s"
        return f"{self.tally}{last if changes else ''}"

    def advice(self) -> str:
        advice = "the job uses PyTorch on a CPU; add --tune-torch to tune its convolutions"
        return advice if self._uses_pytorch and not self._uses_gpu else ""

    def _note(self, note: str) -> None:
        self._notes[note] += 1
        if note == "change":
            self._last_change = time.monotonic()
        elif note.startswith("fell back "):
            unserved.info("%s", note)
        elif note.startswith("failed "):
            unserved.warning("--tune-torch failed in the job: %s", note.removeprefix("failed "))

    def _answer(self, connection: Connection, event: Event) -> None:
        asked = _request_in(event)
        where, problem = environment_from_proto(asked.environment), Problem(asked.item.problem)
        limit = asked.max_workspace if asked.HasField("max_workspace") else None
        if event["event"] == "want":
            self.job.mirror.usage.want(where, problem)
            return
        is_reproducible = event.get("is_reproducible", False)
        claim = self.job.claims.claim(
            connection.pid, where, problem, is_reproducible=is_reproducible
        )
        with closing(claim):
            claim.refresh()  # The tuner asks again until a problem is settled, and then keeps that.
            if event["event"] == "lease" and claim.take_turn(limit, waits=False):
                _reply(connection, claim, limit, rpc.LEASE_GRANTED)
                if raced := next(iter(connection), None):
                    claim.record(_request_in(raced).item.measurements, limit)
                    _count(claim, Outcome.SEARCH, would_search=True)
            elif claim.look_up(limit).HasField("answer"):
                _count(claim, Outcome.HIT, would_search=event.get("will_tune", True))
            elif not event.get("will_tune", True):
                _count(claim, Outcome.MISS, would_search=False)
            _reply(connection, claim, limit, rpc.LEASE_NOT_NEEDED)


def _request_in(event: Event) -> rpc.RecordTuningRequest:
    return rpc.RecordTuningRequest.FromString(bytes.fromhex(event["request"]))


def _reply(
    connection: Connection, claim: Claim, limit: int | None, lease: rpc.Lease.ValueType
) -> None:
    connection.reply(rpc.LeaseResult(lookup=claim.look_up(limit), lease=lease).SerializeToString())


def _count(claim: Claim, outcome: Outcome, *, would_search: bool) -> None:
    if claim.is_first_use():
        claim.count(outcome, would_search=would_search, wants=False)  # The tuner says that itself.
