"""The errors that a call to the server, or a worker's tuning, can raise."""

from collections.abc import Iterable

from convcache.v1.service_pb2 import WriteResult


class Error(Exception):
    """A call to the server failed.

    Raised directly for what no subclass covers: a missing or revoked token, unreadable TLS files,
    or an internal error in the server.
    """


class UnavailableError(Error):
    """The server is down, overloaded or too slow. The call is safe to retry later."""


class UnreachableError(UnavailableError):
    """One replica failed before the deadline, so another may still answer in time."""


class SilenceError(UnavailableError):
    """One replica let the deadline pass without a word."""


class BadRequestError(Error, ValueError):
    """The server rejected an argument, such as a pin on a name that the entry lacks."""


class ForbiddenError(Error):
    """The token's role or namespaces do not allow the call, or the namespace is frozen."""


class CannotTuneError(Exception):
    """This machine cannot tune a wanted problem. The message says why."""


def refusals(results: Iterable[WriteResult]) -> list[Error]:
    """Returns an error for each item of a write that the server refused."""
    return [
        Error(f"the convcache server refused a write: {result.error.message}")
        for result in results
        if result.HasField("error")
    ]
