"""The folder on this host where `run` keeps its files.

copy/               the host copy, which only this user can read
libconvcache-*.so   the preloaded library
server-HASH/        the socket of the local cache's server
HASH/               the files of jobs with the same settings
HASH/slot-N/        one job's own files. A job takes the first slot that is free

A job that root starts may change to any user, who must still reach its files. So root's folders can
be entered by all and listed by none, and HASH covers the credentials: whoever can work it out could
as well ask the server.
"""

import fcntl
import hashlib
import itertools
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from convcache._formats import files
from convcache._local.folders import lock, make, own_folder
from convcache._run.processes import Process, clock_ticks, started_since
from convcache._run.variables import job_id_in

_MEMORY = Path("/dev/shm")


def reachable_by_the_job(root: Path) -> Path:
    """Returns `root` or, if a job that drops root could not reach that, the default folder."""
    path = root.resolve()
    if os.geteuid() == 0 and not all(
        x.stat().st_mode & stat.S_IXOTH for x in (path, *path.parents)
    ):
        with suppress(OSError):
            return own_folder()
    return root


@contextmanager
def readable_by_the_job() -> Iterator[None]:
    """Lets any user who can name them read the files that are made meanwhile."""
    umask = os.umask(0o022)
    try:
        yield
    finally:
        os.umask(umask)


def publish(path: Path, data: bytes) -> None:
    """Replaces a file that a running job is about to read, as whichever user."""
    make(path.parent)
    files.write_bytes(path, data)
    path.chmod(0o644)


def stamp(path: Path) -> tuple[int, ...] | None:
    """Returns a value that changes whenever the file does, or None if there is no regular file."""
    with suppress(FileNotFoundError):
        if stat.S_ISREG((found := path.stat()).st_mode):
            return found.st_ino, found.st_size, found.st_mtime_ns
    return None


class Slot:
    """One job's folder. Equal settings give equal paths on every host, and in every run.

    The slot stays taken while any process of the job lives, even after `run` has gone: the next job
    would take whatever that process writes here for its own.
    """

    def __init__(self, root: Path, settings: object) -> None:
        name = hashlib.sha256(ascii(settings).encode()).hexdigest()[:24]
        self.shared = make(root.absolute() / name)
        self.job_id = f"{clock_ticks()}-{secrets.token_hex(8)}"
        for number in itertools.count():
            self.path = make(self.shared / f"slot-{number}")
            if self._take():
                return

    def shared_in_memory(self) -> Path:
        """Returns a second shared folder, which no other writer's logs or checkpoints fill."""
        with suppress(OSError):
            return make(own_folder(_MEMORY) / self.shared.name)
        return make(self.shared / "memory")

    def clear_beside(self, kept: Path, pattern: str) -> None:
        """Clears what earlier jobs have left beside a path in a shared folder."""
        self.clear([each for each in kept.parent.glob(pattern) if each != kept])

    def clear(self, paths: list[Path]) -> None:
        """Deletes files and folders that jobs share, unless another job is running."""
        if not any((x / "job").is_symlink() for x in self.shared.glob("slot-*") if x != self.path):
            for path in paths:
                shutil.rmtree(path, ignore_errors=True)
                path.unlink(missing_ok=True)

    def release(self) -> list[Process]:
        """Frees the slot, unless processes of the job live on. Returns those."""
        if not (survivors := list(_processes_of(self.job_id))):
            (self.path / "job").unlink(missing_ok=True)
        os.close(self._lock)
        return survivors

    def _take(self) -> bool:
        if not (descriptor := lock(self.path / "lock", fcntl.LOCK_EX | fcntl.LOCK_NB)):
            return False
        # The job inherits the lock, but its children may close it. So the slot names its job too,
        # in a link, which needs no room on the disk.
        link = self.path / "job"
        with suppress(FileNotFoundError):
            if any(_processes_of(str(link.readlink()))):
                os.close(descriptor)
                return False
            link.unlink()
        link.symlink_to(self.job_id)
        self._lock = descriptor
        os.set_inheritable(descriptor, True)
        return True


def _processes_of(job_id: str) -> Iterator[Process]:
    newer = started_since(int(job_id.partition("-")[0]))
    return (each for each in newer if job_id_in(each.read_variables()) == job_id)
