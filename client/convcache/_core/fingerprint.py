"""The hash that identifies a problem. docs/api.md specifies it."""

import hashlib
import struct

from convcache._core.normal_form import conv_scale
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn

FINGERPRINT_VERSION = 1
FINGERPRINT_BYTES = 16
ID_DIGITS = 12
"""How many hexadecimal digits of a fingerprint listings show, as an entry's id."""

_UNSET_LAYOUT = -1


def fingerprint(problem: pb.Problem) -> bytes:
    """Returns a normalized problem's hash. It avoids protobuf's bytes, which are not canonical."""
    integers: list[int] = [FINGERPRINT_VERSION, problem.kind]
    floats: list[float] = []
    if problem.kind != dnn.INVALID:
        conv = problem.conv
        integers.append(len(conv.strides))
        for tensor in (problem.input, problem.filter, problem.output):
            layout = tensor.WhichOneof("layout_oneof")
            integers += tensor.data_type, getattr(tensor, layout) if layout else _UNSET_LAYOUT
            integers += tensor.dimensions[:]
        integers += conv.paddings[:] + conv.strides[:] + conv.dilations[:]
        integers += conv.compute_mode, conv.group_count, conv.convolution_mode, problem.activation
        floats = [conv_scale(problem), problem.side_input_scale, problem.leakyrelu_alpha]
    numbers = struct.pack(f"<{len(integers)}q{len(floats)}d", *integers, *floats)
    return hashlib.sha256(numbers + problem.variant.encode()).digest()[:FINGERPRINT_BYTES]


def short_hash(data: bytes) -> int:
    """Returns a 64-bit hash, for a SQL column that is only compared with a few other values."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "big", signed=True)


def prefix_range(prefix: str) -> list[bytes]:
    """Returns the lowest and the highest fingerprint that start with some hexadecimal digits."""
    return [bytes.fromhex(prefix.ljust(2 * FINGERPRINT_BYTES, digit)) for digit in "0f"]


def split_fingerprints(joined: bytes) -> list[bytes]:
    """Splits concatenated fingerprints."""
    return [joined[at : at + FINGERPRINT_BYTES] for at in range(0, len(joined), FINGERPRINT_BYTES)]
