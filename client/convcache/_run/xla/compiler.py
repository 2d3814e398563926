"""Serves the XLA in one of the job's processes, key by key. hook.c lists the events.

XLA asks for all of a module's keys, tunes those that missed, writes its log, and then writes its
results. Only those say what a key stands for. So a lease is on the key's file name, and the process
holds it until the results have come.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from convcache._core.answer import served_candidate
from convcache._core.environment import Environment
from convcache._core.measurement import as_candidate
from convcache._core.problem import Problem
from convcache._formats.xla import logs, names, reading
from convcache._formats.xla.records import NewEntry, XlaEntry
from convcache._run import folder
from convcache._run.causes import cause_in
from convcache._run.claims import WAITS_IN_ALL, Claim
from convcache._run.ledger import Outcome
from convcache._run.library import Library, warn_of_blocked_picks
from convcache._run.xla import flags
from convcache._run.xla.context import Context
from convcache._run.xla.index import Index, Served
from convcache._run.xla.results import result_of
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc

_LEASES = Environment("any", "xla", tags={"format": "leases"})
"""It never has an entry, and so is not listed."""
# The ranks of one JAX job exchange their picks between the log and the results. Two jobs whose
# ranks each waited for a lease of the other's would never get there.
_EXCHANGE_SECONDS = 5


class _KeyClaim(Claim):
    """A claim on a file's name. Its answer is recorded elsewhere, under the key itself."""

    def __init__(self, library: Library, pid: int, name: str, find: Callable[..., Served | None]):
        self._find, claims = find, library.job.claims
        super().__init__(claims, claims.rank_of(pid), _LEASES, Problem.opaque(name), False)

    def refresh(self, *, doubts: bool = False) -> None:
        self.served = self._find(doubts=doubts)

    def look_up(self, limit: int | None = None) -> rpc.LookupResult:
        return rpc.LookupResult(
            answer=pb.Answer() if self.served else None, wants_tuning=not self.served
        )

    def _is_answered_elsewhere(self) -> bool:
        self.refresh(doubts=True)
        return bool(self.served)

    def want(self) -> None:
        """Does nothing, since no idle machine could tune a name."""


class Compiler:
    """Serves one process's keys, and records those that it tunes. It is thread-safe."""

    def __init__(
        self, library: Library, index: Index, keys: Path, pid: int, context: Context, its_flags: str
    ) -> None:
        self._library, self._index, self._keys, self._pid = library, index, keys, pid
        self.context, self._flags = context, its_flags
        self.targets: set[str] = set()
        """The hashes of the devices that it has asked about, in the new format."""
        self._missed: dict[str, _KeyClaim | None] = {}
        self._hits: dict[str, tuple[Served, pb.Counts]] = {}
        self._problems: list[pb.Problem] = []
        self._log, self._results_size = b"", 0
        self._began = self._logged_at = self._waited = self._unpaid = 0.0
        self._lock, self._recording = threading.Lock(), threading.Lock()

    @property
    def is_tuning(self) -> bool:
        return bool(self._missed)

    def look_up(self, name: str, keep_alive: Callable[[], object]) -> bool:
        """Writes a key's file and returns True, or else leaves the key for this process to tune."""
        if flags.against_tuning(self._flags) or name in self._missed:
            return False
        if names.is_new(name):
            self.targets.add(name.partition("/")[0])
        claim = self._claim(name, keep_alive)
        if not (served := claim.served):
            with self._lock:
                self._began = self._began if self._missed else time.monotonic()
                self._missed[name], self._logged_at = claim, 0
            return False
        claim.close()
        folder.publish(self._keys / name, names.contents(served.entry))
        self._problems.append(served.problem.to_proto())
        self._hits[name] = served, self._count_hit(served)
        return True

    def add_log(self, log: bytes) -> None:
        with self._lock:
            self._log += log
            self._logged_at = time.monotonic()

    def has_news(self, results_size: int) -> bool:
        """Returns whether results of this size are worth reading. XLA repeats all each time."""
        before, self._results_size = self._results_size, results_size
        return results_size != before

    def add_results(self, dump: bytes) -> None:
        """Records what the process has tuned, and then ends its leases."""
        with self._recording:
            entries = {names.of_entry(each): each for each in reading.parse_dump(dump)}
            with self._lock:
                for name in self._hits.keys() & entries.keys():
                    hit, counts = self._hits.pop(name)
                    if isinstance(hit.entry, NewEntry) and hit.entry != entries[name]:
                        refund = pb.Counts(
                            hits=-1, seconds_saved=-counts.seconds_saved
                        )  # XLA refused it.
                        self._library.note(hit.environment, hit.problem, refund)
                        self._missed[name] = None
                claims = {name: self._missed[name] for name in self._missed if name in entries}
                log, seconds = self._log, (self._logged_at or time.monotonic()) - self._began
            try:
                self._record([entries[name] for name in claims], log, seconds if self._began else 0)
            finally:
                with self._lock:
                    self._missed = {k: v for k, v in self._missed.items() if k not in claims}
                    self._log = self._log if self._missed else b""
                for claim in filter(None, claims.values()):
                    claim.close()

    def poll(self) -> None:
        is_stuck = self._logged_at and time.monotonic() > self._logged_at + _EXCHANGE_SECONDS
        if is_stuck and not self._recording.locked():
            self._release()

    def close(self) -> None:
        """Ends the leases of a process that has ended."""
        with self._recording:
            self._release()
            for name in self._missed:
                where = self.context.environment_of(name)
                self._library.note(where, Problem.opaque(name), Outcome.MISS.counted())
            self._missed = {}

    def _claim(self, name: str, keep_alive: Callable[[], object]) -> _KeyClaim:
        def find(*, doubts: bool) -> Served | None:
            return self._index.find(name, self.context, doubts=doubts)

        leased = f"{name} {self.context.cudnn} {self.context.build}"
        # One wait covers all of a module's keys, so it may take the whole of --max-wait.
        for waits_left in reversed(range(WAITS_IN_ALL)):
            claim = _KeyClaim(self._library, self._pid, leased, find)
            # A process that will store nothing must not keep others waiting.
            if claim.served or not self.context.devices or flags.against_checking(self._flags):
                break
            is_our_turn = claim.take_turn(insists=not waits_left)
            self._waited += claim.waited
            if is_our_turn:
                # Another host may have finished just before this lease was granted.
                claim.refresh(doubts=not self._missed)
                break
            if claim.served:
                break
            keep_alive()
        return claim

    def _record(self, picks: Sequence[XlaEntry], log: bytes, seconds: float) -> None:
        job = self._library.job
        pairs = zip(picks, logs.searches(log, picks) if picks else [], strict=True)
        rest: defaultdict[Environment, list[rpc.RecordItem]] = defaultdict(list)
        # A filter's gradient takes its sizes from the others, so it goes last.
        for pick, search in sorted(pairs, key=lambda x: "BackwardFilter" in x[1].instruction):
            result = result_of(pick, search, self.context, self._problems)
            self._problems.append(result.problem)
            where, problem, took = result.environment, Problem(result.problem), seconds / len(picks)
            with closing(job.claims.claim(self._pid, where, problem)) as claim:
                counts = self._with_waits(Outcome.SEARCH.counted(seconds_searching=took))
                cause = cause_in(claim.entry, Outcome.SEARCH)
                self._library.note(where, problem, counts, as_candidate(result.pick), cause)
                if job.is_wanted(where) and not flags.against_checking(self._flags):
                    claim.record([result.pick], None, took)
                    self._index.add(where, result.problem)
                    rest[where].append(result.item())
        # The picks went first, so a candidate that is faster only by noise leaves them served.
        for environment, items in rest.items():
            warn_of_blocked_picks(environment, items, self._index.blocks(environment))
            several = (each for each in items if len(each.measurements) > 1)
            job.mirror.record(environment, several, is_counted=False)

    def _count_hit(self, served: Served) -> pb.Counts:
        where, problem, _ = served
        entry = self._library.job.mirror.find(where, problem).entry
        # One wait covers all of a module's keys, so it comes off the savings of those that follow.
        self._unpaid += self._waited
        saved = max(entry.tuning_seconds - self._unpaid, 0)
        self._unpaid = max(self._unpaid - entry.tuning_seconds, 0)
        counts = self._with_waits(Outcome.HIT.counted(seconds_saved=saved))
        self._library.note(where, problem, counts, served_candidate(entry))
        return counts

    def _with_waits(self, counts: pb.Counts) -> pb.Counts:
        counts.seconds_waiting, self._waited = self._waited, 0
        return counts

    def _release(self) -> None:
        with self._lock:
            claims, self._missed = self._missed.values(), dict.fromkeys(self._missed)
        for claim in filter(None, claims):
            claim.close()
