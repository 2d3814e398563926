"""Builds the library with the system's compiler, and preloads it."""

import ctypes
import hashlib
import os
import platform
import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from convcache._run.variables import Variables

PACKAGE = Path(__file__).parent
# With no versioned references to glibc, it also loads in a container that has an older one.
_LINKING = "-nodefaultlibs -Wl,--no-as-needed -l:libdl.so.2 -l:libpthread.so.0 -lgcc"
_COMPILING = "-std=gnu11 -D_GNU_SOURCE -O2 -fPIC -shared -fvisibility=hidden"
_BUILD_SECONDS = 60


def library(folder: Path, hooks: Sequence[Path]) -> Path:
    """Returns the library built beforehand, or else one in `folder`. Raises `OSError`."""
    prebuilt = PACKAGE / _file_name(hooks)
    path = prebuilt if prebuilt.exists() else folder.absolute() / prebuilt.name
    if re.search(r"[\s:$]", str(path)):
        raise OSError(f"LD_PRELOAD cannot name {path}; give another --folder")
    if not path.exists():
        build(folder, hooks)
    ctypes.CDLL(str(path))  # In the job, a library that does not load would stop every program.
    return path


def build(folder: Path, hooks: Sequence[Path]) -> Path:
    """Compiles the folders `hooks` into `folder`, with $CC or else `cc`. Raises `OSError`."""
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    # Ranks build at the same time, so each renames a finished file into place.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, _file_name(hooks))
        sources = _sources("*.c", hooks)
        try:
            subprocess.run(
                [*compiler, *_COMPILING.split(), "-o", built, *sources, *_LINKING.split()],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                check=True,
                timeout=_BUILD_SECONDS,
            )
        except FileNotFoundError:
            raise OSError(
                f"there is no C compiler ({compiler[0]}). Install one, or run"
                " `convcache build-preload` when the image is made"
            ) from None
        except subprocess.TimeoutExpired:
            raise OSError(f"{compiler[0]} took over {_BUILD_SECONDS} s") from None
        except subprocess.CalledProcessError as error:
            cause = re.search(r".*error.*", error.stderr) or re.search(r".*", error.stderr)
            raise OSError(f"{compiler[0]} failed: {cause and cause[0]}") from None
        built.chmod(0o755)
        return built.replace(folder / built.name)


def preload(path: Path, variables: Variables) -> None:
    """Changes a job's variables so that its programs load the library."""
    # It comes first, since it knows PyTorch by the address that a call comes from.
    variables.set("LD_PRELOAD", f"{path} {variables.users.get('LD_PRELOAD', '')}".strip())
    # A program built with AddressSanitizer otherwise refuses to start behind a preloaded library.
    options = variables.users.get("ASAN_OPTIONS", "")
    variables.set("ASAN_OPTIONS", f"verify_asan_link_order=0:{options}".rstrip(":"))


def _sources(pattern: str, hooks: Sequence[Path]) -> list[Path]:
    return sorted(path for folder in (PACKAGE, *hooks) for path in folder.glob(pattern))


def _file_name(hooks: Sequence[Path]) -> str:
    sources = b"".join(path.read_bytes() for path in _sources("*.[ch]", hooks))
    digest = hashlib.sha256(f"{_COMPILING} {_LINKING}".encode() + sources).hexdigest()
    return f"libconvcache-{digest[:12]}-{platform.machine()}.so"
