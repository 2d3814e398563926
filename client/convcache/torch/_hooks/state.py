"""Undoes what running a model does to it, and to the random generators."""

import operator
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

# These hold most of a model's parameters and never change them, so theirs need no copy.
_READ_ONLY = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)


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
