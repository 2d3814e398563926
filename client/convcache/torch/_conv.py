"""Describes a convolution in torch's terms, and converts it to and from a `Problem`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from convcache._core import geometry
from convcache._core.problem import Problem
from convcache.v1 import dnn_pb2 as dnn

Sizes = tuple[int, ...]

DTYPES = {
    torch.float32: dnn.kFloat,
    torch.float64: dnn.kDouble,
    torch.float16: dnn.kHalf,
    torch.bfloat16: dnn.kBF16,
}
_BIAS = "bias"


class Conv(NamedTuple):
    """A batched forward convolution with symmetric zero padding."""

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

    @classmethod
    def from_problem(cls, problem: Problem, device: torch.device) -> "Conv | None":
        """Returns the `Conv` whose `to_problem` is `problem`, or None if there is none."""
        input, filter, window = problem.input, problem.filter, problem.conv
        dtype = next((ours for ours, theirs in DTYPES.items() if theirs == input.data_type), None)
        if problem.kind != "forward" or dtype is None:
            return None
        conv = cls(
            tuple(input.dimensions),
            tuple(filter.dimensions),
            tuple(window.strides),
            tuple(window.paddings),
            tuple(window.dilations),
            window.group_count,
            problem.variant == _BIAS,
            input.data_layout == dnn.kBatchYXDepth,
            filter.filter_layout == dnn.kOutputYXInput,
            dtype,
            device,
        )
        return conv if conv.to_problem() == problem else None

    def to_problem(self) -> Problem:
        return Problem.convolution(
            self.input,
            self.filter,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            dtype=DTYPES[self.dtype],
            layout="NHWC" if self.input_is_channels_last else "NCHW",
            filter_layout="OHWI" if self.filter_is_channels_last else "OIHW",
            variant=_BIAS if self.has_bias else "",
        )

    @property
    def rank(self) -> int:
        return len(self.stride)

    @property
    def taps(self) -> int:
        return math.prod(self.filter[2:])

    @property
    def output(self) -> list[int]:
        return geometry.output_shape(
            self.input, self.filter, self.padding, self.stride, self.dilation, self.groups
        )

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

    def run_default(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.convolution(input, weight, bias, *self.arguments)

    def in_default_layout(self, output: Tensor, input: Tensor, weight: Tensor) -> Tensor:
        """Returns `output` in the layout that PyTorch would return, which `view` depends on."""
        if self.rank == 1:
            flat = (tensor.unsqueeze(2) for tensor in (output, input.contiguous(), weight))
            return self.as_2d().in_default_layout(*flat).squeeze(2)
        backend = torch._C._select_conv_backend(input, weight, None, *self.arguments)
        layout = torch._C._conv_determine_backend_memory_format(input, weight, backend)
        return output.contiguous(memory_format=layout)

    @property
    def arguments(self) -> tuple[Sizes, Sizes, Sizes, bool, Sizes, int]:
        """The arguments that follow the tensors in ATen's convolution operators."""
        return self.stride, self.padding, self.dilation, False, (0,) * self.rank, self.groups


def is_channels_last(tensor: Tensor) -> bool:
    """Returns whether a batched input or a filter is channels-last, even with sizes of 1."""
    return tensor.stride(1) < max(tensor.stride()[2:])
