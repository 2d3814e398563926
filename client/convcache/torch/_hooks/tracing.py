"""Finds a model's convolutions by running it once, with no lasting side effects."""

import operator
import random
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from convcache.torch._algorithms.candidate import Runner
from convcache.torch._conv import Conv
from convcache.torch._hooks.layer import HOOK, Dispatcher, Layer, Observer, describe

_CONVOLUTION = re.compile(r"conv(_transpose)?[123]d\b|convolution\b")

# These hold most of a model's parameters and never change them, so theirs need no copy.
_READ_ONLY = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)


class Example(NamedTuple):
    """The arguments of one call of a model."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, model: nn.Module) -> Any:
        def copy(given: Tensor) -> Tensor:
            """Keeps changes in place, and gradients, from the caller's tensor."""
            return given.detach().requires_grad_(given.requires_grad).clone()

        args, kwargs = tree_map_only(Tensor, copy, (self.args, self.kwargs))
        return model(*args, **kwargs)


@dataclass
class Trace:
    calls: dict[tuple[Layer, Conv | None], None] = field(default_factory=dict)
    """The layers' calls, in order. The `Conv` is None for a call that cannot be tuned."""
    other_calls: int = 0
    """How many convolutions ran outside any convolution layer."""


def trace(
    model: nn.Module,
    layers: Sequence[Layer],
    example: Example,
    known_runner: Callable[[Conv], Runner | None],
) -> Trace:
    """Runs the model and returns its convolutions.

    Where `known_runner` has an algorithm it runs that, so a warm start never waits for a slow
    default.
    """
    tracer = _Tracer(known_runner)
    # A compiled part runs eagerly, so that no compiler builds our hooks into it.
    eager = torch.compiler.set_stance("force_eager") if compiled_modules(model) else nullcontext()
    with torch.no_grad(), preserved_state(model), eager:
        for module in filter(is_convolution_module, model.modules()):
            vars(module)["forward"] = partial(tracer.uncounted, module.forward)
        for layer in layers:
            vars(layer)[HOOK] = partial(tracer.convolve, layer)
        with tracer:
            example.run(model)
    return tracer.trace


def is_convolution_module(module: nn.Module) -> bool:
    """Returns whether a module is a convolution layer, even a transposed or quantized one."""
    return "output_padding" in vars(module) and not isinstance(module, torch.jit.ScriptModule)


def compiled_modules(model: nn.Module) -> set[nn.Module]:
    """Returns the modules that run under `torch.compile`, however it was applied."""

    def is_compiled(module: nn.Module) -> bool:
        forwards = vars(module).get("forward"), getattr(type(module), "forward", None)
        return (
            "_orig_mod" in module._modules
            or getattr(module, "_compiled_call_impl", None) is not None
            or any(
                hasattr(each, "_torchdynamo_orig_callable")
                and not hasattr(each, "_torchdynamo_disable")
                for each in forwards
            )
        )

    return {
        inner for module in model.modules() if is_compiled(module) for inner in module.modules()
    }


class _Tracer(Observer):
    def __init__(self, known_runner: Callable[[Conv], Runner | None]) -> None:
        self._known_runner = known_runner
        self.trace = Trace()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.trace.other_calls += bool(_CONVOLUTION.match(getattr(func, "__name__", "")))
        return func(*args, **kwargs or {})

    def uncounted(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs a layer that has its own row in the report, without counting it as another call."""
        others = self.trace.other_calls
        try:
            return forward(*args, **kwargs)
        finally:
            self.trace.other_calls = others

    def convolve(self, layer: Layer, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        conv = describe(layer, input, weight, bias)
        self.trace.calls[layer, conv] = None
        dispatcher = Dispatcher(layer)
        if conv and (runner := self._known_runner(conv)):
            dispatcher.runners[conv] = runner
        return dispatcher(input, weight, bias)


@contextmanager
def preserved_state(model: nn.Module) -> Iterator[None]:
    """Restores the model's attributes and tensors, and the random generators, on exit."""
    with ExitStack() as undo:
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        undo.enter_context(torch.random.fork_rng(gpus))
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())

        for module in model.modules():
            parameters = [] if type(module) in _READ_ONLY else module.parameters(recurse=False)
            # Its attributes include the tables of its buffers and parameters.
            attributes = vars(module), *vars(module).values()
            for thing in (*attributes, *module.buffers(recurse=False), *parameters):
                _save(thing, undo)
        yield


def _save(thing: object, undo: ExitStack) -> None:
    if isinstance(thing, list | dict | set):
        undo.callback(
            _restore_container, thing, dict(thing) if isinstance(thing, dict) else list(thing)
        )
    elif isinstance(thing, torch.Generator):
        undo.callback(thing.set_state, thing.get_state())
    elif isinstance(thing, Tensor) and thing.layout == torch.strided and not thing.is_meta:
        undo.callback(_restore_tensor, thing, thing.detach().clone())


def _restore_container(container: Any, content: Any) -> None:
    now, before = (
        [*each, *each.values()] if isinstance(each, dict) else list(each)
        for each in (container, content)
    )
    if len(now) == len(before) and all(map(operator.is_, now, before)):
        return  # Unchanged. It may be read-only, such as a model's config.
    if isinstance(container, list):
        container[:] = content
    else:
        container.clear()
        container.update(content)


def _restore_tensor(tensor: Tensor, before: Tensor) -> None:
    if tensor.shape != before.shape:
        tensor.data = before
    elif not torch.equal(tensor, before):
        tensor.data.copy_(before)
