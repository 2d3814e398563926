"""Works out the key of a convolution that XLA prints without its operands' shapes.

The instruction leaves only a few sizes open. Each guess is checked against the key's hash.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from convcache._core.summary import DTYPES
from convcache._formats.xla import hashes, instructions, keys
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn

KINDS = [kind for kind, _ in keys.TARGETS.values()]

_MAX_GUESSES = 60_000
_CHANNELS = *range(1, 5), *range(8, 1025, 8), *range(5, 1025), *range(1032, 32769, 8)
_BATCHES = *(2**power for power in range(13)), *(n for n in range(3, 257) if n & (n - 1))

_Sizes = Sequence[int]
"""A tensor's two outer sizes, and then its spatial ones."""


class _Call(NamedTuple):
    before: str
    after: str
    dtype: str
    """The result's type."""
    extras: int
    """How many operands it has beyond the first two."""
    target: str
    labels: list[str]
    """Those of the input, the filter and the output."""
    result: _Sizes
    groups: int
    window: list[tuple[int, int, int, int]]
    """For each spatial dimension: the filter's size and span, the stride, and the total padding."""

    def key(self, input: _Sizes, filter: _Sizes, output: _Sizes, dtype: str) -> str:
        """Returns the key in which the input and the filter have the type `dtype`."""
        x, w, y = map(_shape, (dtype, dtype, self.dtype), (input, filter, output), self.labels)
        operands = {"BackwardInput": [y, w], "BackwardFilter": [x, y]}.get(self.target, [x, w])
        bias = f"{'f32' if dtype == 's8' else dtype}[{output[1]}]{{0}}"
        operands += [bias, y][: self.extras]
        return f"{self.before}({', '.join(operands)}){self.after}"

    def output_for(self, input: _Sizes, channels: int) -> _Sizes:
        pairs = zip(input[2:], self.window, strict=True)
        return (
            input[0],
            channels,
            *((n + pad - span) // step + 1 for n, (_, span, step, pad) in pairs),
        )

    def filter_for(self, inputs: int, outputs: int) -> _Sizes:
        return outputs, inputs // self.groups, *(size for size, *_ in self.window)


def key_with_hash(instruction: str, wanted: str, neighbours: Iterable[pb.Problem]) -> str | None:
    """Returns the convolution's key, if one with the hash `wanted` is found.

    A filter's gradient shows neither its batch nor its image's size. Those are usually the sizes of
    one of its `neighbours`, such as its forward pass.
    """
    with suppress(ValueError, LookupError, TypeError):
        call = _parse(instruction)
        dtypes = (
            [call.dtype, "s8"] if call.dtype == "f32" and "Forward" in call.target else [call.dtype]
        )
        tensors = (each for problem in neighbours for each in (problem.input, problem.output))
        seen = dict.fromkeys(tuple(each.dimensions) for each in tensors)
        guesses = itertools.islice(_guesses(call, seen), _MAX_GUESSES)
        possible = (call.key(*sizes, dtype) for sizes in guesses for dtype in dtypes)
        return next((key for key in possible if hashes.of_key(key) == wanted), None)
    return None


def kind_of(instruction: str) -> dnn.ConvolutionKind.ValueType:
    kinds = (kind for name, (kind, _) in keys.TARGETS.items() if f"$conv{name}" in instruction)
    return max(kinds, default=dnn.FORWARD)


def key_for(instruction: str, problem: pb.Problem) -> str | None:
    """Returns the key that the instruction would have with a problem's operands."""
    with suppress(ValueError, LookupError, TypeError):
        shapes = problem.input, problem.filter, problem.output
        input, filter, output = (each.dimensions[:] for each in shapes)
        return _parse(instruction).key(input, filter, output, DTYPES.name(problem.input.data_type))
    return None


def _parse(instruction: str) -> _Call:
    result, operands, after = instructions.outline(instruction)
    dtype, sizes, _ = keys.SHAPE.findall(result)[0]
    attributes = dict(keys.ATTRIBUTE.findall(after))
    target = attributes["custom_call_target"].strip('"').removeprefix("__cudnn$conv")
    labels = re.split("_|->", attributes["dim_labels"])
    own = labels[{"BackwardInput": 0, "BackwardFilter": 1}.get(target, 2)]
    by_place = sorted(zip(map(_place, own), map(int, sizes.split(",")), strict=True))

    given = dict(re.findall(r"(\w+)=([\w-]+)", attributes["window"]))
    extents = keys.numbers(given["size"], "x")
    strides, dilations = (keys.numbers(given.get(x, ""), "x") for x in ("stride", "rhs_dilate"))
    pads = keys.numbers(given.get("pad", ""), "[x_]") or [0, 0] * len(extents)
    ones = [1] * len(extents)
    window = [
        (size, (size - 1) * dilation + 1, stride, low + high)
        for size, dilation, stride, low, high in zip(
            extents, dilations or ones, strides or ones, pads[::2], pads[1::2], strict=True
        )
    ]
    groups = int(attributes.get("feature_group_count", 1))
    facts = dtype, operands - 2, target, labels, [size for _, size in by_place], groups, window
    return _Call(f"{result} custom-call", after, *facts)


def _guesses(call: _Call, seen: Iterable[_Sizes]) -> Iterator[tuple[_Sizes, _Sizes, _Sizes]]:
    """Yields the sizes of an input, a filter and an output, the likeliest first."""
    result, rank = call.result, len(call.window)
    seen = [each for each in seen if len(each) == len(result)]
    channels = [*dict.fromkeys(each[1] for each in seen), *(n * call.groups for n in _CHANNELS)]
    if call.target == "BackwardInput":
        for outputs in channels:
            yield result, call.filter_for(result[1], outputs), call.output_for(result, outputs)
    elif call.target == "BackwardFilter":
        # XLA may pad the image by a row and a column, in place of a padding that is not symmetric.
        padded = ((n, *(x + more for x in rest)) for more in (0, 1) for n, _, *rest in seen)
        squares = ((n, *[size] * rank) for n in _BATCHES for size in range(1, 1025))
        for batch, *image in itertools.chain(padded, squares):
            input = batch, result[1] * call.groups, *image
            yield input, result, call.output_for(input, result[0])
    else:
        pairs = list(zip(result[2:], call.window, strict=True))
        least = [(n - 1) * step + span - pad for n, (_, span, step, pad) in pairs]
        # Under a stride, the last rows of an image may be in no window.
        unused = itertools.product(*(range(step) for _, (_, _, step, _) in pairs))
        for inputs, rows in itertools.product(channels, unused):
            input = result[0], inputs, *map(sum, zip(least, rows, strict=True))
            yield input, call.filter_for(inputs, result[1]), result


def _shape(dtype: str, sizes: _Sizes, labels: str) -> str:
    printed = ",".join(str(sizes[_place(label)]) for label in labels)
    return f"{dtype}[{printed}]{{{','.join(map(str, reversed(range(len(labels)))))}}}"


def _place(label: str) -> int:
    return {"b": 0, "o": 0, "f": 1, "i": 1}[label] if label.isalpha() else 2 + int(label)
