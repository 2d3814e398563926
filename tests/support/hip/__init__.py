"""The real MIOpen, from Debian sid, on a stand-in for HIP."""

import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

SOURCES = Path(__file__).parent
ROOT = Path(os.environ.get("FRAMEWORK_VENVS", sys.prefix), "miopen").absolute()

_STOOD_IN_FOR = "hip|roc"


def find_library():
    """Returns the MIOpen that `make frameworks` unpacks, or None."""
    return next(ROOT.glob("usr/lib/*/libMIOpen.so.1"), None)


def compile_c(output, *arguments):
    options = "-D_GNU_SOURCE", "-O1", "-Wall", "-Wextra", "-Werror", f"-idirafter{ROOT}/usr/include"
    subprocess.run(["cc", *options, "-o", output, *arguments], check=True)
    return output


def build(folder):
    """Builds the stand-in. Returns the command of a job, which takes statements to run."""
    library, runtime = find_library(), folder / "runtime.so"
    headers = subprocess.check_output(["objdump", "-p", library], text=True)
    imported = subprocess.check_output(["nm", "-D", "--undefined-only", library], text=True)
    versions = defaultdict(list)
    for name, version in re.findall(rf"U ((?:{_STOOD_IN_FOR})\w+)@?(\S*)", imported):
        versions[version].append(name)
    script = (
        f"{version} {{ {'; '.join(names)}; }};" for version, names in versions.items() if version
    )
    (folder / "versions").write_text("\n".join(script))
    # Whatever runtime.c leaves out just succeeds.
    names = (name for each in versions.values() for name in each)
    rest = (f"__attribute__((weak)) int {name}(void) {{ return 0; }}" for name in names)
    (folder / "rest.c").write_text("\n".join(rest))

    shared, sources = ("-shared", "-fPIC"), (SOURCES / "runtime.c", folder / "rest.c")
    compile_c(runtime, *shared, *sources, f"-Wl,--version-script={folder}/versions")
    for needed in re.findall(rf"NEEDED +(lib(?:amd)?(?:{_STOOD_IN_FOR})\S+)", headers):
        (folder / needed).symlink_to(runtime)
    compile_c(folder / "linked.so", *shared, SOURCES / "linked.c", library)

    [loader] = library.parent.glob("ld-linux*")
    paths = "--preload", runtime, "--library-path", f"{folder}:{library.parent}"
    return [loader, *paths, Path(sys.executable).resolve(), "-S", SOURCES / "job.py"]


def write_driver(folder, job):
    """Writes a MIOpenDriver that runs its line in the real MIOpen, with the command `job`."""
    words = "env", "STAND_IN_JOB=" + "\n".join(map(str, job)), sys.executable, SOURCES / "driver.py"
    (path := folder / "MIOpenDriver").write_text(
        f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"'
    )
    path.chmod(0o755)
    return path
