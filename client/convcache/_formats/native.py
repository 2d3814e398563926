"""The native export: JSON Lines that hold every entry whole. docs/native-format.md specifies it."""

import json
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from google.protobuf import json_format

from convcache._core import checks
from convcache._core.checks import InvalidInputError
from convcache._core.entry import normalize_entry
from convcache._core.environment import Environment, environment_from_proto, environment_to_proto
from convcache._formats.files import BadLine
from convcache.v1 import cache_pb2 as pb

VERSION = 1

_HEADER = {"format": "convcache", "version": VERSION}
_FOOTER = {"end": True}


class NativeLine(NamedTuple):
    number: int
    environment: Environment
    entry: pb.Entry


def write(file: IO[str], entries: Iterable[tuple[Environment, pb.Entry]]) -> int:
    """Returns how many entries it wrote."""
    count = 0
    _write_line(file, _HEADER)
    for environment, entry in entries:
        # Each line names its environment, so that no damage can move an entry to another.
        line = {"environment": environment_to_proto(environment), "entry": entry}
        _write_line(file, {key: to_json(message) for key, message in line.items()})
        count += 1
    _write_line(file, _FOOTER)
    return count


def is_header(line: str) -> bool:
    try:
        return _parse_object(line).get("format") == _HEADER["format"]
    except InvalidInputError:
        return False


def read(lines: Iterable[tuple[int, str]]) -> Iterator[NativeLine | BadLine]:
    """Raises at a header of a later version. Exports that were joined end to end read as one."""
    number, ended = 0, True
    for number, line in lines:
        try:
            fields = _parse_object(line)
            if "format" not in fields:
                ended = fields == _FOOTER
                if not ended:
                    yield NativeLine(number, *_parse_entry(fields))
                continue
        except InvalidInputError as error:
            yield BadLine(number, str(error))
            continue
        if fields.get("version") != VERSION:
            raise InvalidInputError(
                f"is an export of format version {str(fields.get('version'))[:20]}, and this"
                f" release reads {VERSION}. Upgrade convcache"
            )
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


def _parse_object(line: str) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"not JSON: {getattr(error, 'msg', error)}") from None
    if not isinstance(fields, dict):
        raise InvalidInputError("not a JSON object")
    return fields


def _parse_entry(fields: dict[str, Any]) -> tuple[Environment, pb.Entry]:
    if fields.keys() != {"environment", "entry"}:
        raise InvalidInputError('a line must have the keys "environment" and "entry", and no other')
    environment, entry = pb.Environment(), pb.Entry()
    for key, message in (("environment", environment), ("entry", entry)):
        try:
            json_format.ParseDict(checks.instance(key, fields[key], dict), message)
        except (json_format.ParseError, OverflowError) as error:
            raise InvalidInputError(str(error).splitlines()[0][:300]) from None
    with checks.within("entry"):
        normalize_entry(entry)
    return environment_from_proto(environment), entry
