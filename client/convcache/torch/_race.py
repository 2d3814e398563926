"""Tunes one convolution: checks each candidate's output against the default's, then times them.

A race has several rounds. In each round, every remaining candidate is timed once, which is a lap.
"""

import json
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convcache._core.measurement import Measurement
from convcache._signals import SignalHandlers
from convcache.torch._algorithms.candidate import DEFAULT, Runner
from convcache.torch._algorithms.candidates import CANDIDATES
from convcache.torch._conv import FILTER, Conv, laid_out
from convcache.torch._environment import convolves_in_tf32, float32_precisions
from convcache.torch._faults import HostBusyError, is_out_of_memory
from convcache.torch._measuring import measure_workspace, time_calls

_ROUNDS = 15
# A race that has run this long ends as soon as it has the minimum number of rounds.
_RACE_SECONDS, _MIN_ROUNDS = 5.0, 5
# A lap repeats its call until the clock's own error does not matter.
_LAP_SECONDS = 1e-3
# A disturbed lap is repeated. This many in a row end the race.
_MAX_DISTURBED_LAPS = 8
# After each of these rounds, drop candidates whose best lap is this many times the leader's.
_DROP_RATIO_AFTER_ROUND = {2: 2.0, 4: 1.3}
# To replace the default, a candidate must save this share of its time, in this share of rounds.
_MARGIN, _MAJORITY = 0.07, 0.75
# About what a hook costs a job each call. A candidate must save that too.
_HOOK_SECONDS = 15e-6
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_ROUNDED_FLOAT32 = {"tf32": torch.float16, "bf16": torch.bfloat16}


class Comparison(NamedTuple):
    """How a candidate compares with the default, stored in its native bytes.

    A look-up returns only the served candidate, so the default's time is not otherwise available.
    """

    speedup: float | None = None
    suits_training: bool = True

    def to_native(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @classmethod
    def from_native(cls, native: bytes) -> "Comparison":
        try:
            fields = json.loads(native)
            return cls(float(fields["speedup"]), bool(fields["suits_training"]))
        except (ValueError, LookupError, TypeError):  # Another tool recorded it.
            return cls()


@dataclass
class Entrant:
    """A candidate in a race, with its laps so far."""

    name: str
    run: Callable[[], Any]
    workspace: int | None = None
    packing_seconds: float = 0
    calls: int = 1
    laps: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median_low(self.laps)


def race(conv: Conv, max_workspace: int | None = None) -> list[Measurement]:
    """Returns a measurement for the default and for each candidate that applies to `conv`.

    Raises HostBusyError if it cannot get undisturbed times.
    """
    with torch.no_grad(), torch.autocast(conv.device.type, enabled=False):
        entrants, failures = _check_candidates(conv)
        run_rounds(entrants, conv.device, max_workspace)
    return [*to_measurements(entrants), *failures]


def to_measurements(entrants: list[Entrant]) -> list[Measurement]:
    """Converts laps to measurements. The first entrant must be the default.

    An entrant that does not clearly beat the default is recorded as no faster, so the default wins.
    """
    default, measurements = entrants[0], []
    for entrant in entrants:
        seconds = entrant.seconds
        if not _clearly_beats(entrant, default):
            seconds = max(seconds, default.seconds)
        packing = entrant.packing_seconds
        suits_training = not packing or seconds + packing < default.seconds * (1 - _MARGIN)
        native = Comparison(round(default.seconds / seconds, 3), suits_training).to_native()
        measurements.append(
            Measurement(
                name=entrant.name, seconds=seconds, workspace=entrant.workspace, native=native
            )
        )
    return measurements


def _check_candidates(conv: Conv) -> tuple[list[Entrant], list[Measurement]]:
    """Returns the candidates whose result is right, warmed up, and failures for the others."""
    operands = _random_operands(conv)
    default = Entrant(DEFAULT, partial(conv.run_default, *operands))
    expected, default.workspace = measure_workspace(default.run)
    allowed = tolerance(conv.dtype, conv.device) * expected.abs().max().item()

    entrants, failures = [default], []
    for name, kind in CANDIDATES[conv.kind].items():
        runner = Runner(kind, conv)
        if not runner.applies():
            continue
        entrant = Entrant(name, partial(runner, *operands))
        handlers = SignalHandlers()
        try:
            is_right = _is_close(entrant.run(), expected, allowed)
            if is_right and kind.allocates_through_torch:
                _, entrant.workspace = measure_workspace(entrant.run)
            if is_right and runner.packs:
                repack = partial(runner.repack, operands[1])
                entrant.packing_seconds = time_calls(repack, conv.device).seconds
        except RuntimeError as error:
            handlers.raise_if_theirs(error)
            if isinstance(error, NotImplementedError) or is_out_of_memory(error):
                continue  # That is this build's or this host's fault, and not the algorithm's.
            is_right = False
        if is_right:
            entrants.append(entrant)
        else:
            failures.append(Measurement(name=name, failed=True))
    return entrants, failures


def run_rounds(
    entrants: list[Entrant],
    device: torch.device,
    max_workspace: int | None,
    seconds: float = _RACE_SECONDS,
) -> None:
    """Times the entrants in interleaved rounds, so that a slow spell affects all of them."""
    running, start = entrants[:], time.perf_counter()
    for done in range(1, _ROUNDS + 1):
        # Rotate the order, so that no entrant always runs first.
        first = done % len(running)
        for entrant in running[first:] + running[:first]:
            _run_lap(entrant, device)
        if done in _DROP_RATIO_AFTER_ROUND:
            # A leader over the workspace limit must not eliminate the best entrant within it.
            servable = [e for e in running if _fits(e, max_workspace)] or running
            bar = _DROP_RATIO_AFTER_ROUND[done] * min(min(entrant.laps) for entrant in servable)
            running = [entrant for entrant in running if min(entrant.laps) <= bar]
        is_late = time.perf_counter() - start > seconds
        if done >= _MIN_ROUNDS and (is_late or len(running) == 1):
            return


def _run_lap(entrant: Entrant, device: torch.device) -> None:
    for _ in range(_MAX_DISTURBED_LAPS):
        timing = time_calls(entrant.run, device, entrant.calls)
        if not timing.is_disturbed:
            entrant.laps.append(timing.seconds)
            entrant.calls = math.ceil(_LAP_SECONDS / min(entrant.laps))
            return
    raise HostBusyError


def _clearly_beats(entrant: Entrant, default: Entrant) -> bool:
    wins = [
        ours + _HOOK_SECONDS < theirs * (1 - _MARGIN)
        for ours, theirs in zip(entrant.laps, default.laps, strict=False)
    ]
    # Noise only adds time, so a real winner also has the better best lap.
    return statistics.mean(wins) >= _MAJORITY and min(entrant.laps) < min(default.laps)


def _fits(entrant: Entrant, max_workspace: int | None) -> bool:
    if max_workspace is None:
        return True
    return entrant.workspace is not None and entrant.workspace <= max_workspace


def _random_operands(conv: Conv) -> tuple[Tensor, Tensor, Tensor | None]:
    # A generator of our own leaves the user's random state alone.
    generator = torch.Generator(conv.device).manual_seed(0)
    random = partial(torch.randn, generator=generator, dtype=conv.dtype, device=conv.device)
    input, weight, *extra = (laid_out(random, *each) for each in conv.operand_shapes)
    # Scaled, so that long sums fit float16.
    weight.div_(math.prod(conv.filter[1:]) ** 0.5)
    if conv.kind == FILTER:
        extra[0].div_((math.prod(conv.output) / conv.filter[0]) ** 0.25)
    return input, weight, next(iter(extra), None)


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """Returns the largest error that a result may have, as a share of its largest value."""
    if dtype != torch.float32:
        return _TOLERANCES.get(dtype, max(_TOLERANCES.values()))
    precision, _ = float32_precisions(device)
    if device.type == "cuda" and not convolves_in_tf32(device):
        precision = "ieee"
    return _TOLERANCES[_ROUNDED_FLOAT32.get(precision, torch.float32)]


def _is_close(result: Tensor, expected: Tensor, allowed: float) -> bool:
    ours, theirs = ((each.shape, each.dtype, _strides(each)) for each in (result, expected))
    return ours == theirs and result.sub_(expected).abs_().max().item() <= allowed


def _strides(tensor: Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
