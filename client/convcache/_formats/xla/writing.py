"""Writes the files and directories that XLA loads."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from google.protobuf import text_format

from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._formats import files
from convcache._formats.xla import names
from convcache._formats.xla.records import LegacyEntry, NewEntry
from convcache._xla import autotuning_pb2 as xla
from convcache.v1 import cache_pb2 as pb

_VERSION = 3
# XLA decides between text and binary by the file's suffix.
_TEXT_SUFFIXES = (".txt", ".txtpb", ".textproto", ".prototxt", ".pbtxt")


def is_text_name(path: Path) -> bool:
    return files.plain_name(path).endswith(_TEXT_SUFFIXES)


def write_file(
    path: Path, legacy: Sequence[LegacyEntry] | None, new: Sequence[NewEntry] | None
) -> None:
    """Writes one file. A binary one can hold both formats, as each JAX skips the other's fields."""
    messages = [
        xla.AutotuneResults(version=0 if legacy is None else _VERSION, results=legacy),
        xla.AutotuneCache(entries=new),
    ]
    if is_text_name(path):
        parts = [text_format.MessageToBytes(message) for message in messages]
    else:
        parts = [message.SerializeToString(deterministic=True) for message in messages]
    files.write_bytes(path, b"".join(parts))


def write_directory(
    folder: Path,
    entries: Iterable[NewEntry],
    unserved: Iterable[tuple[Environment, pb.Problem]] = (),
) -> list[NewEntry]:
    """Writes one file per key, whatever the version. Returns the entries that were written.

    It deletes the files of `unserved` problems, which may hold an engine that is now blocked.
    """
    owners: dict[Path, NewEntry] = {}
    for entry in entries:
        owners.setdefault(folder / _file_for(entry), entry)
    folder.mkdir(parents=True, exist_ok=True)
    stale = {name for each in unserved for name in names.of_problem(*each) if names.is_new(name)}
    for path in folder.rglob("*.pb") if stale else ():
        if path.relative_to(folder).as_posix() in stale and path not in owners:
            path.unlink()
    for path, entry in owners.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_bytes(path, entry.SerializeToString(deterministic=True))
    return list(owners.values())


def _file_for(entry: NewEntry) -> Path:
    target = entry.key.target
    parts = [target.device, target.explicit_version, target.hlo_fingerprint + ".pb"]
    for part in filter(None, parts):
        if not re.fullmatch(r"\w[\w.+-]{0,200}", part):
            raise InvalidInputError(
                f"{part[:100]!r} cannot be a name in a directory; export a file"
            )
    return Path(*parts)
