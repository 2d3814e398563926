"""Finds problems in what users paste: lines of logs, databases, scripts and error messages."""

import re
from collections.abc import Callable, Sequence

from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._core.fingerprint import ID_DIGITS
from convcache._core.problem import Problem
from convcache._formats.miopen import driver, keys
from convcache._formats.xla import environments as xla_environments
from convcache._formats.xla import hashes, instructions, operands
from convcache._formats.xla.keys import parse_key
from convcache.v1 import cache_pb2 as pb

Readings = Sequence[Problem]
"""The keys that one pasted problem may be stored under, since libraries change how they write it.

Use the first that the environment has, or else the last.
"""

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")

# The parts of PyTorch's repro.
_DATA = re.compile(r"torch\.randn\( ?\[(?P<shape>[\d, ]+)\] ?, ?dtype ?= ?torch\.(?P<dtype>\w+)")
_LAYER = re.compile(
    r"nn\.Conv[123]d\( ?\d+ ?, ?(?P<filters>\d{1,18}) ?,(?P<options>(?:[^()]|\([^()]*\))*)\)"
)
_OPTION = re.compile(r"(\w+) ?= ?([\[(][^\])]*.|[^,]*)")
_DTYPES = {
    **dict.fromkeys(("half", "float16"), "f16"),
    **dict.fromkeys(("float", "float32"), "f32"),
    **dict.fromkeys(("double", "float64"), "f64"),
    "bfloat16": "bf16",
}


def is_id(text: str) -> bool:
    return bool(re.fullmatch("[0-9a-fA-F]{4,32}", text.strip()))


def is_driver_line(text: str) -> bool:
    return "MIOpenDriver" in text or bool(re.match(r"(\w+=\S* +)*conv\w*( -|$)", text))


def lacks_shapes(text: str) -> bool:
    """Returns whether a text is a line of XLA's that only an environment's entries can complete."""
    return instructions.is_in(text) and instructions.lacks_shapes(_plain(text))


def problems_in(text: str) -> list[Problem]:
    """Returns the problems that a text names. A driver line can name one for each direction."""
    return [readings[-1] for readings in _readings_in(text, None)]


def resolve(
    given: str | Problem,
    environment: Environment,
    is_stored: Callable[[Problem], object],
    with_shapes: Callable[[pb.Problem], list[pb.Problem]],
) -> list[Problem]:
    """Returns the problems that a text or a problem names, under an environment's own keys.

    `with_shapes` returns the environment's problems that have the given one's shapes or, if it has
    none, its kind.
    """
    is_xla = xla_environments.is_legacy(environment) or xla_environments.is_new(environment)
    if is_xla and isinstance(given, str) and lacks_shapes(given):
        return [_with_operands(_plain(given), environment, with_shapes)]
    if isinstance(given, str):
        found = _readings_in(given, environment)
    else:
        found = [_xla_readings(given.variant, environment) if is_xla and given.variant else [given]]
    problems = [_choose(readings, is_stored) for readings in found]
    if is_xla and isinstance(given, Problem) and hashes.is_hash(given.variant):
        kinds = (
            pb.Problem(kind=kind)
            for kind in operands.KINDS
            if xla_environments.BUILD in environment.tags
        )
        stored = (x for kind in kinds for x in with_shapes(kind) if x.variant == given.variant)
        return [next(map(Problem, stored), problems[0])]
    has_key = instructions.is_in(given) if isinstance(given, str) else given.variant
    if is_xla and not has_key:
        return [_with_xla_key(problem, environment, with_shapes) for problem in problems]
    return problems


def _plain(text: str) -> str:
    return _COLOUR.sub("", text).replace("\N{NO-BREAK SPACE}", " ")  # As copied from a web page.


def _readings_in(text: str, environment: Environment | None) -> list[Readings]:
    """Returns the readings of each problem in a text, as `environment` would store them."""
    if instructions.is_in(text := _plain(text)):
        return [_xla_readings(text, environment)]
    # A command that was wrapped with backslashes, or copied with its quotes, is the same command.
    text = " ".join(re.sub(r"\\\s", " ", text).split()).strip("'\"`")
    if is_driver_line(text):
        return driver.parse_line(text)
    if "nn.Conv" in text:
        return [[problem] for problem in _parse_repro(text)]
    for word in re.findall(r"[\w.+-]*\w", text, re.ASCII):
        word = keys.from_network_config(word) or word
        if keys.FIND_KEY.fullmatch(word):
            return [[Problem(keys.parse_key(word))]]
        if keys.PERF_KEY.fullmatch(word):
            return [[Problem.opaque(word)]]
    raise InvalidInputError(
        f"{text[:100]!r} holds no MIOpen key, such as"
        " 64-56-56-3x3-64-56-56-32-1x1-1x1-1x1-0-NCHW-FP16-F, no MIOpenDriver line, no XLA"
        " convolution and no repro from PyTorch"
    )


def _xla_readings(text: str, environment: Environment | None) -> Readings:
    """Returns the readings of one of XLA's keys, or of a line that holds its instruction."""
    spellings = instructions.keys_in(text) if instructions.is_in(text) else [text]
    if environment is None or xla_environments.is_legacy(environment):
        return [Problem(parse_key(key)) for key in spellings]
    if not xla_environments.is_new(environment):
        shapes = parse_key(spellings[-1])
        if shapes.kind:
            shapes.variant = ""
        return [Problem(shapes)]
    if hashes.is_hash(text):
        return [Problem.opaque(text)]
    if not instructions.is_in(text):
        raise InvalidInputError(
            f"{environment} has hashes for keys, and convcache can hash only a custom call."
            " Give the hash, or an id from `convcache list`"
        )
    if not hashes.AVAILABLE:
        raise InvalidInputError(
            f"{environment} has hashes for keys. To hash one, install convcache's extra 'xla'"
        )
    described = [parse_key(key) for key in spellings]
    for problem in described:
        problem.variant = hashes.of_key(problem.variant)
    return [*map(Problem, described), *(Problem.opaque(each.variant) for each in described)]


def _choose(readings: Readings, is_stored: Callable[[Problem], object]) -> Problem:
    others = readings[:-1] if len(set(readings)) > 1 else ()
    return next(filter(is_stored, others), readings[-1])


def _with_xla_key(
    given: Problem, environment: Environment, with_shapes: Callable[[pb.Problem], list[pb.Problem]]
) -> Problem:
    """Returns the stored problem with these shapes. It needs a search, as XLA's key is in it."""
    if xla_environments.is_new(environment) and xla_environments.BUILD not in environment.tags:
        raise InvalidInputError(
            f"{environment} has hashes for keys, so shapes name nothing there. Give the"
            " custom-call from XLA's log, or an id from `convcache list`"
        )
    wanted, found = given.to_proto(), []
    for stored in with_shapes(given.to_proto()):
        wanted.variant = stored.variant
        if stored == wanted:
            found.append(Problem(wanted))
    if not found:
        raise InvalidInputError(
            f"{environment} has no entry for {given}. XLA may have changed the layout or padded"
            " the shapes; `convcache list` shows what it compiled"
        )
    return _only(found, "have those shapes")


def _with_operands(
    line: str, environment: Environment, with_shapes: Callable[[pb.Problem], list[pb.Problem]]
) -> Problem:
    """Returns the stored convolution that agrees with all that a line says about it."""
    found = []
    for stored in with_shapes(pb.Problem(kind=operands.kind_of(line))):
        key = operands.key_for(line, stored) or ""
        if stored.variant == key or (hashes.AVAILABLE and stored.variant == hashes.of_key(key)):
            found.append(Problem(stored))
    if not found:
        raise InvalidInputError(
            f"XLA printed this custom-call without its operands' shapes, and {environment} has no"
            " convolution that agrees with the rest; `convcache list` shows what it has"
        )
    return _only(found, "agree with that line")


def _only(found: Sequence[Problem], how: str) -> Problem:
    if len(found) > 1:
        ids = ", ".join(problem.fingerprint.hex()[:ID_DIGITS] for problem in found)
        raise InvalidInputError(f"several of XLA's keys {how}; choose an id: {ids}")
    return found[0]


def _parse_repro(text: str) -> list[Problem]:
    """Parses the code that PyTorch prints after "You can try to repro this exception", as one line.

    Returns the forward pass, and both gradients if the code runs them.
    """
    data, layer = _DATA.search(text), _LAYER.search(text)
    options = dict(_OPTION.findall(layer["options"])) if layer else {}
    if not (data and layer and "kernel_size" in options):
        raise InvalidInputError(
            "PyTorch's repro needs its lines `data = torch.randn(...)` and `net = torch.nn.Conv...`"
        )
    if data["dtype"] not in _DTYPES:
        raise InvalidInputError(
            f"the repro's type is torch.{data['dtype'][:40]}. Replace it with the real one, such as"
            " torch.bfloat16"
        )
    input = _numbers(data["shape"])
    if len(input) < 3:
        raise InvalidInputError("the repro's data needs a batch, channels and a spatial size")

    def option(name: str, default: str) -> list[int]:
        value = options.get(name, default)
        if not re.fullmatch(r"[\[( ]*\d[\d, ]*[\])]?", value):
            raise InvalidInputError(f"the repro's {name} must be in numbers, not {value[:40]}")
        return _numbers(value)

    def spatial(name: str, default: str) -> list[int]:
        # Older releases print three numbers, whatever the rank.
        numbers, rank = option(name, default), len(input) - 2
        return numbers * rank if len(numbers) == 1 else numbers[:rank]

    [groups, *_] = option("groups", "1")
    kinds = ["forward", "backward_data", "backward_filter"] if ".backward(" in text else ["forward"]
    return [
        Problem.convolution(
            input,
            [int(layer["filters"]), input[1] // max(groups, 1), *spatial("kernel_size", "")],
            kind=kind,
            padding=spatial("padding", "0"),
            stride=spatial("stride", "1"),
            dilation=spatial("dilation", "1"),
            groups=groups,
            dtype=_DTYPES[data["dtype"]],
            layout="NHWC" if "torch.channels_last" in text else "NCHW",
        )
        for kind in kinds
    ]


def _numbers(text: str) -> list[int]:
    return [int(number[:30]) for number in re.findall(r"\d+", text)]
