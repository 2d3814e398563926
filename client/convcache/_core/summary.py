"""Names the enums of dnn.proto, and describes problems and algorithms, for people and for SQL."""

import re
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar, cast

from convcache._core import checks
from convcache._core.checks import InvalidInputError
from convcache._core.fingerprint import conv_scale
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn
from convcache.v1.service_pb2 import EntryFilter

E = TypeVar("E", bound=int)

INT32_MAX = 2**31 - 1

OPAQUE = "opaque"
NO_ALGO_ID = -1

UNNAMED = "(unnamed)"
_VARIANT_CHARACTERS = 200
_VARIANT_CHARACTERS_BESIDE_SHAPES = 64


class Spelling(Generic[E]):
    """Converts one enum to and from names. A value with no name is spelled like "#42"."""

    def __init__(self, **values: E) -> None:
        self.names = list(values)
        self._by_name = {name.lower(): value for name, value in values.items()}
        self._by_value = {value: name for name, value in reversed(values.items())}

    def parse(self, field: str, given: str | int) -> E:
        if isinstance(given, str):
            if given.lower() in self._by_name:
                return self._by_name[given.lower()]
            if not re.fullmatch("#[0-9]{1,10}", given):
                choices = ", ".join(self.names)
                raise InvalidInputError(f"{field} must be one of {choices}; got {given[:40]!r}")
            given = int(given[1:])
        return cast(E, checks.integer(field, given, maximum=INT32_MAX))

    def name(self, value: E) -> str:
        return self._by_value.get(value) or f"#{value}"


KINDS = Spelling(
    forward=dnn.FORWARD,
    backward_data=dnn.BACKWARD_DATA,
    backward_filter=dnn.BACKWARD_FILTER,
    forward_bias_activation=dnn.FORWARD_BIAS_ACTIVATION,
    forward_graph=dnn.FORWARD_GRAPH,
)

DTYPES = Spelling(
    f16=dnn.kHalf,
    bf16=dnn.kBF16,
    f32=dnn.kFloat,
    f64=dnn.kDouble,
    s8=dnn.kInt8,
    s32=dnn.kInt32,
    s64=dnn.kInt64,
    c64=dnn.kComplexFloat,
    c128=dnn.kComplexDouble,
    f8e5m2=dnn.kF8E5M2,
    f8e5m2fnuz=dnn.kF8E5M2FNUZ,
    f8e4m3=dnn.kF8E4M3,
    f8e4m3fn=dnn.kF8E4M3FN,
    f8e4m3fnuz=dnn.kF8E4M3FNUZ,
    f8e3m4=dnn.kF8E3M4,
    f8e8m0fnu=dnn.kF8E8M0FNU,
    f4e2m1fn=dnn.kF4E2M1FN,
)

LAYOUTS = Spelling(
    NCHW=dnn.kBatchDepthYX,
    NHWC=dnn.kBatchYXDepth,
    NCDHW=dnn.kBatchDepthYX,
    NDHWC=dnn.kBatchYXDepth,
    NCHW4=dnn.kBatchDepthYX4,
    NCHW32=dnn.kBatchDepthYX32,
    HWCN=dnn.kYXDepthBatch,
    HWNC=dnn.kYXBatchDepth,
)

FILTER_LAYOUTS = Spelling(
    OIHW=dnn.kOutputInputYX,
    OHWI=dnn.kOutputYXInput,
    OIHW4=dnn.kOutputInputYX4,
    OIHW32=dnn.kOutputInputYX32,
    OIHW32_reordered=dnn.kOutputInputYX32_CudnnReordered,
    IHWO=dnn.kInputYXOutput,
    HWIO=dnn.kYXInputOutput,
)

USUAL_FILTER_LAYOUT = {
    dnn.kBatchDepthYX: dnn.kOutputInputYX,
    dnn.kBatchYXDepth: dnn.kOutputYXInput,
    dnn.kBatchDepthYX4: dnn.kOutputInputYX4,
    dnn.kBatchDepthYX32: dnn.kOutputInputYX32,
    dnn.kYXDepthBatch: dnn.kYXInputOutput,
    dnn.kYXBatchDepth: dnn.kYXInputOutput,
}

ACTIVATIONS = Spelling(
    none=dnn.kNone,
    sigmoid=dnn.kSigmoid,
    relu=dnn.kRelu,
    relu6=dnn.kRelu6,
    relu_x=dnn.kReluX,
    tanh=dnn.kTanh,
    band_pass=dnn.kBandPass,
    elu=dnn.kElu,
    leaky_relu=dnn.kLeakyRelu,
    gelu_exact=dnn.kGeluExact,
)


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


def filter_for(problem: pb.Problem) -> EntryFilter:
    """Returns the filter for entries with a convolution's shapes or, if it has none, its kind."""
    ours = summarize(problem)
    if ours.input_shape and ours.filter_shape:
        return EntryFilter(input_shape=ours.input_shape, filter_shapes=[ours.filter_shape])
    return EntryFilter(kind=ours.kind)


def layer_and_input(problem: pb.Problem) -> tuple[str, str]:
    """Returns what stays the same in a network's layer whatever its input, and that input."""
    conv = problem.conv
    layer = problem.kind, *problem.filter.dimensions[:], *conv.strides[:], *conv.dilations[:]
    return format_shape([*layer, conv.group_count]), format_shape(problem.input.dimensions[:])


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
