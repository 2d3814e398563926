"""What one of the job's processes compiles for, and with."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from convcache._core.environment import Environment
from convcache._formats.xla import environments, hashes, names
from convcache._run.preload.channel import Event

_ATTRIBUTES = 7
# A library's first page has the id of its build.
_HEAD_BYTES = 4096


class Context(NamedTuple):
    devices: tuple[str, ...]
    """Each kind of GPU that it sees, as XLA describes one."""
    cudnn: str
    """cuDNN's version, or an empty string if that is not loaded."""
    build: str
    """Stands for XLA's own code generators, and for the release of CUDA."""

    @classmethod
    def of(cls, described: Event, pid: int) -> "Context":
        numbers, version = described["gpus"], described["cudnn"]
        gpus = (numbers[at : at + _ATTRIBUTES] for at in range(0, len(numbers), _ATTRIBUTES))
        devices = dict.fromkeys(_describe(*each) for each in gpus)
        cudnn = f"{version // 10_000}.{version // 100 % 100}.{version % 100}" if version else ""
        build = hashlib.sha256(str(described["cuda"]).encode())
        compiler = os.fsdecode(described["compiler"].encode("latin-1"))
        with suppress(OSError), Path(f"/proc/{pid}/root/{compiler}").open("rb") as file:
            build.update(file.read(_HEAD_BYTES))
        return cls(tuple(devices), cudnn, build.hexdigest()[:8])

    def environment_for(self, target: str) -> Environment:
        """Returns the environment of its new-format entries for the device with this hash."""
        checked = (x for x in self.devices if hashes.AVAILABLE and hashes.of_device(x) == target)
        return environments.described(next(checked, target), target, self.cudnn, self.build)

    def environment_of(self, name: str) -> Environment:
        """Returns the likeliest environment of the key that has this file name."""
        if names.is_new(name):
            return self.environment_for(name.partition("/")[0])
        return Environment(next(iter(self.devices), "unknown"), environments.LIBRARY, self.cudnn)

    def may_be_on(self, legacy: Environment) -> bool:
        """Returns whether a legacy environment can be this process's."""
        return self._may_have(legacy.device) and self.cudnn in ("", legacy.version)

    def rules_out(self, device: str) -> bool:
        """Returns whether a device is surely another kind of GPU. A hash does not tell."""
        return device.startswith("CUDA: ") and not self._may_have(device)

    def _may_have(self, device: str) -> bool:
        kinds = tuple(each.partition(" GPU clock")[0] for each in self.devices)
        return device.startswith(kinds or "")


def _describe(
    major: int, minor: int, cores: int, khz: int, memory_khz: int, bus: int, l2: int
) -> str:
    bandwidth = round(2 * memory_khz * bus / 8 / 1e6)
    return (
        f"CUDA: {major}.{minor}, Cores: {cores}, GPU clock: {khz / 1e6:g} GHz,"
        f" Memory bandwidth: {bandwidth} GB/s, L2 cache: {l2 / 2**20:g} MB"
    )
