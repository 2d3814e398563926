"""The base class of algorithms, and the adapter that runs one in place of PyTorch's own."""

import copy
import ctypes
import operator
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from convcache._signals import SignalHandlers
from convcache.torch._conv import DATA, FILTER, Conv
from convcache.torch._faults import FAULTS, is_out_of_memory, warn_once

DEFAULT = "default"


@dataclass(frozen=True)
class Candidate:
    """One algorithm for one pass, which has two or three spatial dimensions and is not transposed.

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

    def run(self, first: Tensor, second: Tensor, bias: Tensor | None, /) -> Tensor:
        """Returns the result, in any layout.

        A forward pass gets the input and the packed weight. A gradient gets the output's gradient,
        the weight or input that it is not the gradient of, and no bias.
        """
        raise NotImplementedError


class Runner:
    """Adapts a candidate to the operands and result of PyTorch's operator, below autograd."""

    def __init__(self, kind: type[Candidate], conv: Conv, *, suits_training: bool = True) -> None:
        self.conv = conv
        self.suits_training = suits_training
        """Whether it is worth running when each call has a new weight to pack."""
        self.failure = ""
        """What the algorithm raised, once it has given way to the default for good."""
        self.candidate = kind(
            (conv.as_2d() if conv.rank == 1 else conv)._replace(is_transposed=False)
        )
        self._packed: tuple[bytearray, tuple[int, ...], Tensor] | None = None

    def applies(self) -> bool:
        # Where some outputs see nothing but padding, oneDNN's channels-last kernels can crash the
        # process, though PyTorch's default would not have used them.
        is_overpadded = any(map(operator.ge, self.conv.padding, self.conv.spans))
        return not is_overpadded and self.candidate.applies()

    def __call__(self, input: Tensor, weight: Tensor, extra: Tensor | None) -> Tensor:
        conv = self.conv
        first, second, bias = input, weight, extra
        if extra is not None and conv.is_gradient:
            first, bias = extra, None
            if conv.kind == FILTER:
                first, second = (input, extra) if conv.is_transposed else (extra, input)
        bias = None if bias is None else bias.contiguous()  # oneDNN ignores its strides.
        if conv.rank == 1:
            first, second = first.unsqueeze(2), second.unsqueeze(2)
        if conv.kind == DATA:
            result = add_bias(self.candidate.run(first, second, None), bias)
        else:
            result = self.candidate.run(first, self._pack(second), bias)
        result = result.squeeze(2) if conv.rank == 1 else result
        # Detached, so that autograd does not take it for a view, which could not change in place.
        return conv.in_default_layout(result, input, weight).detach()

    def run_or_default(self, input: Tensor, weight: Tensor, extra: Tensor | None) -> Tensor:
        """Runs the algorithm for a job. If that raises, it runs PyTorch's default instead.

        After a lack of memory, the next call tries the algorithm again. Any other error is final.
        """
        failure = ""
        if not self.failure:
            handlers = SignalHandlers()
            try:
                return self(input, weight, extra)
            except FAULTS as error:
                handlers.raise_if_theirs(error)
                if not is_out_of_memory(error):
                    failure = str(error).partition("\n")[0] or type(error).__name__
        # Outside the `except`, whose traceback holds the algorithm's tensors. A call that is itself
        # wrong raises here, and so blames no algorithm.
        result = self.conv.run_default(input, weight, extra).detach()
        if failure:
            self.failure, problem = failure, self.conv.to_problem()
            message = f"{problem} runs the default, since its algorithm failed: {failure}"
            warn_once(message, about=type(self.candidate))
        return result

    def unpacked(self) -> "Runner":
        """Returns a new runner for the same algorithm, with no packed weight."""
        twin = copy.copy(self)
        twin.failure, twin._packed = "", None
        return twin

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
