"""Runs the job's process so that it behaves as it would without a wrapper."""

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
    """A child that shares this process's terminal and process group, and receives its signals."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []
        for number in filter(_is_not_ignored, _FORWARDED):
            signal.signal(number, self._forward)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Ignoring it would lose the exit status.
        self._process = self._started = _spawn(command, variables)
        for early in self._early:
            self._process.send_signal(early)

    def wait(self) -> None:
        """Waits for the job to exit. Uses `sigtimedwait`, which tells who sent each signal."""
        watched = {signal.SIGCHLD, *filter(_is_not_ignored, _FROM_KEYBOARD)}
        signal.pthread_sigmask(signal.SIG_BLOCK, watched)
        while self._started.poll() is None:
            got = signal.sigtimedwait(watched, 0.5)
            # The terminal already sent Ctrl-C to the job, and many jobs take a second as "quit
            # now".
            if got and got.si_signo in _FROM_KEYBOARD and got.si_code != _SENT_BY_KERNEL:
                self._started.send_signal(got.si_signo)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, watched)

    def exit_with_same_status(self) -> NoReturn:
        """Exits with the job's status, or dies by the signal that killed the job."""
        status = self._started.wait()
        if status < 0:
            # The wrapper's core dump would overwrite the job's.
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
    """Returns whether a signal is handled. An ignored one, as under nohup, must stay ignored."""
    return signal.getsignal(number) != signal.SIG_IGN


def _spawn(command: Sequence[str], variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
    try:
        # MPI launchers and make pass open file descriptors to the job.
        return subprocess.Popen(command, env=variables, close_fds=False)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    return _spawn(["/bin/sh", shutil.which(command[0]) or command[0], *command[1:]], variables)
