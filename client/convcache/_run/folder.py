"""The folder on this host where jobs of the same settings keep their files.

xla.pb, miopen-pull.json   the last pull
outbox/                    results that the server has not accepted yet
slot-N/                    one job's own files. A job takes the first slot that is free
"""

import fcntl
import hashlib
import itertools
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple


class Folder(NamedTuple):
    shared: Path
    slot: Path


def default_root() -> Path:
    """Returns /tmp/convcache-UID, after checking that only this user can write to it.

    Hosts often share the home directory, and schedulers set a different $TMPDIR for each job.
    """
    root = Path(f"/tmp/convcache-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    found = root.lstat()
    if found.st_uid != os.getuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"others can write to {root}; remove it, or give --folder")
    return root


@contextmanager
def claim(root: Path, settings: object) -> Iterator[Folder]:
    """Locks a free slot for one job. Equal settings give equal paths on every host and run."""
    shared = root.absolute() / hashlib.sha256(ascii(settings).encode()).hexdigest()[:12]
    for number in itertools.count():
        slot = shared / f"slot-{number}"
        slot.mkdir(parents=True, exist_ok=True)
        with (slot / "lock").open("a") as lock:
            if try_lock(lock):
                # The job inherits the lock, so the slot stays taken if the wrapper is killed. On a
                # normal exit it is unlocked explicitly, or a child that outlives the job would keep
                # it.
                os.set_inheritable(lock.fileno(), True)
                try:
                    yield Folder(shared, slot)
                finally:
                    fcntl.flock(lock, fcntl.LOCK_UN)
                return


def try_lock(file: IO[Any]) -> bool:
    """Returns whether it locked `file`. The lock lasts until the file is closed."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
