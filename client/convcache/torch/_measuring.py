"""Measures a call's time and workspace, and whether other processes disturbed the timing."""

import gc
import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import profiler_legacy

# A timing is disturbed if any thread waited for a core for this share of its duration.
_MAX_WAIT = 0.1

_CUDA_BLOCK = 512


class Timing(NamedTuple):
    seconds: float
    is_disturbed: bool = False


def time_calls(run: Callable[[], object], device: torch.device, calls: int = 1) -> Timing:
    """Returns the time of one call, as the mean of `calls`."""

    def measure(clock: Callable[[], float]) -> float:
        _synchronize(device)
        start = clock()
        for _ in range(calls):
            run()
        _synchronize(device)
        return clock() - start

    if device.type != "cpu":
        return Timing(measure(time.perf_counter) / calls)
    # One thread does all the work, so its CPU time is what the call takes on an idle host. Some
    # systems count that time in ticks of 10 ms or more.
    if torch.get_num_threads() == 1 and _has_fine_cpu_clock():
        return Timing(measure(time.thread_time) / calls)
    before = _waits()
    seconds = measure(time.perf_counter)
    waited = max((wait - before.get(thread, 0) for thread, wait in _waits().items()), default=0)
    return Timing(seconds / calls, waited > _MAX_WAIT * seconds)


def _waits() -> dict[Path, float]:
    """Returns how long each of this process's threads has waited for a core. Only Linux tells."""
    waits = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(FileNotFoundError, ProcessLookupError):  # The thread has ended.
            waits[path] = int(path.read_text().split()[1]) / 1e9
    return waits


def _has_fine_cpu_clock() -> bool:
    return len({time.thread_time_ns() for _ in range(20)}) > 2


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        # Not the whole device: another stream may hold a receive that waits for this rank's work.
        torch.cuda.current_stream(device).synchronize()


def measure_workspace(run: Callable[[], Tensor]) -> tuple[Tensor, int | None]:
    """Returns what `run` returns, and its workspace in bytes unless all threads are profiled.

    A thread can have only one profiler, so it measures on another thread if this one has the
    user's.
    """
    if not torch.autograd._profiler_enabled():
        return _profile(run)
    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(torch.no_grad()(_profile), run).result()


def _profile(run: Callable[[], Tensor]) -> tuple[Tensor, int | None]:
    if torch.autograd._profiler_enabled():
        return run(), None
    # The newer profiler logs on every start, and resetting CUDA's peak would spoil the user's.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = profiler_legacy.profile(profile_memory=True).config()
    # A collection would free tensors that are not ours, and so hide some of the peak.
    was_collecting = gc.isenabled()
    gc.disable()
    torch.autograd._enable_profiler_legacy(config)
    try:
        output = run()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
        if was_collecting:
            gc.enable()
    changes = (
        event.cpu_memory_usage() if output.is_cpu else event.cuda_memory_usage()
        for event in itertools.chain(*threads)
        if str(event.kind()) == "memory_alloc"
    )
    return output, workspace_in(changes, output.nbytes, 1 if output.is_cpu else _CUDA_BLOCK)


def workspace_in(changes: Iterable[int], output_bytes: int, block: int) -> int:
    """Returns the peak beyond the output, for an allocator that rounds sizes up to `block`."""
    peak = max(itertools.accumulate(changes, initial=0))
    return max(peak - math.ceil(output_bytes / block) * block, 0)
