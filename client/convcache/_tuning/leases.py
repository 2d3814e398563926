"""One worker's leases in one environment."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache._errors import Error, ForbiddenError
from convcache._transport.fail_open import FailOpen
from convcache.v1 import service_pb2 as rpc

Results = dict[bytes, rpc.LeaseResult]

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0


class LeasesRefusedError(Exception):
    """The client may not write. It is no `Error`, so that it starts no outage."""


class Leases:
    """Acquires leases, and renews them from a background thread until it is closed."""

    def __init__(
        self,
        fail_open: FailOpen,
        environment: Environment,
        limit: int | None,
        *,
        uncounted: bool = False,
    ) -> None:
        """With `uncounted`, the caller reports its own hits and misses to the server."""
        self.holder = uuid.uuid4().hex
        self.granted: set[bytes] = set()
        self._fail_open = fail_open
        self._environment = environment
        self._limit = limit
        self._uncounted = uncounted
        self._idle_since = self._ask_at = time.monotonic()
        self._closed = threading.Event()
        self._renewer: threading.Thread | None = None

    def acquire(
        self,
        fingerprints: Sequence[bytes],
        max_leases: int,
        on_results: Callable[[Results], None],
        wait_until: Callable[[], bool] | None = None,
    ) -> bool:
        """Asks for leases, and passes on how the problems stand. Returns False during an outage.

        With `wait_until`, it stays while others hold every lease, until that returns true. It may
        still return with nothing gained, so call it again: it spaces such calls by itself.

        Raises:
            LeasesRefusedError: The token may not write, or the namespace is frozen.
        """
        while (left := self._ask_at - time.monotonic()) > 0 and wait_until and not wait_until():
            time.sleep(min(left, _SHORTEST_PAUSE))
        ask = partial(self._ask, fingerprints, max_leases, on_results, wait_until)
        return bool(self._fail_open.call(ask, problems=0, writes=True))

    def record(self, request: rpc.RecordTuningRequest) -> rpc.LookupResult | None:
        """Records a tuning, which ends its lease. Returns the answer, unless it was not stored.

        The server drops the tuning if this worker has no lease, and another has finished first.
        """
        request.holder = self.holder
        response = self._fail_open.write(request, wait_for_ready=True)
        self.granted.discard(Problem(request.item.problem).fingerprint)
        self._idle_since = time.monotonic()
        return response.result if response else None

    def acquire_wanted(self, problems: Sequence[Problem], source: str) -> list[rpc.Lease.ValueType]:
        """Leases the first free one that is still wanted. Returns each one's status, up to that."""
        server, described = self._fail_open.server, [each.to_proto() for each in problems]
        fields = {"problems": described, "source": source, "holder": self.holder}
        request = server.request(rpc.LeaseWantedRequest, self._environment, **fields)
        response: rpc.LeaseWantedResponse = server.send(request, wait_for_ready=True)
        statuses = zip(problems, response.leases, strict=False)
        self._hold(
            {p.fingerprint for p, x in statuses if x == rpc.LEASE_GRANTED}, response.lease_seconds
        )
        return response.leases[:]

    def release(self) -> None:
        """Releases all granted leases. If the server cannot be reached, they expire instead."""
        if self.granted and self._fail_open.can_write:
            self._try(rpc.ReleaseLeasesRequest)
        self.granted = set()

    def close(self) -> None:
        self._closed.set()
        self.release()

    def _ask(
        self,
        fingerprints: Sequence[bytes],
        max_leases: int,
        on_results: Callable[[Results], None],
        wait_until: Callable[[], bool] | None,
    ) -> bool:
        began, is_idle = time.monotonic(), True
        for response in self._responses(fingerprints, max_leases, wait_until):
            if results := dict(zip(fingerprints, response.results, strict=False)):
                granted = {key for key, each in results.items() if each.lease == rpc.LEASE_GRANTED}
                self._hold(granted, response.lease_seconds)
                is_idle &= all(each.lease == rpc.LEASE_TAKEN for each in results.values())
                on_results(results)
        if not is_idle:
            self._idle_since = time.monotonic()
        elif wait_until:
            # A server that has no stream to spare must be polled. That adds a tenth to the wait.
            pause = (began - self._idle_since) / 10
            self._ask_at = began + min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        return True

    def _responses(
        self, fingerprints: Sequence[bytes], max_leases: int, wait_until: Callable[[], bool] | None
    ) -> Iterator[rpc.AcquireLeasesResponse]:
        server = self._fail_open.server
        lookup = server.lookup_request(self._environment, fingerprints, self._limit)
        lookup.repeated = True  # The first look-up counted the time saved. Waiting saves none.
        lookup.uncounted = self._uncounted
        request = rpc.AcquireLeasesRequest(lookup=lookup, holder=self.holder, max_leases=max_leases)
        try:
            if wait_until:
                yield from server.await_leases(request, wait_until)
            else:
                # It waits out a restart: workers that gave up would each tune alone, and disagree.
                yield server.send(request, wait_for_ready=True)
        except ForbiddenError as error:
            raise LeasesRefusedError(error) from None

    def _hold(self, granted: set[bytes], lease_seconds: float) -> None:
        self.granted = granted
        if self.granted and self._renewer is None:
            self._renewer = threading.Thread(
                target=self._renew,
                args=[lease_seconds / 3],
                name="convcache-leases",
                daemon=True,
            )
            self._renewer.start()

    def _renew(self, every: float) -> None:
        while not self._closed.wait(every):
            if self.granted:
                self._try(rpc.RenewLeasesRequest)

    def _try(self, kind: type[rpc.RenewLeasesRequest | rpc.ReleaseLeasesRequest]) -> None:
        with suppress(Error):
            self._fail_open.server.call(kind, self._environment, holder=self.holder)
