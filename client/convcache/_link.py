"""Fail-open: a cache must never take a job down, or slow it by more than a timeout."""

import atexit
import logging
import random
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from convcache import _forks
from convcache._connection import Connection, refusals
from convcache._core import limits
from convcache._errors import Error, UnavailableError
from convcache._stats import Counters
from convcache.v1 import service_pb2 as rpc

log = logging.getLogger("convcache")

T = TypeVar("T")
Write = rpc.RecordRequest | rpc.RecordTuningRequest

HELD_RESULTS = 10_000
HELD_BYTES = 32 * limits.MiB

# A server that answers a probe and then fails the job again earns twice the cool-down each time.
_FIRST_COOL_DOWN, _LONGEST_COOL_DOWN = 1.0, 60.0
_PROBE_EVERY = 1.0

_links: weakref.WeakSet["Link"] = weakref.WeakSet()


class Link:
    """A connection that is up or down. Thread-safe.

    While it is down, calls skip the network and writes are held. A background thread, not the job,
    waits on the server, sends what was held, in order, and only then brings the link up.
    """

    def __init__(self, connection: Connection, counters: Counters, *, strict: bool) -> None:
        self.connection = connection
        self.strict = strict
        self._counters = counters
        self._abandoned = False
        self.after_fork()
        _forks.watch(self)
        _links.add(self)

    def after_fork(self) -> None:
        """What is held stays the parent's to send."""
        self._lock = threading.Lock()
        self._held: deque[Write] = deque()
        self._held_results = self._held_bytes = 0
        self._recovery: tuple[threading.Thread, threading.Event] | None = None
        self._cool_down = _FIRST_COOL_DOWN
        self._warned_of: set[str] = set()

    @property
    def is_down(self) -> bool:
        return self._recovery is not None

    def ask(self, call: Callable[[], T], *, problems: int) -> T | None:
        """What the call gives, or None if the link is down or the call takes it down."""
        if not self.is_down:
            try:
                reply = call()
            except Error as error:
                if self.strict:
                    self._counters.add(errors=problems)
                    raise
                with self._lock:
                    self._go_down(error)
            else:
                self._cool_down = _FIRST_COOL_DOWN
                return reply
        self._counters.add(errors=problems)
        return None

    def write(self, request: Write) -> Any | None:
        """The response, or None if the write was held or refused."""
        with self._lock:
            if self.is_down:
                self._counters.add(errors=_results_in(request))
                self._hold(request)
                return None
        try:
            return self.connection.send(request)
        except Error as error:
            self._counters.add(errors=_results_in(request))
            if self.strict or not isinstance(error, UnavailableError):
                self.refused(error)
                return None
            with self._lock:
                self._hold(request)
                self._go_down(error)
            return None

    def refused(self, error: Error) -> None:
        """Reports a failure that waiting will not mend. It says nothing of other calls."""
        if self.strict:
            raise error
        if str(error) not in self._warned_of and len(self._warned_of) < 100:
            self._warned_of.add(str(error))
            log.warning("%s", str(error))

    def close(self) -> None:
        """Makes one last try at sending what is held."""
        with self._lock:
            recovery, self._recovery = self._recovery, None
        if recovery:
            thread, stop = recovery
            stop.set()
            self.connection.close()  # Ends its call, and gRPC's wait before it reconnects.
            if thread.is_alive():
                thread.join()
            with suppress(UnavailableError):
                self._send_held(threading.Event())
            with self._lock:
                if lost := self._held_results:
                    log.warning("the convcache server did not return; results lost: %d", lost)
                    self._counters.add(lost=lost)
                while self._held:
                    self._release_oldest()
        self.connection.close()

    def abandon(self) -> None:
        """Nobody will call again. Takes no lock, since the garbage collector calls it."""
        self._abandoned = True

    def _go_down(self, error: Error) -> None:
        if _forks.grpc_is_inherited():
            self.refused(error)
        elif not self.is_down:
            # As text, since a handler that keeps the record would keep the job's frames alive.
            log.warning("carrying on without the cache: %s", str(error))
            stop = threading.Event()
            thread = threading.Thread(
                target=self._recover, args=[stop], name="convcache-recovery", daemon=True
            )
            self._recovery = thread, stop
            with suppress(RuntimeError):  # The interpreter is exiting; close() makes the last try.
                thread.start()

    def _recover(self, stop: threading.Event) -> None:
        wait, self._cool_down = self._cool_down, min(2 * self._cool_down, _LONGEST_COOL_DOWN)
        # Jitter keeps a fleet from returning all at once.
        while not stop.wait(wait * random.SystemRandom().uniform(0.5, 1)):
            if self._abandoned and not self._held:
                return
            wait = _PROBE_EVERY
            try:
                self.connection.environments()
                while not stop.is_set():
                    self._send_held(stop)
                    with self._lock:
                        if not self._held and not stop.is_set():
                            self._recovery = None
                            log.info("the convcache server is back")
                            return
            except Error:
                continue

    def _send_held(self, stop: threading.Event) -> None:
        while self._held and not stop.is_set():
            request = self._held[0]
            try:
                response = self.connection.send(request)
                errors = (
                    refusals(response.results) if isinstance(request, rpc.RecordRequest) else []
                )
            except UnavailableError:
                raise
            except Error as error:
                errors = [error]  # Trying again would only hold up the rest.
            for refusal in errors:
                self.refused(refusal)
            with self._lock:
                self._release_oldest()

    def _hold(self, request: Write) -> None:
        results, size = _results_in(request), request.ByteSize()
        if self._held_results + results > HELD_RESULTS or self._held_bytes + size > HELD_BYTES:
            self._counters.add(lost=results)
            self.refused(Error("too many results are waiting for the server; losing new ones"))
            return
        self._held.append(request)
        self._held_results += results
        self._held_bytes += size
        self._counters.add(held=results)

    def _release_oldest(self) -> None:
        request = self._held.popleft()
        self._held_results -= _results_in(request)
        self._held_bytes -= request.ByteSize()
        self._counters.add(held=-_results_in(request))


def _results_in(request: Write) -> int:
    return len(request.items) if isinstance(request, rpc.RecordRequest) else 1


@atexit.register
def _close_all() -> None:
    for link in list(_links):
        link.close()
