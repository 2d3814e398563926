"""Reads XLA's files and directories. It detects the format from the content, not the name."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf.message import DecodeError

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


@dataclass
class Contents:
    entries: list[tuple[int, XlaEntry]] = field(default_factory=list)
    """Each entry with its line number or, in a binary file, its position from 1."""
    skipped: list[BadLine] = field(default_factory=list)
    overwritten: int = 0
    """New-format entries that XLA would not use, since a later one has their key."""

    def digest(self) -> str:
        """Returns a hash of the entries, which is the same for text and binary files."""
        return hashlib.sha256("".join(digest(e) for _, e in self.entries).encode()).hexdigest()


def digest(entry: XlaEntry) -> str:
    return hashlib.sha256(entry.SerializeToString(deterministic=True)).hexdigest()[:32]


def is_xla(path: Path) -> bool:
    if path.is_dir():
        return True
    head = files.read_bytes(path, _HEAD_BYTES) if path.is_file() else b""
    return bool(_BINARY.match(head)) or _first_field(head) in _MESSAGE_WITH | _OTHER_XLA_FILES


def read(path: Path) -> Contents:
    """Returns the contents of a file or directory. Raises if it is not XLA's, or is damaged."""
    contents = _read_directory(path) if path.is_dir() else _read_file(path)
    if any(isinstance(entry, LegacyEntry) for _, entry in contents.entries):
        # Converted entries in a convcache export only repeat its legacy entries.
        contents.entries = [pair for pair in contents.entries if not is_converted(pair[1])]
    by_key = {
        entry.key.SerializeToString() if isinstance(entry, NewEntry) else index: (number, entry)
        for index, (number, entry) in enumerate(contents.entries)
    }
    return Contents(list(by_key.values()), contents.skipped, len(contents.entries) - len(by_key))


def read_dump(path: Path) -> list[XlaEntry]:
    """Returns every entry of a file as XLA would load it. An empty file has none."""
    return [entry for _, entry in _read_file(path).entries]


def _read_file(path: Path) -> Contents:
    data = files.read_bytes(path, limits.XLA_FILE_BYTES + 1)
    if len(data) > limits.XLA_FILE_BYTES:
        raise InvalidInputError(f"is larger than the limit, {limits.XLA_FILE_BYTES:,} bytes")
    if _BINARY.match(data):
        return Contents(list(enumerate(_parse_binary(data), 1)))
    if refusal := _OTHER_XLA_FILES.get(_first_field(data)):
        raise InvalidInputError(refusal)
    try:
        return _parse_text(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"is not UTF-8 text, at byte {error.start}") from None


def _parse_binary(data: bytes) -> list[XlaEntry]:
    if (single := _parse_single(data)) is not None:
        return [single]
    try:
        legacy = xla.AutotuneResults.FromString(data)
        _check_version(legacy.version)
        if legacy.version == 1:
            first = xla.AutotuneResultsV1.FromString(data)
            return [*first.dots, *first.convs]
        cache = xla.AutotuneCache.FromString(data)
    except DecodeError:
        raise InvalidInputError(
            "is cut short, or is a binary file other than XLA's autotuning results."
            " If XLA was still writing it, copy it again"
        ) from None
    if legacy.results or cache.entries:
        return [*legacy.results, *cache.entries]
    # An XLA file with no entries holds only a version, or only scopes.
    legacy.DiscardUnknownFields()
    cache.DiscardUnknownFields()
    if len(data) not in (legacy.ByteSize(), cache.ByteSize()):
        raise InvalidInputError(f"is a binary file with no autotuning results. {_ADVICE}")
    return []


def _parse_single(data: bytes) -> NewEntry | None:
    """Parses one file of a new-format directory. Returns None if it is anything else."""
    try:
        entry = NewEntry.FromString(data)
    except DecodeError:
        return None
    return entry if entry.key.target.hlo_fingerprint and entry.HasField("value") else None


def _parse_text(whole: str) -> Contents:
    contents = Contents()
    for part in text.split(whole):
        message = _MESSAGE_WITH.get(part.name, xla.AutotuneResults)()
        try:
            text.parse(part, message)
        except InvalidInputError as error:
            contents.skipped.append(BadLine(part.line, str(error)))
            continue
        for descriptor, value in message.ListFields():
            if descriptor.message_type:
                contents.entries += ((part.line, entry) for entry in value)
            elif descriptor.name == "version":
                _check_version(value)
    return contents


def _read_directory(folder: Path) -> Contents:
    # DEVICE/[EXPLICIT_VERSION/]FINGERPRINT.pb, or a part of that tree.
    paths = sorted(path for depth in range(3) for path in folder.glob("*/" * depth + "*.pb"))
    contents = Contents()
    for number, path in enumerate(paths, 1):
        entry = (
            _parse_single(files.read_bytes(path, limits.ENTRY_BYTES)) if path.is_file() else None
        )
        if entry is None:
            cause = f"skipped: {path.relative_to(folder)} is cut short, or is not one XLA entry"
            contents.skipped.append(BadLine(number, cause))
        else:
            contents.entries.append((number, entry))
    if contents.entries:
        return contents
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
