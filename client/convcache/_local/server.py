"""Starts the local cache's server when a client needs it. The server stops by itself."""

import fcntl
import hashlib
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from google.protobuf.message import DecodeError

from convcache._core import limits, local_cache
from convcache._core.local_cache import Listings
from convcache._errors import UnavailableError
from convcache._local.folders import DataFolder, lock, own_folder
from convcache._signals import SignalHandlers
from convcache.v1.service_pb2 import ListNamespacesResponse

_START_SECONDS, _RETRY_SECONDS = 10, 60
_COMMAND = sys.executable, "-m", "convcache_server", "local"
# The server outlives the job that starts it, and so gets none of that job's settings.
_KEPT_VARIABLES = "PYTHON", "LD_LIBRARY_PATH", "HOME", "LANG", "LC_"


class LocalServer:
    """The server of the local cache. It is thread-safe, and touches no file until it is used."""

    def __init__(self, address: str) -> None:
        """The `address` is "local", or the socket that `run` gave its job, and keeps running."""
        self.is_ours = address == local_cache.ADDRESS
        self._address, self._retry_at = address, 0.0

    @cached_property
    def folder(self) -> DataFolder:
        return DataFolder()

    @cached_property
    def is_installed(self) -> bool:
        return all(map(find_spec, local_cache.SERVER_MODULES))

    @cached_property
    def socket(self) -> Path:
        """Each installation of convcache has its own, so that an upgrade meets no old server."""
        if not self.is_ours:
            return Path(self._address.removeprefix("unix:"))
        code = Path(__file__).stat()
        facts = self.folder.path, self.folder.secret, __file__, code.st_ino, code.st_mtime_ns
        digest = hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
        return own_folder() / f"server-{digest}" / local_cache.SOCKET

    @contextmanager
    def in_use(self, timeout: float) -> Iterator[None]:
        """Waits until the server listens, and keeps it running. Raises `UnavailableError`."""
        handlers, seconds = SignalHandlers(), max(timeout, _START_SECONDS)
        with ExitStack() as stack:
            try:
                stack.enter_context(self.kept())
                give_up = time.monotonic() + seconds
                while not self._listens():
                    if not self.start():
                        raise UnavailableError(self._why_not_running())
                    if time.monotonic() > give_up:
                        raise UnavailableError(f"the local cache took over {seconds:g} s to start")
                    time.sleep(0.01)
            except OSError as error:
                handlers.raise_if_theirs(error)
                raise UnavailableError(f"the local cache cannot be used: {error}") from None
            self._retry_at = 0
            yield

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Keeps the server from stopping. Its idle time counts from the end of the block."""
        self.socket.parent.mkdir(mode=0o700, exist_ok=True)
        users = lock(self.socket.with_name(local_cache.USERS), fcntl.LOCK_SH) or -1
        try:
            yield
        finally:
            os.utime(users)
            fcntl.flock(users, fcntl.LOCK_UN)  # A forked child has a copy of the descriptor.
            os.close(users)

    def start(self) -> bool:
        """Starts the server, and does not wait. Returns whether it is running or on its way."""
        # The server inherits this lock, and holds it for as long as it lives.
        if not (running := lock(self.socket.with_name("running"), fcntl.LOCK_EX | fcntl.LOCK_NB)):
            return True
        try:
            if not (self.is_ours and self.is_installed) or time.monotonic() < self._retry_at:
                return False
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            with self._log.open("w") as log:
                # The shell ends at once, so the server is no child of the job, nor in its session.
                subprocess.run(
                    ["/bin/sh", "-c", '"$@" &', "sh", *_COMMAND, self.socket],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=self.folder.path,
                    env=_variables(),
                    pass_fds=[running, self.folder.lock],
                    start_new_session=True,
                )
            return True
        finally:
            os.close(running)

    def show_pages(self, port: int) -> NoReturn:
        """Replaces this process with a server that has the pages, on a loopback port."""
        if not self.is_installed:
            raise UnavailableError(self._why_not_running())
        self.socket.parent.mkdir(mode=0o700, exist_ok=True)
        own_socket, variables = self.socket.with_name(f"pages-{os.getpid()}"), _variables()
        os.set_inheritable(self.folder.lock, True)
        os.chdir(self.folder.path)
        os.execve(sys.executable, [*_COMMAND, str(own_socket), f"--pages={port}"], variables)

    def saved_listings(self) -> Listings | None:
        """Returns what the server would list, if none is running and that is known."""
        with suppress(OSError, ValueError, DecodeError):
            if not (self.is_ours and self.is_installed):
                return None
            if not (database := self.folder.path / local_cache.DATABASE).exists():
                return Listings(0, ListNamespacesResponse(), {})
            saved = Listings.from_json((self.folder.path / local_cache.LISTINGS).read_text())
            is_open = Path(f"{database}-wal").exists()
            return None if is_open or saved.written_ns != database.stat().st_mtime_ns else saved
        return None

    @property
    def _log(self) -> Path:
        return self.folder.path / "server.log"

    def _listens(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            return not probe.connect_ex(bytes(self.socket))

    def _why_not_running(self) -> str:
        if not self.is_ours:
            return "the local cache is not running, since the `convcache run` of this job has ended"
        if not self.is_installed:
            return f"the local cache needs the extra 'server': {local_cache.INSTALL_SERVER}"
        if shutil.disk_usage(self.folder.path).free < limits.MiB:  # The log may be cut short.
            return f"the local cache did not start. Make room on the disk of {self.folder.path}"
        last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        return f"the local cache did not start. {self._log} says: {last_line}"


def _variables() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if name.startswith(_KEPT_VARIABLES)}
    paths = filter(None, kept.get("PYTHONPATH", "").split(os.pathsep))
    return kept | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))}
