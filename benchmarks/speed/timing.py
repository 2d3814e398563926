"""Times several ways to do one job in alternating rounds, so that noise affects them equally."""

import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

Work = Callable[[], object]
Way = Callable[[], Work]
"""Prepares one round, off the clock, and gives the work to time."""

Laps = dict[str, list[float]]


def interleave(ways: Mapping[str, Way], rounds: int) -> Laps:
    """Returns each way's seconds in each round, after one round of warm-up."""
    names = list(ways)
    laps: Laps = {name: [] for name in names}
    for number in range(rounds + 1):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            laps[name].append(seconds(ways[name]()))
    return {name: times[1:] for name, times in laps.items()}


def seconds(work: Work) -> float:
    began = time.perf_counter()
    result = work()
    ended = time.perf_counter()
    del result  # Freed outside the timed section.
    return ended - began


def report(title: str, laps: Laps, *baselines: str, calls: int = 1) -> None:
    """Prints each way's median time, and how it compares with the baselines in the same round."""
    print(f"\n{title}")
    for name, times in laps.items():
        ratios = [_ratio(times, laps[y], y) for y in baselines if name not in baselines]
        median = format_seconds(statistics.median(times) / calls)
        print(f"  {name:24} {median:>9}   {'; '.join(ratios)}".rstrip(), flush=True)


def format_seconds(time: float) -> str:
    factor, unit = (1, "s") if time >= 1 else (1e3, "ms") if time >= 1e-3 else (1e6, "us")
    return f"{time * factor:.3g} {unit}"


def cpu_seconds(pid: int) -> float:
    """Returns the CPU time of all of a process's threads, by Linux's clock for that process."""
    return time.clock_gettime(~pid << 3 | 2)


def megabytes(pid: int) -> int:
    """Returns a process's peak resident memory, or 0 once it has exited."""
    status = Path(f"/proc/{pid}/status").read_text()
    found = re.search(r"VmHWM:\s*(\d+)", status)
    return round(int(found[1]) * 1024 / 1e6) if found else 0


def _ratio(ours: list[float], theirs: list[float], baseline: str) -> str:
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    faster = statistics.median(ratios) < 1
    ratios = sorted(1 / ratio if faster else ratio for ratio in ratios)
    low, high = ratios[len(ratios) // 4], ratios[len(ratios) * 3 // 4]
    relation = "as fast as" if faster else "as long as"
    return f"{statistics.median(ratios):.2f}x {relation} {baseline} ({low:.2f}-{high:.2f})"
