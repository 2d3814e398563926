"""Times a call, and tells whether other processes took the CPU from it meanwhile."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

# A timing is disturbed if any thread waited for a core for this share of its duration.
_MAX_WAIT = 0.1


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
