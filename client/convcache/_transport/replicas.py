"""Spreads calls over the replicas of a server, and fails over between them."""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from google.protobuf.message import Message

from convcache._errors import UnavailableError, UnreachableError

if TYPE_CHECKING:
    from convcache._transport.channel import Channel

# How long a replica that failed is tried last.
_AVOID_SECONDS = 10


def split_address(address: str) -> list[str]:
    # gRPC spreads calls over a list in its own syntax, as it does over a DNS name's addresses.
    if re.match("ipv[46]:", address):
        return [address]
    return [target.strip() for target in address.split(",") if target.strip()]


class Replicas:
    """Sends each call to the next replica in rotation. Thread-safe."""

    def __init__(self, channels: Sequence[Channel]) -> None:
        self._channels = channels
        # A random start, or workers that make one call each would all use the same replica.
        self._next_replica = itertools.count(int.from_bytes(os.urandom(2), "big"))
        self._avoid_until = dict.fromkeys(channels, 0.0)

    def send(self, request: Message, timeout: float, *, wait_for_ready: bool = False) -> Any:
        def attempt(channel: Channel, left: float, is_last: bool) -> Any:
            return channel.send(request, left, wait_for_ready=wait_for_ready and is_last)

        return self._fail_over(attempt, timeout)

    def send_long(self, probe: Message, timeout: float, request: Message, long: float) -> Any:
        """Sends `probe` with the deadline `timeout`, then `request` with the deadline `long`.

        The probe keeps a silent server from blocking the caller for the whole of `long`.
        """

        def attempt(channel: Channel, left: float, _is_last: bool) -> Any:
            channel.send(probe, left)
            return channel.send(request, long)

        return self._fail_over(attempt, timeout)

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def _fail_over(self, attempt: Callable[[Channel, float, bool], Any], timeout: float) -> Any:
        """Tries replicas one after another, within one deadline, until one can be reached."""
        now, first = time.monotonic(), next(self._next_replica) % len(self._channels)
        rotated = *self._channels[first:], *self._channels[:first]
        untried = sorted(rotated, key=lambda each: max(self._avoid_until[each], now))
        left = timeout
        while True:
            channel = untried.pop(0)
            try:
                return attempt(channel, left, not untried)
            except UnavailableError as error:
                self._avoid_until[channel] = time.monotonic() + _AVOID_SECONDS
                left = timeout - (time.monotonic() - now)
                if not (untried and left > 0 and isinstance(error, UnreachableError)):
                    raise
