"""Tells an error of ours from one that a job's signal handler raised inside our code."""

import _signal  # type: ignore[import-not-found]
import inspect
import signal
import threading
import traceback
from functools import partial
from types import CodeType

_SIGNALS = tuple(map(int, signal.valid_signals()))


class SignalHandlers:
    """The job's signal handlers. Make one just before a `try` whose errors we would swallow.

    An error's type cannot tell whose it is: PyTorch's handler for a killed DataLoader worker raises
    RuntimeError. So we look for a handler's code in the traceback. The handlers are noted
    beforehand, since one may uninstall itself before it raises.
    """

    def __init__(self) -> None:
        self._before = _installed()

    def raise_if_theirs(self, error: BaseException) -> None:
        """Raises `error` again if it is the job's own, which we must neither swallow nor blame."""
        codes = {_code_of(each) for each in self._before + _installed() if callable(each)}
        if any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise error


def try_to_start(thread: threading.Thread) -> bool:
    """Starts a thread. Returns False if the interpreter is exiting, or is out of threads."""
    handlers = SignalHandlers()
    try:
        thread.start()
    except RuntimeError as error:
        handlers.raise_if_theirs(error)
        return False
    return True


def _installed() -> list[object]:
    # `signal.getsignal` converts each result to an enum, which costs more than a small convolution.
    return list(map(_signal.getsignal, _SIGNALS))


def _code_of(handler: object) -> CodeType | None:
    """Returns the code that a call of `handler` runs first, or None if that is not Python."""
    if isinstance(handler, partial):
        return _code_of(handler.func)
    if not inspect.isroutine(handler):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)
