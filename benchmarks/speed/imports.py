"""`convcache import`, and `import convcache`."""

import compileall
import subprocess
import sys
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import convcache
from servers import Running
from speed.data import parse_plainly
from speed.timing import Way, interleave, megabytes, report, seconds


def import_command(address: str, path: Path, namespace: str = "default") -> list[str]:
    place = "--server", address, "--namespace", namespace
    return [sys.executable, "-m", "convcache", *place, "import", str(path)]


def load_file(servers: Mapping[str, Running], path: Path) -> None:
    """Imports the file into each empty server. The faster of two plain parses is the baseline."""
    for name, server in servers.items():
        before = seconds(partial(parse_plainly, path))
        began, peak = time.perf_counter(), 0
        command = import_command(server.address, path)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                peak = megabytes(process.pid) or peak
                time.sleep(0.05)
        took = time.perf_counter() - began
        if process.returncode:
            raise RuntimeError("the import failed")
        parse = min(before, seconds(partial(parse_plainly, path)))
        report(f"Import into {name}", {name: [took], "a plain parse": [parse]}, "a plain parse")
        print(f"  peak memory: command {peak} MB, server {megabytes(server.pid)} MB")


def load_module(rounds: int) -> None:
    """Times imports in new interpreters, without the interpreter's own start-up."""
    compileall.compile_dir(Path(convcache.__file__).parent, quiet=1)  # As pip has done for grpc.
    statements = {
        "convcache": "import convcache",
        "convcache, and connect": "import convcache; convcache.connect()",
        "grpc": "import grpc",
    }
    laps: dict[str, list[float]] = {name: [] for name in statements}

    def way(name: str) -> Way:
        program = f"from time import time; t = time(); {statements[name]}; print(time() - t)"
        command = [sys.executable, "-c", program]
        return lambda: lambda: laps[name].append(float(subprocess.check_output(command)))

    interleave({name: way(name) for name in statements}, rounds)
    report("Importing the module", {name: times[1:] for name, times in laps.items()}, "grpc")
