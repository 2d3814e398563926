"""Spreads calls over the replicas of a server, and fails over between them."""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from google.protobuf.message import Message

from convcache._errors import SilenceError, UnavailableError, UnreachableError
from convcache.v1.service_pb2 import LookupRequest

if TYPE_CHECKING:
    from convcache._transport.channel import Channel

# How long a replica that failed is tried last. Finding one silent again costs a whole timeout.
_AVOID_SECONDS, _AVOID_SILENT_SECONDS = 10, 60
_PROBE_SECONDS = 2


def split_address(address: str) -> list[str]:
    # gRPC spreads calls over a list in its own syntax, as it does over a DNS name's addresses.
    if re.match("ipv[46]:", address):
        return [address]
    return [target.strip() for target in address.split(",") if target.strip()]


class StreamOptions(NamedTuple):
    should_stop: Callable[[], bool]
    """Polled every 100 ms after the first response. True cancels the stream."""
    wait_for_ready: bool = False


class Replicas:
    """Sends calls to the replicas in rotation, and look-ups to one, on its stream. Thread-safe.

    Args:
        channels: One for each address.
        probe: A cheap request, which shows whether a replica answers at all.
    """

    def __init__(self, channels: Sequence[Channel], probe: Message) -> None:
        self._channels, self._probe = channels, probe
        # A random start, or workers that make one call each would all use the same replica.
        self._home = int.from_bytes(os.urandom(2), "big")
        self._next_replica = itertools.count(self._home)
        self._avoid_until = dict.fromkeys(channels, 0.0)

    def send(self, request: Message, timeout: float, *, wait_for_ready: bool = False) -> Any:
        def attempt(channel: Channel, left: float, is_last: bool) -> Any:
            return channel.send(request, left, wait_for_ready=wait_for_ready and is_last)

        home = self._home if isinstance(request, LookupRequest) else None
        return self._fail_over(attempt, timeout, home)

    def listen(
        self, method: str, request: Message, timeout: float, options: StreamOptions
    ) -> Iterator[Any]:
        """Yields the responses of one of `Channel`'s streams, from the first replica to respond.

        If that replica falls silent while another answers, the stream ends, for the caller to
        open it again.
        """

        def attempt(channel: Channel, left: float, is_last: bool) -> Any:
            adjusted = options._replace(wait_for_ready=options.wait_for_ready and is_last)
            responses = getattr(channel, method)(request, left, adjusted)
            return channel, time.monotonic(), list(itertools.islice(responses, 1)), responses

        channel, began, first, rest = self._fail_over(attempt, timeout)
        with closing(rest):
            yield from first
            try:
                yield from rest
            except SilenceError:
                others = [each for each in self._in_order() if each is not channel]
                if not self._instead_of(channel, began, others, timeout):
                    raise

    def send_long(self, request: Message, timeout: float, long: float) -> Any:
        """Sends the probe with the deadline `timeout`, then `request` with the deadline `long`.

        The probe keeps a silent server from blocking the caller for the whole of `long`.
        """

        def attempt(channel: Channel, left: float, _is_last: bool) -> Any:
            channel.send(self._probe, left)
            return channel.send(request, long)

        return self._fail_over(attempt, timeout)

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def _fail_over(
        self,
        attempt: Callable[[Channel, float, bool], Any],
        timeout: float,
        start: int | None = None,
    ) -> Any:
        """Tries replicas one after another, within one deadline, until one can be reached.

        A silent replica uses the deadline up. A worker that gave up then would tune alone, and
        disagree with the rest, so the call gets a second deadline on a replica that answers.
        """
        untried, left = self._in_order(start), timeout
        while True:
            channel, began = untried.pop(0), time.monotonic()
            try:
                return attempt(channel, left, not untried)
            except UnreachableError:
                self._avoid_until[channel] = time.monotonic() + _AVOID_SECONDS
                left -= time.monotonic() - began
                if not untried or left <= 0:
                    raise
            except SilenceError:
                if not (other := self._instead_of(channel, began, untried, timeout)):
                    raise
                return attempt(other, timeout, True)

    def _in_order(self, start: int | None = None) -> list[Channel]:
        """Returns the channels from `start` or the next in turn, with those that failed last."""
        now = time.monotonic()
        first = (next(self._next_replica) if start is None else start) % len(self._channels)
        rotated = *self._channels[first:], *self._channels[:first]
        return sorted(
            rotated, key=lambda each: max(self._avoid_until[each], each.crowded_until, now)
        )

    def _instead_of(
        self, silent: Channel, began: float, others: list[Channel], timeout: float
    ) -> Channel | None:
        """Returns a channel that answers, after a call made at `began` timed out on `silent`."""
        self._avoid_until[silent] = time.monotonic() + _AVOID_SILENT_SECONDS
        if not others and silent.may_reach_several:
            silent.reconnect(began)
            others = [silent]
        for channel in others:
            with suppress(UnavailableError):
                channel.send(self._probe, min(timeout, _PROBE_SECONDS))
                return channel
        return None
