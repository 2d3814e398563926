"""Maps a convolution to coordinates, for nearest-neighbour search."""

import functools
import re
from math import log2, prod
from typing import NamedTuple

from convcache._core.fingerprint import short_hash
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn

STEPS = 16
"""How much a coordinate grows when its size doubles."""

# What a doubling adds to a distance. These were chosen on the validation split of
# benchmarks/suggestions.py.
WEIGHTS = {
    "taps": 2.0,
    "work": 0.25,
    "batch": 1.0,
    "in_channels": 0.5,
    "out_channels": 1.0,
    "area": 0.7,
    "alignment": 0.4,
}
OTHER_WINDOW = 2.0
FARTHEST = 8.0
UNIT = 100 * STEPS
"""A distance of 1, in SQL. Integers are faster to add, and tie the same way on every database."""
REACH = 1000
"""How many rows of an index to consider on each side, which bounds a search's cost at any size.

The index groups equal windows and orders them by work, so these are the likeliest neighbours.
"""

# XLA's variant is the whole instruction or its hash, and so repeats the shapes.
KEY_OF_XLA = re.compile(r"custom-call\(|^[0-9a-f]{32}$")


class Position(NamedTuple):
    """A convolution's coordinates. They are stored, so changing them needs a migration."""

    family: int
    """A hash of the properties that a neighbour must share exactly."""
    taps: int
    """The filter's area. All fields but the two hashes are base-2 logarithms times `STEPS`."""
    window: int
    """A hash of the filter's extent, the stride, the dilation, and whether there is padding."""
    work: int
    batch: int
    in_channels: int
    out_channels: int
    area: int
    alignment: int
    """The largest power of two, up to 8, that divides the area. Vectorized kernels depend on it."""


def position(problem: pb.Problem) -> Position | None:
    """Returns the position of a normalized problem, or None if the problem is opaque."""
    if problem.kind == dnn.INVALID:
        return None
    input, filter, output, conv = problem.input, problem.filter, problem.output, problem.conv
    batch, channels, *extent = output.dimensions[:]
    _, group_channels, *window = filter.dimensions[:]
    groups, area, taps = conv.group_count, prod(extent), prod(window)
    family = _hash(
        problem.kind,
        len(window),
        groups > 1,
        groups > 1 and group_channels == 1,
        input.data_type,
        filter.data_type,
        output.data_type,
        input.data_layout if input.HasField("data_layout") else -1,
        filter.filter_layout if filter.HasField("filter_layout") else -1,
        output.data_layout if output.HasField("data_layout") else -1,
        conv.compute_mode,
        conv.convolution_mode,
        problem.activation,
        bool(problem.side_input_scale),
    )
    if (variant := problem.variant) and not KEY_OF_XLA.search(variant):
        family ^= short_hash(variant.encode())
    return Position(
        family,
        _steps(taps),
        _hash(*window, *conv.strides[:], *conv.dilations[:], any(conv.paddings[:])),
        _steps(batch * channels * area * group_channels * taps),
        _steps(batch),
        _steps(group_channels),
        _steps(channels // groups),
        _steps(area),
        _steps(min(area & -area, 8)),
    )


@functools.lru_cache(4096)
def _steps(size: int) -> int:
    return round(log2(size) * STEPS)


@functools.lru_cache(4096)
def _hash(*numbers: int) -> int:
    return short_hash(",".join(str(int(number)) for number in numbers).encode())
