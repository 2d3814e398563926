import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from support.processes import CONVCACHE
from support.samples import ROOT


class Run:
    """`convcache run`, around the stand-in job."""

    def __init__(self, process):
        self.process = process

    def until_it_waits(self):
        """What it said before."""
        return list(iter(lambda: json.loads(self.process.stdout.readline()), ["waiting"]))

    def resume(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()

    def finish(self, status=0):
        stdout, self.stderr = self.process.communicate()
        assert self.process.returncode == status, self.stderr
        self.said = [json.loads(line) for line in stdout.splitlines()]
        self.summary = self.stderr.splitlines()[-1].removeprefix("convcache: ")
        return self


@pytest.fixture
def variables(server, namespace, tmp_path):
    """Those of a user on a host of their own."""
    inherited = {k: v for k, v in os.environ.items() if k in ("PATH", "LANG", "LD_LIBRARY_PATH")}
    return inherited | {
        "HOME": str(tmp_path / "home"),
        "PYTHONPATH": str(ROOT / "tests"),
        "CONVCACHE_SERVER": server.address,
        "CONVCACHE_NAMESPACE": namespace,
        "CONVCACHE_FOLDER": str(tmp_path / "host"),
        "CONVCACHE_SOURCE": "this-host",
    }


@pytest.fixture
def start(variables, tmp_path):
    started = []

    def start(*statements, options=(), command=None, pass_fds=(), **more):
        job = command or [sys.executable, "-m", "support.stand_in", *statements]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(
            subprocess.Popen(
                # Under nohup, or in the background, the tests would pass on ignored signals.
                ["env", "--default-signal", *CONVCACHE, "run", *options, "--", *map(str, job)],
                env=variables | {name: str(value) for name, value in more.items()},
                cwd=tmp_path,
                text=True,
                start_new_session=True,
                pass_fds=pass_fds,
                **pipes,
            )
        )
        return Run(started[-1])

    yield start
    for process in started:
        with process, suppress(ProcessLookupError):
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def job(start):
    return lambda *statements, status=0, **options: start(*statements, **options).finish(status)


@pytest.fixture
def sources(cli):
    """Who has voted, in all entries of the namespace."""

    def sources():
        lines = map(json.loads, cli("export", "--output", "-").stdout.splitlines())
        candidates = (c for line in lines for c in line.get("entry", {}).get("candidates", []))
        return {sample["source"].partition(":")[0] for c in candidates for sample in c["samples"]}

    return sources
