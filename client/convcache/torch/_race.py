"""Tunes one convolution: checks each candidate's output against the default's, then times them.

A race has several rounds. In each round, every remaining candidate is timed once, which is a lap.
"""

import json
import math
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from convcache._core.measurement import Measurement
from convcache.torch._algorithms.candidate import DEFAULT, Runner
from convcache.torch._algorithms.candidates import CANDIDATES
from convcache.torch._algorithms.workspace import measure_workspace
from convcache.torch._clock import time_calls
from convcache.torch._conv import Conv
from convcache.torch._environment import convolves_in_tf32, float32_precisions
from convcache.torch._hooks.layer import Layer, describe
from convcache.torch._hooks.module import set_runner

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
# The largest error allowed, as a share of the largest output.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_ROUNDED_FLOAT32 = {"tf32": torch.float16, "bf16": torch.bfloat16}
_OUT_OF_MEMORY = re.compile(
    "can't allocate memory|out of memory|std::bad_alloc|(_STATUS|FFT)_(\\w+_)?ALLOC(ATION)?_FAILED"
    "|miopenStatusAllocFailed|rocblas_status_memory_error"
)


class HostBusyError(Exception):
    """Other processes kept taking the CPU, so the race's times would mislead every other host."""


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
    run: Callable[[], Tensor]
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
        _run_rounds(entrants, conv.device, max_workspace)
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
    """Returns the candidates whose output is right, warmed up, and failures for the others."""
    input, weight, bias = _random_operands(conv)

    def enter(name: str, runner: Runner | None) -> Entrant:
        # Run as a layer, so that a lap includes the overhead of the hook.
        layer = _layer(conv, weight, bias)
        set_runner(layer, describe(layer, input, weight, bias) or conv, runner)
        return Entrant(name, partial(layer, input))

    default = enter(DEFAULT, None)
    default.workspace = measure_workspace(default.run)
    expected = default.run()
    allowed = _tolerance(conv) * expected.abs().max().item()

    entrants, failures = [default], []
    for name, kind in CANDIDATES.items():
        runner = Runner(kind, conv)
        if not runner.applies():
            continue
        entrant = enter(name, runner)
        try:
            is_right = _is_close(runner(input, weight, bias), expected, allowed)
            if is_right and kind.allocates_through_torch:
                entrant.workspace = measure_workspace(entrant.run)
            if is_right and runner.packs:
                entrant.packing_seconds = time_calls(
                    partial(runner.repack, weight), conv.device
                ).seconds
        except RuntimeError as error:
            if _is_out_of_memory_or_unsupported(error):
                continue
            is_right = False
        if is_right:
            entrants.append(entrant)
        else:
            failures.append(Measurement(name=name, failed=True))
    return entrants, failures


def _layer(conv: Conv, weight: Tensor, bias: Tensor | None) -> Layer:
    kind: Any = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[conv.rank - 1]
    sizes = conv.input[1], conv.filter[0], conv.filter[2:]
    # On the meta device, it draws no random weights.
    layer: Layer = kind(
        *sizes, conv.stride, conv.padding, conv.dilation, conv.groups, device="meta"
    )
    layer.weight, layer.bias = nn.Parameter(weight), None if bias is None else nn.Parameter(bias)
    return layer


def _run_rounds(entrants: list[Entrant], device: torch.device, max_workspace: int | None) -> None:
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
        is_late = time.perf_counter() - start > _RACE_SECONDS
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
        ours < theirs * (1 - _MARGIN)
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

    def random(shape: tuple[int, ...], channels_last: bool = False) -> Tensor:
        if channels_last:
            return random((shape[0], *shape[2:], shape[1])).movedim(-1, 1)
        return torch.randn(shape, generator=generator, dtype=conv.dtype, device=conv.device)

    weight = random(conv.filter, conv.filter_is_channels_last).div_(
        math.prod(conv.filter[1:]) ** 0.5
    )
    bias = random(conv.filter[:1]) if conv.has_bias else None
    return random(conv.input, conv.input_is_channels_last), weight, bias


def _tolerance(conv: Conv) -> float:
    if conv.dtype != torch.float32:
        return _TOLERANCES[conv.dtype]
    precision, _ = float32_precisions(conv.device)
    if conv.device.type == "cuda" and not convolves_in_tf32(conv.device):
        precision = "ieee"
    return _TOLERANCES[_ROUNDED_FLOAT32.get(precision, torch.float32)]


def _is_close(output: Tensor, expected: Tensor, allowed: float) -> bool:
    is_alike = (output.shape, output.dtype) == (expected.shape, expected.dtype)
    return is_alike and output.sub_(expected).abs_().max().item() <= allowed


def _is_out_of_memory_or_unsupported(error: RuntimeError) -> bool:
    """Returns whether an error is this host's or build's fault, not the algorithm's."""
    return isinstance(error, NotImplementedError) or is_out_of_memory(error)


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))
