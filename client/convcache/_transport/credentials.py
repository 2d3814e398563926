"""The client's token and TLS settings."""

import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from convcache._core.checks import InvalidInputError, is_loopback
from convcache._errors import Error

PathArgument = str | os.PathLike[str]

_SWITCHES = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off", ""), False),
}
_TLS_DETAILS = "tls_ca", "tls_cert", "tls_key", "tls_server_name"
_NOT_A_PATH = "a PEM text given in place of a path"


class _Secret(str):
    """A string that stays out of reprs, and so out of tracebacks that show local variables."""

    def __repr__(self) -> str:
        return "'<hidden>'"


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
    unclear: tuple[tuple[str, str], ...] = ()
    """The switches that are neither true nor false. Nothing is sent while there is one."""
    token_is_from_variable: bool = False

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

        switches, unclear = {}, []
        for name in ("cleartext_token", "tls"):
            value = given.get(name)
            word = text(name) if value is None or isinstance(value, str) else str(bool(value))
            switches[name] = _SWITCHES.get(word.strip().lower(), False)
            if word.strip().lower() not in _SWITCHES:
                unclear.append((name, word))

        # A private key that was given as text, by mistake, must not reach a message or a pickle.
        details = {
            name: _NOT_A_PATH if "-----" in text(name) else text(name) for name in _TLS_DETAILS
        }
        if given.get("tls") is not None and not (switches["tls"] or unclear):
            # The argument overrides the variables, but must not silently cancel another argument.
            if clash := next((name for name in details if given.get(name)), None):
                raise InvalidInputError(f"{clash} needs TLS, but tls is false")
            details = dict.fromkeys(details, "")
        # A token that was read from a file often ends in a newline.
        token = _Secret(text("token").strip())
        return cls(
            token,
            switches["cleartext_token"],
            switches["tls"] or any(details.values()),
            **details,
            unclear=tuple(unclear),
            token_is_from_variable=token == os.environ.get("CONVCACHE_TOKEN", "").strip(),
        )

    def arguments(self) -> dict[str, Any]:
        """Returns the arguments of `connect` that give these credentials in any process.

        They go into pickles, and so into checkpoints. A token that $CONVCACHE_TOKEN holds is
        therefore left out, and the other process reads its own variable.
        """
        arguments = asdict(self)
        arguments["token"] = None if arguments.pop("token_is_from_variable") else str(self.token)
        unclear = dict(arguments.pop("unclear"))
        return arguments | unclear

    def metadata(self, target: str) -> tuple[tuple[str, str], ...]:
        """Returns the authorization header. Raises `Error` if it is unsafe to send to `target`."""
        for name, word in self.unclear:
            raise Error(
                f"not connecting to {target}: CONVCACHE_{name.upper()}, or the argument {name}, is"
                f" {word[:40]!r}. It must be 1, true, yes or on, or else 0, false, no or off"
            )
        if not self.token:
            return ()
        if not re.fullmatch("[!-~]{1,1024}", self.token):
            raise Error("the convcache token has spaces, or other characters that no token has")
        if not (self.tls or self.cleartext_token or _is_on_this_machine(target)):
            raise Error(
                f"not sending the convcache token to {target} in clear text. Turn TLS on"
                " (CONVCACHE_TLS=1, or CONVCACHE_TLS_CA), or allow it (CONVCACHE_CLEARTEXT_TOKEN=1)"
            )
        return (("authorization", _Secret(f"Bearer {self.token}")),)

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
        raise Error(f"cannot read {path}, for TLS: {error.strerror}") from None
    if b"-----BEGIN" not in content:
        raise Error(f"{path} is not a PEM file, as TLS needs")
    return content


def _is_on_this_machine(target: str) -> bool:
    if target.startswith("unix:"):
        return True
    addresses = re.sub("^(ipv4:|ipv6:|dns:///)", "", target).split(",")
    return all(is_loopback(address.rpartition(":")[0]) for address in addresses)
