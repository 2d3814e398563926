"""A problem: one convolution's shapes, types and layouts, or a framework's opaque key."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from google.protobuf.message import Message

from convcache._core import checks, limits, summary
from convcache._core.checks import InvalidInputError
from convcache._core.fingerprint import fingerprint, normalize_problem, output_shape, spatial_rank
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Problem:
    """A convolution to tune, or an opaque key. Immutable, hashable and picklable.

    Make one with `convolution`, `from_descriptors` or `opaque`. Its descriptor properties return
    copies, which are empty for an opaque problem.
    """

    fingerprint: bytes
    """16 bytes that identify the problem, in every process and language."""

    _serialized: bytes

    def __init__(self, message: pb.Problem) -> None:
        """Makes a problem from a `cache_pb2.Problem`. Raises `ValueError` if that is invalid."""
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
        """Returns the problem for a convolution with these shapes. The output shape is derived.

        Shapes are those of the forward pass, in the order below, whatever the kind and layout. An
        enum of `dnn_pb2` may be passed in place of any name.

        Args:
            input: (N, C, spatial...), with one to three spatial sizes.
            filter: (K, C / groups, spatial...).
            kind: "forward", "backward_data", "backward_filter" or "forward_bias_activation".
            stride: One number, or one for each spatial dimension.
            padding: Zeros added on each side, given like `stride`.
            dilation: Given like `stride`.
            groups: The number of channel groups.
            dtype: The type of the input and the filter: "f32", "f16", "bf16", "s8" and so on.
            layout: The memory layout of the input and the output: "NCHW", "NHWC" and so on.
            variant: Anything else that the framework's choice of algorithm depends on.
            output_dtype: Defaults to `dtype`.
            filter_layout: "OIHW", "OHWI" and so on. Defaults to the usual one for `layout`.
            activation: A fused activation, such as "relu". This argument and the next three need
                the kind "forward_bias_activation".
            conv_scale: The factor applied to the convolution's result.
            side_input_scale: The factor applied to the side input.
            leakyrelu_alpha: The negative slope of "leaky_relu".

        Raises:
            ValueError: The convolution is impossible. The message names the argument.
        """
        input, filter = _sizes("input", input, minimum=1), _sizes("filter", filter, minimum=1)
        rank = spatial_rank(input)
        conv = dnn.ConvolutionDescriptorProto(
            paddings=_per_dimension("padding", padding, rank, minimum=0),
            strides=_per_dimension("stride", stride, rank, minimum=1),
            dilations=_per_dimension("dilation", dilation, rank, minimum=1),
            group_count=checks.integer("groups", groups, 1, summary.INT32_MAX),
        )
        output = output_shape(
            input, filter, conv.paddings, conv.strides, conv.dilations, conv.group_count
        )

        data_type = summary.DTYPES.parse("dtype", dtype)
        output_type = summary.DTYPES.parse(
            "output_dtype", data_type if output_dtype is None else output_dtype
        )
        data_layout = summary.LAYOUTS.parse("layout", layout)
        if filter_layout is None:
            filter_layout = summary.USUAL_FILTER_LAYOUT.get(data_layout)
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
                filter_layout=summary.FILTER_LAYOUTS.parse("filter_layout", filter_layout),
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
        """Returns the problem for descriptors from `convcache.v1.dnn_pb2` or from TensorFlow.

        `input`, `filter` and `output` are `TensorDescriptorProto`s, named for their roles in the
        forward pass, whatever the kind. `conv` is a `ConvolutionDescriptorProto`. The other
        arguments and the errors are those of `convolution`.
        """
        return cls(
            pb.Problem(
                kind=summary.KINDS.parse("kind", kind),
                input=checks.copy_of("input", input, dnn.TensorDescriptorProto),
                filter=checks.copy_of("filter", filter, dnn.TensorDescriptorProto),
                output=checks.copy_of("output", output, dnn.TensorDescriptorProto),
                conv=checks.copy_of("conv", conv, dnn.ConvolutionDescriptorProto),
                activation=summary.ACTIVATIONS.parse("activation", activation),
                conv_scale=checks.finite("conv_scale", conv_scale),
                side_input_scale=checks.finite("side_input_scale", side_input_scale),
                leakyrelu_alpha=checks.finite("leakyrelu_alpha", leakyrelu_alpha),
                variant=checks.text("variant", variant, limits.VARIANT_BYTES),
            )
        )

    @classmethod
    def opaque(cls, key: str) -> "Problem":
        """Returns a problem identified only by a framework's `key`, such as a matmul or a fusion.

        Raises:
            ValueError: The key is empty or longer than 2 MiB.
        """
        return cls(pb.Problem(variant=checks.required_text("key", key, limits.VARIANT_BYTES)))

    @property
    def kind(self) -> str:
        """The kind, as `convolution` spells it, or "opaque"."""
        return summary.summarize(self.to_proto()).kind

    @property
    def input(self) -> dnn.TensorDescriptorProto:
        """The descriptor of the forward pass's input."""
        return self.to_proto().input

    @property
    def filter(self) -> dnn.TensorDescriptorProto:
        """The descriptor of the filter."""
        return self.to_proto().filter

    @property
    def output(self) -> dnn.TensorDescriptorProto:
        """The descriptor of the forward pass's output."""
        return self.to_proto().output

    @property
    def conv(self) -> dnn.ConvolutionDescriptorProto:
        """The descriptor of the padding, strides, dilations and groups."""
        return self.to_proto().conv

    @property
    def variant(self) -> str:
        """The framework's addition to the key or, for an opaque problem, the whole key."""
        return self.to_proto().variant

    def to_proto(self) -> pb.Problem:
        """Returns the problem as a new `cache_pb2.Problem`."""
        return pb.Problem.FromString(self._serialized)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Problem) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __str__(self) -> str:
        return summary.describe_problem(self.to_proto())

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
