"""Many clients at once, each a process of its own."""

import multiprocessing
import random
import statistics
import subprocess
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import convcache
from convcache import Measurement, Problem
from speed.data import ENVIRONMENT
from speed.imports import import_command
from speed.sides import Ours, Redis
from speed.timing import format_seconds, report

T = TypeVar("T")

_WORKERS, _PROBLEMS, _TUNE_SECONDS = 16, 200, 0.1


class Traffic(NamedTuple):
    reads: list[float]
    writes: list[float]
    errors: int


class Crowd:
    def __init__(self, pool: ProcessPoolExecutor, barrier: Callable[[], object], size: int) -> None:
        self._pool, self._barrier, self.size = pool, barrier, size

    def run(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """Runs one task in each process, and starts them all at the same moment."""
        return list(self._pool.map(partial(_after, self._barrier), tasks))


@contextmanager
def crowd_of(size: int) -> Iterator[Crowd]:
    context = multiprocessing.get_context(
        "forkserver"
    )  # A plain fork would inherit gRPC's threads.
    context.set_forkserver_preload([__name__, "grpc"])
    with context.Manager() as manager, ProcessPoolExecutor(size, context) as pool:
        crowd = Crowd(pool, partial(_wait, manager.Barrier(size)), size)
        crowd.run([_load_grpc] * size)
        yield crowd


def mixed_load(
    crowd: Crowd,
    name: str,
    side: Callable[[], Ours | Redis],
    problems: Sequence[Problem],
    seconds: float,
) -> None:
    shares = (random.sample(problems, min(2000, len(problems))) for _ in range(crowd.size))
    clients = crowd.run([partial(_read_and_write, side, share, seconds) for share in shares])
    reads = [lap for client in clients for lap in client.reads]
    writes = [lap for client in clients for lap in client.writes]
    print(
        f"  {name:28} {(len(reads) + len(writes)) / seconds:7,.0f} calls/s;"
        f" reads {_percentiles(reads)}; writes {_percentiles(writes)};"
        f" {sum(client.errors for client in clients)} errors",
        flush=True,
    )


@contextmanager
def importing(address: str, path: Path) -> Iterator[None]:
    """Runs an import into another namespace. It is already running when the block begins."""
    namespace = uuid.uuid4().hex
    command = import_command(address, path, namespace)
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL) as process,
        convcache.connect(address, namespace=namespace, timeout=60) as watcher,
    ):
        try:
            while process.poll() is None and not watcher.environments():
                time.sleep(0.1)
            yield
            if process.poll() is not None:
                print("  the import ended before that load did")
        finally:
            process.terminate()


def cold_start(addresses: dict[str, str], problems: Sequence[Problem], rounds: int) -> None:
    laps: dict[str, list[float]] = {name: [] for name in addresses}
    with crowd_of(_WORKERS) as crowd:
        for _ in range(rounds):
            for name, address in addresses.items():
                work = partial(_tune_all, address, uuid.uuid4().hex, list(problems[:_PROBLEMS]))
                starts, ends, tuned = zip(*crowd.run([work] * _WORKERS), strict=True)
                if sum(tuned) != _PROBLEMS:
                    raise RuntimeError(f"{sum(tuned)} tunings for {_PROBLEMS} problems")
                laps[name].append(max(ends) - min(starts))
    laps["the ideal"] = [_PROBLEMS * _TUNE_SECONDS / _WORKERS] * rounds
    report(f"{_WORKERS} cold workers share {_PROBLEMS} problems", laps, "the ideal")


def _wait(barrier: threading.Barrier) -> None:
    barrier.wait(timeout=300)


def _after(barrier: Callable[[], object], task: Callable[[], T]) -> T:
    barrier()
    return task()


def _load_grpc() -> None:
    convcache.connect()  # This opens no connection.


def _read_and_write(
    connect: Callable[[], Ours | Redis], problems: Sequence[Problem], seconds: float
) -> Traffic:
    """Calls without pause. One call in ten is a write, and no read is answered from memory."""
    side, reads, writes, errors = connect(), list[float](), list[float](), 0
    end = time.perf_counter() + seconds
    while (began := time.perf_counter()) < end:
        problem, is_write = random.choice(problems), random.random() < 0.1
        try:
            if is_write:
                side.write(problem, random.uniform(1, 2))
            else:
                side.each([problem])
        except convcache.Error:
            errors += 1
        (writes if is_write else reads).append(time.perf_counter() - began)
        side.forget()
    return Traffic(reads, writes, errors)


def _tune_all(address: str, namespace: str, problems: list[Problem]) -> tuple[float, float, int]:
    def tune(_problem: Problem) -> list[Measurement]:
        time.sleep(_TUNE_SECONDS)
        return [Measurement(name="only", seconds=1e-3, workspace=0)]

    began = time.monotonic()  # On Linux, all processes share this clock.
    with convcache.connect(address, namespace=namespace, strict=True) as cache:
        cache.get_or_tune_many(ENVIRONMENT, problems, tune)
        return began, time.monotonic(), cache.stats.tuned


def _percentiles(laps: list[float]) -> str:
    cuts = statistics.quantiles(laps, n=100, method="inclusive")
    return f"p50 {format_seconds(cuts[49])}, p99 {format_seconds(cuts[98])}"
