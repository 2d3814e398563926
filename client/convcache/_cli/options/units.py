"""The types of options that take a size, a time, a shape or a pair."""

import functools
from collections.abc import Callable
from typing import TypeVar

import click

from convcache._core.checks import InvalidInputError
from convcache._display import units

T = TypeVar("T")


def _option_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    @functools.wraps(parse)
    def convert(text: str) -> T:
        try:
            return parse(text)
        except InvalidInputError as error:
            raise click.BadParameter(str(error)) from None

    return convert


size = _option_type(units.size)
seconds = _option_type(units.seconds)
age = _option_type(units.age)
shape = _option_type(units.shape)

max_workspace_option = click.option(
    "--max-workspace", metavar="SIZE", type=size, help="For example 512MiB, or 0."
)


def pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise click.BadParameter(f"{text!r} is not KEY=VALUE")
    return key, value
