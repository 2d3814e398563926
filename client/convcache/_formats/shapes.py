"""Reads problems that are named by their shapes: our own titles, and shapes as people type them."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from convcache._core.checks import InvalidInputError
from convcache._core.problem import Problem
from convcache._core.summary import OPAQUE, describe_problem, format_shape, summarize
from convcache._display import units
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import EntryFilter

Stored = Callable[[EntryFilter], Iterable[pb.Problem]]
"""Lists an environment's problems that match a filter."""

_SIZES = r"\d{1,18}(?:x\d{1,18})+"
_TITLE = re.compile(
    rf"\b(?P<kind>forward\w*|backward_\w+) (?P<dtype>\S+) (?:(?P<layout>[A-Z#]\w*) )?"
    rf"(?P<input>{_SIZES}) \* (?P<filter>{_SIZES})(?P<details>(?: \w+=\S*| deterministic\b)*)"
)
_OPAQUE_TITLE = re.compile(rf"(?:^|\s)({OPAQUE} \S.*)")
_SHAPE = re.compile(r"\d{1,18}(?: ?[x,\N{MULTIPLICATION SIGN}] ?\d{1,18}| \d{1,18}(?=[ \])]|$))+")
_NAMES = "input|filter|padding|stride|dilation|groups|dtype|layout|kind|variant"
_OPTION = re.compile(rf"(?:--|\b)({_NAMES})[ =]([\[(][^\])]*[\])]|[^\s,]+(?:,\d+)*)")
_PUNCTUATION = re.compile(r"torch\.Size|TensorShape|shape|[\s*=,()\[\]]")
_READERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("input", "filter", "padding", "stride", "dilation"), units.shape),
    **dict.fromkeys(
        ("kind", "dtype", "layout", "output_dtype", "filter_layout", "activation"), str
    ),
    **dict.fromkeys(("conv_scale", "side_input_scale", "leakyrelu_alpha"), float),
    "groups": int,
    "variant": str,
}


def as_2d(problem: Problem) -> Problem:
    """Returns a 1-D convolution with a height of 1, which is how cuDNN and MIOpen hold one."""
    message = problem.to_proto()
    if len(message.input.dimensions) == 3:
        for tensor in (message.input, message.filter, message.output):
            tensor.dimensions.insert(2, 1)
        for values, value in (
            (message.conv.paddings, 0),
            (message.conv.strides, 1),
            (message.conv.dilations, 1),
        ):
            values.insert(0, value)
    return Problem(message)


class Title(NamedTuple):
    """A problem as `describe_problem` prints it, somewhere in a line."""

    onwards: str
    """The line from the title on. A long variant is cut short, and nothing marks its end."""
    length: int
    fields: dict[str, str]

    @classmethod
    def find(cls, line: str) -> "Title | None":
        if found := _TITLE.search(line):
            whole = found[0] if found[0].endswith("...") else found[0].rstrip(".,;:")
            details, _, variant = whole[found.start("details") - found.start() :].partition(
                " variant="
            )
            fields = {
                name: value
                for name, value in found.groupdict().items()
                if value and name != "details"
            }
            fields |= dict(each.partition("=")[::2] for each in details.split()) | {
                "variant": variant
            }
            return cls(line[found.start() :], len(whole), fields)
        if found := _OPAQUE_TITLE.search(line):
            return cls(found[1], len(" ".join(found[1].split()[:2]).rstrip(".,")), {})
        return None

    def among(self, stored: Stored) -> list[Problem]:
        """Returns the stored problems that have this title."""
        where = EntryFilter(kind=OPAQUE)
        if self.fields:
            where = EntryFilter(
                input_shape=self.fields["input"], filter_shapes=[self.fields["filter"]]
            )
        titled = ((describe_problem(each), each) for each in stored(where))
        fits = [
            (len(x), each)
            for x, each in titled
            if self.onwards.startswith(x) and len(x) >= self.length
        ]
        longest = max((length for length, _ in fits), default=0)
        return [Problem(each) for length, each in fits if length == longest]

    def problem(self) -> Problem | None:
        """Returns the problem, if the title says all about it."""
        if not self.fields:
            variant = self.onwards.removeprefix(f"{OPAQUE} ").strip()
            return None if "..." in variant else Problem.opaque(variant)
        if self.fields.keys() - _READERS.keys() or "..." in self.onwards[self.length - 3 :][:70]:
            return None
        return Problem.convolution(**_read(self.fields))


class Shapes(NamedTuple):
    """One shape or two, with any details. Whatever it leaves out matches anything."""

    sizes: tuple[int, ...]
    """Consecutive sizes of the input or the filter, where only one shape was given."""
    fields: dict[str, Any]

    @classmethod
    def find(cls, text: str) -> "Shapes | None":
        """Returns None unless the text holds nothing else."""
        fields, rest = dict(_OPTION.findall(text)), _OPTION.sub("*", text)
        unnamed = _SHAPE.findall(rest)
        if _PUNCTUATION.sub("", _SHAPE.sub("", rest)) or len(unnamed) > 2:
            return None
        if len(unnamed) == 1 and not fields.keys() & {"input", "filter"}:
            return cls(units.shape(unnamed[0]), _read(fields))
        fields |= dict(
            zip((x for x in ("input", "filter") if x not in fields), unnamed, strict=False)
        )
        return cls((), _read(fields)) if fields.keys() & {"input", "filter"} else None

    def among(self, stored: Stored) -> Iterator[Problem]:
        sizes = self.sizes or self.fields.get("input") or self.fields["filter"]
        for each in dict.fromkeys([sizes, _with_a_height(sizes)]):
            yield from map(
                Problem, filter(self._fits, stored(EntryFilter(sizes=format_shape(each))))
            )

    def problem(self) -> Problem | None:
        """Returns the problem with defaults for all that is left out, if both shapes are given."""
        fields = {
            k: v[0] if isinstance(v, tuple) and len(v) == 1 else v for k, v in self.fields.items()
        }
        return Problem.convolution(**fields) if fields.keys() >= {"input", "filter"} else None

    def _fits(self, problem: pb.Problem) -> bool:
        facts, conv = summarize(problem)._asdict(), problem.conv
        shapes = {"input": problem.input.dimensions, "filter": problem.filter.dimensions}
        window = {"padding": conv.paddings, "stride": conv.strides, "dilation": conv.dilations}
        is_1d = problem.input.dimensions[2:-1] == problem.filter.dimensions[2:-1] == [1]
        for name, given in self.fields.items():
            if name in shapes:
                fits = tuple(shapes[name]) in (given, _with_a_height(given))
            elif name in window:
                fits = given in (tuple(window[name]), tuple(set(window[name][is_1d:])))
            else:
                fits = (
                    str(facts["group_count" if name == "groups" else name]).lower()
                    == str(given).lower()
                )
            if not fits:
                return False
        return True


def _with_a_height(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:2], 1, shape[2]) if len(shape) == 3 else shape


def _read(fields: dict[str, str]) -> dict[str, Any]:
    try:
        return {name: _READERS[name](value) for name, value in fields.items()}
    except ValueError as error:
        raise InvalidInputError(f"a detail of the shapes cannot be read: {error}") from None
