"""Guesses which XLA the job will use, from the packages installed beside its Python or ours."""

import importlib.metadata
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from convcache._run.variables import script_in

# JAX comes first, since its users often have TensorFlow just to read data.
_FIRST_WITH_ENTRY_VERSIONS = {"jaxlib": [0, 6], "tensorflow": [2, 20]}
_FIRST_WITH_A_DIRECTORY = {"jaxlib": [0, 10]}
_CUDA_PLUGINS = "jax-cuda12-pjrt", "jax-cuda13-pjrt"
_PYTHON = re.compile(r"[\w./+-]+/bin/(?:python[\d.]*|activate)\b")


class InstalledXla(NamedTuple):
    is_jax: bool = False
    knows_entry_versions: bool = True
    """An older XLA takes two versions of a key for a duplicate, and fails the compile."""
    takes_a_directory: bool = False
    """Whether it is known to ask for each key's file. A flag that it lacks would abort the job."""


def installed_xla(command: Sequence[str]) -> InstalledXla:
    for path in _search_paths(command):
        for package, first in _FIRST_WITH_ENTRY_VERSIONS.items():
            if version := _version(package, path):
                is_cuda = package != "jaxlib" or any(_version(x, path) for x in _CUDA_PLUGINS)
                asks = is_cuda and version >= _FIRST_WITH_A_DIRECTORY.get(package, [sys.maxsize])
                return InstalledXla(package == "jaxlib", version >= first, asks)
    return InstalledXla()


def _search_paths(command: Sequence[str]) -> Iterator[list[str]]:
    """Yields the packages of each Python that the command may run, the likeliest first."""
    program = shutil.which(command[0]) or command[0]
    texts = (script_in(word) or word for word in (program, *command[1:]))
    added = list(filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    named = (path for text in texts for path in _PYTHON.findall(text))
    for each in filter(None, dict.fromkeys([*named, program, shutil.which("python3")])):
        yield [*added, *map(str, Path(each).parent.parent.glob("lib/python3*/*-packages"))]
    yield sys.path


def _version(package: str, path: list[str]) -> list[int]:
    found = next(iter(importlib.metadata.distributions(name=package, path=path)), None)
    return list(map(int, re.findall("[0-9]+", found.version))) if found else []
