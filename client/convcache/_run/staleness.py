"""Notices that a running job holds an algorithm which has since been blocked, or reported wrong.

The job keeps it, since a change of algorithm in some ranks alone could be worse. It is only told.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator

from convcache._core.environment import Environment
from convcache._core.fingerprint import fingerprint
from convcache._core.summary import describe_candidate
from convcache._core.withholding import is_blocked, wrong_results_in
from convcache._run.host_copy.mirror import Mirror
from convcache._run.ledger import Ledger
from convcache.v1 import cache_pb2 as pb

log = logging.getLogger("convcache")


class Staleness:
    def __init__(self, mirror: Mirror, ledger: Ledger) -> None:
        self._mirror, self._ledger = mirror, ledger
        first_mark = mirror.mark()
        self._marks: defaultdict[Environment, int] = defaultdict(lambda: first_mark)
        self._wrong: dict[tuple[Environment, bytes], pb.Candidate] = {}

    def poll(self) -> list[str]:
        """Warns of each such algorithm, and returns their names."""
        stale = dict(self._stale())
        for name, why in stale.items():
            log.warning("this job runs %s, which %s. It keeps it until you restart it", name, why)
        return list(stale)

    def _stale(self) -> Iterator[tuple[str, str]]:
        with self._ledger.lock:
            used = {where: [*x.values()] for where, x in self._ledger.algorithms.items() if x}
        for environment in used:
            self._read_reports(environment)
        for algorithm in self._wrong.values():
            yield describe_candidate(algorithm), "was just reported to give a wrong result"
        for environment, algorithms in used.items():
            for block in self._mirror.new_blocks(environment):
                why = "was just blocked" + f" ({block.reason})" * bool(block.reason)
                yield from (
                    (describe_candidate(x), why) for x in algorithms if is_blocked(x, block)
                )

    def _read_reports(self, environment: Environment) -> None:
        entries, self._marks[environment] = self._mirror.changed(
            environment, self._marks[environment]
        )
        for entry in entries:
            if (wrong := wrong_results_in(entry)) or self._wrong:
                self._wrong.pop(key := (environment, fingerprint(entry.problem)), None)
                ran = account.algorithm if (account := self._ledger.accounts.get(key)) else None
                if ran and any(is_blocked(ran, each) for each in wrong):
                    self._wrong[key] = ran
