"""MIOpen's file names, the only record of a database's device and version."""

import re

from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment

LIBRARY = "miopen"

_DEFAULT_BACKEND = "HIP"
_PART = r"[A-Za-z0-9][\w.+-]*"
_DEVICE = r"gfx[0-9a-f]+(?:_(?:nosramecc|sramecc|xnack))*[0-9a-f]{0,3}(?:_\d*)?"
_KIND = re.compile(
    r"\.db|\.(?P<backend>HIP\w*|OpenCL)"
    r"(?:\.fdb|\.(?P<version>\d+_\d+_[\w.+-]+)(?<!\.fusion)\.(?:ufdb|udb))",
    re.ASCII,
)
_NAME = re.compile(rf"(?P<device>{_DEVICE})(?:{_KIND.pattern})\.txt", re.ASCII)


def environment_of(name: str, device: str | None, version: str | None) -> Environment | None:
    """Returns the environment that a file name implies, or None. The arguments override it."""
    if not device:
        intact = _NAME.fullmatch(name)
        if intact is None:
            return None
        device = intact["device"]
    # Even a changed name, such as that of a copy, often keeps the backend and the version.
    kind = _KIND.search(name)
    said = kind.groupdict() if kind else {}
    if version is None:
        version = said.get("version") or ""
    backend = said.get("backend") or _DEFAULT_BACKEND
    tags = {} if backend == _DEFAULT_BACKEND else {"backend": backend}
    return Environment(device, LIBRARY, version, tags)


def is_fusion_db(name: str) -> bool:
    return bool(re.search(r"\.fusion\.u?f?db\.txt$", name))


def file_names(environment: Environment) -> tuple[str, str]:
    """Returns the names under which MIOpen opens an environment's find-db and perf-db."""
    device, version = environment.device, environment.version
    backend = environment.tags.get("backend", _DEFAULT_BACKEND)
    if not all(re.fullmatch(_PART, part) for part in (device, backend, version) if part):
        raise InvalidInputError(f"{environment} cannot be spelled as a MIOpen file name")
    if version:
        return f"{device}.{backend}.{version}.ufdb.txt", f"{device}.{backend}.{version}.udb.txt"
    return f"{device}.{backend}.fdb.txt", f"{device}.db.txt"
