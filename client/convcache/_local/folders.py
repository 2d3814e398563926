"""The folders that convcache keeps for one user on one host, and the locks on files in them."""

import fcntl
import itertools
import os
import secrets
import socket
import stat
import time
import weakref
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

# A program that was started with a standard stream closed must not find a lock in its place.
_FIRST_FREE_DESCRIPTOR = 10
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_TRIES, _RETRY_SECONDS = 5, 0.01


def own_folder(parent: Path | None = None) -> Path:
    """Returns this user's folder in a shared one, after checking that nobody else can write to it.

    The default is not in the home directory, which hosts often share. $TMPDIR serves only where
    /tmp is read-only, since schedulers set it anew for each job.
    """
    places = map(Path, ("/tmp", os.environ.get("TMPDIR") or "/tmp", "/dev/shm"))
    parent = parent or next((each for each in places if os.access(each, os.W_OK)), Path("/tmp"))
    folder = make(parent.absolute() / f"convcache-{os.getuid()}")
    found = folder.lstat()
    if found.st_uid != os.getuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"others can write to {folder}; remove it, or give --folder")
    folder.chmod(_mode())
    return folder


def make(folder: Path) -> Path:
    """Makes a folder that a job can enter, unless it exists. Root's job may change to any user."""
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700, parents=True)
        folder.chmod(_mode())
    return folder


def lock(path: Path, mode: int) -> int | None:
    """Returns a descriptor that holds a lock on a file, or None if `mode` may not wait for that."""
    with path.open("a+") as file, suppress(BlockingIOError):
        fcntl.flock(file, mode)
        return fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, _FIRST_FREE_DESCRIPTOR)
    return None


class DataFolder:
    """This host's folder in the user's cache folder. No other host uses it while this object lives.

    SQLite is not safe to write from two hosts. So the folder has the host's name, and a host whose
    name is in use takes the next. A user who cannot write to their home gets a temporary folder.
    """

    def __init__(self) -> None:
        try:
            self.path, self.lock = _take_folder_in(_cache_home() / "convcache")
        except (OSError, RuntimeError):
            self.path, self.lock = _take_folder_in(own_folder() / "local")
        weakref.finalize(self, os.close, self.lock)
        self.is_new = False
        with suppress(FileExistsError):  # A link appears whole, and needs no room on the disk.
            (self.path / "secret").symlink_to(secrets.token_hex(16))
            self.is_new = True
        self.secret = str((self.path / "secret").readlink())
        """No other user knows it, and a folder that is deleted and made again has another."""


def _cache_home() -> Path:
    given = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return given if given.is_absolute() else Path.home() / ".cache"


def _take_folder_in(parent: Path) -> tuple[Path, int]:
    # Under `sudo -E` the home is another user's, who could not change the files that root made.
    if next(x for x in (parent, *parent.parents) if x.exists()).stat().st_uid not in (
        0,
        os.getuid(),
    ):
        raise PermissionError(f"{parent} is another user's")
    host, ours = quote(socket.gethostname(), safe=""), f"in-use-{_BOOT_ID.read_text().strip()}"
    numbers = itertools.count(1)
    while True:
        folder = parent / (f"{host}+{number}" if (number := next(numbers)) > 1 else host)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.stat().st_uid != os.getuid():
            raise PermissionError(f"{folder} is another user's")
        # Each host locks its own file first, so of two that come together, one sees the other.
        if descriptor := lock(folder / ours, fcntl.LOCK_SH):
            if all(each.name == ours or _remove_if_free(each) for each in folder.glob("in-use-*")):
                return folder, descriptor
            os.close(descriptor)


def _remove_if_free(path: Path) -> bool:
    # Another process of this host may be making the same check, so a busy lock is tried again.
    for _ in range(_TRIES):
        if descriptor := lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
            path.unlink(missing_ok=True)
            os.close(descriptor)
            return True
        time.sleep(_RETRY_SECONDS)
    return False


def _mode() -> int:
    return 0o711 if os.geteuid() == 0 else 0o700
