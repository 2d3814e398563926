"""The arguments that name a problem: pasted text, an entry's id, or shapes."""

import difflib
import functools
import itertools
import re
from dataclasses import dataclass
from typing import Any

import click

from convcache import Client
from convcache._cli.options import units
from convcache._cli.options.environment import environment_options
from convcache._cli.output import Command, json_option
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache._formats import pasted
from convcache._formats.miopen.driver import SPELLINGS
from convcache._session import Session
from convcache.v1 import cache_pb2 as pb

_PROBLEM_HELP = """\
PROBLEM is a MIOpen key, a MIOpenDriver line or one of XLA's convolutions, alone or in its line of a
log; the repro in one of PyTorch's errors; or an id from `convcache list`. Or give shapes instead,
with --input and --filter."""

# Unknown options are let through, so that a driver line can be pasted without quotes.
problem_command = functools.partial(
    click.command, context_settings={"ignore_unknown_options": True}, epilog=_PROBLEM_HELP
)
"""Takes the place of `click.command()` for a command that has `problem_options`."""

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
    """The problems as parsed, before they are matched to an environment's keys."""
    entry_id: str = ""
    text: str = ""

    def all(self, cache: Client, environment: Environment) -> list[Problem]:
        """Returns the problems. A driver line can name one for each direction."""
        if not self.entry_id:
            is_stored = functools.partial(find_entry, cache, environment)
            alike = functools.partial(Session.of(cache).bulk().with_shapes, environment)
            given = self.text or self.problems[0]
            return pasted.resolve(given, environment, is_stored, alike)
        matching = cache.entries(environment, fingerprint_prefix=self.entry_id)
        found = list(itertools.islice(matching, 2))
        if len(found) != 1:
            how_many = "more than one entry" if found else "no entry"
            raise InvalidInputError(f"{environment} has {how_many} with the id {self.entry_id}")
        return [Problem(found[0].problem)]

    def one(self, cache: Client, environment: Environment) -> Problem:
        problem, *others = self.all(cache, environment)
        if others:
            raise InvalidInputError(
                "that runs several directions. Add -F 1, -F 2 or -F 4,"
                " or give an id from `convcache show`"
            )
        return problem


def find_entry(cache: Client, environment: Environment, problem: Problem) -> pb.Entry | None:
    """Returns a problem's entry, or None. Unlike a look-up, it counts no hit or miss."""
    return next(cache.entries(environment, fingerprint_prefix=problem.fingerprint.hex()), None)


def problem_options(command: Command, required: bool = True) -> Command:
    """Adds PROBLEM and the shape options to a command, and passes them to it as `named`.

    A problem lies in an environment, so it also adds `environment_options`, and then --json.
    """

    @environment_options
    @json_option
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


optional_problem_options = functools.partial(problem_options, required=False)
"""Like `problem_options`, but `named` is None if the user gave no problem."""


def _from_words(words: tuple[str, ...], shape_options: dict[str, Any]) -> ProblemArgument:
    text = " ".join(words)
    for word in words:
        if word.partition("=")[0] in ("--server", "--namespace"):
            raise click.UsageError("--server and --namespace go before the command")
        # A mistyped convcache option must not be taken for a flag of MIOpenDriver.
        is_the_drivers = pasted.is_driver_line(text) and word in SPELLINGS
        if re.match(r"--?[A-Za-z]", word) and not is_the_drivers:
            context = click.get_current_context()
            ours = [option for param in context.command.params for option in param.opts]
            raise click.NoSuchOption(word, None, difflib.get_close_matches(word, ours), context)
    if shape_options:
        raise click.UsageError(f"give either PROBLEM or --{next(iter(shape_options))}, not both")
    if pasted.is_id(text):
        return ProblemArgument([], entry_id=text.strip())
    return ProblemArgument(pasted.problems_in(text), text=text)


def _from_shapes(options: dict[str, Any]) -> ProblemArgument:
    if options.keys() == {"variant"}:
        return ProblemArgument([Problem.opaque(options["variant"])])
    if not options.keys() >= {"input", "filter"}:
        raise click.UsageError("give a PROBLEM, or both --input and --filter")
    for name in ("padding", "stride", "dilation"):
        if len(options.get(name, ())) == 1:
            options[name] = options[name][0]
    return ProblemArgument([Problem.convolution(**options)])
