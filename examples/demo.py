"""Starts a server on a scratch database, and runs job.py against it: three at once, then one."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

JOB = Path(__file__).with_name("job.py")


def step(title: str, *arguments: str | Path, copies: int = 1) -> None:
    print(f"\n== {title}", flush=True)
    processes = [subprocess.Popen([sys.executable, *arguments]) for _ in range(copies)]
    statuses = [process.wait() for process in processes]
    if any(statuses):
        sys.exit("the demo failed")


# One thread each, or workers that share a few cores would time one another.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
# Unbuffered, `print` writes a line in two parts, and workers that end together would mix theirs.
os.environ.pop("PYTHONUNBUFFERED", None)

with tempfile.TemporaryDirectory() as folder:
    serve = [
        "serve",
        "--http=off",
        "--database",
        f"sqlite:///{folder}/demo.db",
        "--listen",
        "127.0.0.1:0",
    ]
    command = [sys.executable, "-m", "convcache_server", *serve]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            os.environ["CONVCACHE_SERVER"] = server.stdout.readline().split()[-1]
            step("Three workers find the cache empty, split the tuning, and agree", JOB, copies=3)
            step("A later job gets the same answers at once", JOB)
            step("convcache list", "-m", "convcache", "list")
            shapes = ["--input", "1x4x64x64", "--filter", "4x4x21x21"]
            step(f"convcache show {' '.join(shapes)}", "-m", "convcache", "show", *shapes)
            step("convcache stats", "-m", "convcache", "stats")
        finally:
            server.terminate()
