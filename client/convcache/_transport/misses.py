"""Tells the server which problems missed, since a look-up names them only by fingerprint."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress

from convcache._core import limits
from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache._errors import Error
from convcache._forks import ForkAware
from convcache._signals import try_to_start
from convcache._transport.rpc_client import RpcClient

_FIRST_SECONDS, _EVERY_SECONDS = 0.1, 5.0
_MAX_WAITING = limits.WANTED_PROBLEMS


class MissReporter(ForkAware):
    """Sends from a thread of its own, so no look-up waits. It drops what it cannot send."""

    def __init__(self, server: RpcClient) -> None:
        self._server = server
        super().__init__()

    def reset_for_process(self) -> None:
        self._lock, self.sending = threading.Lock(), threading.Lock()
        self._waiting: defaultdict[Environment, Counter[Problem]] = defaultdict(Counter)
        self._timer: threading.Timer | None = None
        self._next_at = 0.0

    def add(self, environment: Environment, problems: Iterable[Problem]) -> None:
        with self._lock:
            if sum(map(len, self._waiting.values())) < _MAX_WAITING:
                self._waiting[environment].update(problems)
            if self._timer is None:
                wait = max(self._next_at - time.monotonic(), _FIRST_SECONDS)
                self._timer = threading.Timer(wait, self.flush)
                self._timer.name, self._timer.daemon = "convcache-misses", True
                try_to_start(self._timer)  # If it cannot, `close` flushes.

    def flush(self, *, send: bool = True) -> None:
        """Sends what is waiting, or drops it. It returns once no report is under way."""
        with self.sending:
            with self._lock:
                batch, self._waiting = self._waiting, defaultdict(Counter)
                if self._timer:
                    self._timer.cancel()
                self._timer, self._next_at = None, time.monotonic() + _EVERY_SECONDS
            with suppress(Error):  # A lost report only delays a tuning.
                for environment, asks in batch.items() if send else ():
                    self._server.want(environment, asks.items(), durable=False)
