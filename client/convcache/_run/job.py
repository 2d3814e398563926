"""The job's process, which should not be able to tell that it has a wrapper."""

import errno
import resource
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_FORWARDED = (*_FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_SENT_BY_KERNEL = 0x80


class Job:
    """Shares our terminal and process group. From its start, signals go to it and spare us."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []
        for number in filter(_is_not_ignored, _FORWARDED):
            signal.signal(number, self._forward)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, the status is lost.
        self._process = self._started = _spawn(command, variables)
        for early in self._early:
            self._process.send_signal(early)

    def wait(self) -> None:
        """Takes the keyboard's signals itself, since a handler is not told who sent one."""
        watched = {signal.SIGCHLD, *filter(_is_not_ignored, _FROM_KEYBOARD)}
        signal.pthread_sigmask(signal.SIG_BLOCK, watched)
        while self._started.poll() is None:
            got = signal.sigtimedwait(watched, 0.5)
            # The terminal signals the job too, and many take a second Ctrl-C as "quit now".
            if got and got.si_signo in _FROM_KEYBOARD and got.si_code != _SENT_BY_KERNEL:
                self._started.send_signal(got.si_signo)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, watched)

    def exit_with_same_status(self) -> NoReturn:
        """With the job's status, or by the signal that ended it."""
        status = self._started.wait()
        if status < 0:
            # A core of ours would overwrite the job's.
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with suppress(OSError):  # SIGKILL has no handler to reset.
                signal.signal(-status, signal.SIG_DFL)
            signal.raise_signal(-status)
        # Process 1 of a container survives its own signals.
        raise SystemExit(status if status >= 0 else 128 - status)

    def _forward(self, number: int, _frame: object) -> None:
        if self._process is None:
            self._early.append(number)
        else:
            self._process.send_signal(number)


def _is_not_ignored(number: int) -> bool:
    """One that is ignored, as under nohup, must stay so for the job."""
    return signal.getsignal(number) != signal.SIG_IGN


def _spawn(command: Sequence[str], variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
    try:
        # MPI launchers and make hand down open files.
        return subprocess.Popen(command, env=variables, close_fds=False)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    return _spawn(["/bin/sh", shutil.which(command[0]) or command[0], *command[1:]], variables)
