"""Looks into MIOpen's system database, since a job that hits there should wait for nobody."""

import mmap
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from convcache._run.preload.channel import Event


def has_key(call: Event, variables: Mapping[str, str], user_database: str, key: str) -> bool:
    """Returns whether the system database beside the job's MIOpen has a key for the same GPU."""
    device, backend, *_ = user_database.split(".")
    library = Path(call["library_path"]).resolve()
    # ROCm's packages, Debian's, and PyTorch's wheels.
    folders = [parent / "share/miopen/db" for parent in list(library.parents)[:3]]
    given, start = variables.get("MIOPEN_SYSTEM_DB_PATH"), f"{key}=".encode()
    for folder in [Path(given)] if given else folders:
        with (
            suppress(OSError, ValueError),
            (folder / f"{device}.{backend}.fdb.txt").open("rb") as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text,
        ):
            return text[: len(start)] == start or text.find(b"\n" + start) >= 0
    return False
