"""Chooses the cache for a command that was given no address."""

import errno
import socket
from collections.abc import Callable
from contextlib import suppress

from convcache._core import local_cache
from convcache._local.folders import DataFolder

_MARK = "uses-server"
_NOBODY = errno.ECONNREFUSED, errno.ENETUNREACH, errno.EADDRNOTAVAIL


def choose_address(default: str, say: Callable[[str], None]) -> str:
    """Returns `default` if a server listens there or ever did, and otherwise the local cache's.

    A host that changed caches whenever its server was away would lose its pins and blocks.
    """
    host, _, port = default.rpartition(":")
    with socket.socket() as probe:
        probe.settimeout(1)
        # A server that is too busy to accept is still a server.
        listens = probe.connect_ex((host, int(port))) not in _NOBODY
    with suppress(OSError):
        folder = DataFolder()
        if listens:
            (folder.path / _MARK).touch()
        elif (folder.path / _MARK).exists():
            return default
        elif folder.is_new:
            say(f"no server is set, so results are kept on this host, in {folder.path}")
    return default if listens else local_cache.ADDRESS
