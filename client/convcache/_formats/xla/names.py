"""The names and contents of the files in XLA's cache directory, which has one for each key."""

import base64
import hashlib
from collections.abc import Iterator

from google.protobuf import text_format

from convcache._core.environment import Environment
from convcache._formats.xla import conversion, environments, hashes
from convcache._formats.xla.records import LegacyEntry, XlaEntry
from convcache.v1 import cache_pb2 as pb

# An entry without a version serves any. These cover each XLA that `run` gives a directory.
_ENTRY_VERSIONS = range(40, 72)


def is_new(name: str) -> bool:
    return name.endswith(".pb")


def of_entry(theirs: XlaEntry) -> str:
    if isinstance(theirs, LegacyEntry):
        return _legacy(theirs.device, theirs.hlo, theirs.version)
    target = theirs.key.target
    return _new(target.device, target.explicit_version, target.hlo_fingerprint)


def of_problem(environment: Environment, problem: pb.Problem) -> Iterator[str]:
    """Yields each name under which XLA may look for a stored problem."""
    if not environments.is_legacy(environment):
        yield _new(
            environments.target(environment), environments.explicit(environment), problem.variant
        )
        return
    own, device = environments.entry_version(environment), environments.device_string(environment)
    yield from (
        _legacy(device, problem.variant, each) for each in ([own] if own else _ENTRY_VERSIONS)
    )
    successor = environments.successor(environment)
    if successor and conversion.is_convertible(environment, pb.Entry(problem=problem)):
        yield _new(successor.device, "", hashes.of_key(problem.variant))


def contents(theirs: XlaEntry) -> bytes:
    if isinstance(theirs, LegacyEntry):
        return text_format.MessageToBytes(theirs.result)
    return theirs.SerializeToString(deterministic=True)


def _legacy(device: str, hlo: str, version: int) -> str:
    digest = hashlib.sha256(f"<key model='{device}', hlo='{hlo}', version={version}>".encode())
    return f"{base64.urlsafe_b64encode(digest.digest()).decode().rstrip('=')}.textproto"


def _new(*parts: str) -> str:
    return f"{'/'.join(filter(None, parts))}.pb"
