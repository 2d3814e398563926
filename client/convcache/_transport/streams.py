"""Streaming calls on which each response has a deadline of its own.

The caller's thread only waits on a queue. Inside gRPC's Python code, an exception from a signal
handler, such as Ctrl-C's, can leave a lock held, which would hang every stream of the channel.
"""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from convcache._forks import ForkAware, grpc_is_inherited
from convcache._signals import try_to_start

IDLE_SECONDS = 1.0
# A new stream goes to the next replica, which spreads the load, and lets a connection expire.
_OLDEST_SECONDS = 30
_CHECK_SECONDS = _FORK_SECONDS = 0.1


class ChannelClosedError(Exception):
    """Another thread closed the channel before the call began."""


class NoThreadError(Exception):
    """gRPC could not start a thread that a stream needs. A unary call needs none."""


class Stream:
    """A call whose responses a thread of its own receives."""

    def __init__(self, open_call: Callable[[], Any]) -> None:
        self._responses: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._call: Any = None
        self._is_cancelled = False
        self.thread = threading.Thread(target=self._pump, args=[open_call], daemon=True)

    def start(self) -> None:
        if not try_to_start(self.thread):
            self._responses.put(None)

    def receive(self, timeout: float) -> Any:
        """Returns a response, or None at the end. Raises `queue.Empty`, or the call's error."""
        response = self._responses.get(timeout=max(timeout, 0))
        if isinstance(response, Exception):
            raise response
        return response

    def await_next(self, timeout: float, should_stop: Callable[[], bool]) -> Any:
        """Does as `receive`, but returns None soon after `should_stop` becomes true."""
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > _CHECK_SECONDS:
            if should_stop():
                return None
            with suppress(queue.Empty):
                return self.receive(_CHECK_SECONDS)
        return self.receive(left)

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._call is not None:
            self._call.cancel()

    def _pump(self, open_call: Callable[[], Any]) -> None:
        try:
            self._call = open_call()
            if self._is_cancelled:
                self._call.cancel()
            for response in self._call:
                self._responses.put(response)
        # These two get types of their own, since a signal handler may raise the same in the caller.
        except ValueError:
            self._responses.put(ChannelClosedError())
        except RuntimeError:
            self._responses.put(NoThreadError())
        except Exception as error:
            self._responses.put(error)
        finally:
            self._responses.put(None)


class LookupStream(ForkAware):
    """Sends look-ups, one at a time, until it has been idle for a second."""

    def __init__(self, open_call: Callable[[Iterator[Any]], Any]) -> None:
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._stream = Stream(lambda: open_call(self._until_idle()))
        self._usable_until = time.monotonic() + _OLDEST_SECONDS
        self._is_busy = False
        self._stream.start()
        super().__init__()

    @property
    def is_usable(self) -> bool:
        """False too after an interrupted exchange, whose response would go to the next caller."""
        return not self._is_busy and time.monotonic() < self._usable_until

    def exchange(self, request: Any, timeout: float) -> Any:
        """Sends a request, and then does as `Stream.receive`."""
        self._is_busy = True
        self._requests.put(request)
        response = self._stream.receive(timeout)
        self._is_busy = response is None
        return response

    def close(self) -> None:
        self._usable_until = 0
        self._stream.cancel()
        self._requests.put(None)

    def before_fork(self) -> None:
        """Closes an idle stream of this process. gRPC prints a line if a fork finds one open."""
        if not (self._is_busy or grpc_is_inherited()):
            self.close()
            with suppress(RuntimeError):  # It never started.
                self._stream.thread.join(_FORK_SECONDS)

    def _until_idle(self) -> Iterator[Any]:
        with suppress(queue.Empty):
            while request := self._requests.get(timeout=IDLE_SECONDS):
                yield request
        self._usable_until = 0
