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
# A table's next column, or what our messages say after a title.
_NEXT_COLUMN = re.compile(r"\s\s|\t|\s(?:in|is) |\s$")
_AFTER_A_TITLE = re.compile(rf"$|[.,;:'\"`)]|{_NEXT_COLUMN.pattern}")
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
    """How much of that is certainly the title."""
    fields: dict[str, str]

    @classmethod
    def find(cls, line: str) -> "Title | None":
        if len(_TITLE.findall(line)) > 1:
            raise InvalidInputError("a line holds several titles; give each a line of its own")
        if found := _TITLE.search(line):
            whole = found[0] if found[0].endswith("...") else found[0].rstrip(".,;:")
            fields = {name: value for name, value in found.groupdict().items() if value}
            details = fields.pop("details", "").rstrip(".,;:").partition(" variant=")
            fields |= dict(each.partition("=")[::2] for each in details[0].split())
            # A variant may hold spaces, so it runs to the next column, or to the end of the line.
            rest = line[found.start() :].partition(" variant=")[2] if details[1] else ""
            fields["variant"] = _NEXT_COLUMN.split(rest)[0]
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
            if self.onwards.startswith(x) and _AFTER_A_TITLE.match(self.onwards, len(x))
            if len(x) >= self.length
        ]
        longest = max((length for length, _ in fits), default=0)
        return [Problem(each) for length, each in fits if length == longest]

    def problem(self) -> Problem | None:
        """Returns the problem, if the title says all about it."""
        if not self.fields:
            variant = self.onwards.removeprefix(f"{OPAQUE} ").strip()
            return None if "..." in variant else Problem.opaque(variant)
        if "..." in (variant := self.fields["variant"]) or self.fields.keys() - _READERS.keys():
            return None
        return _convolution(_read(self.fields | {"variant": variant.rstrip(".,;:")}))


class Shapes(NamedTuple):
    """One shape or two, with any details. Whatever it leaves out matches anything."""

    sizes: tuple[int, ...]
    """Consecutive sizes of the input or the filter, where only one shape was given."""
    fields: dict[str, Any]

    @classmethod
    def find(cls, text: str) -> "Shapes | None":
        """Returns None unless the text holds nothing else."""
        named, rest = (
            _OPTION.findall(text := text.replace("weight", "filter")),
            _OPTION.sub("*", text),
        )
        if len(fields := dict(named)) < len(named):
            raise InvalidInputError("that gives the shapes of several problems; give one at a time")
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
        return _convolution(self.fields) if self.fields.keys() >= {"input", "filter"} else None

    def _fits(self, problem: pb.Problem) -> bool:
        facts, conv = summarize(problem)._asdict(), problem.conv
        shapes = {"input": problem.input.dimensions, "filter": problem.filter.dimensions}
        window = {"padding": conv.paddings, "stride": conv.strides, "dilation": conv.dilations}
        is_1d = problem.input.dimensions[2:-1] == problem.filter.dimensions[2:-1] == [1]
        for name, given in self.fields.items():
            if name in shapes:
                fits = tuple(shapes[name]) in (given, _with_a_height(given))
            elif name in window:
                is_for_all = len(given) == 1 and set(given) == set(window[name][is_1d:])
                fits = is_for_all or given == tuple(window[name])
            else:
                fits = (
                    str(facts["group_count" if name == "groups" else name]).lower()
                    == str(given).lower()
                )
            if not fits:
                return False
        return True


def stray_word_in(text: str) -> str:
    """Returns the first word that keeps a text with shapes from being read as such."""
    rest = _PUNCTUATION.sub(" ", _SHAPE.sub(" ", _OPTION.sub(" ", text)))
    return next(iter(rest.split()), "") if re.search(_SIZES, text) else ""


def _convolution(fields: dict[str, Any]) -> Problem:
    """Returns the problem. A single number, as in `padding=1`, stands for all dimensions."""
    return Problem.convolution(
        **{k: v[0] if isinstance(v, tuple) and len(v) == 1 else v for k, v in fields.items()}
    )


def _with_a_height(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:2], 1, shape[2]) if len(shape) == 3 else shape


def _read(fields: dict[str, str]) -> dict[str, Any]:
    try:
        return {name: _READERS[name](value) for name, value in fields.items()}
    except ValueError as error:
        raise InvalidInputError(f"a detail of the shapes cannot be read: {error}") from None
