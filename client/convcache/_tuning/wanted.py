"""One call of `tune_wanted`: works off an environment's wanted list, beside any other workers."""

import logging
import math
import time
from collections import deque
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice

from convcache._core import limits
from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache._errors import UnavailableError
from convcache._session import Session
from convcache._tuning.batch import Tune, measure
from convcache._tuning.leases import Leases
from convcache.v1 import service_pb2 as rpc

log = logging.getLogger("convcache")

_LISTED = 500
# So that a new miss does not queue behind hours of second opinions.
_LIST_AGAIN_SECONDS = 30
_TRY_AGAIN_SECONDS = 600
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0


@dataclass
class Worker:
    """Lists what is wanted, and tunes what it gets a lease on. It never fails open."""

    session: Session
    environment: Environment
    limit: int | None
    tune: Tune
    follow: bool

    tuned: int = 0
    _retry_at: dict[Problem, float] = field(default_factory=dict)
    """When to try each problem again. One that `tune` found nothing for stays listed."""
    _is_away: bool = False

    def run(self) -> None:
        idle_since = time.monotonic()
        while True:
            began, before = time.monotonic(), self._retry_at.copy()
            try:
                if not (wanted := self._list()) and not self.follow:
                    return
                self._work_off(deque(wanted))
                self._is_away = False
            except UnavailableError as error:
                if not self.follow:
                    raise
                if not self._is_away:
                    log.warning("waiting for the server: %s", error)
                self._is_away = True
            now = time.monotonic()
            if self._retry_at.items() - before.items():
                idle_since = now
            else:  # Others hold every lease, or there is nothing to do.
                pause = min(max((now - idle_since) / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE)
                # A list that is slow to make is asked for less often.
                rest = 0 if self._is_away else min(4 * (now - began), _LIST_AGAIN_SECONDS)
                time.sleep(max(pause, rest))

    def _list(self) -> list[Problem]:
        count, source = _LISTED + len(self._retry_at), self.session.source
        wanted = self.session.server.wanted(self.environment, count, source)
        listed = [Problem(each.problem) for each in wanted]
        now = time.monotonic()
        self._retry_at = {p: at for p in listed if (at := self._retry_at.get(p, now)) > now}
        return [problem for problem in listed if problem not in self._retry_at]

    def _work_off(self, queue: deque[Problem]) -> None:
        stop_at = time.monotonic() + _LIST_AGAIN_SECONDS
        with closing(Leases(self.session.fail_open, self.environment, self.limit)) as leases:
            while queue and time.monotonic() < stop_at:
                some = list(islice(queue, limits.LEASE_WANTED_ITEMS))
                for lease in leases.acquire_wanted(some, self.session.source):
                    problem = queue.popleft()
                    if lease == rpc.LEASE_GRANTED:
                        self._tune(problem, leases)

    def _tune(self, problem: Problem, leases: Leases) -> None:
        request = measure(self.session, self.environment, self.limit, self.tune, problem)
        if request.item.measurements:
            request.holder = leases.holder
            self.session.server.send(request, wait_for_ready=True)
            self.tuned += 1
            self.session.counters.add(tuned=1)
            leases.granted.clear()
        else:  # Recording that would keep jobs from tuning what only this worker cannot run.
            leases.release()
        self._retry_at[problem] = time.monotonic() + _TRY_AGAIN_SECONDS if self.follow else math.inf
