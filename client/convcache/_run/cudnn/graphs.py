"""Reads the environment and the problem from the preloaded library's description of a graph."""

import hashlib
import json
import math
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from convcache import Environment, Problem
from convcache._core.checks import InvalidInputError
from convcache._core.environment import RESTRICTED, SMS
from convcache._run.preload.channel import Event
from convcache._run.preload.tensors import KINDS, is_dense

LIBRARY = "cudnn"

# cuDNN's numbers for a type, and for the type that PyTorch computes it in.
_DTYPES = {(0, 0): "f32", (1, 1): "f64", (2, 0): "f16", (9, 0): "bf16"}
_CROSS_CORRELATION = 1
_ERRATA = "CUDNN_ERRATA_JSON_FILE"
_USUAL_ALIGNMENT, _USUAL_LIMIT = 32, 10
# cuDNN's numerical notes.
TENSOR_CORE, DOWN_CONVERT_INPUTS, NONDETERMINISTIC = 0, 1, 4


class Settings(NamedTuple):
    """What PyTorch's flags mean for one problem."""

    benchmark: bool
    limit: float
    """How many plans a search times."""
    unwanted: frozenset[int]
    """The numerical notes for which PyTorch filters an engine out."""

    @property
    def is_reproducible(self) -> bool:
        """Whether PyTorch alone runs the same deterministic engine every time: cuDNN's first."""
        return NONDETERMINISTIC in self.unwanted and not self.benchmark


def why_unreadable(graph: Event) -> str:
    """Says what the hook could not find out about a graph, or returns an empty string."""
    if "settings" not in graph:
        return "the TF32 and determinism settings of this release of PyTorch cannot be read"
    return "" if "device" in graph else "the GPU's name cannot be read"


def environment_of(graph: Event, pid: int) -> Environment:
    """Returns the environment of a graph that the process `pid` has made."""
    version = graph["cudnn"]
    major, rest = divmod(version, 10_000 if version >= 90_000 else 1000)
    tags = {"cuda": str(graph["cuda"] // 1000)} | (
        {SMS: str(graph["sms"])} if "sms" in graph else {}
    )
    # The other fields are in lower case.
    variables = {name: value for name, value in graph.items() if name.isupper()}
    if _ERRATA in variables:
        variables[_ERRATA] = _digest_of_rules(pid, variables[_ERRATA])
    if restrictions := [f"{name}={value}" for name, value in variables.items() if value]:
        tags[RESTRICTED] = " ".join(restrictions)
    return Environment(graph["device"], LIBRARY, f"{major}.{rest // 100}.{rest % 100}", tags)


def settings_of(graph: Event) -> Settings:
    flags, unwanted = graph["settings"], {DOWN_CONVERT_INPUTS}
    if _lacks_tf32(graph):
        unwanted.add(TENSOR_CORE)
    if flags["deterministic"]:
        unwanted.add(NONDETERMINISTIC)
    return Settings(bool(flags["benchmark"]), flags["limit"] or math.inf, frozenset(unwanted))


def problem_of(graph: Event) -> Problem | None:
    """Returns the problem, or None for anything but a plain convolution."""
    x, w, y, conv = (graph[part] for part in ("x", "w", "y", "conv"))
    tensors = x, w, y
    dtype = _DTYPES.get((x["type"], conv["type"]))
    if (
        dtype is None
        or not x["type"] == w["type"] == y["type"]
        or conv["mode"] != _CROSS_CORRELATION
        or conv["before"] != conv["after"]
        or min(len(tensor["sizes"]) for tensor in tensors) < 3
    ):
        return None

    layout = max(("NCHW", "NHWC"), key=lambda each: sum(is_dense(t, each) for t in tensors))
    flags = graph["settings"]
    details = (
        ("tf32=off", _lacks_tf32(graph)),
        ("deterministic", flags["deterministic"]),
        (f"benchmark_limit={flags['limit']}", flags["limit"] != _USUAL_LIMIT),
        (
            "alignment=" + ",".join(str(tensor["alignment"]) for tensor in tensors),
            any(tensor["alignment"] != _USUAL_ALIGNMENT for tensor in tensors),
        ),
        (
            "strides=" + ",".join("x".join(map(str, tensor["strides"])) for tensor in tensors),
            not all(is_dense(tensor, layout) for tensor in tensors),
        ),
    )
    try:
        problem = Problem.convolution(
            x["sizes"],
            w["sizes"],
            kind=KINDS[graph["direction"]],
            stride=conv["strides"],
            padding=conv["before"],
            dilation=conv["dilations"],
            groups=x["sizes"][1] // w["sizes"][1],
            dtype=dtype,
            layout=layout,
            variant=" ".join(detail for detail, is_unusual in details if is_unusual),
        )
    except InvalidInputError:
        return None
    return problem if problem.output.dimensions == y["sizes"] else None


@lru_cache(1024)
def _digest_of_rules(pid: int, path: str) -> str:
    """Returns a name for the rules of an errata file, or an empty string if it cannot be read.

    PyTorch too reads the file once in each process, and runs without one that it cannot open.
    """
    name = path.encode("latin-1").decode(errors="surrogateescape")
    file = Path(f"/proc/{pid}/{'root' if name.startswith('/') else 'cwd'}/{name}")
    with suppress(OSError):
        rules = json.loads(file.read_bytes()).get("rules") or [] if file.is_file() else None
        if rules is not None:
            texts = sorted(json.dumps(rule | {"rule_id": ""}, sort_keys=True) for rule in rules)
            return "sha256:" + hashlib.sha256("".join(texts).encode()).hexdigest()[:16]
    return ""


def _lacks_tf32(graph: Event) -> bool:
    return _DTYPES.get((graph["x"]["type"], 0)) == "f32" and not graph["settings"]["tf32"]
