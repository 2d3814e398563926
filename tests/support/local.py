"""A user's local cache, seen from outside."""

import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from support.forks import Fork
from support.processes import CONVCACHE


def patched_convcache(*statements):
    """Returns the command `convcache`, in which these statements have changed some constants."""
    lines = ["import convcache._cli, convcache as c", *statements, "c._cli.main()"]
    return [sys.executable, "-c", "\n".join(lines)]


def until(condition):
    give_up = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < give_up
        time.sleep(0.02)
    return found


class LocalCache:
    def __init__(self, variables, folder):
        self._variables, self._folder = variables, folder

    @property
    def folders(self):
        return sorted(Path(self._variables["HOME"], ".cache/convcache").iterdir())

    def command(self, *arguments, status=0, **variables):
        """Runs `convcache`, and returns its output and then its errors."""
        with tempfile.TemporaryFile("w+") as errors:
            how = {"env": self._variables | variables, "cwd": self._folder}
            with Fork(*CONVCACHE[1:], *arguments, stderr=errors.fileno(), **how) as process:
                output = process.stdout.read()
            errors.seek(0)
            output += errors.read()
        assert process.returncode == status, output
        return output

    def servers(self):
        """Returns the socket of each server that works in this test's folder, by its id."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                words = (process / "cmdline").read_text().split("\0")
                is_ours = (process / "cwd").readlink().is_relative_to(self._folder)
                if is_ours and words[2:4] == ["convcache_server", "local"]:
                    found[int(process.name)] = Path(words[4])
        return found

    def stop(self, number=signal.SIGTERM):
        """Ends the servers, once they have started, and waits until they have gone."""
        for pid, socket in self.servers().items():
            until(socket.exists)
            self.command("stats")
            os.kill(pid, number)
        until(lambda: not self.servers())
