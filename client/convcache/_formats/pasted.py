"""Finds problems in what users paste: ids, titles, shapes, and lines of logs, databases or errors.

The commands and the pages both read their text here.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import islice

from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._core.fingerprint import ID_DIGITS
from convcache._core.problem import Problem
from convcache._core.summary import OPAQUE, filter_for
from convcache._formats import repro
from convcache._formats.miopen import driver, keys
from convcache._formats.shapes import Shapes, Stored, Title, as_2d, stray_word_in
from convcache._formats.xla import environments as xla_environments
from convcache._formats.xla import hashes, instructions, operands
from convcache._formats.xla.keys import parse_key
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import EntryFilter

Readings = Sequence[Problem]
"""The keys that one pasted problem may be stored under, since libraries change how they write it.

Use the first that the environment has, or else the last.
"""

MAX_FITS = 200
_LISTED = 20
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Alone, or in front of a row of `convcache list`.
_ID = re.compile(rf"[0-9a-fA-F]{{4,32}}$|[0-9a-f]{{{ID_DIGITS}}}(?=\s+(forward|backward|opaque))")
# A backslash continues a line, and a terminal may have wrapped a command between two flags.
_CONTINUATION = re.compile(r"\\\s+|\n\s*(?=--?[A-Za-z!_#@$^*]|\d+(?:\s+-|\s*$))")


class AmbiguousError(InvalidInputError):
    """Several entries fit a text that names one."""

    def __init__(self, lead: str, fits: Sequence[Problem]) -> None:
        rows = [f"\n  {each.fingerprint.hex()[:ID_DIGITS]}  {each}" for each in fits[:_LISTED]]
        super().__init__(
            f"{lead}; choose an id:{''.join(rows)}" + "\n  ..." * (len(fits) > _LISTED)
        )
        self.fits = fits


def id_in(text: str) -> str:
    """Returns the start of a fingerprint, if that is what the text is or begins with."""
    return found[0] if (found := _ID.match(text.strip())) and "\n" not in text.strip() else ""


def is_driver_line(text: str) -> bool:
    return "MIOpenDriver" in text or bool(re.match(r"(\w+=\S* +)*conv\w*( -|$)", text))


def problems_in(text: str) -> list[Problem]:
    """Returns the problems that a text names in full. Raises if it names none, even in part."""
    found = (readings[-1] for piece in _pieces(text) for readings in _readings_in(piece, None))
    return list(dict.fromkeys(found))


def resolve(given: str | Problem, environment: Environment, stored: Stored) -> list[Problem]:
    """Returns the problems that a text or a problem names, under an environment's own keys."""
    if isinstance(given, Problem):
        return [_under_its_key([given], environment, stored)]
    found = (each for piece in _pieces(given) for each in _resolve(piece, environment, stored))
    return list(dict.fromkeys(found))


def _pieces(text: str) -> list[str]:
    """Splits a text into the parts that each name problems, and drops a log's other lines."""
    text = _COLOUR.sub("", text).replace("\N{NO-BREAK SPACE}", " ").strip()  # As from a web page.
    if repro.is_in(text) or (text.count(" custom-call(") == 1 and not Title.find(text)):
        return [text]
    lines = (each.strip().strip("'\"`") for each in _CONTINUATION.sub(" ", text).splitlines())
    commands = (each for line in lines for each in _commands_in(line))
    named = [each for each in commands if _names_a_problem(each)]
    return named or [" ".join(text.split()).strip("'\"`")]


def _commands_in(line: str) -> list[str]:
    """Splits driver lines that a field for one line has joined."""
    first, *others = re.split(r"(?<=\d) (?=\S*MIOpenDriver )", line)
    return [first, *others] if "MIOpenDriver" in first else [line]


def _names_a_problem(line: str) -> bool:
    if is_driver_line(line):
        return not driver.is_other_operation(line)
    return bool(id_in(line) or Title.find(line) or instructions.is_in(line) or _keys_in(line))


def _keys_in(text: str) -> list[Problem]:
    words = (keys.from_network_config(x) or x for x in re.findall(r"[\w.+-]*\w", text, re.ASCII))
    return [
        Problem(keys.parse_key(word)) if keys.FIND_KEY.fullmatch(word) else Problem.opaque(word)
        for word in words
        if keys.FIND_KEY.fullmatch(word) or keys.PERF_KEY.fullmatch(word)
    ]


def _readings_in(piece: str, environment: Environment | None) -> list[Readings]:
    """Returns the readings of each problem that a piece names in full."""
    if id_in(piece):
        return []
    if repro.is_in(piece):
        is_cudnn = environment is not None and environment.library == "cudnn"
        return [[problem] for problem in repro.parse(piece, with_settings=is_cudnn)]
    if title := Title.find(piece):
        return [[problem]] if (problem := title.problem()) else []
    if instructions.is_in(piece):
        return [] if instructions.lacks_shapes(piece) else [_xla_readings(piece, environment)]
    if is_driver_line(piece):
        return driver.parse_line(" ".join(piece.split()))
    if found := _keys_in(piece):
        return [[each] for each in found]
    if shapes := Shapes.find(piece):
        return [[problem]] if (problem := _if_valid(shapes)) else []
    if " " in piece and (word := stray_word_in(piece)):
        raise InvalidInputError(
            f"{word[:40]!r} is not understood beside shapes. Name each detail, as in"
            " `8x64x28x28 * 64x64x3x3 kind=backward_data dtype=f16 padding=1`"
        )
    raise InvalidInputError(
        f"{piece[:100]!r} holds no shapes, such as 32x64x56x56, no id or title of an entry, no"
        " MIOpen key or MIOpenDriver line, no XLA convolution and no repro from PyTorch"
    )


def _if_valid(shapes: Shapes) -> Problem | None:
    try:
        return shapes.problem()
    except InvalidInputError:  # Such as two shapes that agree only with groups, which are left out.
        return None


def _resolve(piece: str, environment: Environment, stored: Stored) -> list[Problem]:
    if prefix := id_in(piece):
        fits = list(islice(map(Problem, stored(EntryFilter(fingerprint_prefix=prefix))), MAX_FITS))
        if not fits and _is_xla(environment):
            fits = _with_hash(prefix, stored)
        advice = "" if fits else ". If the problem has no entry yet, give its title or its shapes"
        return [_only(fits, environment, f"the id {prefix}{advice}")]
    if not repro.is_in(piece) and (named := Title.find(piece) or Shapes.find(piece)):
        fits = list(islice(named.among(stored), MAX_FITS))
        if fits or not _readings_in(piece, environment):
            what = "those shapes" if isinstance(named, Shapes) else "that title"
            return [_only(fits, environment, what)]
    elif instructions.is_in(piece):
        if _is_xla(environment) and instructions.lacks_shapes(piece):
            return [_with_operands(piece, environment, stored)]
        return [_choose(_xla_readings(piece, environment), stored)]
    return [_under_its_key(each, environment, stored) for each in _readings_in(piece, environment)]


def _under_its_key(readings: Readings, environment: Environment, stored: Stored) -> Problem:
    given = readings[-1]
    if _is_xla(environment) and not given.variant:
        return _with_xla_key(_choose(readings, stored), environment, stored)
    if _is_xla(environment) and given.kind == OPAQUE:
        described = _with_hash(given.variant, stored) if hashes.is_hash(given.variant) else []
        return _choose(described or _xla_readings(given.variant, environment), stored)
    is_held_as_2d = environment.library in ("cudnn", "miopen")
    return _choose(
        [*readings, as_2d(given)] if is_held_as_2d else [as_2d(given), *readings], stored
    )


def _is_xla(environment: Environment) -> bool:
    return xla_environments.is_legacy(environment) or xla_environments.is_new(environment)


def _choose(readings: Readings, stored: Stored) -> Problem:
    others = readings[:-1] if len(set(readings)) > 1 else ()
    found = (x for x in others if any(stored(EntryFilter(fingerprints=[x.fingerprint]))))
    return next(found, readings[-1])


def _only(fits: Sequence[Problem], environment: Environment, what: str) -> Problem:
    if len(fits) > 1:
        raise AmbiguousError(f"{environment} has more than one entry with {what}", fits)
    if not fits:
        raise InvalidInputError(f"{environment} has no entry with {what}")
    return fits[0]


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


def _with_hash(key: str, stored: Stored) -> list[Problem]:
    """Returns the problem that has one of XLA's hashes for its key, whether described or opaque."""
    filters: Iterable[EntryFilter] = (
        EntryFilter(fingerprints=[Problem.opaque(key).fingerprint]),
        *(filter_for(pb.Problem(kind=kind)) for kind in operands.KINDS),
    )
    return [Problem(x) for where in filters for x in stored(where) if x.variant == key][-1:]


def _with_xla_key(given: Problem, environment: Environment, stored: Stored) -> Problem:
    """Returns the stored problem with these shapes. It needs a search, as XLA's key is in it."""
    if xla_environments.is_new(environment) and xla_environments.BUILD not in environment.tags:
        raise InvalidInputError(
            f"{environment} has hashes for keys, so shapes name nothing there. Give the"
            " custom-call from XLA's log, or an id from `convcache list`"
        )
    found = []
    for wanted in (each.to_proto() for each in dict.fromkeys([given, as_2d(given)])):
        for each in stored(filter_for(wanted)):
            wanted.variant = each.variant
            found += [Problem(wanted)] * (each == wanted)
    if not found:
        raise InvalidInputError(
            f"{environment} has no entry for {given}. XLA may have changed the layout or padded"
            " the shapes; `convcache list` shows what it compiled"
        )
    return _only(found, environment, "those shapes")


def _with_operands(line: str, environment: Environment, stored: Stored) -> Problem:
    """Returns the stored convolution that agrees with all that a line says about it."""
    found = []
    for each in stored(filter_for(pb.Problem(kind=operands.kind_of(line)))):
        key = operands.key_for(line, each) or ""
        if each.variant == key or (hashes.AVAILABLE and each.variant == hashes.of_key(key)):
            found.append(Problem(each))
    if not found:
        raise InvalidInputError(
            f"XLA printed this custom-call without its operands' shapes, and {environment} has no"
            " convolution that agrees with the rest; `convcache list` shows what it has"
        )
    return _only(found, environment, "that line")
