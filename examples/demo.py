"""Runs job.py twice under `convcache run`, with no server. It tunes only the first time."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path


def convcache(*arguments: str) -> None:
    print("\n$ convcache", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "convcache", *arguments], cwd=EXAMPLES, check=True)


EXAMPLES = Path(__file__).parent
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

# The demo leaves your own cache alone. Its server stops when this folder is deleted.
with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    os.environ.update(XDG_CACHE_HOME=folder, CONVCACHE_SERVER="local")
    convcache("run", "--", "python", "job.py")
    convcache("run", "--", "python", "job.py")
    convcache("list")
    convcache("show", "--input", "1x4x64x64", "--filter", "4x4x21x21")
    convcache("stats")
