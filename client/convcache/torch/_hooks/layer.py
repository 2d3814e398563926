"""Makes a layer run the served algorithms, while it otherwise behaves as an ordinary layer."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from convcache.torch._algorithms.candidate import Runner
from convcache.torch._conv import DTYPES, Conv, Sizes, each_dimension, is_channels_last
from convcache.torch._environment import DEVICE_TYPES

Advise = Callable[[Conv], Runner | None]

# The limit on a layer's suggested runners. Each may hold a packed weight, and shapes may never
# repeat.
_ADVISED_RUNNERS = 8

Layer = nn.Conv1d | nn.Conv2d | nn.Conv3d

# The method that `forward` calls with the weight, after any parametrization. Setting an instance
# attribute of this name overrides it, and changes nothing else.
HOOK = "_conv_forward"

_PLAIN = (Tensor, nn.Parameter)


class Observer(TorchFunctionMode):
    """A mode that changes no result, so layers stay tuned under it."""


_HARMLESS = Observer, DeviceContext


class Dispatcher:
    """Replaces a layer's `HOOK` method, and picks the runner for each call."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.runners: dict[Conv, Runner | None] = {}
        self.advise_with(None)

    def advise_with(self, advisor: Advise | None) -> None:
        self.advisor = advisor
        self._own_copy = functools.lru_cache(_ADVISED_RUNNERS)(lambda shared: shared.unpacked())

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        conv = None if _is_being_transformed() else describe(self.layer, input, weight, bias)
        runner = self.runners.get(conv) if conv else None
        if conv and self.advisor and conv not in self.runners and (shared := self.advisor(conv)):
            runner = self._own_copy(shared)
        has_gradients = torch.is_grad_enabled()
        is_training = has_gradients and self.layer.training and weight.requires_grad
        if runner is None or (is_training and not runner.suits_training):
            return _run_untuned(self.layer, input, weight, bias)
        convolve = _Convolve.apply if has_gradients else _convolve
        output: Tensor = convolve(*_operands(self.layer, runner.conv, input, weight, bias), runner)
        return output if input.dim() == weight.dim() else output.squeeze(0)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Dispatcher":
        twin = Dispatcher(copy.deepcopy(self.layer, memo))
        twin.runners = {conv: each and each.unpacked() for conv, each in self.runners.items()}
        twin.advise_with(self.advisor)
        return twin

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles as the stock method, since a model may be loaded without convcache."""
        return getattr, (self.layer, HOOK)


def set_runner(layer: Layer, conv: Conv, runner: Runner | None) -> None:
    """Sets the runner that a layer uses for `conv`. None means PyTorch's default."""
    with _dispatcher_of(layer) as dispatcher:
        dispatcher.runners[conv] = runner


def set_advisor(layer: Layer, advisor: Advise | None) -> None:
    """Sets the function that picks a layer's runner for each shape that was not tuned."""
    with _dispatcher_of(layer) as dispatcher:
        dispatcher.advise_with(advisor)


@contextmanager
def _dispatcher_of(layer: Layer) -> Iterator[Dispatcher]:
    """Yields a layer's dispatcher, and removes it afterwards if it would only run the default."""
    dispatcher = vars(layer).get(HOOK)
    if not isinstance(dispatcher, Dispatcher):
        dispatcher = Dispatcher(layer)
    yield dispatcher
    if any(dispatcher.runners.values()) or dispatcher.advisor:
        vars(layer)[HOOK] = dispatcher
    else:
        clear_runners(layer)


def clear_runners(layer: torch.nn.Module) -> None:
    hook = vars(layer).get(HOOK)
    # Unpickling a `Dispatcher` leaves the stock method as an instance attribute.
    if isinstance(hook, Dispatcher) or (
        hook and hook == MethodType(getattr(type(layer), HOOK), layer)
    ):
        del vars(layer)[HOOK]


def _convolve(input: Tensor, weight: Tensor, bias: Tensor | None, runner: Runner) -> Tensor:
    device_type = runner.conv.device.type
    if torch.is_autocast_enabled(device_type):
        with torch.autocast(device_type, enabled=False):
            return _convolve(input, weight, bias, runner)
    return runner.run_or_default(input, weight, bias)


class _Convolve(torch.autograd.Function):
    """Runs the chosen algorithm forward, and PyTorch's own backward pass."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, runner: Runner
    ) -> Tensor:
        ctx.conv = runner.conv
        ctx.save_for_backward(input, weight)
        return _convolve(input, weight, bias, runner)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        conv, wanted = ctx.conv, ctx.needs_input_grad[:3]
        gradients = torch.ops.aten.convolution_backward(
            gradient, *ctx.saved_tensors, conv.filter[:1], *conv.arguments, wanted
        )
        return (
            *(g if is_wanted else None for g, is_wanted in zip(gradients, wanted, strict=True)),
            None,
        )


def _is_being_transformed() -> bool:
    """Returns whether a compiler, tracer, mode, `vmap` or forward AD needs the real operator."""
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or not all(isinstance(mode, _HARMLESS) for mode in _get_current_function_mode_stack())
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def _run_untuned(layer: Layer, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = getattr(type(layer), HOOK)(layer, input, weight, bias)
    return output


def describe(layer: Layer, input: Tensor, weight: Tensor, bias: Tensor | None) -> Conv | None:
    """Returns the `Conv` of a call, or None if only PyTorch should handle or reject the call."""
    tensors = [input, weight] if bias is None else [input, weight, bias]
    if not all(
        type(t) in _PLAIN and t.layout == torch.strided and not t.is_nested for t in tensors
    ):
        return None
    kinds = {(t.device, _dtype_under_autocast(t)) for t in tensors}
    device, dtype = kinds.pop()
    if kinds or dtype not in DTYPES or device.type not in DEVICE_TYPES:
        return None
    if input.dim() == weight.dim() - 1:
        input = input.unsqueeze(0)
    if input.dim() != weight.dim() or not input.numel():
        return None

    rank = weight.dim() - 2
    explicit, implicit = _paddings(layer, weight)
    sizes = (size + sum(sides) for size, sides in zip(input.shape[2:], explicit, strict=True))
    return Conv(
        (*input.shape[:2], *sizes),
        tuple(weight.shape),
        each_dimension(layer.stride, rank),
        implicit,
        each_dimension(layer.dilation, rank),
        layer.groups,
        bias is not None,
        # Circular padding makes a new tensor, which is channels first.
        is_channels_last(input) and layer.padding_mode != "circular",
        is_channels_last(weight),
        dtype,
        device,
    )


def _operands(
    layer: Layer, conv: Conv, input: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the tensors batched, padded and cast to match `conv`. Gradients flow through."""
    if input.dim() < weight.dim():
        input = input.unsqueeze(0)
    if input.shape != conv.input:
        margins = [side for sides in reversed(_paddings(layer, weight)[0]) for side in sides]
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        input = nn.functional.pad(input, margins, mode)
    return (
        input.to(conv.dtype),
        weight.to(conv.dtype),
        None if bias is None else bias.to(conv.dtype),
    )


def _paddings(layer: Layer, weight: Tensor) -> tuple[list[tuple[int, int]], Sizes]:
    """Returns the padding to apply to the input first, and the convolution's own padding."""
    rank = weight.dim() - 2
    if layer.padding_mode != "zeros":
        margins = layer._reversed_padding_repeated_twice
        pairs = list(zip(margins[-2::-2], margins[::-2], strict=True))
        return [(0, 0)] * (rank - len(pairs)) + pairs, (0,) * rank
    if layer.padding == "same":
        dilation = each_dimension(layer.dilation, rank)
        spans = [d * (taps - 1) for d, taps in zip(dilation, weight.shape[2:], strict=True)]
        return [(0, span % 2) for span in spans], tuple(span // 2 for span in spans)
    padding = 0 if isinstance(layer.padding, str) else layer.padding
    return [(0, 0)] * rank, each_dimension(padding, rank)


def _dtype_under_autocast(tensor: Tensor) -> torch.dtype:
    kind = tensor.device.type
    is_eligible = (
        kind in DEVICE_TYPES and tensor.is_floating_point() and tensor.dtype != torch.float64
    )
    if is_eligible and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return tensor.dtype
