import json
import os
import re
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack, suppress

import pytest

from support.faults import SmallDisk
from support.forks import Fork
from support.local import LocalCache
from support.processes import CONVCACHE
from support.samples import ROOT


class Run:
    """`convcache run`, around the stand-in job."""

    def __init__(self, process, errors):
        self.process, self._errors = process, errors

    @property
    def stderr(self):
        descriptor = self._errors.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode()

    def until_it_waits(self):
        """Returns what the job printed before it began to wait."""
        return list(iter(lambda: json.loads(self.process.stdout.readline()), ["waiting"]))

    def resume(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()

    def finish(self, status=0):
        self.process.stdin.close()
        stdout, ended_with = self.process.stdout.read(), self.process.wait()
        assert ended_with == status, self.stderr
        self.said = [json.loads(line) for line in stdout.splitlines()]
        self.last_line = self.stderr.splitlines()[-1].removeprefix("convcache: ")
        self.summary = self.last_line.removesuffix(".").partition(". ")[0]
        return self

    @property
    def only_summary(self):
        """The counts in the last line, which must be all that was printed."""
        assert self.stderr == f"convcache: {self.last_line}\n"
        return self.summary

    @property
    def moved(self):
        """How many entries the last line says were pulled into files, and how many stored."""
        patterns = r"(\d+) entr\w+ pulled", r"Stored (\d+) result"
        return tuple(sum(map(int, re.findall(each, self.last_line))) for each in patterns)


@pytest.fixture
def variables(server, namespace, tmp_path, tmp_path_factory):
    """The environment variables of a user on a host of their own."""
    # Root's jobs get their files in the default folder, unless any user can enter this one.
    top = tmp_path_factory.getbasetemp()
    for folder in (tmp_path, top, *(each for each in top.parents if "pytest" in each.name)):
        folder.chmod(0o711)
    inherited = {k: v for k, v in os.environ.items() if k in ("PATH", "LANG", "LD_LIBRARY_PATH")}
    return inherited | {
        "HOME": str(tmp_path / "home"),
        "PYTHONPATH": str(ROOT / "tests"),
        "CONVCACHE_SERVER": server.address,
        "CONVCACHE_NAMESPACE": namespace,
        "CONVCACHE_FOLDER": str(tmp_path / "host"),
        "CONVCACHE_SOURCE": "this-host",
        "CONVCACHE_PRELOAD": "0",  # It would take each test half a second to build.
    }


@pytest.fixture
def local_cache(variables, tmp_path):
    """Gives the user no server but that of the local cache, which stops when its folder goes."""
    variables["CONVCACHE_SERVER"] = "local"
    yield LocalCache(variables, tmp_path)
    for folder in tmp_path.glob("*/.cache"):
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def small_disk(tmp_path):
    with SmallDisk(tmp_path / "small") as disk:
        yield disk


@pytest.fixture
def launch():
    """Starts `convcache`. The tests of the process itself replace this with a new interpreter."""
    return lambda *arguments, **options: Fork(*CONVCACHE[1:], *arguments, **options)


@pytest.fixture
def stand_in():
    return lambda *statements: [sys.executable, "-m", "support.stand_in", *statements]


@pytest.fixture
def start(launch, stand_in, variables, tmp_path):
    def start(*statements, options=(), command=None, under=(), pass_fds=(), **more):
        errors = started.enter_context(tempfile.TemporaryFile("a+"))  # noqa: SIM115
        process = launch(
            *("run", *options, "--", *under, *map(str, command or stand_in(*statements))),
            env=variables | {name: str(value) for name, value in more.items()},
            cwd=tmp_path,
            stderr=errors.fileno(),
            start_new_session=True,
            **({"pass_fds": pass_fds} if pass_fds else {}),
        )
        started.callback(stop, started.enter_context(process))
        return Run(process, errors)

    def stop(process):
        with suppress(ProcessLookupError):
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)

    with ExitStack() as started:
        yield start


@pytest.fixture
def job(start):
    return lambda *statements, status=0, **options: start(*statements, **options).finish(status)


@pytest.fixture
def compare(start, stand_in, variables, cache, server, tmp_path):
    """Runs one seed of a `support.comparison.Comparison`."""

    def compare(kind, seed):
        things = {"start": start, "command": stand_in, "variables": variables, "cache": cache}
        with kind(seed, **things, server=server, folder=tmp_path) as comparison:
            comparison.check()

    return compare


@pytest.fixture
def sources(cli):
    """Who has voted, in all entries of the namespace."""

    def sources():
        lines = map(json.loads, cli("export", "--output", "-").stdout.splitlines())
        candidates = (c for line in lines for c in line.get("entry", {}).get("candidates", []))
        return {sample["source"].partition(":")[0] for c in candidates for sample in c["samples"]}

    return sources
