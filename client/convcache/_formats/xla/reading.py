"""Reads XLA's files and directories. It detects the format from the content, not the name."""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError, Message

from convcache._core import limits
from convcache._core.checks import InvalidInputError
from convcache._formats import files
from convcache._formats.files import BadLine
from convcache._formats.xla import text
from convcache._formats.xla.conversion import is_converted
from convcache._formats.xla.records import LegacyEntry, NewEntry, XlaEntry
from convcache._xla import autotuning_pb2 as xla

# XLA has only loaded 1 to 3, but some of its own files say 4 and are no different.
_NEWEST_VERSION = 4
_HEAD_BYTES = 64 << 10
_OTHER_FIELDS = 10  # Such as the version.
_TOO_LARGE = f"skipped: the entry is larger than the limit, {limits.ENTRY_BYTES:,} bytes"

_ADVICE = "Dump with --xla_gpu_dump_autotune_results_to=results.pb, or use `convcache run`"
_NO_KEYS = f"XLA's legacy per-fusion cache, whose files hold no keys. {_ADVICE}"

_MESSAGE_WITH = {
    field.name: message
    for message in (xla.AutotuneResults, xla.AutotuneResultsV1, xla.AutotuneCache)
    for field in message.DESCRIPTOR.fields
}
# XLA's other text files, by their first field.
_OTHER_XLA_FILES = {
    **dict.fromkeys(xla.AutotuneResult.DESCRIPTOR.fields_by_name, f"is a file of {_NO_KEYS}"),
    **dict.fromkeys(("logs", "device"), f"is a log of XLA's autotuner, not its results. {_ADVICE}"),
}
_FIRST_FIELD = re.compile(rb"(?:\xef\xbb\xbf|\s|#[^\n]*\n)*([a-z_]+)\s*[:{<]")
# The tag of one of the first four fields, followed soon by a byte that text never has.
_BINARY = re.compile(rb"\x08|(?=[\x0a\x12\x1a\x22]).{0,255}?[\x00-\x08\x0e-\x1f]", re.DOTALL)
_LEGACY_DIRECTORY_FILE = re.compile(r"[\w-]{43}\.textproto")


Numbered = tuple[int, XlaEntry]
"""An entry with its line number or, in a binary file, its position from 1."""

_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Contents:
    """A file's distinct entries. They stay serialized, which takes a fraction of the memory."""

    def __init__(
        self, entries: Iterable[Numbered | BadLine], skip: Callable[[BadLine], None]
    ) -> None:
        self._entries: dict[bytes, tuple[int, type[XlaEntry], bytes]] = {}
        count, converted = 0, set[bytes]()
        for each in entries:
            if isinstance(each, BadLine):
                skip(each)
                continue
            number, entry = each
            key = data = entry.SerializeToString(deterministic=True)
            if isinstance(entry, NewEntry):
                key = b"new" + entry.key.SerializeToString()  # As in XLA, the last of a key wins.
            self._entries[key] = number, type(entry), data
            converted.update([key] if is_converted(entry) else ())
            count += 1
        self.repeated = count - len(self._entries)
        if any(kind is LegacyEntry for _, kind, _ in self._entries.values()):
            # Converted entries in a convcache export only repeat its legacy entries.
            for key in converted:
                del self._entries[key]

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Numbered]:
        return ((number, kind.FromString(data)) for number, kind, data in self._entries.values())

    def digest(self) -> str:
        """Returns a hash of the entries, which is the same for text and binary files."""
        whole = hashlib.sha256()
        for _, entry in self:
            whole.update(digest(entry).encode())
        return whole.hexdigest()


def digest(entry: XlaEntry) -> str:
    return hashlib.sha256(entry.SerializeToString(deterministic=True)).hexdigest()[:32]


def is_xla(path: Path) -> bool:
    if path.is_dir():
        return True
    head = files.read_bytes(path, _HEAD_BYTES) if path.is_file() else b""
    return bool(_BINARY.match(head)) or _first_field(head) in _MESSAGE_WITH | _OTHER_XLA_FILES


def read(path: Path, skip: Callable[[BadLine], None]) -> Contents:
    """Returns the contents of a file or directory. Raises if it is not XLA's, or is damaged."""
    return Contents(_read_directory(path) if path.is_dir() else _read_file(path), skip)


def read_dump(path: Path) -> list[XlaEntry]:
    """Returns every entry of a file as XLA would load it. An empty file has none."""
    return [each[1] for each in _read_file(path) if not isinstance(each, BadLine)]


def parse_dump(data: bytes) -> list[XlaEntry]:
    """Does as `read_dump`, for the contents of a binary file."""
    return [each[1] for each in _parse_binary(data) if not isinstance(each, BadLine)]


def _read_file(path: Path) -> Iterator[Numbered | BadLine]:
    data = files.read_bytes(path, limits.XLA_FILE_BYTES + 1)
    if len(data) > limits.XLA_FILE_BYTES:
        raise InvalidInputError(f"is larger than the limit, {limits.XLA_FILE_BYTES:,} bytes")
    if _BINARY.match(data):
        return _parse_binary(data)
    if refusal := _OTHER_XLA_FILES.get(_first_field(data[:_HEAD_BYTES])):
        raise InvalidInputError(refusal)
    try:
        return _parse_text(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"is not UTF-8 text, at byte {error.start}") from None


def _check_count(fields: Iterable[object]) -> None:
    if next(itertools.islice(fields, limits.XLA_FILE_ENTRIES + _OTHER_FIELDS, None), None):
        raise InvalidInputError(f"has more than the limit of {limits.XLA_FILE_ENTRIES:,} entries")


def _parse_binary(data: bytes) -> Iterator[Numbered | BadLine]:
    if len(data) <= limits.ENTRY_BYTES and (single := _parse_single(data)) is not None:
        yield 1, single
        return
    number, misfits = 0, set[type[Message]]()
    try:
        _check_count(_split_binary(data))
        messages: list[type[Message]] = [xla.AutotuneResults, xla.AutotuneCache]
        for place in _split_binary(data):
            if place.stop - place.start > limits.ENTRY_BYTES:
                yield BadLine(number := number + 1, _TOO_LARGE)
                continue
            parsed = [message.FromString(data[place]) for message in messages]
            misfits.update(type(message) for message in parsed if not message.ListFields())
            if getattr(parsed[0], "version", 0) == 1:  # Its entries have other field numbers.
                messages = [xla.AutotuneResultsV1]
            for entry in itertools.chain.from_iterable(map(_entries_in, parsed)):
                yield (number := number + 1), entry
    except DecodeError:
        raise InvalidInputError(
            "is cut short, or is a binary file other than XLA's autotuning results."
            " If XLA was still writing it, copy it again"
        ) from None
    # An XLA file with no entries holds only a version, or only scopes.
    if not number and misfits.issuperset(messages):
        raise InvalidInputError(f"is a binary file with no autotuning results. {_ADVICE}")


def _entries_in(message: Message) -> Iterator[XlaEntry]:
    for descriptor, value in message.ListFields():
        if descriptor.message_type:
            yield from value
        elif descriptor.name == "version":
            _check_version(value)


def _parse_single(data: bytes) -> NewEntry | None:
    """Parses one file of a new-format directory. Returns None if it is anything else."""
    try:
        entry = NewEntry.FromString(data)
    except DecodeError:
        return None
    return entry if entry.key.target.hlo_fingerprint and entry.HasField("value") else None


def _parse_text(whole: str) -> Iterator[Numbered | BadLine]:
    _check_count(text.split(whole))
    for part in text.split(whole):
        message = _MESSAGE_WITH.get(part.name, xla.AutotuneResults)()
        try:
            if len(part.text) > 4 * limits.ENTRY_BYTES:  # An escaped byte takes four characters.
                raise InvalidInputError(_TOO_LARGE)
            text.parse(part, message)
        except InvalidInputError as error:
            yield BadLine(part.line, str(error))
        else:
            yield from ((part.line, entry) for entry in _entries_in(message))


def _read_directory(folder: Path) -> Iterator[Numbered | BadLine]:
    # DEVICE/[EXPLICIT_VERSION/]FINGERPRINT.pb, or a part of that tree.
    paths = sorted(path for depth in range(3) for path in folder.glob("*/" * depth + "*.pb"))
    skipped = []
    for number, path in enumerate(paths, 1):
        data = files.read_bytes(path, limits.ENTRY_BYTES) if path.is_file() else b""
        if (entry := _parse_single(data)) is None:
            cause = f"skipped: {path.relative_to(folder)} is cut short, or is not one XLA entry"
            skipped.append(BadLine(number, cause))
        else:
            yield number, entry
    if len(skipped) < len(paths):
        yield from skipped
        return
    names = (path.name for pattern in ("*", "*/*") for path in folder.glob(pattern))
    if any(map(_LEGACY_DIRECTORY_FILE.fullmatch, names)):
        raise InvalidInputError(f"is {_NO_KEYS}")
    raise InvalidInputError("is a folder, but not an XLA cache directory. Name the files in it")


def _first_field(data: bytes) -> str:
    match = _FIRST_FIELD.match(data)
    return match[1].decode() if match else ""


def _check_version(version: int) -> None:
    if not 0 <= version <= _NEWEST_VERSION:
        raise InvalidInputError(
            f"says that it is version {version}, and this release reads XLA's results up to"
            f" version {_NEWEST_VERSION}. If it is XLA's, upgrade convcache"
        )


def _split_binary(data: bytes) -> Iterator[slice]:
    """Yields where each top-level field lies. Raises DecodeError if the data is not a message.

    A file is parsed one entry at a time, so that memory does not grow with their number.
    """
    end = 0
    while (start := end) < len(data):
        tag, end = _varint(data, end)
        if tag < 8:
            raise DecodeError("no field has the number 0")
        if tag % 8 in _FIXED_SIZES:
            end += _FIXED_SIZES[tag % 8]
        elif tag % 8 in (_VARINT, _BYTES):
            value, end = _varint(data, end)
            end += value if tag % 8 == _BYTES else 0
        else:
            raise DecodeError("unknown wire type")
        if end > len(data):
            raise DecodeError("cut short")
        yield slice(start, end)


def _varint(data: bytes, start: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise DecodeError("cut short")
