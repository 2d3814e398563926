"""The base class of algorithms, and the adapter that runs one in place of PyTorch's own."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from convcache.torch._conv import Conv

DEFAULT = "default"


@dataclass(frozen=True)
class Candidate:
    """One algorithm for one convolution, which has two or three spatial dimensions.

    To add one, subclass this and list it in `candidates.CANDIDATES`.
    """

    conv: Conv

    allocates_through_torch = True
    """Whether torch's allocator sees its memory. If not, its workspace cannot be measured."""

    def applies(self) -> bool:
        """Returns whether this build of torch can run the algorithm here, and it could win."""
        raise NotImplementedError

    def pack(self, weight: Tensor) -> Tensor:
        """Returns the weight in the form that `run` takes.

        It is cached until the weight changes.
        """
        return weight

    def run(self, input: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        """Returns the convolution's output, in any layout."""
        raise NotImplementedError


class Runner:
    """Adapts a candidate to the inputs and outputs of PyTorch's convolution, without gradients."""

    def __init__(self, kind: type[Candidate], conv: Conv, *, suits_training: bool = True) -> None:
        self.conv = conv
        self.suits_training = suits_training
        """Whether it is worth running when each call has a new weight to pack."""
        self.candidate = kind(conv.as_2d() if conv.rank == 1 else conv)
        self._packed: tuple[bytearray, tuple[int, ...], Tensor] | None = None

    def applies(self) -> bool:
        # Where some outputs see nothing but padding, oneDNN's channels-last kernels can crash the
        # process, though PyTorch's default would not have used them.
        window = zip(self.conv.padding, self.conv.dilation, self.conv.filter[2:], strict=True)
        is_overpadded = any(pad > dilation * (taps - 1) for pad, dilation, taps in window)
        return not is_overpadded and self.candidate.applies()

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else bias.contiguous()  # oneDNN ignores its strides.
        if self.conv.rank == 1:
            packed = self._pack(weight.unsqueeze(2))
            output = self.candidate.run(input.unsqueeze(2), packed, bias).squeeze(2)
        else:
            output = self.candidate.run(input, self._pack(weight), bias)
        # Detached, so that autograd does not take it for a view, which could not change in place.
        return self.conv.in_default_layout(output, input, weight).detach()

    def unpacked(self) -> "Runner":
        """Returns a new runner for the same algorithm, with no packed weight."""
        return type(self)(type(self.candidate), self.conv, suits_training=self.suits_training)

    def repack(self, weight: Tensor) -> None:
        """Packs `weight` again, so that the cost of a new weight can be timed."""
        self._packed = None
        self._pack(weight.unsqueeze(2) if self.conv.rank == 1 else weight)

    @property
    def packs(self) -> bool:
        return type(self.candidate).pack is not Candidate.pack

    def _pack(self, weight: Tensor) -> Tensor:
        """Returns the packed weight, from the cache if the weight has not changed.

        It compares bytes, because a write through `.data` or NumPy leaves no other trace.
        """
        # On a GPU, comparing would wait for the device, and cost more than packing.
        if not (self.packs and weight.is_cpu):
            return self.candidate.pack(weight)
        if not weight.movedim(1, -1).is_contiguous():
            weight = weight.contiguous()
        memory = memoryview((ctypes.c_char * weight.nbytes).from_address(weight.data_ptr()))
        known = self._packed
        if known is None or known[0] != memory or known[1] != weight.stride():
            packed = self.candidate.pack(weight.detach().clone())
            known = self._packed = bytearray(memory), weight.stride(), packed
        return known[2]


def by_slices(conv: Conv, input: Tensor, images: int, run: Callable[[Tensor], Tensor]) -> Tensor:
    """Runs `images` images at a time, so that intermediate tensors stay in the CPU cache."""
    if images >= len(input):
        return run(input)
    output = conv.new_output()
    for some, results in zip(input.split(images), output.split(images), strict=True):
        results.copy_(run(some))
    return output


def add_bias(output: Tensor, bias: Tensor | None) -> Tensor:
    return output if bias is None else output.add_(bias.view(-1, *[1] * (output.dim() - 2)))
