"""The hashes by which the new format names a legacy device and a legacy convolution key."""

import re
from importlib.util import find_spec

AVAILABLE = find_spec("farmhash") is not None
if AVAILABLE:
    import farmhash


def is_hash(key: str) -> bool:
    """Returns whether a key can be one of the new format, and is not HLO text."""
    return bool(re.fullmatch(r"\w{1,200}", key, re.ASCII))


def of_device(device: str) -> str:
    """Returns the hash of a legacy device string without its DNN version."""
    return format(farmhash.fingerprint64(device.encode(errors="replace")), "016x")


def of_key(key: str) -> str:
    """Returns the hash of a custom call's key. The two formats print fusions differently."""
    low, high = farmhash.fingerprint128(key)
    return f"{high:016x}{low:016x}"
