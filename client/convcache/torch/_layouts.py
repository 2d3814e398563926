"""Races a whole model in each memory layout, with its layers tuned and not.

A layer that converts to a faster layout must convert back, which costs more than it gains. So the
layout is one choice for the whole model, and is stored as an opaque problem of its own.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves

from convcache._core.measurement import Measurement
from convcache._core.problem import Problem
from convcache._signals import SignalHandlers
from convcache.torch._conv import is_channels_last
from convcache.torch._faults import FAULTS, is_out_of_memory
from convcache.torch._hooks.tracing import Example, is_convolution_module, preserved_state
from convcache.torch._race import Entrant, run_rounds, tolerance

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
# On a converted module: whether each of its tensors was channels-last. Copies carry it along.
_BEFORE = "_layouts_before_tuning"
_RACE_SECONDS = 30.0
# Rounding errors add up from layer to layer.
_TOLERANCE_IN_LAYERS = 3


class Layout(NamedTuple):
    is_last: bool
    is_tuned: bool

    def __str__(self) -> str:
        return ("channels_last" if self.is_last else "channels_first") + "_tuned" * self.is_tuned


LAYOUTS = {str(each): each for each in map(Layout, (False, False, True, True), (False, True) * 2)}


def problem_of(model: nn.Module, example: Example, max_workspace: int | None) -> Problem:
    """Returns a key of all that the winner depends on, beyond the environment."""

    def describe(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return tuple(leaf.shape), leaf.stride(), leaf.dtype
        return leaf if isinstance(leaf, int | str) else type(leaf).__name__

    leaves, structure = tree_flatten((example.args, dict(sorted(example.kwargs.items()))))
    kind = device_of(model).type
    facts = (
        [(type(m).__name__, is_convolution_module(m) and m.extra_repr()) for m in model.modules()],
        [(tuple(each.shape), each.dtype) for each in model.parameters()],
        [each.requires_grad for each in model.parameters() if _trains(model)],
        (list(map(describe, leaves)), structure.num_leaves, sorted(example.kwargs)),
        (torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind), max_workspace),
    )
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    return Problem.opaque(f"layout of {type(model).__name__} {digest}")


def device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for _, _, tensor in _convertible(model)), torch.device("cpu"))


def has_layout(model: nn.Module) -> bool:
    return any(True for _ in _convertible(model))


def convert(model: nn.Module, *, is_last: bool) -> None:
    """Lays out the weights and buffers of a model. Its activations follow them."""
    tensors = list(_convertible(model))
    for module, name, tensor in tensors:
        vars(module).setdefault(_BEFORE, {}).setdefault(name, is_channels_last(tensor))
    for _, _, tensor in tensors:
        _lay_out(tensor, is_last)


def convert_back(model: nn.Module) -> None:
    for module, name, tensor in _convertible(model):
        if name in (before := vars(module).get(_BEFORE, {})):
            _lay_out(tensor, before[name])
    for module in model.modules():
        vars(module).pop(_BEFORE, None)


@contextmanager
def tolerating_failure() -> Iterator[None]:
    """Swallows what a model raises in a layout that it was not written for, as from `view`."""
    handlers = SignalHandlers()
    try:
        yield
    except FAULTS as error:
        handlers.raise_if_theirs(error)
        if is_out_of_memory(error):
            raise


def race_layouts(
    model: nn.Module, example: Example, hook_up: Mapping[Layout, Callable[[], None]]
) -> list[Measurement]:
    """Times the model in each layout. `hook_up` gives its layers their algorithms for one."""
    tensors = [tensor for _, _, tensor in _convertible(model)]
    expected, entrants = _outputs(model, example), []

    def run(layout: Layout, weights: list[Tensor]) -> None:
        for tensor, data in zip(tensors, weights, strict=True):
            tensor.data = data
        hook_up[layout]()
        _step(model, example)

    with ExitStack() as undo:
        for weight in model.parameters():
            undo.callback(setattr, weight, "grad", weight.grad)
        with preserved_state(model):
            _step(model, example)  # What the model raises as it was given is the caller's to see.
        undo.enter_context(preserved_state(model))
        undo.callback(convert_back, model)
        for is_last, layouts in itertools.groupby(hook_up, lambda each: each.is_last):
            convert(model, is_last=is_last)
            weights = [tensor.data for tensor in tensors]
            for layout in layouts:
                hook_up[layout]()
                if _works(model, example, expected):
                    entrants.append(Entrant(str(layout), partial(run, layout, weights)))
        if entrants:
            run_rounds(entrants, device_of(model), None, _RACE_SECONDS)
    seconds = {each.name: each.seconds for each in entrants}
    return [Measurement(name=x, seconds=seconds.get(x), failed=x not in seconds) for x in LAYOUTS]


def _convertible(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Yields the 4-D and 5-D weights and buffers that are dense in one of the two layouts."""
    for module in model.modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and tensor.dim() in _FORMATS and tensor.layout == torch.strided:
                is_last = tensor.is_contiguous(memory_format=_FORMATS[tensor.dim()])
                if is_last or tensor.is_contiguous():
                    yield module, name, tensor


def _lay_out(tensor: Tensor, is_last: bool) -> None:
    layout = _FORMATS[tensor.dim()] if is_last else torch.contiguous_format
    with torch.inference_mode(tensor.is_inference()):
        for each in (tensor, tensor.grad if tensor.is_leaf else None):
            if each is not None:
                each.data = each.data.to(memory_format=layout)


def _trains(model: nn.Module) -> bool:
    return model.training and torch.is_grad_enabled()


def _step(model: nn.Module, example: Example) -> None:
    """Runs the model, and its backward pass if it is in training. It leaves no `grad`."""
    model.zero_grad()
    with torch.set_grad_enabled(_trains(model)):
        outputs = [each for each in _tensors_in(example.run(model)) if each.requires_grad]
    if outputs:
        torch.autograd.backward(outputs, list(map(torch.ones_like, outputs)))
    model.zero_grad()


def _works(model: nn.Module, example: Example, expected: list[Tensor]) -> bool:
    with tolerating_failure():
        with preserved_state(model):
            _step(model, example)
        return _are_close(_outputs(model, example), expected)
    return False


def _outputs(model: nn.Module, example: Example) -> list[Tensor]:
    # In `eval`, since the values that dropout keeps depend on the layout.
    with torch.no_grad(), preserved_state(model):
        return _tensors_in(example.run(model.eval()))


def _tensors_in(output: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def _are_close(found: list[Tensor], expected: list[Tensor]) -> bool:
    def is_close(ours: Tensor, theirs: Tensor) -> bool:
        if not (theirs.is_floating_point() and theirs.numel()):
            return True  # Rounding may well change an argmax.
        kind = theirs.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else theirs.dtype
        largest = theirs.nan_to_num(0, 0, 0).abs().max().item()
        allowed = _TOLERANCE_IN_LAYERS * tolerance(dtype, theirs.device) * largest
        return torch.allclose(ours, theirs, rtol=0, atol=allowed, equal_nan=True)

    is_alike = [each.shape for each in found] == [each.shape for each in expected]
    return is_alike and all(map(is_close, found, expected))
