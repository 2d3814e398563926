"""Guesses which XLA the job will use, from the packages installed beside its program or ours."""

import importlib.metadata
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

# JAX comes first, since its users often have TensorFlow just to read data.
_FIRST_WITH_ENTRY_VERSIONS = {"jaxlib": [0, 6], "tensorflow": [2, 20]}


class InstalledXla(NamedTuple):
    is_jax: bool = False
    knows_entry_versions: bool = True
    """An older XLA takes two versions of a key for a duplicate, and fails the compile."""


def installed_xla(program: str) -> InstalledXla:
    prefix = Path(shutil.which(program) or sys.executable).parent.parent
    path = [*map(str, prefix.glob("lib/python3*/site-packages")), *sys.path]
    for package, first in _FIRST_WITH_ENTRY_VERSIONS.items():
        for found in importlib.metadata.distributions(name=package, path=path):
            version = list(map(int, re.findall("[0-9]+", found.version)))
            return InstalledXla(package == "jaxlib", version >= first)
    return InstalledXla()
