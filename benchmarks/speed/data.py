"""A MIOpen find-db to load, and the problems that it holds."""

import bz2
import random
from pathlib import Path

from convcache import Environment, Problem
from convcache._formats.miopen.keys import parse_key

NAME = "gfx90a68.HIP.fdb.txt.bz2"
ENVIRONMENT = Environment("gfx90a68", "miopen")

_SOLVERS = ("ConvBinWinogradRxSf3x2", "GemmFwdRest", "ConvOclDirectFwd", "ConvDirectNaiveConvFwd")


def parse_plainly(path: Path) -> dict[str, list[tuple[str, float, int, str]]]:
    """Parses the file without checking or storing anything, as the baseline of an import."""
    found: dict[str, list[tuple[str, float, int, str]]] = {}
    with bz2.open(path, "rt") as file:
        for line in file:
            key, _, items = line.strip().partition("=")
            found[key] = candidates = []
            for item in items.split(";"):
                solver, _, values = item.partition(":")
                time, workspace, algorithm = values.split(",")
                candidates.append((solver, float(time), int(workspace), algorithm))
    return found


def problems_in(path: Path) -> list[Problem]:
    return [Problem(parse_key(key)) for key in parse_plainly(path)]


def generate(folder: Path, keys: int) -> Path:
    """Writes made-up keys and times, in lines about as long as AMD's."""
    draw = random.Random(0)
    with bz2.open(folder / NAME, "wt") as file:
        for number in range(keys):
            c, k, side = 8 * (number % 100 + 1), 8 * (number // 100 + 1), draw.randint(7, 224)
            key = f"{c}-{side}-{side}-3x3-{k}-{side}-{side}-32-1x1-1x1-1x1-0-NCHW-FP16-F"
            items = (
                f"{solver}:{draw.expovariate(1):.6g},{draw.choice([0, c * side * side * 18])}"
                ",miopenConvolutionFwdAlgoDirect"
                for solver in draw.sample(_SOLVERS, draw.choice([3, 3, 4]))
            )
            print(f"{key}={';'.join(items)}", file=file)
    return folder / NAME
