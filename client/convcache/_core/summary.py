"""Describes problems and algorithms as text, for people and for SQL queries."""

from collections.abc import Iterable
from typing import NamedTuple

from convcache._core.normal_form import conv_scale
from convcache._core.spelling import (
    ACTIVATIONS,
    DTYPES,
    FILTER_LAYOUTS,
    KINDS,
    LAYOUTS,
    USUAL_FILTER_LAYOUT,
)
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn

OPAQUE = "opaque"
NO_ALGO_ID = -1

UNNAMED = "(unnamed)"
_VARIANT_CHARACTERS = 200
_VARIANT_CHARACTERS_BESIDE_SHAPES = 64


class Summary(NamedTuple):
    """The main facts of a problem. An opaque one has only a kind and a variant."""

    kind: str
    variant: str
    dtype: str | None = None
    layout: str | None = None
    input_shape: str | None = None
    filter_shape: str | None = None
    padding: str | None = None
    stride: str | None = None
    dilation: str | None = None
    group_count: int | None = None


def summarize(problem: pb.Problem) -> Summary:
    variant = _shorten(problem.variant, _VARIANT_CHARACTERS)
    if problem.kind == dnn.INVALID:
        return Summary(OPAQUE, variant)
    input, conv = problem.input, problem.conv
    return Summary(
        kind=KINDS.name(problem.kind),
        variant=variant,
        dtype=DTYPES.name(input.data_type),
        layout=layout_of(input),
        input_shape=format_shape(input.dimensions[:]),
        filter_shape=format_shape(problem.filter.dimensions[:]),
        padding=format_shape(conv.paddings[:]),
        stride=format_shape(conv.strides[:]),
        dilation=format_shape(conv.dilations[:]),
        group_count=conv.group_count,
    )


def format_shape(sizes: Iterable[int]) -> str:
    return "x".join(map(str, sizes))


def describe_problem(problem: pb.Problem) -> str:
    """Returns a one-line description of a problem, without the fields at their defaults."""
    summary = summarize(problem)
    if summary.kind == OPAQUE:
        return f"{OPAQUE} {summary.variant}"
    input, filter, output, conv = problem.input, problem.filter, problem.output, problem.conv
    usual_filter = dnn.TensorDescriptorProto()
    if summary.layout and input.data_layout in USUAL_FILTER_LAYOUT:
        usual_filter.filter_layout = USUAL_FILTER_LAYOUT[input.data_layout]
    details = (
        ("padding", summary.padding, any(conv.paddings)),
        ("stride", summary.stride, max(conv.strides) > 1),
        ("dilation", summary.dilation, max(conv.dilations) > 1),
        ("groups", conv.group_count, conv.group_count > 1),
        ("filter_dtype", DTYPES.name(filter.data_type), filter.data_type != input.data_type),
        ("output_dtype", DTYPES.name(output.data_type), output.data_type != input.data_type),
        ("filter_layout", layout_of(filter), layout_of(filter) != layout_of(usual_filter)),
        ("output_layout", layout_of(output), layout_of(output) != summary.layout),
        ("compute_mode", DTYPES.name(conv.compute_mode), conv.compute_mode),
        ("convolution_mode", conv.convolution_mode, conv.convolution_mode),
        ("activation", ACTIVATIONS.name(problem.activation), problem.activation),
        ("conv_scale", problem.conv_scale, conv_scale(problem) != 1),
        ("side_input_scale", problem.side_input_scale, problem.side_input_scale),
        ("leakyrelu_alpha", problem.leakyrelu_alpha, problem.leakyrelu_alpha),
        ("variant", _shorten(problem.variant, _VARIANT_CHARACTERS_BESIDE_SHAPES), problem.variant),
    )
    shapes = f"{summary.input_shape} * {summary.filter_shape}"
    words = [summary.kind, summary.dtype, summary.layout, shapes]
    words += [f"{name}={value}" for name, value, unusual in details if unusual]
    return " ".join(word for word in words if word)


def describe_answer(answer: pb.Answer) -> str:
    return answer.name or describe_algorithm(answer.config.algorithm)


def describe_candidate(candidate: pb.Candidate) -> str:
    if candidate.name or not candidate.HasField("algorithm"):
        return candidate.name or UNNAMED
    return describe_algorithm(candidate.algorithm)


def describe_selector(selector: pb.Selector) -> str:
    return selector.name or describe_algorithm(selector.algorithm)


def describe_algorithm(algorithm: dnn.AlgorithmProto) -> str:
    """Returns an algorithm's number and knobs, as in `28{k2=4,k3=0}`."""
    if algorithm.algo_id == NO_ALGO_ID:
        return UNNAMED
    knobs = ",".join(f"k{knob}={value}" for knob, value in sorted(algorithm.tuning_knobs.items()))
    tensor_ops = "#TC" if algorithm.math_type == dnn.AlgorithmProto.TENSOR_OP_MATH else ""
    return f"{algorithm.algo_id}{tensor_ops}" + (f"{{{knobs}}}" if knobs else "")


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def layout_of(tensor: dnn.TensorDescriptorProto) -> str | None:
    if tensor.HasField("data_layout"):
        return LAYOUTS.name(tensor.data_layout)
    if tensor.HasField("filter_layout"):
        return FILTER_LAYOUTS.name(tensor.filter_layout)
    return None
