"""The algorithms that compete with PyTorch's default for a convolution's two gradients."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from convcache.torch._algorithms.candidate import Candidate
from convcache.torch._algorithms.forward import Matmul, OneDnn
from convcache.torch._algorithms.transforms import Fft, Winograd, images_at_once
from convcache.torch._conv import DATA, FORWARD, Conv, is_channels_last, laid_out


class ChannelsLast(Candidate):
    """Runs the default for either gradient, with its operands converted."""

    is_last = True

    def applies(self) -> bool:
        conv = self.conv
        return (conv.input_is_channels_last or conv.filter_is_channels_last) != self.is_last

    def run(self, gradient: Tensor, other: Tensor, _bias: Tensor | None, /) -> Tensor:
        conv = self.conv
        layout = conv.channels_last if self.is_last else torch.contiguous_format
        other = other.to(memory_format=layout)
        # PyTorch reads only the shape and layout of the tensor whose gradient it computes.
        shape = conv.input if conv.kind == DATA else conv.filter
        blank = laid_out(other.new_empty, shape, self.is_last)
        input, weight = (blank, other) if conv.kind == DATA else (other, blank)
        return conv.run_default(input, weight, gradient)


class ChannelsFirst(ChannelsLast):
    is_last = False


class _Default(Candidate):
    def applies(self) -> bool:
        return True

    def run(self, input: Tensor, packed: Tensor, bias: Tensor | None, /) -> Tensor:
        return self.conv.run_default(input, packed, bias)


class DataAsForward(Candidate):
    """Convolves the gradient with the filter flipped, and its two kinds of channel swapped."""

    algorithm: type[Candidate] = _Default

    def applies(self) -> bool:
        return max(self.conv.stride) == 1 and self._forward.applies()

    def run(self, gradient: Tensor, weight: Tensor, _bias: Tensor | None, /) -> Tensor:
        conv, forward = self.conv, self._forward
        swapped = weight.unflatten(0, (conv.groups, -1)).transpose(1, 2).flatten(0, 1)
        flipped = swapped.flip(conv.dims) if conv.taps > 1 else swapped
        return forward.run(gradient, forward.pack(flipped), None)

    @cached_property
    def _forward(self) -> Candidate:
        conv = self.conv
        margins = zip(conv.spans, conv.padding, strict=True)
        return self.algorithm(
            conv._replace(
                input=conv.output,
                filter=(conv.input[1], conv.filter[0] // conv.groups, *conv.filter[2:]),
                stride=(1,) * conv.rank,
                padding=tuple(span - 1 - padding for span, padding in margins),
                input_is_channels_last=conv.output_is_channels_last,
                kind=FORWARD,
                has_mixed_layouts=False,
            )
        )


class DataOneDnn(DataAsForward):
    algorithm = OneDnn


class DataWinograd(DataAsForward):
    algorithm = Winograd


class DataFft(DataAsForward):
    algorithm = Fft


class DataMatmul(DataAsForward):
    algorithm = Matmul

    def applies(self) -> bool:
        return self._forward.applies()

    def run(self, gradient: Tensor, weight: Tensor, _bias: Tensor | None, /) -> Tensor:
        return _spread(super().run(gradient, weight, None), self.conv, self.conv.input[2:])


class FilterAsForward(Candidate):
    """Convolves the input with the gradient as its filter, summing over images, not channels."""

    def applies(self) -> bool:
        return self.conv.taps > 1

    def run(self, gradient: Tensor, input: Tensor, _bias: Tensor | None, /) -> Tensor:
        conv = self.conv
        forward = conv._replace(stride=conv.dilation, dilation=conv.stride, kind=FORWARD)
        if conv.filter[:2] == (conv.groups, 1):
            # It stays depthwise, which has kernels of its own, if each image is convolved apart.
            pairs = zip(input.split(1), gradient.unsqueeze(2), strict=True)
            sums = torch.cat([_crop(forward.run_default(*pair, None), conv) for pair in pairs])
            return sums.sum(0).unsqueeze(1)
        images = input.unflatten(1, (conv.groups, -1)).transpose(0, 2).flatten(1, 2)
        sums = forward.run_default(images, gradient.transpose(0, 1), None)
        return _crop(sums, conv).transpose(0, 1)


class FilterMatmul(Matmul):
    def run(self, gradient: Tensor, input: Tensor, _bias: Tensor | None, /) -> Tensor:
        conv, input = self.conv, input[self.conv.steps]
        if conv.output_is_channels_last:
            left, right = (each.movedim(1, -1).flatten(0, -2) for each in (gradient, input))
            return (left.T @ right).view(conv.filter)
        return torch.bmm(gradient.flatten(2), input.flatten(2).mT).sum(0).view(conv.filter)


class FilterFft(Fft):
    """Correlates the input with the gradient, and sums over images before transforming back."""

    pack = Candidate.pack

    def run(self, gradient: Tensor, input: Tensor, _bias: Tensor | None, /) -> Tensor:
        conv = self.conv
        covered = [(size - 1) * s + 1 for size, s in zip(conv.output[2:], conv.stride, strict=True)]

        def correlate(gradients: Tensor, images: Tensor) -> Tensor:
            left, right = (
                torch.unflatten(self._transform(each), 1, (conv.groups, -1))
                for each in (_spread(gradients, conv, covered), images)
            )
            if conv.filter[1] == 1:
                return (left.conj() * right).sum(0).unsqueeze(2)
            return torch.einsum("ngk...,ngc...->gkc...", left.conj(), right)

        count = images_at_once(input, max(conv.input[1], conv.filter[0]) * math.prod(self._sizes))
        parts = map(correlate, gradient.split(count), input.split(count))
        whole = torch.fft.irfftn(sum(parts, next(parts)).flatten(0, 1), self._sizes, conv.dims)
        # The taps that reach into the padding have wrapped around to the end.
        return _crop(whole.roll(conv.padding, conv.dims), conv).to(conv.dtype)


def _crop(tensor: Tensor, conv: Conv) -> Tensor:
    """Returns the corner of a tensor that has the filter's spatial sizes."""
    return tensor[tuple(slice(size) for size in (None, None, *conv.filter[2:]))]


def _spread(tensor: Tensor, conv: Conv, sizes: Sequence[int]) -> Tensor:
    """Returns a tensor of these spatial sizes, with the values a stride apart among zeros."""
    if max(conv.stride) == 1:
        return tensor
    shape = (*tensor.shape[:2], *sizes)
    spread: Tensor = laid_out(tensor.new_zeros, shape, is_channels_last(tensor))
    spread[conv.steps] = tensor
    return spread
