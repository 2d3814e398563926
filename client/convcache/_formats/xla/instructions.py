"""Turns a custom call, as XLA's logs and errors print it, into the key that XLA stores.

A key is the instruction without names or metadata, and with the fields of its JSON sorted.
"""

import re
from collections.abc import Iterator

from convcache._core.checks import InvalidInputError

_STRING = r'"(?:[^"\\]|\\.)*"'
_SHAPE = r"[a-z]\w*\[[\d,]*\](?:\{[^{}]*\})?"
_CALL = re.compile(rf"(?P<result>\((?:{_SHAPE}|, |/\*\w+=\d+\*/)+\)|\b{_SHAPE}) custom-call\(")
_ATTRIBUTE = re.compile(r", (\w+)=")
_TOKEN = re.compile(rf'{_STRING}|[{{}}\[\](),:]|\s+|[^{{}}\[\](),:\s"]+')
_NOT_IN_KEYS = ("metadata", "statistics", "origin")
_MAX_DEPTH = 100


def is_in(text: str) -> bool:
    """Returns whether a text holds a custom call. One inside a fusion's key does not count."""
    return " custom-call(" in text and not text.lstrip().startswith("{")


def lacks_shapes(text: str) -> bool:
    """Returns whether a custom call's operands have only names, as current releases print them."""
    return not re.fullmatch(rf"\((?:{_SHAPE}|, |/\*\w+=\d+\*/)*\)", _split(text)[1])


def keys_in(text: str) -> list[str]:
    """Returns the key as it was printed, which old releases store, and then with sorted JSON."""
    if lacks_shapes(text):
        raise InvalidInputError(
            "XLA printed this custom-call without its operands' shapes, which its key holds."
            " Give its shapes with --input and --filter, or an id from `convcache list`"
        )
    result, operands, *spellings = _split(text)
    return [f"{result} custom-call{operands}{each}" for each in spellings]


def outline(text: str) -> tuple[str, int, str]:
    """Returns the key's result, its number of operands, and all that follows those."""
    result, operands, _, attributes = _split(text)
    return result, operands.count(", ") + 1, attributes


def _split(text: str) -> tuple[str, str, str, str]:
    """Returns the result, the operands, and the attributes as printed and then with sorted JSON."""
    if 'custom_call_target=\\"' in text:  # It was copied from a string, as in a text dump.
        text = re.sub(r"""\\(["'\\])""", r"\1", text)
    if not (call := _CALL.search(text)):
        raise InvalidInputError("XLA's custom-call lacks its result's shape; give the whole line")
    operands, end = _value(text, call.end() - 1)
    printed = in_order = ""
    while attribute := _ATTRIBUTE.match(text, end):
        value, end = _value(text, attribute.end())
        if attribute[1] not in _NOT_IN_KEYS:
            is_json = attribute[1] == "backend_config" and value.startswith("{")
            printed += attribute[0] + value
            in_order += attribute[0] + (_sorted(_tokens(value)) if is_json else value)
    if "custom_call_target=" not in printed:
        raise _cut_short()
    return call["result"], re.sub(r"(?<=[\]}]) %?[\w.-]+(?=[,)])", "", operands), printed, in_order


def _value(text: str, start: int) -> tuple[str, int]:
    """Returns the value that starts at `start`, with its brackets and quotes, and where it ends."""
    depth, end = 0, start
    while token := _TOKEN.match(text, end):
        if not depth and (token[0] == "," or token[0].isspace()):
            break
        end = token.end()
        depth += (token[0] in "{[(") - (token[0] in ")]}")
        if depth > _MAX_DEPTH:
            break
        if not depth and token[0][-1] in ')]}"':
            break
    if depth or end == start:
        raise _cut_short()
    return text[start:end], end


def _tokens(json: str) -> Iterator[str]:
    return (token for token in _TOKEN.findall(json) if not token.isspace())


def _sorted(tokens: Iterator[str], opening: str | None = None) -> str:
    """Sorts JSON as text, since a parser would respell its numbers and escapes."""
    opening, items = opening or next(tokens), [""]
    for token in tokens:
        if token in "]}":
            return opening + ",".join(sorted(items) if opening == "{" else items) + token
        if token == ",":
            items.append("")
        else:
            items[-1] += _sorted(tokens, token) if token in "[{" else token
    raise _cut_short()


def _cut_short() -> InvalidInputError:
    return InvalidInputError("XLA's custom-call is cut short; give the whole line")
