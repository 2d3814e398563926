"""Finds the job's processes in /proc, and reads what they have set, loaded and opened."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Positions among the fields of /proc/PID/stat that follow the name.
_PARENT, _START_TIME = 1, 19


class Process:
    """One process. Once it has ended, or if it is another user's, nothing new is seen of it."""

    def __init__(self, pid: int) -> None:
        self.pid, self._folder = pid, Path(f"/proc/{pid}")
        self.variables: dict[str, str] = {}
        """What it was started with, as `read_variables` last found them."""
        self._maps = b""
        self._first_seen = self._read_maps_at = time.monotonic()

    def read_variables(self) -> dict[str, str]:
        """Reads `variables` again, since it may now run another program."""
        with suppress(OSError):
            if block := (self._folder / "environ").read_text(errors="replace"):
                self.variables = dict(pair.partition("=")[::2] for pair in block.split("\0"))
        return self.variables

    def has_mapped(self, name: str) -> bool:
        """Returns whether it has loaded a library, or mapped a device, with this in its path."""
        return name.encode() in self._read_maps()

    def uses_without_the_hook(self, *libraries: str) -> bool:
        """Returns whether it has loaded all these libraries, and not the preloaded one."""
        maps = self._read_maps()
        return b"/libconvcache-" not in maps and all(each.encode() in maps for each in libraries)

    def open_files(self) -> Iterator[Path]:
        with suppress(OSError):
            for descriptor in (self._folder / "fd").iterdir():
                with suppress(OSError):
                    yield descriptor.readlink()

    def owner(self) -> tuple[int, int]:
        """Returns the user and the group that it acts as. Raises `OSError`."""
        lines = (self._folder / "status").read_text(errors="replace").splitlines()
        user, group = (int(x.split()[2]) for x in lines if x.startswith(("Uid:", "Gid:")))
        return user, group

    def stat(self, field: int) -> int:
        # The name before the fields is in brackets, and may hold any.
        return int((self._folder / "stat").read_bytes().rpartition(b")")[2].split()[field])

    def _read_maps(self) -> bytes:
        # Ever more rarely, since reading a process's map holds up its allocations.
        if (now := time.monotonic()) >= self._read_maps_at:
            self._read_maps_at = now + max((now - self._first_seen) / 20, 0.01)
            with suppress(OSError):
                # If the process ends while we read, the map is cut short. Its stack comes last.
                if b"[stack]" in (maps := (self._folder / "maps").read_bytes()):
                    self._maps = maps
        return self._maps


class Descendants:
    """The processes that this one has started, directly or not."""

    def __init__(self) -> None:
        self._known: dict[int, Process | None] = {}

    def __iter__(self) -> Iterator[Process]:
        alive = _alive()
        self._known = {pid: self._known[pid] for pid in alive if pid in self._known}
        return filter(None, map(self.find, alive))

    def find(self, pid: int) -> Process | None:
        if pid not in self._known and pid not in (0, os.getpid()):
            with suppress(OSError):
                parent = (process := Process(pid)).stat(_PARENT)
                self._known[pid] = process if parent == os.getpid() or self.find(parent) else None
        return self._known.get(pid)


def is_alive(pid: int) -> bool:
    return Path(f"/proc/{pid}").exists()


def clock_ticks() -> int:
    """Returns the time since the host started, in the unit of a process's start time."""
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))


def started_since(ticks: int) -> Iterator[Process]:
    """Yields the processes that are no older than this, even if their parents have ended."""
    for process in map(Process, _alive()):
        with suppress(OSError):
            if process.stat(_START_TIME) >= ticks:
                yield process


def _alive() -> list[int]:
    return sorted(int(name) for name in os.listdir("/proc") if name.isdecimal())  # noqa: PTH208
