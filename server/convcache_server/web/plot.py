"""Lays out an entry's plot. Positions are percentages, so it fits any width without a script."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from convcache._core.answer import workspace_of
from convcache._display import units
from convcache.v1 import cache_pb2 as pb

_MAX_TICKS = 4
_SLACK = 1e-9  # Keeps a rounding error from putting a value just outside its own tick.
# A workspace of 0 or an unknown one has no logarithm, so each gets its own column.
_ZERO_AT, _UNKNOWN_AT = 4.0, 96.0
# Marks that are closer than this, across and down, would hide each other's labels.
_CROWDED = 7.0, 6.0


class Tick(NamedTuple):
    at: float
    label: str


class Mark(NamedTuple):
    rank: int
    candidate: pb.Candidate
    state: str
    x: float
    y: float
    samples: list[float]
    """The vertical position of each source's time."""
    crowd: int
    """How many earlier marks overlap this one."""


class Plot(NamedTuple):
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    marks: list[Mark]


class _Scale:
    """A logarithmic axis. Its ticks are `digits` times a power of `base`."""

    def __init__(
        self, values: Iterable[float], base: int, digits: Sequence[int], start: float, end: float
    ) -> None:
        self._base, self._start, self._end = base, start, end
        exponents = [math.log(value, base) for value in values]
        lowest, highest = min(exponents) + _SLACK, max(exponents) - _SLACK
        low = math.floor(lowest)
        span = max(math.ceil(highest) - low, 1)
        step = math.ceil(span / (_MAX_TICKS - 1))
        self._ticks = [float(e) for e in range(low, low + span + step, step)]
        if span <= 2:
            fine = [e + math.log(digit, base) for e in range(low, low + 3) for digit in digits]
            first = bisect_right(fine, lowest) - 1
            fine = fine[first : max(bisect_left(fine, highest), first + 1) + 1]
            self._ticks = fine if len(fine) <= _MAX_TICKS else self._ticks

    def place(self, value: float) -> float:
        return self._at(math.log(value, self._base))

    def ticks(self, format_label: Callable[[float], str]) -> list[Tick]:
        return [
            Tick(self._at(e), format_label(self._base**e * (1 + _SLACK)))
            for e in self._ticks
            if abs(e) < 99
        ]

    def _at(self, exponent: float) -> float:
        share = (exponent - self._ticks[0]) / (self._ticks[-1] - self._ticks[0])
        return round(self._start + share * (self._end - self._start), 2)


def time_against_workspace(entry: pb.Entry, served: pb.Candidate | None) -> Plot | None:
    """Returns the plot of an entry's candidates, or None if none was timed."""
    timed = {rank: c for rank, c in enumerate(entry.candidates, 1) if c.seconds}
    if not timed:
        return None
    y_scale = _Scale((time for c in timed.values() for time in _times(c)), 10, (1, 2, 5), 96, 4)
    sizes = set(map(workspace_of, timed.values()))
    columns = {0: Tick(_ZERO_AT, "none"), None: Tick(_UNKNOWN_AT, "unknown")}
    x_ticks = [tick for size, tick in columns.items() if size in sizes]
    places = {size: tick.at for size, tick in columns.items()}
    if positive := [size for size in sizes if size]:
        scale = _Scale(positive, 4, (1, 2), 24 if 0 in sizes else 8, 74 if None in sizes else 92)
        x_ticks += scale.ticks(lambda size: units.format_size(int(size)))
        places |= {size: scale.place(size) for size in positive}

    marks: list[Mark] = []
    for rank, candidate in timed.items():
        x, y = places[workspace_of(candidate)], y_scale.place(candidate.seconds)
        state = "served" if candidate == served else "withheld" if candidate.withheld else "other"
        crowd = sum(abs(m.x - x) < _CROWDED[0] and abs(m.y - y) < _CROWDED[1] for m in marks)
        marks.append(
            Mark(rank, candidate, state, x, y, [*map(y_scale.place, _times(candidate))], crowd)
        )
    return Plot(x_ticks, y_scale.ticks(units.format_seconds), marks)


def _times(candidate: pb.Candidate) -> list[float]:
    return [s.seconds for s in candidate.samples if s.seconds and s.outcome == pb.OUTCOME_OK]
