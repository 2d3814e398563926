"""The Unix socket on which a job's hooks reach `run`. channel.c is the other end.

A thread of the job connects, and sends packets. Each is one byte and then a JSON list of events. If
the byte is "?", the thread waits for the reply to the last event: for C, 64-bit integers. If `run`
hangs up, the thread carries on alone.
"""

import errno
import json
import math
import os
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from convcache._run.ledger import unserved

Event = dict[str, Any]
"""It has the `library` that it is for, the name of the `event`, and that event's own fields."""

VARIABLE = "CONVCACHE_CHANNEL"
MAX_PACKET = 2**16


class Connection:
    """One thread's connection. It is an iterator of events, until either side hangs up."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._is_waiting = connected, False
        credentials = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.pid, self.uid, _ = struct.unpack("iII", credentials)
        self._events = self._receive()

    def __iter__(self) -> Iterator[Event]:
        return self._events

    def reply(self, reply: Sequence[int] | bytes) -> None:
        """Replies to the latest event, if the job waits for that."""
        if self._is_waiting:
            self._is_waiting = False
            data = reply if isinstance(reply, bytes) else struct.pack(f"{len(reply)}q", *reply)
            with suppress(ConnectionError):
                self._socket.send(data, socket.MSG_NOSIGNAL)

    def hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _receive(self) -> Iterator[Event]:
        with suppress(ConnectionError):
            while packet := self._socket.recv(MAX_PACKET):
                *earlier, last = json.loads(packet[1:])
                yield from earlier
                self._is_waiting = packet.startswith(b"?")
                yield last
                self.reply([0])


class Channel:
    """Calls `handle` on a new thread for each connection from the job, with its first event."""

    def __init__(
        self,
        handle: Callable[[Connection, Event], None],
        patience: float,
        is_in_the_job: Callable[[int], object] = lambda _: False,
    ) -> None:
        """Opens the socket. A job stops asking once a reply has taken `patience` seconds.

        It serves this user's processes, and those of another user whose id `is_in_the_job`.
        """
        name = f":convcache-{secrets.token_hex(16)}"
        self.variable = VARIABLE, f"{math.ceil(patience)}{name}"
        self._handle, self._is_in_the_job = handle, is_in_the_job
        self._open: dict[threading.Thread, Connection] = {}
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(f"\0{name}")
        self._listener.listen(socket.SOMAXCONN)
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._accepting.start()

    def close(self) -> None:
        """Hangs up on everyone, and waits for their threads."""
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
            self._accepting.join(1)
        self._listener.close()
        for thread, connection in self._open.copy().items():
            connection.hang_up()
            thread.join()

    def _accept(self) -> None:
        # After a lasting error, closing the listener tells the job at once that nobody will reply.
        with suppress(OSError, RuntimeError), self._listener:
            while True:
                try:
                    connected, _ = self._listener.accept()
                except OSError as error:
                    if error.errno not in (errno.EMFILE, errno.ENFILE, errno.ECONNABORTED):
                        raise
                    time.sleep(0.1)
                    continue
                threading.Thread(target=self._serve, args=[connected], daemon=True).start()

    def _serve(self, connected: socket.socket) -> None:
        with connected:
            connection = self._open[threading.current_thread()] = Connection(connected)
            try:
                # Anyone can connect to an abstract name.
                is_ours = connection.uid == os.geteuid() or self._is_in_the_job(connection.pid)
                if is_ours and (first := next(iter(connection), None)):
                    self._handle(connection, first)
            except Exception as error:
                unserved.warning("a convolution runs without the cache: %r", error)
            finally:
                del self._open[threading.current_thread()]
