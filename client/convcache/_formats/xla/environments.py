"""Maps the device and versions of an XLA entry to an environment, and back."""

import re

from convcache._core.environment import Environment
from convcache._formats.xla import hashes

LIBRARY = "xla"

_DNN_PART = ", DNN version: "


def legacy(device: str, entry_version: int) -> Environment:
    device, _, dnn_version = device.partition(_DNN_PART)
    tags = {"format": "legacy", "entry_version": str(entry_version)}
    return Environment(device, LIBRARY, dnn_version, tags)


def new(device_hash: str, backend_version: str, explicit_version: str = "") -> Environment:
    tags = {"format": "new"} | ({"explicit_version": explicit_version} if explicit_version else {})
    return Environment(device_hash, LIBRARY, backend_version, tags)


def is_legacy(environment: Environment) -> bool:
    version = environment.tags.get("entry_version", "")
    is_number = bool(re.fullmatch("[0-9]{1,9}", version))
    return is_number and environment == legacy(device_string(environment), int(version))


def is_new(environment: Environment) -> bool:
    return environment == new(environment.device, environment.version, explicit(environment))


def device_string(legacy: Environment) -> str:
    return legacy.device + (_DNN_PART + legacy.version if legacy.version else "")


def entry_version(legacy: Environment) -> int:
    return int(legacy.tags["entry_version"])


def explicit(new: Environment) -> str:
    return new.tags.get("explicit_version", "")


def successor(environment: Environment) -> Environment | None:
    """Returns the new format's twin of a legacy environment. Needs a DNN version and pyfarmhash."""
    if is_legacy(environment) and environment.version and hashes.AVAILABLE:
        return new(hashes.of_device(environment.device), environment.version)
    return None


def is_on(environment: Environment, device: str) -> bool:
    """Returns whether an environment is on `device`, which the new format stores as a hash."""
    if environment.device == device:
        return True
    return (
        hashes.AVAILABLE and is_new(environment) and environment.device == hashes.of_device(device)
    )
