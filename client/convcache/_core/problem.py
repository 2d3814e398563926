"""What is tuned."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from google.protobuf.message import Message

from convcache._core import checks, geometry, limits, spelling
from convcache._core.checks import InvalidInputError
from convcache._core.fingerprint import fingerprint
from convcache._core.normal_form import normalize_problem
from convcache._core.summary import describe_problem, summarize
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Problem:
    """A convolution to tune, or an opaque key. Immutable, hashable and picklable.

    Make one with `convolution`, `from_descriptors` or `opaque`. An impossible one raises
    `ValueError`, naming the field. The descriptors that it hands out are copies.
    """

    fingerprint: bytes
    """16 bytes that identify the problem, in every process and language."""

    _serialized: bytes

    def __init__(self, message: pb.Problem) -> None:
        """Makes a problem from the message that `to_proto` gives."""
        message = checks.copy_of("message", message, pb.Problem)
        normalize_problem(message)
        object.__setattr__(self, "fingerprint", fingerprint(message))
        object.__setattr__(self, "_serialized", message.SerializeToString())

    @classmethod
    def convolution(
        cls,
        input: Sequence[int],
        filter: Sequence[int],
        *,
        kind: str | int = "forward",
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        dtype: str | int = "f32",
        layout: str | int = "NCHW",
        variant: str = "",
        output_dtype: str | int | None = None,
        filter_layout: str | int | None = None,
        activation: str | int = "none",
        conv_scale: float = 1.0,
        side_input_scale: float = 0.0,
        leakyrelu_alpha: float = 0.0,
    ) -> "Problem":
        """Describes a convolution by its shapes, and derives its output.

        Whatever the kind and layout, `input` is (N, C, spatial...) and `filter` is
        (K, C / groups, spatial...) of the forward pass. The activation and the scales are for the
        kind "forward_bias_activation". An enum's number may stand for its name.
        """
        input, filter = _sizes("input", input, minimum=1), _sizes("filter", filter, minimum=1)
        rank = geometry.spatial_rank(input)
        conv = dnn.ConvolutionDescriptorProto(
            paddings=_per_dimension("padding", padding, rank, minimum=0),
            strides=_per_dimension("stride", stride, rank, minimum=1),
            dilations=_per_dimension("dilation", dilation, rank, minimum=1),
            group_count=checks.integer("groups", groups, 1, spelling.INT32_MAX),
        )
        output = geometry.output_shape(
            input, filter, conv.paddings, conv.strides, conv.dilations, conv.group_count
        )

        data_type = spelling.DTYPES.parse("dtype", dtype)
        output_type = spelling.DTYPES.parse(
            "output_dtype", data_type if output_dtype is None else output_dtype
        )
        data_layout = spelling.LAYOUTS.parse("layout", layout)
        if filter_layout is None:
            filter_layout = spelling.USUAL_FILTER_LAYOUT.get(data_layout)
        if filter_layout is None:
            raise InvalidInputError(f"filter_layout is required beside the layout {data_layout}")

        return cls.from_descriptors(
            kind,
            dnn.TensorDescriptorProto(
                dimensions=input, data_type=data_type, data_layout=data_layout
            ),
            dnn.TensorDescriptorProto(
                dimensions=filter,
                data_type=data_type,
                filter_layout=spelling.FILTER_LAYOUTS.parse("filter_layout", filter_layout),
            ),
            dnn.TensorDescriptorProto(
                dimensions=_sizes("output", output, minimum=1),
                data_type=output_type,
                data_layout=data_layout,
            ),
            conv,
            variant=variant,
            activation=activation,
            conv_scale=conv_scale,
            side_input_scale=side_input_scale,
            leakyrelu_alpha=leakyrelu_alpha,
        )

    @classmethod
    def from_descriptors(
        cls,
        kind: str | int,
        input: Message,
        filter: Message,
        output: Message,
        conv: Message,
        *,
        variant: str = "",
        activation: str | int = "none",
        conv_scale: float = 1.0,
        side_input_scale: float = 0.0,
        leakyrelu_alpha: float = 0.0,
    ) -> "Problem":
        """Describes a convolution by three `TensorDescriptorProto` and one
        `ConvolutionDescriptorProto`, from `convcache.v1.dnn_pb2` or from TensorFlow.

        Backward kinds keep the roles of the forward pass.
        """
        return cls(
            pb.Problem(
                kind=spelling.KINDS.parse("kind", kind),
                input=checks.copy_of("input", input, dnn.TensorDescriptorProto),
                filter=checks.copy_of("filter", filter, dnn.TensorDescriptorProto),
                output=checks.copy_of("output", output, dnn.TensorDescriptorProto),
                conv=checks.copy_of("conv", conv, dnn.ConvolutionDescriptorProto),
                activation=spelling.ACTIVATIONS.parse("activation", activation),
                conv_scale=checks.finite("conv_scale", conv_scale),
                side_input_scale=checks.finite("side_input_scale", side_input_scale),
                leakyrelu_alpha=checks.finite("leakyrelu_alpha", leakyrelu_alpha),
                variant=checks.text("variant", variant, limits.VARIANT_BYTES),
            )
        )

    @classmethod
    def opaque(cls, key: str) -> "Problem":
        """A problem known only by a framework's own key, such as a matmul or a fusion."""
        return cls(pb.Problem(variant=checks.required_text("key", key, limits.VARIANT_BYTES)))

    @property
    def kind(self) -> str:
        """As `convolution` takes it, or "opaque"."""
        return summarize(self.to_proto()).kind

    @property
    def input(self) -> dnn.TensorDescriptorProto:
        return self.to_proto().input

    @property
    def filter(self) -> dnn.TensorDescriptorProto:
        return self.to_proto().filter

    @property
    def output(self) -> dnn.TensorDescriptorProto:
        return self.to_proto().output

    @property
    def conv(self) -> dnn.ConvolutionDescriptorProto:
        return self.to_proto().conv

    @property
    def variant(self) -> str:
        return self.to_proto().variant

    def to_proto(self) -> pb.Problem:
        return pb.Problem.FromString(self._serialized)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Problem) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __str__(self) -> str:
        return describe_problem(self.to_proto())

    def __repr__(self) -> str:
        return f"<Problem {self}>"


def _sizes(field: str, sizes: object, minimum: int) -> list[int]:
    if not isinstance(sizes, Iterable) or isinstance(sizes, str | bytes):
        raise InvalidInputError(f"{field} must be a sequence of integers")
    return [checks.integer(field, size, minimum) for size in sizes]


def _per_dimension(field: str, given: int | Sequence[int], rank: int, minimum: int) -> list[int]:
    sizes = _sizes(field, given if isinstance(given, Iterable) else [given] * rank, minimum)
    if len(sizes) != rank:
        raise InvalidInputError(f"{field} needs one number, or {rank}; got {len(sizes)}")
    return sizes
