"""The native export: JSON Lines that hold whole entries. docs/formats.md specifies it."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from google.protobuf import json_format

from convcache._core import checks, limits
from convcache._core.checks import InvalidInputError
from convcache._core.entry import normalize_entry
from convcache._core.environment import Environment, environment_from_proto, environment_to_proto
from convcache._core.withholding import as_block, holds_everywhere
from convcache._formats.files import BadLine
from convcache.v1 import cache_pb2 as pb

VERSION = 1

_HEADER = {"format": "convcache", "version": VERSION}
_FOOTER = {"end": True}
_BLOCKED_SOURCE = "blocked_source"


class EntryLine(NamedTuple):
    number: int
    environment: Environment
    entry: pb.Entry


class BlockLine(NamedTuple):
    environment: Environment
    block: pb.Selector


class BlockedSourceLine(NamedTuple):
    source: str


Line = EntryLine | BlockLine | BlockedSourceLine | pb.Selector
"""A bare selector is a block that holds everywhere."""


def write(
    file: IO[str],
    blocked_sources: Iterable[str],
    blocked_everywhere: Iterable[pb.Selector],
    contents: Iterable[tuple[Environment, pb.Entry | pb.Selector]],
) -> int:
    """Writes blocked sources, entries and blocks as an export. Returns the number of entries."""
    count = 0
    _write_line(file, _HEADER)
    for source in blocked_sources:
        _write_line(file, {_BLOCKED_SOURCE: source})
    for block in blocked_everywhere:
        _write_line(file, {"block": to_json(block)})
    for environment, message in contents:
        key = "entry" if isinstance(message, pb.Entry) else "block"
        # Each line names its environment, so that no damage can move an entry to another.
        where = to_json(environment_to_proto(environment))
        _write_line(file, {"environment": where, key: to_json(message)})
        count += key == "entry"
    _write_line(file, _FOOTER)
    return count


def is_native(line: str) -> bool:
    """Returns whether a file that starts with this line is an export, or a part of one."""
    try:
        fields = _parse_object(line)
    except InvalidInputError:
        return False
    return fields.get("format") == _HEADER["format"] or "environment" in fields


def read(
    lines: Iterable[tuple[int, str]],
) -> Iterator[Line | BadLine]:
    """Yields the lines of an export, or of several concatenated. Raises on an unknown header."""
    lines = iter(lines)
    number, first = next(lines, (0, ""))
    _check_header(_parse_object(first) if is_native(first) else {})
    ended = False
    for number, line in lines:
        try:
            fields = _parse_object(line)
            if "format" not in fields:
                ended = fields == _FOOTER
                if not ended:
                    yield _parse_content(number, fields)
                continue
        except InvalidInputError as error:
            yield BadLine(number, str(error))
            continue
        _check_header(fields)
        if not ended:
            yield BadLine(number, "the export before this line was cut short")
        ended = False
    if not ended:
        yield BadLine(number, f"the export was cut short: it should end with {json.dumps(_FOOTER)}")


def to_json(message: Any) -> dict[str, Any]:
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def _write_line(file: IO[str], fields: object) -> None:
    # Sorted, since protobuf gives maps in no fixed order and equal caches should export alike.
    file.write(json.dumps(fields, separators=(",", ":"), sort_keys=True) + "\n")


def _check_header(fields: dict[str, Any]) -> None:
    version = fields.get("version")
    if isinstance(version, int) and version > VERSION:
        raise InvalidInputError(
            f"is an export of format version {version}, and this release reads {VERSION}."
            " Upgrade convcache"
        )
    if (fields.get("format"), version) != (_HEADER["format"], VERSION):
        raise InvalidInputError(f"a native export must start with the line {json.dumps(_HEADER)}")


def _parse_object(line: str) -> dict[str, Any]:
    # Limit the count of values before parsing, since a tiny one takes 30 times its size in memory.
    if len(line) > limits.ENTRY_BYTES:
        checks.at_most("the line", sum(map(line.count, ",[{")), limits.ENTRY_BYTES, "values")
    try:
        fields = json.loads(line)
        # protobuf crashes on a lone surrogate, be it a bad byte or an escape.
        if "\\ud" in line.lower() or not line.isascii():
            json.dumps(fields, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InvalidInputError("not UTF-8 text") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"not JSON: {getattr(error, 'msg', error)}") from None
    if not isinstance(fields, dict):
        raise InvalidInputError("not a JSON object")
    return fields


def _parse_content(number: int, fields: dict[str, Any]) -> Line:
    if fields.keys() == {_BLOCKED_SOURCE}:
        return BlockedSourceLine(checks.required_text(_BLOCKED_SOURCE, fields[_BLOCKED_SOURCE]))
    if fields.keys() == {"block"} and holds_everywhere(block := _parse_block(fields)):
        return block
    if fields.keys() not in ({"environment", "entry"}, {"environment", "block"}):
        raise InvalidInputError('a line must have "environment", and either "entry" or "block"')
    environment = environment_from_proto(_parse_message(fields, "environment", pb.Environment()))
    if "block" in fields:
        (block := _parse_block(fields)).ClearField("everywhere")
        return BlockLine(environment, block)
    entry = _parse_message(fields, "entry", pb.Entry())
    with checks.within("entry"):
        normalize_entry(entry)
    return EntryLine(number, environment, entry)


def _parse_block(fields: dict[str, Any]) -> pb.Selector:
    block = _parse_message(fields, "block", pb.Selector())
    with checks.within("block"):
        return as_block(block)


def _parse_message(fields: dict[str, Any], key: str, message: checks.M) -> checks.M:
    try:
        return json_format.ParseDict(checks.instance(key, fields[key], dict), message)
    except (json_format.ParseError, OverflowError) as error:
        # Protobuf starts with a clause for each enclosing field, which buries the cause.
        *parents, cause = re.split(r"Failed to parse (\w+) field: ", str(error).splitlines()[0])
        path = ".".join([key, *filter(None, parents)])
        raise InvalidInputError(f"{path}: {cause}"[:300]) from None
