"""Has `import torch` start `convcache.torch.tuning` in a job, and answers that tuner's events.

note     the tuner has started or failed, or counts a hit, a miss, a search, a change or a fallback
want     a problem missed
guess    it wants suggestions for one. Their names come as that of an answer, between spaces
look_up  it wants a problem's answer
lease    it wants to race a problem, if no other worker is doing so
record   it has raced that problem
"""

import os
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from convcache._core.answer import served_candidate
from convcache._core.counts import add
from convcache._core.environment import Environment, environment_from_proto
from convcache._core.problem import Problem
from convcache._display.units import format_seconds, plural
from convcache._run import folder
from convcache._run.causes import cause_in
from convcache._run.claims import Claim
from convcache._run.ledger import Outcome, unserved
from convcache._run.library import Job, Library
from convcache._run.preload.channel import Connection, Event
from convcache._run.pytorch import autoload
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc

_MODULE = "_convcache_autoload"
_DEFAULT = "default"
_OUTCOMES = {str(each): each for each in Outcome} | {"late hit": Outcome.HIT}
# A process counts each problem once, as the last of these that has become of it.
_FINALITY = Outcome.MISS, Outcome.GUESS, Outcome.HIT, Outcome.FALLBACK, Outcome.SEARCH


class Pytorch(Library):
    name = "PyTorch"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._notes = Counter[str]()
        self._began = self._last_change = time.monotonic()
        self._outcomes: dict[tuple[int, Environment, Problem], Outcome] = {}
        self._race_seconds: dict[tuple[int, Environment, Problem], float] = {}
        self._times: dict[tuple[Environment, Problem], tuple[float, float]] = {}
        """For each problem, the time of PyTorch's own algorithm and that of the served one."""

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
        job.variables.set(autoload.SUGGESTS, str(int(job.claims.suggests)))

    def handle(self, connection: Connection, first: Event) -> None:
        event: Event | None = first
        while event:
            if event["event"] == "note":
                self._note(connection.pid, event)
            else:
                self._answer(connection, event)
            connection.reply(rpc.LeaseResult(lease=rpc.LEASE_NOT_NEEDED).SerializeToString())
            event = next(iter(connection), None)

    def finish(self) -> None:
        if self.job.options.tune_torch and not self._notes:
            unserved.warning(
                "--tune-torch did nothing: no process imported PyTorch with our folder on its"
                " PYTHONPATH, and with TORCH_DEVICE_BACKEND_AUTOLOAD on"
            )

    def remark(self) -> str:
        """Says what the tuned algorithms gain over PyTorch's own, and when the last one changed."""
        if not self._times:
            return ""
        own, tuned = map(sum, zip(*self._times.values(), strict=True))
        gain = (
            f"one pass over the tuned convolutions takes {format_seconds(tuned)}, where PyTorch's"
            f" own take {format_seconds(own)}: a gain of {1 - tuned / own:.0%}"
        )
        changes, seconds = self._notes["change"], self._last_change - self._began
        last = (
            f". It made {plural(changes, 'change')} of algorithm, the last after {seconds:,.0f} s"
        )
        return gain + last * bool(changes)

    def _note(self, pid: int, event: Event) -> None:
        self._notes[note := event["note"]] += 1
        if note == "change":
            self._last_change = time.monotonic()
        elif note.startswith("failed "):
            unserved.warning("--tune-torch failed in the job: %s", note.removeprefix("failed "))
        elif note in _OUTCOMES:
            asked = _request_in(event)
            self._count(
                pid, note, environment_from_proto(asked.environment), Problem(asked.item.problem)
            )

    def _count(self, pid: int, note: str, where: Environment, problem: Problem) -> None:
        """Counts a look-up. A hit saves no time, since the job would not race without us."""
        outcome, before = _OUTCOMES[note], self._outcomes.get((pid, where, problem))
        if before and _FINALITY.index(outcome) <= _FINALITY.index(before):
            return
        self._outcomes[pid, where, problem], counts = outcome, outcome.counted()
        if before:
            add(counts, before.counted(-1))
        counts.seconds_searching = self._race_seconds.pop((pid, where, problem), 0)
        entry = self.job.mirror.find(where, problem).entry
        served = served_candidate(entry) if outcome in (Outcome.HIT, Outcome.SEARCH) else None
        cause = cause_in(entry, outcome)
        self.note(where, problem, counts, served, "" if served else cause)
        own = next((each.seconds for each in entry.candidates if each.name == _DEFAULT), 0)
        if served and served.seconds and own:
            self._times[where, problem] = own, served.seconds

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
            if event["event"] == "guess":
                names = " ".join(each.name for each in claim.guess(limit))
                guessed = rpc.LookupResult(answer=pb.Answer(name=names))
                connection.reply(rpc.LeaseResult(lookup=guessed).SerializeToString())
                return
            claim.refresh()  # The tuner asks again until a problem is settled, and then keeps that.
            if event["event"] == "lease" and claim.take_turn(limit, waits=False):
                _reply(connection, claim, limit, rpc.LEASE_GRANTED)
                if raced := next(iter(connection), None):
                    claim.record(_request_in(raced).item.measurements, limit)
                    took = claim.counts(Outcome.SEARCH, would_search=False).seconds_searching
                    self._race_seconds[connection.pid, where, problem] = took
            _reply(connection, claim, limit, rpc.LEASE_NOT_NEEDED)


def _request_in(event: Event) -> rpc.RecordTuningRequest:
    return rpc.RecordTuningRequest.FromString(bytes.fromhex(event["request"]))


def _reply(
    connection: Connection, claim: Claim, limit: int | None, lease: rpc.Lease.ValueType
) -> None:
    connection.reply(rpc.LeaseResult(lookup=claim.look_up(limit), lease=lease).SerializeToString())
