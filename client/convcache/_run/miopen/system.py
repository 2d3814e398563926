"""Looks into MIOpen's system database, where a job hits without asking us."""

import mmap
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from convcache._run.preload.channel import Event

# The number of compute units follows the architecture: in hexadecimal, or else after an underscore.
_DEVICE = re.compile(r"(gfx(?:1\d{2}|[89]\d)[0-9a-f])(?:_(\d+)|([0-9a-f]+))")


def line_of(call: Event, variables: Mapping[str, str], user_database: str, key: str) -> str:
    """Returns a key's line in the system database that the job's MIOpen reads, or else ""."""
    path = _path(call["library_path"], variables.get("MIOPEN_SYSTEM_DB_PATH"), user_database)
    start = f"{key}=".encode()
    with (
        suppress(OSError, ValueError),
        (path or Path()).open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text,
    ):
        if text[: len(start)] != start:
            text.seek(text.find(b"\n" + start) + 1 or len(text))
        return text.readline().decode(errors="replace").strip()
    return ""


@lru_cache(64)
def _path(library: str, given: str | None, user_database: str) -> Path | None:
    """As MIOpen does, it takes the same architecture's file with the nearest number of units."""
    device, backend, *_ = user_database.split(".")
    architecture, units = _read(device)
    # ROCm's packages, Debian's, and PyTorch's wheels.
    folders = [parent / "share/miopen/db" for parent in list(Path(library).resolve().parents)[:3]]
    for folder in [Path(given)] if given else folders:
        found = {
            path: _read(path.name.partition(".")[0]) for path in folder.glob(f"*.{backend}.fdb.txt")
        }
        gaps = {
            path: abs(n - units) for path, (its, n) in sorted(found.items()) if its == architecture
        }
        if gaps:
            return min(gaps, key=gaps.__getitem__)
    return None


def _read(device: str) -> tuple[str, int]:
    if not (found := _DEVICE.fullmatch(device)):
        return device, 0
    return found[1], int(found[2]) if found[2] else int(found[3], 16)
