"""Runs the job's process so that it behaves as it would without a wrapper."""

import errno
import os
import queue
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

_FORWARDED = (
    *(signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2),
)
# How far apart two processes may get a signal that a scheduler sends to each in turn.
_SAME_SIGNAL_SECONDS = 0.1


class Child:
    """The job's process. It shares our terminal and process group, and gets each signal once.

    A terminal, Jupyter or a scheduler signals the job as well as us, and many jobs take a second
    interrupt for "quit now". A signal does not say who else got it. So an idle process, the
    witness, stands beside the job: a signal that ends the witness too is not passed on.
    """

    def __init__(self) -> None:
        """Takes over the signals. Until `start`, each ends this process, even as process 1."""
        self.began = time.time()
        """When `run` began, before its slow imports."""
        # Otherwise a file of ours would get a closed stream's number, and the job's output.
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            pass
        os.close(descriptor)
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._is_starting = False
        self._witness: subprocess.Popen[bytes] | None = None
        self._witnessed: dict[int, float] = {}
        for number in _FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup, which must hold.
                signal.signal(number, self._on_signal)

    def start(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        """Starts the job. Raises `OSError`."""
        self._is_starting = True
        signal.signal(signal.SIGCHLD, self._on_signal)
        self._job = _spawn(command, variables)
        self._start_witness()

    def wait(self) -> None:
        """Waits for the job to exit, and passes on the signals that have not reached it."""
        while self._reap():
            with suppress(queue.Empty, ProcessLookupError):
                number = self._signals.get(timeout=0.5)
                if number != signal.SIGCHLD and not self._has_reached_job(number):
                    self._job.send_signal(number)
        if self._witness:
            self._witness.communicate()

    @property
    def status(self) -> int:
        """The exit status of a job that has ended, or the negative of the signal that ended it."""
        return int(self._job.returncode)

    def exit_with_same_status(self) -> NoReturn:
        """Exits with the job's status, or dies by the signal that killed the job."""
        if (status := self.status) < 0:
            _die_by(-status)
        raise SystemExit(status)

    def _on_signal(self, number: int, _frame: object) -> None:
        if not self._is_starting:
            _die_by(number)
        self._signals.put(number)

    def _has_reached_job(self, number: int) -> bool:
        began = time.monotonic()
        while self._witness and os.getpgid(self._job.pid) == os.getpgrp() and self._reap():
            if self._witnessed.pop(number, 0) > began - 5 * _SAME_SIGNAL_SECONDS:
                return True
            if time.monotonic() > began + _SAME_SIGNAL_SECONDS:
                break
            time.sleep(0.002)
        return False

    def _reap(self) -> bool:
        """Collects every child that has ended, and returns whether the job still runs.

        As process 1 of a container, we inherit the job's orphans.
        """
        while self._job.returncode is None:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return True
            if pid == self._job.pid:
                self._job.returncode = os.waitstatus_to_exitcode(status)
            elif self._witness and pid == self._witness.pid:
                self._witness.returncode = ended_by = os.waitstatus_to_exitcode(status)
                self._witness.communicate()
                self._witness, self._witnessed[-ended_by] = None, time.monotonic()
                if ended_by < 0:
                    self._start_witness()
        return False

    def _start_witness(self) -> None:
        cat = shutil.which("cat", path=os.defpath)
        command = [cat] if cat else [sys.executable, "-IS", "-c", "open(0).read()"]
        nowhere = subprocess.DEVNULL
        with suppress(OSError):  # It reads a pipe from us, and so ends when we do.
            self._witness = subprocess.Popen(
                command, env={}, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere
            )
            resource.prlimit(self._witness.pid, resource.RLIMIT_CORE, (0, 0))


def _die_by(number: int) -> NoReturn:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core dump would overwrite the job's.
    with suppress(OSError):  # SIGKILL has no handler to reset.
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # Process 1 of a container survives its own signals.


def _spawn(command: Sequence[str], variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
    try:
        # MPI launchers and make pass open file descriptors to the job.
        return subprocess.Popen(command, env=variables, close_fds=False)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    return _spawn(["/bin/sh", shutil.which(command[0]) or command[0], *command[1:]], variables)
