"""Limits how long a call may hold a thread while its request is still arriving."""

import threading
import time
from collections.abc import Iterator

import grpc

from convcache._core.checks import InvalidInputError

UPLOAD_SECONDS = 10


class Uploads:
    """Receives requests, and cancels calls that take more than `UPLOAD_SECONDS` to send one.

    gRPC itself waits for ever, so a few hosts that froze in mid-call would take every thread.
    """

    def __init__(self) -> None:
        self._started: dict[grpc.ServicerContext, float] = {}
        threading.Thread(target=self._cancel_stalled, name="uploads", daemon=True).start()

    def receive(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        self._started[context] = time.monotonic()
        try:
            return next(requests)
        except (StopIteration, grpc.RpcError):
            raise InvalidInputError("the request did not arrive") from None
        finally:
            del self._started[context]

    def _cancel_stalled(self) -> None:
        while True:
            time.sleep(1)
            for context, started in self._started.copy().items():
                if time.monotonic() - started > UPLOAD_SECONDS:
                    context.cancel()
