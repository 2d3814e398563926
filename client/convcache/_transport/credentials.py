"""The client's token and TLS settings."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from convcache._core.checks import InvalidInputError
from convcache._core.hosts import is_loopback
from convcache._errors import Error

PathArgument = str | os.PathLike[str]


@dataclass(frozen=True)
class Credentials:
    """The security arguments of `connect`. Files are read at the first call, not before."""

    token: str = field(default="", repr=False)
    cleartext_token: bool = False
    tls: bool = False
    tls_ca: str = ""
    tls_cert: str = ""
    tls_key: str = ""
    tls_server_name: str = ""

    @classmethod
    def resolve(cls, **given: PathArgument | bool | None) -> "Credentials":
        """Fills in each missing argument from its variable: `tls_ca` from CONVCACHE_TLS_CA."""

        def text(name: str) -> str:
            value = given.get(name)
            if value is None:
                return os.environ.get(f"CONVCACHE_{name.upper()}", "")
            if not isinstance(value, str | os.PathLike):
                raise InvalidInputError(f"{name} must be a string")
            return os.fspath(value)

        def flag(name: str) -> bool:
            value = given.get(name)
            return (
                text(name).lower() in ("1", "true", "yes", "on") if value is None else bool(value)
            )

        names = "tls_ca", "tls_cert", "tls_key", "tls_server_name"
        details = ["" if given.get("tls") is False else text(name) for name in names]
        # A token that was read from a file often ends in a newline.
        return cls(
            text("token").strip(), flag("cleartext_token"), flag("tls") or any(details), *details
        )

    def metadata(self, target: str) -> tuple[tuple[str, str], ...]:
        """Returns the authorization header. Raises `Error` if it is unsafe to send to `target`."""
        if not self.token:
            return ()
        if not re.fullmatch("[!-~]{1,1024}", self.token):
            raise Error("the convcache token has spaces, or other characters that no token has")
        if not (self.tls or self.cleartext_token or _is_on_this_machine(target)):
            raise Error(
                f"not sending the convcache token to {target} in clear text. Turn TLS on"
                " (CONVCACHE_TLS=1, or CONVCACHE_TLS_CA), or allow it (CONVCACHE_CLEARTEXT_TOKEN=1)"
            )
        return (("authorization", f"Bearer {self.token}"),)

    def pems(self) -> tuple[bytes | None, bytes | None, bytes | None] | None:
        """Returns the contents of the CA, key and certificate files, or None without TLS."""
        if bool(self.tls_cert) != bool(self.tls_key):
            raise Error("mutual TLS needs both CONVCACHE_TLS_CERT and CONVCACHE_TLS_KEY")
        if not self.tls:
            return None
        return _read_pem(self.tls_ca), _read_pem(self.tls_key), _read_pem(self.tls_cert)


def _read_pem(path: str) -> bytes | None:
    if not path:
        return None
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        # The path is left out if it looks like the key itself.
        shown = "a PEM text given in place of a path" if "-----" in path else path
        raise Error(f"cannot read {shown}, for TLS: {error.strerror}") from None
    if b"-----BEGIN" not in content:
        raise Error(f"{path} is not a PEM file, as TLS needs")
    return content


def _is_on_this_machine(target: str) -> bool:
    if target.startswith("unix:"):
        return True
    addresses = re.sub("^(ipv4:|ipv6:|dns:///)", "", target).split(",")
    return all(is_loopback(address.rpartition(":")[0]) for address in addresses)
