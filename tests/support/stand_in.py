"""A job that treats its files as MIOpen and XLA do. Its arguments are Python statements to run."""

import json
import os
import re
import sys
import time
from pathlib import Path

from support.miopen import FIND_DB, KEY

DATABASE = Path(os.environ["MIOPEN_USER_DB_PATH"])


def flag(name):
    return Path(re.search(rf"--xla_gpu_{name}='?([^ ']+)", os.environ["XLA_FLAGS"])[1])


def append(text, name=FIND_DB):
    with (DATABASE / name).open("a") as file:
        file.write(text)


def find(batch, solver="ConvFresh", name=FIND_DB):
    """Prints what the database picks. On a miss it tunes, and `solver` wins."""
    key, path = KEY.replace("-32-", f"-{batch}-"), DATABASE / name
    for line in path.read_text().splitlines() if path.exists() else []:
        if line.startswith(key + "="):
            items = [re.split("[:,]", item) for item in line.partition("=")[2].split(";")]
            return say("hit", min(items, key=lambda item: float(item[1]))[0])
    family = "miopenConvolutionFwdAlgoDirect"
    append(f"{key}=ConvSlow:9,0,{family};{solver}:0.5,0,{family}\n", name)
    return say("tuned", solver)


def compile(batch, algo_id=5, is_new=False, load=True):
    """Prints what the loaded results pick, tuning on a miss. Then dumps all results."""
    from support import xla  # Imported late, since most jobs never compile.

    if load and not held:
        held.extend(xla.load(flag("load_autotune_results_from"))[is_new])
    key = xla.batch_key(batch)
    if is_new:
        from convcache._formats.xla.hashes import of_key

        tuned = xla.new(xla.engine(algo_id), of_key(key))
        found = [entry for entry in held if entry.key.target == tuned.key.target]
    else:
        tuned = xla.legacy({**xla.engine(algo_id), "run_time": {"nanos": 500}}, key)
        for entry in held:
            entry.version = entry.version or tuned.version
        found = [entry for entry in held if (entry.hlo, entry.version) == (key, tuned.version)]
    held.extend([] if found else [tuned])
    xla.write(flag("dump_autotune_results_to"), *held)
    say("hit" if found else "tuned", xla.ids(found or [tuned])[0])


def whole_dump(algo_id):
    """Returns the bytes of a dump with one entry."""
    from support import xla

    return xla.write(Path("whole.pb"), xla.legacy(xla.engine(algo_id))).read_bytes()


def say(*facts):
    print(json.dumps(facts, default=str), flush=True)


def wait():
    """Waits until the test sends a line."""
    say("waiting")
    sys.stdin.readline()


def sleep():
    say("waiting")
    time.sleep(300)


held = []
if __name__ == "__main__":
    exec("\n".join(sys.argv[1:]))
