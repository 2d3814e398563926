"""Measures how time and memory grow when an input is ten times as large.

Usage: python benchmarks/scaling.py [--scale 1] [--only CASE...]

Each size gets a new server on SQLite. The server and the command each run under a cap on memory.
"""

import argparse
import gzip
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import convcache
from convcache import Client, Environment, Measurement, Problem
from convcache._core.environment import environment_to_proto
from convcache._formats.xla import environments, records, writing
from convcache._session import Session
from convcache._xla import autotuning_pb2 as xla
from convcache.v1 import cache_pb2 as pb
from convcache.v1.dnn_pb2 import AlgorithmProto
from convcache.v1.service_pb2 import ReportUsageRequest
from servers import convcache_server
from speed.timing import megabytes

MiB = 1 << 20
# On the data segment. gRPC reserves far more address space than it uses.
CAP = 1024 * MiB
ENV = Environment("gpu", "library")
CONVCACHE = "-m", "convcache"
_ROUNDS = 3

Case = Callable[[Client, int, Path], tuple[str, ...]]
"""Fills a cache or a folder to a size, and returns the arguments of the Python command to time."""


def large_environments(cache: Client, count: int, _folder: Path) -> tuple[str, ...]:
    tags = {f"{n:02}".ljust(1024, "k"): "v" * 1024 for n in range(64)}
    for number in range(count):
        cache.record(Environment("gpu", "library", str(number), tags), Problem.opaque("x"), [])
    return *CONVCACHE, "environments", "--json"


def tiny_entries(_cache: Client, mebibytes: int, folder: Path) -> tuple[str, ...]:
    (folder / "results.pb.gz").write_bytes(gzip.compress(b"\x22\x00" * (mebibytes * MiB // 2)))
    return *CONVCACHE, "import", str(folder / "results.pb.gz")


def real_entries(_cache: Client, count: int, folder: Path) -> tuple[str, ...]:
    writing.write_file(folder / "results.pb.gz", None, [_xla_entry("a", n) for n in range(count)])
    return *CONVCACHE, "import", str(folder / "results.pb.gz")


def differences(cache: Client, count: int, _folder: Path) -> tuple[str, ...]:
    _fill(cache, count, seconds=1)
    cache.freeze("before")
    _fill(cache, count, seconds=2)
    return *CONVCACHE, "diff", "--to-namespace", "before", "--json"


def listed_entries(cache: Client, count: int, _folder: Path) -> tuple[str, ...]:
    _fill(cache, count, seconds=1)
    return *CONVCACHE, "list", "--limit", "0"


def large_answers(cache: Client, count: int, _folder: Path) -> tuple[str, ...]:
    for number in range(count):
        cache.record(ENV, Problem.opaque(str(number)), [Measurement(native=os.urandom(MiB))])
    return "-c", (
        "from convcache import *;"
        f"problems = [Problem.opaque(str(n)) for n in range({count})];"
        "assert all(connect(strict=True).lookup_many(Environment('gpu', 'library'), problems))"
    )


def pulled_environments(
    cache: Client, count: int, folder: Path, options: tuple[str, ...] = ()
) -> tuple[str, ...]:
    for number in range(count):
        environment, item = records.to_item(_xla_entry(f"{number:016x}", 0))
        Session.of(cache).record_batch(environment, [item], "host")
    return *CONVCACHE, "run", "--folder", str(folder), *options, "true"


def recorded_jobs(cache: Client, count: int, _folder: Path) -> tuple[str, ...]:
    where, server = environment_to_proto(ENV), Session.of(cache).server
    for number in range(count):
        launcher = pb.Launcher(id=str(number), job=f"job-{number}", exit_status=0)
        launcher.counted.GetCurrentTime()
        launcher.began.GetCurrentTime()
        launcher.environments.add(environment=where, counts=pb.Counts(hits=160))
        uses = [pb.ProblemUse(fingerprint=os.urandom(16), outcome="hit") for _ in range(160)]
        problems = pb.JobProblems(job=launcher.job, environment=where, problems=uses)
        server.call(ReportUsageRequest, None, launchers=[launcher], problems=[problems])
        if number % 50 == 49:
            cache.namespace_stats()  # That saves the reports.
    return *CONVCACHE, "jobs", "--json"


CASES: dict[str, tuple[Case, int]] = {
    "environments with 128 KiB of tags": (large_environments, 33),
    "MiB of empty XLA entries, gzipped": (tiny_entries, 5),
    "XLA entries to import": (real_entries, 5000),
    "differences as JSON": (differences, 2000),
    "entries in a table": (listed_entries, 2000),
    "answers of 1 MiB": (large_answers, 20),
    "jobs of 160 problems": (recorded_jobs, 100),
    "XLA environments to pull": (pulled_environments, 100),
    "XLA environments, none wanted": (partial(pulled_environments, options=("--device=x",)), 100),
}


def measure(case: Case, size: int) -> tuple[float, int, int]:
    """Returns the median seconds, and the peak megabytes of the command and of the server."""
    with tempfile.TemporaryDirectory() as folder:
        url = f"sqlite:///{folder}/cache.db"
        with convcache_server(url) as server:
            cache = convcache.connect(server.address, namespace="default", strict=True, timeout=60)
            with cache:
                arguments = case(cache, size, Path(folder))
        with convcache_server(url) as server:
            resource.prlimit(server.pid, resource.RLIMIT_DATA, (CAP, CAP))
            laps, peaks = zip(
                *(_run(arguments, server.address) for _ in range(_ROUNDS)), strict=True
            )
            return sorted(laps)[_ROUNDS // 2], max(peaks), megabytes(server.pid)


def _run(arguments: tuple[str, ...], address: str) -> tuple[float, int]:
    command = ["prlimit", f"--data={CAP}", sys.executable, *arguments]
    variables = {"PATH": os.environ["PATH"], "HOME": "/nonexistent", "CONVCACHE_SERVER": address}
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL, stderr=log) as job:
            while job.poll() is None:
                peak = max(peak, megabytes(job.pid))
                time.sleep(0.01)
        log.seek(0)
        if job.returncode and "more than the limit" not in (errors := log.read()):
            raise RuntimeError(errors)
    return time.perf_counter() - start, peak


def _fill(cache: Client, count: int, seconds: float) -> None:
    problems = (Problem.convolution((n + 1, 8, 9, 9), (8, 8, 3, 3)) for n in range(count))
    cache.record_many(ENV, ((p, [Measurement(name="fft", seconds=seconds)]) for p in problems))


def _xla_entry(device: str, number: int) -> records.NewEntry:
    entry = records.new_entry(xla.CUDNN, AlgorithmProto(algo_id=28))
    records.set_new_key(entry, environments.new(device, "9.23.0"), f"{number:032x}")
    return entry


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the cases' names")
    options = parser.parse_args()
    for name, (case, size) in CASES.items():
        if any(part in name for part in options.only):
            size = max(round(size * options.scale), 1)
            (small, *_), (large, command, server) = measure(case, size), measure(case, 10 * size)
            print(
                f"{size:,} and {10 * size:,} {name}: {small:.2f} s and {large:.2f} s,"
                f" {large / small:.1f} times. Peak: command {command} MB, server {server} MB",
                flush=True,
            )
