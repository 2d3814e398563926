"""Names this host's CPU, for use as the device of an environment."""

import functools
import platform
from contextlib import suppress
from pathlib import Path

# Appended to the name, since virtual machines report one name for several CPU generations, and Arm
# reports none.
_MODEL_FIELDS = ("cpu family", "model", "CPU implementer", "CPU part")


@functools.cache
def processor_name() -> str:
    fields = {}
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        lines = (line.partition(":") for line in first.splitlines())
        fields = {key.strip(): value.strip() for key, _, value in lines}
    name = fields.get("model name") or platform.processor() or platform.machine()
    model = "-".join(fields[field] for field in _MODEL_FIELDS if field in fields)
    return f"{name} ({model})" if model else name
