"""Describes a convolution in torch's terms, and converts it to and from a `Problem`."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from convcache._core.fingerprint import output_shape
from convcache._core.problem import Problem
from convcache.torch import _stock
from convcache.v1 import dnn_pb2 as dnn

Sizes = tuple[int, ...]

DTYPES = {
    torch.float32: dnn.kFloat,
    torch.float64: dnn.kDouble,
    torch.float16: dnn.kHalf,
    torch.bfloat16: dnn.kBF16,
}
FORWARD, DATA, FILTER = KINDS = "forward", "backward_data", "backward_filter"
_BIAS, _TRANSPOSED = "bias", "transposed"


class Conv(NamedTuple):
    """One pass of a batched convolution with symmetric zero padding.

    As in a `Problem`, the shapes are those of a forward pass. A transposed layer runs a data
    gradient, and its own data gradient is a forward pass, so its input is the `output` here.

    The *operands* are those of the layer: its input, its weight, and its bias or, for one of its
    gradients, the gradient of its output.
    """

    input: Sizes
    filter: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int
    has_bias: bool
    input_is_channels_last: bool
    filter_is_channels_last: bool
    dtype: torch.dtype
    device: torch.device
    kind: str = FORWARD
    is_transposed: bool = False
    has_mixed_layouts: bool = False
    """Whether the gradient that arrives is laid out unlike the layer's input."""

    @classmethod
    def from_problem(cls, problem: Problem, device: torch.device) -> "Conv | None":
        """Returns the `Conv` whose `to_problem` is `problem`, or None if there is none."""
        input, filter, window = problem.input, problem.filter, problem.conv
        dtype = next((ours for ours, theirs in DTYPES.items() if theirs == input.data_type), None)
        if problem.kind not in KINDS or dtype is None:
            return None
        conv = cls(
            tuple(input.dimensions),
            tuple(filter.dimensions),
            tuple(window.strides),
            tuple(window.paddings),
            tuple(window.dilations),
            window.group_count,
            _BIAS in problem.variant,
            input.data_layout == dnn.kBatchYXDepth,
            filter.filter_layout == dnn.kOutputYXInput,
            dtype,
            device,
            problem.kind,
            _TRANSPOSED in problem.variant,
            problem.output.data_layout != input.data_layout,
        )
        is_possible = not (conv.has_bias if conv.is_gradient else conv.has_mixed_layouts)
        return conv if is_possible and conv.to_problem() == problem else None

    @classmethod
    def from_call(
        cls,
        input: Tensor,
        weight: Tensor,
        extra: Tensor | None,
        arguments: Sequence[Sequence[int] | int],
        gradient: str | None = None,
    ) -> "Conv | None":
        """Returns what a call of ATen computes, or None if only PyTorch should handle or reject it.

        `arguments` are those that follow the tensors. `gradient` is `DATA` or `FILTER` for that
        gradient of the layer.
        """
        rank, kind = weight.dim() - 2, (input.dtype, input.device)
        if not (1 <= rank <= 3 and input.dim() == weight.dim() and input.dtype in DTYPES):
            return None
        if any((t.dtype, t.device) != kind for t in (weight, extra) if t is not None):
            return None
        stride, padding, dilation, _, more, _ = (each_dimension(a, rank) for a in arguments)
        is_transposed, groups = bool(arguments[3]), each_dimension(arguments[5], 1)[0]
        is_last = is_channels_last(input)
        is_mixed = gradient is not None and extra is not None and is_channels_last(extra) != is_last
        conv = cls(
            tuple(input.shape),
            tuple(weight.shape),
            stride,
            padding,
            dilation,
            groups,
            extra is not None and not gradient,
            is_last != (is_transposed and is_mixed),
            is_channels_last(weight),
            *kind,
            FILTER if gradient == FILTER else DATA if bool(gradient) != is_transposed else FORWARD,
            is_transposed,
            is_mixed,
        )
        try:
            if is_transposed:
                window = zip(input.shape[2:], stride, padding, conv.spans, more, strict=True)
                sizes = ((size - 1) * s - 2 * p + span + m for size, s, p, span, m in window)
                conv = conv._replace(input=(len(input), groups * weight.shape[1], *sizes))
            positive = *conv.input, *conv.filter, *stride, *dilation, groups
            is_valid = min(positive) > 0 and min(padding) >= 0
            expected = [shape for shape, _ in conv.operand_shapes] if is_valid else None
        except ValueError:
            return None
        shapes = [tuple(each.shape) for each in (input, weight, extra) if each is not None]
        return conv if shapes == expected else None

    def to_problem(self) -> Problem:
        details = (_TRANSPOSED, self.is_transposed), (_BIAS, self.has_bias)
        problem = Problem.convolution(
            self.input,
            self.filter,
            kind=self.kind,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            dtype=DTYPES[self.dtype],
            layout="NHWC" if self.input_is_channels_last else "NCHW",
            filter_layout="OHWI" if self.filter_is_channels_last else "OIHW",
            variant=" ".join(detail for detail, applies in details if applies),
        )
        if not self.has_mixed_layouts:
            return problem
        message, is_last = problem.to_proto(), self.output_is_channels_last
        message.output.data_layout = dnn.kBatchYXDepth if is_last else dnn.kBatchDepthYX
        return Problem(message)

    @property
    def rank(self) -> int:
        return len(self.stride)

    @property
    def taps(self) -> int:
        return math.prod(self.filter[2:])

    @property
    def dims(self) -> list[int]:
        """The numbers of the spatial dimensions."""
        return list(range(2, 2 + self.rank))

    @property
    def steps(self) -> tuple[slice, ...]:
        """The index of the input's values that a 1x1 filter reads."""
        return tuple(slice(None, None, step) for step in (1, 1, *self.stride))

    @property
    def spans(self) -> Sizes:
        """The sizes of the filter, once it is dilated."""
        sizes = zip(self.dilation, self.filter[2:], strict=True)
        return tuple(dilation * (taps - 1) + 1 for dilation, taps in sizes)

    @property
    def output(self) -> Sizes:
        return tuple(
            output_shape(
                self.input, self.filter, self.padding, self.stride, self.dilation, self.groups
            )
        )

    @property
    def output_is_channels_last(self) -> bool:
        return self.input_is_channels_last != self.has_mixed_layouts

    @property
    def is_gradient(self) -> bool:
        """Whether it runs in the layer's backward pass."""
        return self.kind != (DATA if self.is_transposed else FORWARD)

    @property
    def operand_shapes(self) -> list[tuple[Sizes, bool]]:
        """Each operand's shape, and whether it is channels-last."""
        sides = [
            (self.input, self.input_is_channels_last),
            (self.output, self.output_is_channels_last),
        ]
        given, made = reversed(sides) if self.is_transposed else sides
        extra = [made] if self.is_gradient else [(made[0][1:2], False)] * self.has_bias
        return [given, (self.filter, self.filter_is_channels_last), *extra]

    @property
    def channels_last(self) -> torch.memory_format:
        return torch.channels_last if self.rank == 2 else torch.channels_last_3d

    def new_output(self) -> Tensor:
        """Returns an empty output tensor in the input's layout, which PyTorch usually keeps."""
        is_last = self.input_is_channels_last and self.rank > 1
        layout = self.channels_last if is_last else torch.contiguous_format
        return torch.empty(self.output, dtype=self.dtype, device=self.device, memory_format=layout)

    def as_2d(self) -> "Conv":
        """Returns a 1-D convolution as a 2-D one of height 1."""
        return self._replace(
            input=(*self.input[:2], 1, self.input[2]),
            filter=(*self.filter[:2], 1, self.filter[2]),
            stride=(1, *self.stride),
            padding=(0, *self.padding),
            dilation=(1, *self.dilation),
        )

    def run_default(self, input: Tensor, weight: Tensor, extra: Tensor | None) -> Tensor:
        if extra is None or not self.is_gradient:
            return _stock.convolution(input, weight, extra, *self.arguments)
        wanted = self.kind != FILTER, self.kind == FILTER, False
        gradients = _stock.convolution_backward(extra, input, weight, None, *self.arguments, wanted)
        return gradients[wanted.index(True)]

    def in_default_layout(self, result: Tensor, input: Tensor, weight: Tensor) -> Tensor:
        """Returns `result` with PyTorch's strides, which `view`, DDP and Inductor depend on."""
        if self.rank == 1:
            # PyTorch makes a 1-D input contiguous. Only the strides matter here.
            input = input if input.is_contiguous() else input.new_empty(input.shape)
            flat = (tensor.unsqueeze(2) for tensor in (result, input, weight))
            return self.as_2d().in_default_layout(*flat).squeeze(2)
        backend = torch._C._select_conv_backend(input, weight, None, *self.arguments)
        layout = torch._C._conv_determine_backend_memory_format(input, weight, backend)
        if result.storage_offset() or not result.is_contiguous(memory_format=layout):
            return result.clone(memory_format=layout)
        # The strides of sizes of 1 are free, but later operators infer a layout from them.
        return result.resize_(result.shape, memory_format=layout)

    @property
    def arguments(self) -> tuple[Sizes, Sizes, Sizes, bool, Sizes, int]:
        """The arguments that follow the tensors in ATen's convolution operators."""
        more: Sizes = (0,) * self.rank
        if self.is_transposed:
            window = zip(self.input[2:], self.padding, self.spans, self.stride, strict=True)
            more = tuple((size + 2 * pad - span) % stride for size, pad, span, stride in window)
        return self.stride, self.padding, self.dilation, self.is_transposed, more, self.groups


def is_channels_last(tensor: Tensor) -> bool:
    """Returns whether a batched input or a filter is channels-last, even with sizes of 1."""
    return tensor.stride(1) < max(tensor.stride()[2:])


def laid_out(make: Callable[[Sizes], Tensor], shape: Sizes, channels_last: bool) -> Tensor:
    """Returns a new tensor from `make`, which itself returns contiguous ones."""
    return make((shape[0], *shape[2:], shape[1])).movedim(-1, 1) if channels_last else make(shape)


def each_dimension(given: int | Sequence[int], rank: int) -> Sizes:
    sizes = tuple(given) if isinstance(given, Sequence) else (given,)
    return sizes * rank if len(sizes) == 1 else sizes
