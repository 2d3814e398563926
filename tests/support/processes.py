"""Real server processes, and the commands as a user runs them."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

SERVER = [sys.executable, "-m", "convcache_server"]
CONVCACHE = [sys.executable, "-m", "convcache"]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


class Server:
    def __init__(self, database_url, *options, listen="127.0.0.1:0", command=SERVER):
        self._command = [*command, "serve", "--database", database_url, *options]
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 - closed by close().
        self.address = listen
        self.start()

    def start(self):
        """After a stop, comes back on the same port."""
        self.process = subprocess.Popen(
            [*self._command, "--listen", self.address],
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        with self.process.stdout as stdout:
            ready = re.fullmatch(r"listening on (\S+)\n", stdout.readline())
        assert ready, self.log
        self.address = ready[1]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.kill()
        self._log.close()

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    @property
    def peak_megabytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) / 1000

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
