"""Maps the device and versions of an XLA entry to an environment, and back."""

import re

from convcache._core.environment import Environment
from convcache._formats.xla import hashes

LIBRARY = "xla"

BUILD, _TARGET = "build", "target"

_DNN_PART = ", DNN version: "


def legacy(device: str, entry_version: int) -> Environment:
    device, _, dnn_version = device.partition(_DNN_PART)
    tags = {"format": "legacy", "entry_version": str(entry_version)}
    return Environment(device, LIBRARY, dnn_version, tags)


def new(device_hash: str, backend_version: str, explicit_version: str = "") -> Environment:
    tags = {"format": "new"} | ({"explicit_version": explicit_version} if explicit_version else {})
    return Environment(device_hash, LIBRARY, backend_version, tags)


def described(device: str, device_hash: str, dnn_version: str, build: str) -> Environment:
    """Returns the one environment of all that a build of XLA picks in the new format.

    XLA's own files say too little for that, and are imported into one for each backend's version.
    """
    tags = {"format": "new", _TARGET: device_hash, BUILD: build}
    return Environment(device, LIBRARY, dnn_version, tags)


def is_legacy(environment: Environment) -> bool:
    version = environment.tags.get("entry_version", "")
    is_number = bool(re.fullmatch("[0-9]{1,9}", version))
    return is_number and environment == legacy(device_string(environment), int(version))


def is_new(environment: Environment) -> bool:
    device, version = environment.device, environment.version
    if build := environment.tags.get(BUILD):
        return environment == described(device, target(environment), version, build)
    return environment == new(device, version, explicit(environment))


def target(new: Environment) -> str:
    """Returns the hash by which XLA names the device."""
    return new.tags.get(_TARGET, new.device)


def device_string(legacy: Environment) -> str:
    return legacy.device + (_DNN_PART + legacy.version if legacy.version else "")


def entry_version(legacy: Environment) -> int:
    return int(legacy.tags["entry_version"])


def explicit(new: Environment) -> str:
    return new.tags.get("explicit_version", "")


def successor(environment: Environment) -> Environment | None:
    """Returns the environment that an import in the new format would put its convolutions in.

    For a legacy environment, that needs a DNN version and pyfarmhash.
    """
    if is_new(environment):
        return new(target(environment), environment.version, explicit(environment))
    if is_legacy(environment) and environment.version and hashes.AVAILABLE:
        return new(hashes.of_device(environment.device), environment.version)
    return None


def is_on(environment: Environment, device: str) -> bool:
    """Returns whether an environment is on `device`, which the new format stores as a hash."""
    if device in (environment.device, target(environment)):
        return True
    return (
        hashes.AVAILABLE and is_new(environment) and environment.device == hashes.of_device(device)
    )
