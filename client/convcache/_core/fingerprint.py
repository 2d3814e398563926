"""What identifies a problem: its normal form, and the hash of that, which docs/api.md specifies."""

import hashlib
import struct
from collections.abc import Sequence

from convcache._core import checks, limits
from convcache._core.checks import InvalidInputError
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn

FINGERPRINT_VERSION = 1
FINGERPRINT_BYTES = 16
ID_DIGITS = 12
"""How many hexadecimal digits of a fingerprint listings show, as an entry's id."""

_UNSET_LAYOUT = -1

_UNFUSED_KINDS = (dnn.FORWARD, dnn.BACKWARD_DATA, dnn.BACKWARD_FILTER)

Sizes = Sequence[int]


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


def normalize_problem(problem: pb.Problem) -> None:
    """Checks a problem and rewrites it in place, so that equal problems are equal messages."""
    problem.DiscardUnknownFields()
    checks.text("variant", problem.variant, limits.VARIANT_BYTES)
    if problem.kind == dnn.INVALID:
        if not problem.variant or problem != pb.Problem(variant=problem.variant):
            raise InvalidInputError("kind is required, unless a variant is all that is given")
        return
    _check_enums(problem)
    _normalize_geometry(problem)
    _normalize_fusion(problem)


def conv_scale(problem: pb.Problem) -> float:
    return problem.conv_scale if problem.HasField("conv_scale") else 1.0


def _check_enums(problem: pb.Problem) -> None:
    input, filter, output, conv = problem.input, problem.filter, problem.output, problem.conv
    if filter.HasField("data_layout"):
        raise InvalidInputError("filter.data_layout is set, but a filter takes a filter_layout")
    for field, tensor in (("input", input), ("output", output)):
        if tensor.HasField("filter_layout"):
            raise InvalidInputError(f"{field}.filter_layout is set, but data takes a data_layout")
    for field, value in (
        ("kind", problem.kind),
        ("input.data_type", input.data_type),
        ("input.data_layout", input.data_layout),
        ("filter.data_type", filter.data_type),
        ("filter.filter_layout", filter.filter_layout),
        ("output.data_type", output.data_type),
        ("output.data_layout", output.data_layout),
        ("conv.compute_mode", conv.compute_mode),
        ("conv.convolution_mode", conv.convolution_mode),
        ("activation", problem.activation),
    ):
        if value < 0:
            raise InvalidInputError(f"{field} cannot be negative")


def _normalize_geometry(problem: pb.Problem) -> None:
    conv, input, output = problem.conv, problem.input.dimensions[:], problem.output.dimensions[:]
    rank = spatial_rank(input)
    conv.ClearField("name")
    conv.group_count = conv.group_count or 1
    window = []
    for sizes, default in ((conv.paddings, 0), (conv.strides, 1), (conv.dilations, 1)):
        if not sizes:
            sizes.extend([default] * rank)
        window.append(sizes[:])
    paddings, strides, dilations = window

    expected = output_shape(
        input, problem.filter.dimensions[:], paddings, strides, dilations, conv.group_count
    )
    if output != expected:
        raise InvalidInputError(
            f"output must have the dimensions {expected}, which the other shapes give"
        )


def _normalize_fusion(problem: pb.Problem) -> None:
    problem.side_input_scale = checks.finite("side_input_scale", problem.side_input_scale)
    problem.leakyrelu_alpha = checks.finite("leakyrelu_alpha", problem.leakyrelu_alpha)
    if conv_scale(problem) == 1:
        problem.ClearField("conv_scale")
    else:
        problem.conv_scale = checks.finite("conv_scale", problem.conv_scale)

    if problem.kind in _UNFUSED_KINDS:
        for field, is_set in (
            ("activation", problem.activation),
            ("conv_scale", problem.HasField("conv_scale")),
            ("side_input_scale", problem.side_input_scale),
            ("leakyrelu_alpha", problem.leakyrelu_alpha),
        ):
            if is_set:
                raise InvalidInputError(f"{field} needs the kind forward_bias_activation")


def spatial_rank(input: Sizes) -> int:
    if not 3 <= len(input) <= 5:
        raise InvalidInputError(
            f"input needs 3 to 5 dimensions (N, C, spatial...), but has {len(input)}"
        )
    return len(input) - 2


def output_shape(
    input: Sizes, filter: Sizes, paddings: Sizes, strides: Sizes, dilations: Sizes, groups: int
) -> list[int]:
    """Returns the output shape of the forward pass. Raises if the convolution is impossible."""
    rank = spatial_rank(input)
    for field, sizes, length, minimum in (
        ("input", input, rank + 2, 1),
        ("filter", filter, rank + 2, 1),
        ("conv.paddings", paddings, rank, 0),
        ("conv.strides", strides, rank, 1),
        ("conv.dilations", dilations, rank, 1),
        ("conv.group_count", (groups,), 1, 1),
    ):
        if len(sizes) != length:
            raise InvalidInputError(
                f"{field} needs {length} sizes for a {rank}-D convolution, but has {len(sizes)}"
            )
        if min(sizes) < minimum:
            raise InvalidInputError(f"{field} cannot hold a size below {minimum}: {min(sizes)}")

    if filter[1] * groups != input[1]:
        raise InvalidInputError(
            f"filter takes {filter[1]} channels in each of {groups} groups,"
            f" but input has {input[1]}; sizes go (N, C, spatial...) in every layout"
        )
    if filter[0] % groups:
        raise InvalidInputError(
            f"filter has {filter[0]} output channels, which do not split into {groups} groups"
        )

    output = [input[0], filter[0]]
    for size, taps, padding, stride, dilation in zip(
        input[2:], filter[2:], paddings, strides, dilations, strict=True
    ):
        padded, span = size + 2 * padding, dilation * (taps - 1) + 1
        if span > padded:
            raise InvalidInputError(f"filter spans {span}, but the padded input only {padded}")
        output.append((padded - span) // stride + 1)
    return output
