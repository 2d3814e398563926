"""Takes over ATen's convolution and its backward pass, for every thread of the process.

The kernels sit below autograd, autocast and `torch.func`, so they see plain tensors, and so do
Inductor's calls.
"""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, DispatchKey, DispatchKeySet, _DisableAutocast

from convcache._forks import ForkAware
from convcache.torch import _stock
from convcache.torch._conv import DATA, FILTER
from convcache.torch._tuner import Tuner


class _Override(ForkAware):
    def __init__(self) -> None:
        self.tuners: tuple[Tuner, ...] = ()
        self.callers: set[int] = set()
        self._library: torch.library.Library | None = None
        self._kernels: list[object] = []
        super().__init__()

    def reset_for_process(self) -> None:
        self._lock = threading.Lock()

    def add(self, tuner: Tuner) -> None:
        """Makes `tuner` serve every convolution, in place of any earlier one."""
        with self._lock:
            if not self._library:
                # A CUDA build warns that one of its own kernels is replaced.
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    self._register()
            self.tuners += (tuner,)

    def remove(self, tuner: Tuner) -> None:
        with self._lock:
            at = len(self.tuners) - 1 - self.tuners[::-1].index(tuner)
            self.tuners = self.tuners[:at] + self.tuners[at + 1 :]
            # The dispatcher's table has no lock, so it is not rewritten under another thread.
            is_alone = self.callers <= {threading.get_ident()}
            if self._library and is_alone and not self.tuners:
                self._library._destroy()
                self._library = None

    def _register(self) -> None:
        self._library, self._kernels = torch.library.Library("aten", "IMPL"), []
        for name, kernel in (("convolution", _forward), ("convolution_backward", _backward)):
            _hide_from_dynamo(kernel)
            for key in (DispatchKey.CPU, DispatchKey.CUDA):
                self._library.impl(name, kernel, key.name, with_keyset=True)
                # A thread may be waiting for the GIL inside a kernel as it is removed.
                self._kernels.append(torch.library.get_kernel(f"aten::{name}", key))


class _Thread(threading.local):
    is_suspended = False


_override, _thread = _Override(), _Thread()
add, remove = _override.add, _override.remove


@contextmanager
def suspended() -> Iterator[None]:
    """Leaves this thread's convolutions to PyTorch."""
    before, _thread.is_suspended = _thread.is_suspended, True
    try:
        yield
    finally:
        _thread.is_suspended = before


def _tuner() -> Tuner | None:
    tuners = _override.tuners
    # `jit.trace` records what runs in here, and would save an algorithm's insides as the model.
    is_ours = tuners and not (_thread.is_suspended or torch._C._is_tracing())
    return tuners[-1] if is_ours else None


def _forward(
    _keys: DispatchKeySet, input: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any
) -> Tensor:
    _override.callers.add(threading.get_ident())
    tuner = _tuner()
    # Autocast would round the matmuls inside an algorithm, even for a float32 problem.
    with DisableTorchFunction(), _DisableAutocast():
        if tuner and (chosen := tuner.choose(input, weight, bias, arguments)):
            return chosen.run(input, weight, bias)
        return _stock.convolution(input, weight, bias, *arguments)


def _backward(
    _keys: DispatchKeySet,
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    bias_sizes: Sequence[int] | None,
    *rest: Any,
) -> tuple[Tensor | None, ...]:
    *arguments, wanted = rest
    tuner, ours = _tuner(), list[Tensor | None]([None] * 3)
    with DisableTorchFunction(), _DisableAutocast():
        for at, kind in enumerate((DATA, FILTER)):
            if tuner and wanted[at]:
                chosen = tuner.choose(input, weight, gradient, arguments, kind)
                ours[at] = chosen.run(input, weight, gradient) if chosen else None
        if wanted[2] and ours[1] is not None:
            ours[2] = gradient.sum([0, *range(2, gradient.dim())])
        left = [is_wanted and each is None for is_wanted, each in zip(wanted, ours, strict=True)]
        if not any(left):
            return tuple(ours)
        stock = _stock.convolution_backward(gradient, input, weight, bias_sizes, *arguments, left)
        return tuple(b if a is None else a for a, b in zip(ours, stock, strict=True))


def _hide_from_dynamo(function: Any) -> None:
    """Does what `torch.compiler.disable` does, without the seconds that importing Dynamo takes."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
