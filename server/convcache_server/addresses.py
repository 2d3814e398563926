"""The HOST:PORT address that a server listens on."""

import errno
import socket
from typing import NamedTuple

from convcache._core.checks import is_loopback
from convcache_server.errors import StartupError


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        if not (host and port.isdecimal() and int(port) < 65536):
            raise ValueError("it must be HOST:PORT, as in 127.0.0.1:7411")
        return cls(host, int(port))

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    def check_free(self) -> None:
        """Raises StartupError if any address of the host name has the port in use.

        gRPC only needs one of them: it would listen on ::1 while another server has 127.0.0.1.
        """
        try:
            found = socket.getaddrinfo(self.host.strip("[]"), self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            # gRPC has its own resolver, and will report a name that it cannot resolve either.
            return
        for family, *_, address in found:
            try:
                socket.create_server(address, family=family).close()
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise self.cannot_listen() from None

    def cannot_listen(self) -> StartupError:
        return StartupError(
            f"cannot listen on {self}: the port is taken, or the host is not this machine"
        )

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"
