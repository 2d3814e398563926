"""Reports a job's ledger: to the server while the job runs, and to a file at its end."""

import json
import time
import uuid
import zlib
from collections import defaultdict
from itertools import islice
from pathlib import Path

from convcache._core import limits
from convcache._core.counts import as_dict, look_ups
from convcache._core.environment import Environment, environment_to_proto
from convcache._core.summary import describe_candidate
from convcache._formats import files
from convcache._run import naming
from convcache._run.causes import Causes
from convcache._run.ledger import Account, Ledger
from convcache._run.library import Job
from convcache._run.staleness import Staleness
from convcache.v1 import cache_pb2 as pb

_SAVE_SECONDS = 2
_MAX_DESCRIPTION = 500


class Reporter:
    """Saves the job's counts to the host copy, which sends them for the whole host."""

    def __init__(self, job: Job, began: float) -> None:
        self._mirror, self._ledger = job.mirror, job.ledger
        self._causes = Causes(job.mirror, job.ledger)
        variables, host = job.variables.users, job.mirror.session.source
        self.launcher = pb.Launcher(
            id=uuid.uuid4().hex,
            job=job.options.job or naming.job_name(job.command, variables),
            host=host,
            launch=naming.launch_of(variables),
            rank=naming.rank_of(variables, host, job.slot.path.name)[-250:],
        )
        self.launcher.began.FromMicroseconds(int(began * 1e6))
        self._staleness = Staleness(job.mirror, job.ledger)
        self._pulls: set[Environment] = set()
        self._saved_at = 0.0

    def poll(self) -> None:
        stale = self._staleness.poll()[: limits.RUN_ITEMS]
        if stale != self.launcher.stale_algorithms:
            self.launcher.stale_algorithms[:] = stale
            self._save(is_urgent=True)
            self._mirror.usage.send(older_than=0)
        elif not 0 <= time.time() - self._saved_at < _SAVE_SECONDS:
            self._save()

    def finish(self, exit_status: int) -> None:
        self.launcher.exit_status = exit_status
        self._save(is_urgent=True)

    def _save(self, *, is_urgent: bool = False) -> None:
        before, last_saved = self.launcher.SerializeToString(), self._saved_at
        self._causes.explain(changed := self._ledger.take_changed())
        self._saved_at = now = time.time()
        with self._ledger.lock:
            self._copy_totals()
            problems = self._problems(changed)
        is_same = self.launcher == pb.Launcher.FromString(before) and not problems
        is_due = self._beat_at(now) != self._beat_at(last_saved)
        if is_urgent or is_due or not is_same:
            self.launcher.counted.FromMicroseconds(int(now * 1e6))
            self._mirror.usage.save_report(self.launcher, problems)

    def _beat_at(self, instant: float) -> float:
        """Numbers the heartbeats. A host's ranks beat together, and different hosts apart."""
        return (instant + zlib.crc32(self.launcher.host.encode())) // limits.HEARTBEAT_SECONDS

    def _copy_totals(self) -> None:
        ledger, launcher = self._ledger, self.launcher
        busiest = sorted(ledger.totals.items(), key=lambda item: -look_ups(item[1]))
        del launcher.environments[:]
        for (_, environment), counts in busiest[: limits.RUN_ITEMS]:
            algorithms = islice(ledger.algorithms[environment].values(), limits.RUN_ALGORITHMS)
            use = launcher.environments.add(
                environment=environment_to_proto(environment), counts=counts, algorithms=algorithms
            )
            for field, value in use.counts.ListFields():
                setattr(use.counts, field.name, max(value, 0))  # Rounding may leave less than 0.
            for algorithm in use.algorithms:
                algorithm.seconds = 0
        launcher.causes.clear()
        launcher.causes.update(dict((+ledger.causes).most_common(limits.RUN_ITEMS)))

    def _problems(self, changed: list[Account]) -> list[pb.JobProblems]:
        uses = defaultdict(list)
        for account in changed:
            use = pb.ProblemUse(
                fingerprint=account.problem.fingerprint,
                problem=str(account.problem)[:_MAX_DESCRIPTION],
                outcome=str(account.outcome),
                algorithm=account.algorithm,
                cause=account.cause,
            )
            uses[account.environment].append(use)
        for environment in {each for _, each in self._ledger.pulled} - self._pulls:
            self._pulls.add(environment)
            uses[environment].append(pb.ProblemUse())
        job = self.launcher.job
        return [
            pb.JobProblems(job=job, environment=environment_to_proto(environment), problems=some)
            for environment, some in uses.items()
        ]


def write_report(path: Path, launcher: pb.Launcher, ledger: Ledger, stored: int) -> None:
    """Writes the JSON of `--report`. docs/run.md lists its fields. Raises `OSError`."""
    report = {
        "job": launcher.job,
        "host": launcher.host,
        "began": launcher.began.ToJsonString(),
        "ended": launcher.counted.ToJsonString(),
        "exit_status": launcher.exit_status,
        **as_dict(ledger.counts_of()),
        "stored": stored,
        "causes": dict((+ledger.causes).most_common()),
        "pulled": [
            {"library": library, "environment": vars(environment), "entries": count}
            for (library, environment), count in ledger.pulled.items()
        ],
        "problems": list(map(_account_json, ledger.accounts.values())),
    }
    files.write_bytes(path, f"{json.dumps(report, indent=2)}\n".encode())


def _account_json(account: Account) -> dict[str, object]:
    algorithm = account.algorithm
    return {
        "library": account.library,
        "environment": vars(account.environment),
        "problem": str(account.problem),
        "fingerprint": account.problem.fingerprint.hex(),
        "outcome": str(account.outcome),
        "algorithm": algorithm and describe_candidate(algorithm),
        "seconds": (algorithm and algorithm.seconds) or None,
        "cause": account.cause or None,
        **as_dict(account.counts),
    }
