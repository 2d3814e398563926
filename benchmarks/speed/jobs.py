"""Times what `convcache run` costs a job and the server, on the real libraries with no GPU."""

import bz2
import itertools
import json
import os
import random
import re
import statistics
import subprocess
import sys
import time
import urllib.request
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, cast

import redis

from convcache import Problem, connect
from convcache._core.environment import environment_to_proto
from convcache._run.host_copy.mirror import Mirror
from convcache._transport.rpc_client import RpcClient
from convcache.v1 import cache_pb2 as pb
from convcache_server.service.usage import SAVE_EVERY_SECONDS
from servers import Running, convcache_server, free_port, redis_server
from speed.imports import import_command
from speed.lookups import MODEL
from speed.timing import cpu_seconds, format_seconds, interleave, report
from support import cuda, hip, xla_gpu

Command = Sequence[str | Path]

_RANKS, _HOSTS, _FLEET, _SMALL = 8, 50, 10_000, 300
_FIRST_STEP = """
step = resnet(50, torch.bfloat16)
began = time.perf_counter()
step()
say(time.perf_counter() - began)
"""
_LATER_CONVOLUTIONS = """
import timeit
x, w = torch.randn(8, 64, 28, 28).cuda(), torch.randn(64, 64, 3, 3).cuda()
conv = lambda: nn.functional.conv2d(x, w, padding=1)
conv()
for _ in sys.stdin:
    say(min(timeit.repeat(conv, number=200, repeat=10)) / 200)
"""
_ONE_MODEL = f"[Conv(batch).find() for batch in range(1, {MODEL + 1})]"
_NEW_PROBLEMS = """
import time
for batch, _ in enumerate(sys.stdin, 1):
    conv, began = Conv(batch), time.perf_counter()
    conv.find()
    say(time.perf_counter() - began)
"""
_JAX_STEP = """
import time
jax.devices()
began = time.perf_counter()
network()
say(time.perf_counter() - began)
"""
_OTHER_PATHS = """
import os, sys, timeit
for _ in sys.stdin:
    laps = timeit.repeat(lambda: os.access(os.__file__, os.F_OK), number=2000, repeat=10)
    print(min(laps) / 2000, flush=True)
"""
# Input channels and the stride. Then input and output channels, and how far the image has shrunk.
_SPEECH = (80, 1), (384, 2), (384, 1)
_U_NET = (4, 320, 1), (320, 320, 1), (320, 640, 2), (640, 1280, 4)
_IN_MIOPEN = """
for c, k, h, w, r, s, stride in (layer for size in sizes for layer in size):
    Conv(1, (c, h, w), (k, c, r, s), padding=[r // 2, 1], stride=[1, stride], dtype="f16").find()
"""
_IN_CUDNN = """
for c, k, h, w, r, s, stride in (layer for size in sizes for layer in size):
    x, weight = (torch.empty(each, device="cuda").half() for each in ((1, c, h, w), (k, c, r, s)))
    nn.functional.conv2d(x, weight, None, (1, stride), (r // 2, 1))
"""


class Fleet:
    """A server, and the commands that run jobs on it. Each host is a folder."""

    def __init__(self, server: Running, metrics_port: int, folder: Path) -> None:
        self.server, self.folder, self._metrics_port = server, folder, metrics_port

    def run(
        self, namespace: str, *job: str | Path, host: str = "", option: str = "--cudnn"
    ) -> Command:
        place = "--server", self.server.address, "--namespace", namespace
        folder = self.folder / (host or namespace)
        wrapper = sys.executable, "-m", "convcache", *place, "run", "--folder", folder
        return [*wrapper, "--cudnn", option, "--", *job]

    def calls(self) -> float:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self._metrics_port}/metrics") as page:
            counts = re.findall(r"^convcache_calls_total\S* (\S+)", page.read().decode(), re.M)
        return sum(map(float, counts))


def run(find_db: Path, folder: Path, rounds: int) -> None:
    if not (cuda.find_python().exists() and hip.find_library()):
        print("PyTorch's CUDA build or MIOpen is missing, so jobs are left out: `make frameworks`")
        return
    folder.mkdir(mode=0o711)
    os.environ.update(TMPDIR=str(folder), MIOPEN_USER_DB_PATH=str(folder / "empty"))
    with convcache_server(http_port=(port := free_port())) as server:
        fleet, job = Fleet(server, port, folder), hip.build(folder)
        _time_cudnn(fleet, rounds)
        _time_jax(fleet, rounds // 12)
        _time_other_paths(fleet, rounds // 3 + 1)
        _count_searches(fleet, job, tuned=min(30, 3 * rounds), new=min(100, 3 * rounds))
        _time_hits(fleet, job, rounds)
        _count_calls(fleet, job, rounds // 6 + 1)
        _time_the_server(fleet, rounds // 12 + 1)
        _time_beside(find_db, fleet, job, rounds)
    del os.environ["TMPDIR"], os.environ["MIOPEN_USER_DB_PATH"]


def _time_cudnn(fleet: Fleet, rounds: int) -> None:
    python = cuda.find_python()
    job, stand_in = (python, cuda.SOURCES / "job.py"), cuda.build_stand_in(python, fleet.folder)
    # The spy makes up the times of the one search, and is left out of what is timed.
    spy = {
        "LD_PRELOAD": f"{cuda.build_spy(python, fleet.folder)} {stand_in}",
        "SPY_NO_COMPILE": "1",
    }
    _output(fleet.run("nvidia", *job, _FIRST_STEP), **spy)

    on, off = ((*job, f"cudnn.benchmark = {is_on}", _FIRST_STEP) for is_on in (True, False))
    commands = {
        "on, under run": fleet.run("nvidia", *on),
        "off, under run": fleet.run("nvidia", *off),
        "off, alone": off,
    }
    sides = {
        name: partial(lambda each: float(_output(each, LD_PRELOAD=str(stand_in))), command)
        for name, command in commands.items()
    }
    laps = _alternate(sides, rounds // 6 + 1)
    report("A warm ResNet-50's first step, by cudnn.benchmark", laps, "off, alone")

    if rounds > 1:  # PyTorch compiles some of the engines that it times, for a second each.
        stock = float(_output(on, LD_PRELOAD=str(stand_in)))
        print(f"  With it on, alone, once: {format_seconds(stock)}")

    later = *job, _LATER_CONVOLUTIONS
    with (
        _timer(fleet.run("nvidia", *later), LD_PRELOAD=str(stand_in)) as (ours, _),
        _timer(later, LD_PRELOAD=str(stand_in)) as (alone, _),
    ):
        laps = _alternate({"under run": ours, "alone": alone}, rounds)
    report("A later convolution in cuDNN", laps, "alone")


def _time_jax(fleet: Fleet, rounds: int) -> None:
    if not (rounds and (python := xla_gpu.find_python(xla_gpu.RELEASES[-1])).exists()):
        return
    (folder := fleet.folder / "stand-in").mkdir()
    variables = xla_gpu.build(folder) | {"SPY_LOG": str(folder / "calls")}
    job = python, xla_gpu.SOURCES / "job.py", _JAX_STEP
    commands = {"warm, under run": fleet.run("jax", *job), "alone": job}
    sides = {
        name: partial(lambda each: float(_output(each, **variables).split()[-1]), command)
        for name, command in commands.items()
    }
    report("A small network's first step in JAX", _alternate(sides, rounds), "alone")


def _time_other_paths(fleet: Fleet, rounds: int) -> None:
    job = sys.executable, "-c", _OTHER_PATHS
    with _timer(fleet.run("empty", *job)) as (ours, _), _timer(job) as (alone, _):
        laps = _alternate({"under run": ours, "alone": alone}, rounds)
    report("A call of access on a path that is not XLA's", laps, "alone")


def _count_searches(fleet: Fleet, amd_job: Command, tuned: int, new: int) -> None:
    """Tunes some sizes of each model, and counts the searches for new ones under `--suggest`."""
    python, chance = cuda.find_python(), random.Random(0)
    preloaded = f"{fleet.folder / 'spy.so'} {fleet.folder / 'stand_in.so'}"
    libraries = {
        "MIOpen": (amd_job, _IN_MIOPEN, {}),
        "cuDNN": (
            (python, cuda.SOURCES / "job.py"),
            _IN_CUDNN,
            {"LD_PRELOAD": preloaded, "SPY_NO_COMPILE": "1", "SPY_SEED": "1"},
        ),
    }
    lengths = chance.sample(range(200, 3000), tuned + new)
    images = chance.sample(list(itertools.product(range(48, 168, 8), repeat=2)), tuned + new)
    models = {
        "a speech encoder": [[(c, 384, 1, n, 1, 3, s) for c, s in _SPEECH] for n in lengths],
        "a U-Net": [[(c, k, h // d, w // d, 3, 3, 1) for c, k, d in _U_NET] for h, w in images],
    }
    print(f"\nSearches for {new} new sizes, after {tuned} were tuned")
    for (library, (job, script, variables)), model in itertools.product(libraries.items(), models):
        report_path, namespace = fleet.folder / "report.json", uuid.uuid4().hex
        for sizes, option in (
            (models[model][:tuned], "--no-suggest"),
            (models[model][tuned:], "--suggest"),
        ):
            command = list(fleet.run(namespace, *job, f"sizes = {sizes}", script, option=option))
            command.insert(command.index("--"), f"--report={report_path}")
            _output(command, **variables)
        counts = json.loads(report_path.read_text())
        print(f"  {model} in {library}: {counts['searches']} of {len(counts['problems'])} problems")


def _time_hits(fleet: Fleet, job: Command, rounds: int) -> None:
    own = str(fleet.folder / "own")
    _output([*job, _ONE_MODEL], MIOPEN_USER_DB_PATH=own)
    _output(fleet.run("amd", *job, _ONE_MODEL, host="first"))
    with (
        _timer(fleet.run("amd", *job, _NEW_PROBLEMS)) as (ours, _),
        _timer([*job, _NEW_PROBLEMS], MIOPEN_USER_DB_PATH=own) as (alone, _),
    ):
        laps = _alternate({"under run": ours, "alone": alone}, min(rounds, MODEL - 1))
    report("A process's first hit of a problem in MIOpen's Find", laps, "alone")


def _count_calls(fleet: Fleet, job: Command, hosts: int) -> None:
    """Starts hosts one after another, whose ranks each have a `run` of their own, as under srun."""
    command, calls = fleet.run("amd", *job, _ONE_MODEL), []
    for _ in range(hosts):
        before = fleet.calls()
        ranks = [subprocess.Popen(command, stderr=subprocess.PIPE) for _ in range(_RANKS)]
        for rank in ranks:
            if f"{MODEL} hits, 0 searches".encode() not in (said := rank.communicate()[1]):
                raise RuntimeError(f"a warm rank said {said!r}")
        calls.append(fleet.calls() - before)
    print(f"\nCalls from a warm host with {_RANKS} ranks and {MODEL} problems")
    print(f"  {statistics.median(calls):g} ({min(calls):g}-{max(calls):g})")


def _time_the_server(fleet: Fleet, rounds: int) -> None:
    """Plays many warm hosts in quick succession, with no jobs, which would fill the cores.

    A host's ranks share their calls, so one host copy with a new connection stands for them all.
    """
    with connect(fleet.server.address, namespace="amd", strict=True) as cache:
        [environment] = cache.environments()
        entries = [e for e in cache.entries(environment) if e.problem.kind]
    problems, calls = [Problem(entry.problem) for entry in entries], []
    where = environment_to_proto(environment)
    launcher = pb.Launcher(job="job", launch="all", exit_status=0)
    launcher.environments.add(environment=where, counts=pb.Counts(hits=len(problems)))
    used = pb.JobProblems(job="job", environment=where)
    for each in problems:
        used.problems.add(fingerprint=each.fingerprint, problem=str(each), outcome="hit")

    def start_ours() -> None:
        before = fleet.calls()
        for _ in range(_HOSTS):
            server = RpcClient(fleet.server.address, "amd", timeout=60)
            with closing(Mirror(server, "host", fleet.folder / "amd" / "copy")) as mirror:
                assert environment in mirror.environments
                for problem in problems:
                    assert mirror.find(environment, problem).entry.candidates
                for rank in range(_RANKS):
                    launcher.id = launcher.rank = uuid.uuid4().hex
                    mirror.usage.save_report(launcher, [] if rank else [used])
                mirror.finish()
        time.sleep(SAVE_EVERY_SECONDS)  # The server saves the last hits only now.
        calls.append((fleet.calls() - before) / _HOSTS)

    def start_theirs() -> None:
        for _ in range(_HOSTS * _RANKS):
            with closing(redis.Redis.from_url(url)) as client:
                for problem in problems:
                    client.get(problem.fingerprint)

    def scaled(pid: int, start: Callable[[], None]) -> float:
        return _cpu_of(pid, start) * _FLEET / (_HOSTS * _RANKS)

    with redis_server() as theirs:
        with closing(redis.Redis.from_url(url := f"redis://{theirs.address}")) as client:
            client.mset({problem.fingerprint: bytes(16) for problem in problems})
        sides = {
            "convcache": partial(scaled, fleet.server.pid, start_ours),
            "Redis": partial(scaled, theirs.pid, start_theirs),
        }
        laps = _alternate(sides, rounds)
    report(f"The server's CPU for {_FLEET:,} such ranks, scaled from {_HOSTS} hosts", laps, "Redis")
    print(f"  Each of these hosts made {statistics.median(calls):.1f} calls")


def _time_beside(find_db: Path, fleet: Fleet, job: Command, rounds: int) -> None:
    """Times jobs in a namespace where the stand-in's own environment has all of a find-db."""
    [name] = (path.name for path in (fleet.folder / "own").glob("*.ufdb.txt"))
    path, keys = fleet.folder / name, {}
    for namespace, limit in (("large", None), ("small", _SMALL)):
        with bz2.open(find_db) as file:
            path.write_bytes(b"".join(lines := list(itertools.islice(file, limit))))
        keys[namespace] = f"beside {len(lines):,}"
        _output(import_command(fleet.server.address, path, namespace))

    ways = {
        title: partial(partial, _output, fleet.run(namespace, "true"))
        for namespace, title in (("large", keys["large"]), ("empty", "beside none"))
    }
    report("Starting run for an NVIDIA job", interleave(ways, rounds // 3 + 1), "beside none")

    with ExitStack() as jobs:
        sides, firsts = {}, []
        for namespace, title in keys.items():
            search, pid = jobs.enter_context(_timer(fleet.run(namespace, *job, _NEW_PROBLEMS)))
            firsts.append(f"{format_seconds(search())} {title}")
            while _cpu_of(pid, partial(time.sleep, 1)) > 0.05:  # It fills the host copy.
                pass
            sides[title] = partial(_cpu_of, pid, search)
        laps = _alternate(sides, rounds)
    report("run's CPU for one search in MIOpen", laps, keys["small"])
    print(f"  A new host's first search takes {', and '.join(firsts)}")


def _alternate(sides: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Does as `interleave`, for sides that measure themselves."""
    laps: dict[str, list[float]] = {name: [] for name in sides}

    def measure(name: str) -> None:
        laps[name].append(sides[name]())

    interleave({name: partial(partial, measure, name) for name in sides}, rounds)
    return {name: values[1:] for name, values in laps.items()}


def _cpu_of(pid: int, work: Callable[[], object]) -> float:
    before = cpu_seconds(pid)
    work()
    return cpu_seconds(pid) - before


def _output(command: Command, **variables: str) -> str:
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode or "convcache: warning" in done.stderr:
        raise RuntimeError(done.stderr)
    return done.stdout


@contextmanager
def _timer(command: Command, **variables: str) -> Iterator[tuple[Callable[[], float], int]]:
    """Starts a job that prints one time for each line that it reads. Yields its id too."""

    def lap() -> float:
        print(file=cast(IO[str], job.stdin), flush=True)
        return float(json.loads(cast(IO[str], job.stdout).readline()))

    pipe, merged = subprocess.PIPE, os.environ | variables
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True, env=merged
    ) as job:
        yield lap, job.pid
