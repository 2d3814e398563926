"""Keeps a failing server from stopping a job, or slowing it by more than one timeout."""

import atexit
import functools
import logging
import multiprocessing.util
import os
import random
import threading
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from convcache import _forks
from convcache._core import limits
from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache._errors import BadRequestError, Error, UnavailableError, UnreachableError, refusals
from convcache._signals import try_to_start
from convcache._stats import Counters
from convcache._transport.rpc_client import RpcClient
from convcache._transport.write_queue import MemoryQueue, Write, WriteQueue, results_in
from convcache.v1 import service_pb2 as rpc

log = logging.getLogger("convcache")

T = TypeVar("T")

# The wait before the first probe. It doubles each time the server answers a probe but then fails
# the job's next call.
_FIRST_COOL_DOWN, _LONGEST_COOL_DOWN = 1.0, 60.0
_PROBE_EVERY = 1.0
_OPTIONAL_CALL_PAUSE = 30.0
_FORK_SECONDS = 0.1
_MAX_WARNINGS = 100
_FIRST_REPORT_SECONDS, _REPORT_EVERY_SECONDS = 0.1, 5.0

_instances: weakref.WeakSet["FailOpen"] = weakref.WeakSet()


class MissReporter(_forks.ForkAware):
    """Tells the server which problems missed, since a look-up names them only by fingerprint.

    It sends from a thread of its own, so no look-up waits. It drops what it cannot send.
    """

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
            if sum(map(len, self._waiting.values())) < limits.WANTED_PROBLEMS:
                self._waiting[environment].update(problems)
            if self._timer is None:
                wait = max(self._next_at - time.monotonic(), _FIRST_REPORT_SECONDS)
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
                self._timer, self._next_at = None, time.monotonic() + _REPORT_EVERY_SECONDS
            with suppress(Error):  # A lost report only delays a tuning.
                for environment, asks in batch.items() if send else ():
                    self._server.want(environment, asks.items(), durable=False)


class _Recovery(NamedTuple):
    thread: threading.Thread
    stop: threading.Event


class FailOpen(_forks.ForkAware):
    """A thread-safe circuit breaker around an `RpcClient`.

    During an outage, calls skip the network, writes are queued, and a background thread probes the
    server. Reads resume when the server answers, and writes once the queue has been sent. A server
    that answers, but cannot write, still gets the reads.
    """

    def __init__(
        self,
        server: RpcClient,
        counters: Counters,
        *,
        strict: bool,
        queue: WriteQueue | None = None,
    ) -> None:
        self.server = server
        self.strict = strict
        self.outage_warning = "carrying on without the cache: %s"
        self._given_queue = queue
        self.is_offline = False
        self.misses = MissReporter(server)
        self._counters = counters
        self._abandoned = False
        super().__init__()
        _instances.add(self)

    def reset_for_process(self) -> None:
        """Resets all state. Queued writes are left for the parent to send."""
        self._lock = threading.Lock()
        self._closing, self._probing, self._sending = (threading.Lock() for _ in range(3))
        self._queue = self._given_queue or MemoryQueue(self._counters)
        self._recovery: _Recovery | None = None
        self._can_read = True
        self._cool_down = self._next_wait = _FIRST_COOL_DOWN
        self._optional_calls_resume_at = 0.0
        self._warned_of: set[str] = set()

    @property
    def can_read(self) -> bool:
        return self._can_read and not self.is_offline

    @property
    def can_write(self) -> bool:
        return self._recovery is None and not self.is_offline

    def go_offline(self) -> None:
        """Makes no call from now on, as in an outage that never ends."""
        self.is_offline = True

    def before_fork(self) -> None:
        """Ends our background calls. gRPC prints a line at each fork that finds one under way."""
        if not self._can_read:
            self.server.close()
        for busy in (self._probing, self.misses.sending):
            if busy.acquire(timeout=_FORK_SECONDS):
                busy.release()

    def call(self, call: Callable[[], T], *, problems: int, writes: bool = False) -> T | None:
        """Returns the result of `call`, or None during an outage. A failure starts an outage.

        Args:
            call: Makes the call to the server.
            problems: What to add to the count of errors if the call fails or is skipped.
            writes: Skip the call until writes have resumed, not only reads.
        """
        if self.can_write if writes else self.can_read:
            try:
                reply = call()
            except Error as error:
                if self.strict:
                    self._counters.add(errors=problems)
                    raise
                with self._lock:
                    self._start_outage(error, writes=writes)
            else:
                self._cool_down = _FIRST_COOL_DOWN
                return reply
        self._counters.add(errors=problems)
        return None

    def call_optional(self, call: Callable[[], T]) -> T | None:
        """Like `call`, for an expensive call that can fail while look-ups still work.

        A failure pauses only optional calls, and does not start an outage.
        """
        if self._can_read and time.monotonic() >= self._optional_calls_resume_at:
            try:
                return call()
            except Error as error:
                if self.strict:
                    self._counters.add(errors=1)
                    raise
                self._optional_calls_resume_at = time.monotonic() + _OPTIONAL_CALL_PAUSE
                self.warn_once(f"carrying on without suggestions: {error}")
        self._counters.add(errors=1)
        return None

    def write(self, request: Write, *, wait_for_ready: bool = False) -> Any | None:
        """Sends a write. Returns its response, or None if it was queued or refused."""
        with self._lock:
            if not self.can_write:
                self._counters.add(errors=results_in(request))
                self._enqueue(request)
                return None
        try:
            return self.server.send(request, wait_for_ready=wait_for_ready)
        except Error as error:
            self._counters.add(errors=results_in(request))
            if self.strict or not isinstance(error, UnavailableError):
                self._set_aside(request, error)
            else:
                with self._lock:
                    self._enqueue(request)
                    self._start_outage(error, writes=True)
            return None

    def flush(self, stop: threading.Event) -> None:
        """Sends what other processes have left in the queue, until `stop` is set."""
        self.call(functools.partial(self._send_queued, stop), problems=0, writes=True)

    def refused(self, error: Error, results: int = 1) -> None:
        """Handles a write that a retry cannot fix.

        Raises if strict; otherwise counts its results as lost and warns once. Other calls continue.
        """
        if self.strict:
            raise error
        self._counters.add(lost=results)
        self.warn_once(str(error))

    def warn_once(self, message: str) -> None:
        if message not in self._warned_of and len(self._warned_of) < _MAX_WARNINGS:
            self._warned_of.add(message)
            log.warning("%s", message)

    def close(self) -> None:
        """Tries once more to send the queued writes, drops the rest, and disconnects."""
        with self._closing:
            self.misses.flush(send=self.can_read)
            with self._lock:
                if recovery := self._recovery:
                    recovery.stop.set()
            if recovery:
                self.server.close()  # Ends its call, and gRPC's wait before it reconnects.
                if recovery.thread.is_alive():
                    recovery.thread.join()
                with suppress(UnavailableError):
                    self._send_queued(threading.Event())
            with self._lock:
                if lost := self._queue.close():
                    log.warning("the convcache server did not return; results lost: %d", lost)
                    self._counters.add(lost=lost)
                self._recovery, self._can_read = None, True
            self.server.close()

    def abandon(self) -> None:
        """Lets the recovery thread exit. Takes no lock, since the garbage collector calls it."""
        self._abandoned = True

    def _enqueue(self, request: Write) -> None:
        if not self._queue.add(request):
            full = Error("too many results are waiting for the convcache server; losing new ones")
            self.refused(full, results_in(request))

    def _set_aside(self, request: Write, error: Error) -> None:
        self.refused(error, results_in(request))
        if not isinstance(error, BadRequestError):
            self._queue.set_aside(request)

    def _start_outage(self, error: Error, *, writes: bool) -> None:
        if _forks.grpc_is_inherited():
            self.warn_once(str(error))
            return
        # After a write that failed at once, a read either works or fails as quickly.
        stops_reads = self._can_read and not (writes and isinstance(error, UnreachableError))
        if stops_reads or self._recovery is None:
            self._can_read = not stops_reads
            self._next_wait = self._cool_down
            self._cool_down = min(2 * self._cool_down, _LONGEST_COOL_DOWN)
        if self._recovery is None:
            # As text, since a handler that keeps the record would keep the job's frames alive.
            log.warning(self.outage_warning, str(error))
            _close_as_child_exits(os.getpid())
            stop = threading.Event()
            thread = threading.Thread(
                target=self._recover, args=[stop], name="convcache-recovery", daemon=True
            )
            self._recovery = _Recovery(thread, stop)
            with suppress(RuntimeError):  # The interpreter is exiting; close() makes the last try.
                thread.start()

    def _recover(self, stop: threading.Event) -> None:
        # Jitter keeps a fleet from returning all at once. The job's own seed must not be touched.
        while not stop.wait(self._next_wait * random.SystemRandom().uniform(0.5, 1)):
            if self._abandoned and not self._queue.oldest():
                return
            self._next_wait = _PROBE_EVERY
            with suppress(Error):
                with self._probing:
                    self.server.send(self.server.probe())
                self._can_read = True
                while self._can_read and not stop.is_set():
                    self._send_queued(stop)
                    with self._lock:
                        if self._can_read and not (self._queue.oldest() or stop.is_set()):
                            self._recovery = None
                            log.info("the convcache server is back")
                            return

    def _send_queued(self, stop: threading.Event) -> None:
        with self._sending:
            while not stop.is_set() and (request := self._queue.oldest()):
                stored = self._deliver(request)
                with self._lock:
                    self._queue.remove_oldest(stored)

    def _deliver(self, request: Write) -> int:
        """Sends a queued write, and returns how many of its results the server stored."""
        try:
            response = self.server.send(request)
        except UnavailableError:
            raise
        except Error as error:
            self._set_aside(request, error)  # A retry would block the queue.
            return 0
        refused = refusals(response.results) if isinstance(request, rpc.RecordRequest) else []
        for refusal in refused:
            self.refused(refusal)
        return results_in(request) - len(refused)


@atexit.register
def _close_all() -> None:
    for fail_open in list(_instances):
        fail_open.close()


@functools.cache
def _close_as_child_exits(_pid: int) -> None:
    """Registers `_close_all` with multiprocessing, whose child processes skip `atexit`."""
    multiprocessing.util.Finalize(None, _close_all, exitpriority=0)
