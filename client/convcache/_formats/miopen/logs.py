"""Finds problems in what users paste from MIOpen's logs and databases."""

import re

from convcache._core.checks import InvalidInputError
from convcache._core.problem import Problem
from convcache._formats.miopen.driver import parse_driver_line
from convcache._formats.miopen.keys import FIND_KEY, PERF_KEY, parse_key


def is_driver_line(text: str) -> bool:
    return "MIOpenDriver" in text or bool(re.match(r"conv\w*( -|$)", text))


def problems_in(text: str) -> list[Problem]:
    """Returns the problems of a driver line, or of the first key in a log or database line."""
    # A command that was wrapped with backslashes, or copied with its quotes, is the same command.
    text = " ".join(text.replace("\\\n", " ").split()).strip("'\"`")
    if is_driver_line(text):
        return parse_driver_line(text)
    for word in re.findall(r"[\w.+-]*\w", text, re.ASCII):
        if FIND_KEY.fullmatch(word):
            return [Problem(parse_key(word))]
        if PERF_KEY.fullmatch(word):
            return [Problem.opaque(word)]
    raise InvalidInputError(
        f"{text[:100]!r} holds no MIOpen key, such as"
        " 64-56-56-3x3-64-56-56-32-1x1-1x1-1x1-0-NCHW-FP16-F, and no MIOpenDriver line"
    )
