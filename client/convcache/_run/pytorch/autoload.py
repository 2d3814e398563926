"""Runs inside the job, at the end of `import torch`. library.py puts a copy on the job's path.

An exception here would break that import. It needs nothing but the standard library until it has
started, since the job's Python may lack convcache.
"""

import json
import os
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

BUDGET, SUGGESTS = "CONVCACHE_TUNE_BUDGET", "CONVCACHE_TUNE_SUGGESTS"
# As in ../preload/channel.c.
_PATIENCE, _, _NAME = os.environ.get("CONVCACHE_CHANNEL", "").partition(":")


def start() -> None:
    try:
        from convcache.torch._under_run import tune_until_exit

        tune_until_exit(float(os.environ[BUDGET]), os.environ[SUGGESTS] == "1", connect)
        note = "started"
    except Exception as error:
        note = f"failed {error!r}"
    with suppress(OSError, ValueError), connect() as ask:
        ask({"event": "note", "note": note})


@contextmanager
def connect() -> Iterator[Callable[[dict[str, object]], bytes]]:
    """Yields a function that sends `run` an event, and returns its reply. Both raise `OSError`."""

    def ask(event: dict[str, object]) -> bytes:
        packet = json.dumps([{"library": "pytorch", **event}]).encode()
        channel.send(b"?" + packet, socket.MSG_NOSIGNAL)
        if reply := channel.recv(2**20):
            return reply
        raise ConnectionError("`convcache run` has hung up")

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as channel:
        channel.settimeout(int(_PATIENCE))
        channel.connect(f"\0:{_NAME}")
        _, user, _ = struct.unpack(
            "iII", channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        if user not in (0, os.geteuid()):
            raise ConnectionError("another user has taken the name of `convcache run`")
        yield ask
