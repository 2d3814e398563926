"""The arguments that name a problem: a line from MIOpen, an entry's id, or shapes."""

import difflib
import functools
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import click

from convcache import Client
from convcache._cli.options import units
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache._formats.miopen.driver import SPELLINGS
from convcache._formats.miopen.logs import is_driver_line, problems_in
from convcache._formats.xla.environments import is_legacy
from convcache._formats.xla.keys import parse_key
from convcache.v1 import cache_pb2 as pb

ID_DIGITS = 12

PROBLEM_HELP = """\
PROBLEM is a MIOpen key or a MIOpenDriver line, alone or in its line of a log, or an id from
`convcache list`. Or give shapes instead, with --input and --filter."""

# Lets a driver line be pasted without quotes.
PROBLEM_SETTINGS = {"ignore_unknown_options": True}

_SHAPE_OPTIONS: dict[str, dict[str, Any]] = {
    "input": {"type": units.shape, "metavar": "NxCxHxW", "help": "In this order in any layout."},
    "filter": {"type": units.shape, "metavar": "KxCxRxS", "help": "C is the channels of a group."},
    "kind": {"help": "forward (default), backward_data, backward_filter, forward_bias_activation."},
    "padding": {"type": units.shape, "metavar": "N|HxW"},
    "stride": {"type": units.shape, "metavar": "N|HxW"},
    "dilation": {"type": units.shape, "metavar": "N|HxW"},
    "groups": {"type": int},
    "dtype": {"help": "f32 (default), f16, bf16, s8, ..."},
    "output_dtype": {"help": "If it differs."},
    "layout": {"help": "NCHW (default), NHWC, ..."},
    "activation": {"help": "For forward_bias_activation: relu, ..."},
    "variant": {"help": "Whatever else the framework keys on. Alone, it names an opaque problem."},
}


@dataclass(frozen=True)
class ProblemArgument:
    """The problems named on the command line, or an id for the server to resolve."""

    problems: list[Problem]
    entry_id: str = ""

    def all(self, cache: Client, environment: Environment) -> list[Problem]:
        """Returns the problems. A driver line can name one for each direction."""
        if self.problems and is_legacy(environment):
            return [_with_xla_key(cache, environment, p) for p in self.problems]
        if not self.entry_id:
            return self.problems
        matching = cache.entries(environment, fingerprint_prefix=self.entry_id)
        found = list(itertools.islice(matching, 2))
        if len(found) != 1:
            how_many = "more than one entry" if found else "no entry"
            raise InvalidInputError(f"{environment} has {how_many} with the id {self.entry_id}")
        return [Problem(found[0].problem)]

    def one(self, cache: Client, environment: Environment) -> Problem:
        problem, *others = self.all(cache, environment)
        if others:
            raise InvalidInputError("that line runs several directions; add -F 1, -F 2 or -F 4")
        return problem


def find_entry(cache: Client, environment: Environment, problem: Problem) -> pb.Entry | None:
    """Returns a problem's entry, or None. Unlike a look-up, it counts no hit or miss."""
    return next(cache.entries(environment, fingerprint_prefix=problem.fingerprint.hex()), None)


def _with_xla_key(cache: Client, environment: Environment, given: Problem) -> Problem:
    """Returns the stored problem with these shapes. It needs a search, as XLA's key is in it."""
    if given.variant:
        return Problem(parse_key(given.variant))
    wanted, found = given.to_proto(), []
    for entry in cache.entries(environment, kind=given.kind):
        wanted.variant = entry.problem.variant
        if entry.problem == wanted:
            found.append(Problem(wanted))
    if not found:
        raise InvalidInputError(
            f"{environment} has no entry for {given}. XLA may have changed the layout or padded"
            " the shapes; `convcache list` shows what it compiled"
        )
    if len(found) > 1:
        ids = ", ".join(problem.fingerprint.hex()[:ID_DIGITS] for problem in found)
        raise InvalidInputError(f"several of XLA's keys have those shapes; choose an id: {ids}")
    return found[0]


def optional_problem_options(command: Callable[..., None]) -> Callable[..., None]:
    """Like `problem_options`, but `named` is None if the user gave no problem."""
    return problem_options(command, required=False)


def problem_options(command: Callable[..., None], required: bool = True) -> Callable[..., None]:
    """Adds PROBLEM and the shape options to a command, and passes them to it as `named`."""

    @functools.wraps(command)
    def wrapper(*args: Any, words: tuple[str, ...], **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in _SHAPE_OPTIONS}
        given = {name: value for name, value in options.items() if value is not None}
        named = None
        if words:
            named = _from_words(words, given)
        elif given or required:
            named = _from_shapes(given)
        command(*args, named=named, **kwargs)

    for name, settings in reversed(_SHAPE_OPTIONS.items()):
        click.option(f"--{name.replace('_', '-')}", **settings)(wrapper)
    return click.argument("words", metavar="[PROBLEM]", nargs=-1)(wrapper)


def _from_words(words: tuple[str, ...], shape_options: dict[str, Any]) -> ProblemArgument:
    text = " ".join(words)
    for word in words:
        if word.partition("=")[0] in ("--server", "--namespace"):
            raise click.UsageError("--server and --namespace go before the command")
        # A mistyped convcache option must not be taken for a flag of MIOpenDriver.
        is_the_drivers = is_driver_line(text) and word in SPELLINGS
        if re.match(r"--?[A-Za-z]", word) and not is_the_drivers:
            context = click.get_current_context()
            ours = [option for param in context.command.params for option in param.opts]
            raise click.NoSuchOption(word, None, difflib.get_close_matches(word, ours), context)
    if shape_options:
        raise click.UsageError(f"give either PROBLEM or --{next(iter(shape_options))}, not both")
    if re.fullmatch("[0-9a-fA-F]{4,32}", text):
        return ProblemArgument([], entry_id=text)
    return ProblemArgument(problems_in(text))


def _from_shapes(options: dict[str, Any]) -> ProblemArgument:
    if options.keys() == {"variant"}:
        return ProblemArgument([Problem.opaque(options["variant"])])
    if not options.keys() >= {"input", "filter"}:
        raise click.UsageError("give a PROBLEM, or both --input and --filter")
    for name in ("padding", "stride", "dilation"):
        if len(options.get(name, ())) == 1:
            options[name] = options[name][0]
    return ProblemArgument([Problem.convolution(**options)])
