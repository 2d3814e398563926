"""Reads text files line by line and writes files atomically, plain or compressed."""

import bz2
import gzip
import hashlib
import io
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

from convcache._core import limits
from convcache._core.checks import InvalidInputError
from convcache.v1.service_pb2 import RecordItem

_OPENERS: dict[str, Callable[..., IO[Any]]] = {".bz2": bz2.open, ".gz": gzip.open}


class BadLine(NamedTuple):
    number: int
    cause: str


class RecordLine(NamedTuple):
    number: int
    item: RecordItem


class FileInfo(NamedTuple):
    first_line: str
    lines: int
    digest: str
    """A hash of the lines, which ignores compression, line endings and blank lines."""


def plain_name(path: Path) -> str:
    return path.stem if path.suffix in _OPENERS else path.name


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields the number and stripped text of each line that is not blank.

    A byte that is not UTF-8 becomes a lone surrogate, so it invalidates only its own line.
    """
    with _reading(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        # Reads in batches, since bz2 is three times slower if the caller's work keeps evicting its
        # tables from the CPU cache.
        runs = limits.batches(iter(lambda: file.readline(limits.LINE_LENGTH + 1), ""), len)
        for number, line in enumerate(chain.from_iterable(runs), 1):
            if len(line) > limits.LINE_LENGTH:
                raise InvalidInputError(
                    f"line {number} is longer than the limit, {limits.LINE_LENGTH:,} characters"
                )
            # Files joined with `cat` have a byte-order mark at each joint.
            if line := line.lstrip("\ufeff").strip():
                yield number, line


def read_bytes(path: Path, limit: int) -> bytes:
    """Returns the start of a file. It reads in pieces, since `read(limit)` allocates it all."""
    data = io.BytesIO()
    with _reading(path, "rb") as file:
        while piece := file.read(min(limit - data.tell(), limits.MiB)):
            data.write(piece)
    return data.getvalue()


def file_info(path: Path) -> FileInfo:
    """Scans a whole file, so that an unreadable one is refused before any of it is imported."""
    if path.exists() and not path.is_file():
        raise InvalidInputError("is not a regular file")
    first, count, digest = "", 0, hashlib.sha256()
    for _, line in read_lines(path):
        first = first or line
        count += 1
        digest.update(line.encode(errors="surrogateescape") + b"\n")
    return FileInfo(first, count, digest.hexdigest())


def replacing(path: Path) -> AbstractContextManager[IO[str]]:
    """Opens a temporary file that replaces `path` if the `with` block raises nothing."""
    return _replacing(path, "wt", encoding="utf-8", newline="\n")


def write_bytes(path: Path, data: bytes) -> None:
    with _replacing(path, "wb") as file:
        file.write(data)


@contextmanager
def _reading(path: Path, mode: str, **options: str) -> Iterator[IO[Any]]:
    try:
        with _OPENERS.get(path.suffix, open)(path, mode, **options) as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or f"damaged or cut short ({error})"
        raise InvalidInputError(f"cannot be read: {cause}") from None


@contextmanager
def _replacing(path: Path, mode: str, **options: str) -> Iterator[IO[Any]]:
    if path.exists() and not path.is_file():
        target = draft = path  # A pipe or a device, which must not be replaced.
    else:
        target = path.resolve()
        draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with _OPENERS.get(path.suffix, open)(draft, mode, **options) as file:
            yield file
        if draft != target:
            draft.replace(target)
    finally:
        if draft != target:
            draft.unlink(missing_ok=True)
