"""Reads the variables that restrict MIOpen's search, or that make it bypass the cache."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from convcache._core.environment import RESTRICTED, Environment

_DETERMINISTIC = "MIOPEN_DEBUG_CONVOLUTION_DETERMINISTIC"
_OFF = ("", "0", "false", "no", "off", "disable", "disabled")
# Each of these, if false, keeps some solvers out of a search.
_SOLVER_SWITCH = re.compile(
    r"MIOPEN_DEBUG_(?!CONV_IMMED|CONV_PRECISE|AMD_ROCM_METADATA)"
    r"(?:(?:\w+_)?CONV_\w+|AMD_\w+|\w+_KERNELS|OPENCL_CONVOLUTIONS)"
)
# Each of these, if true, makes MIOpen store a search that passed over some solvers.
_SHORTCUTS = (
    _DETERMINISTIC,
    "MIOPEN_FIND_CONV_INSUFFICIENT_WORKSPACE_ALLOW_FINDDB_UPDATE",
    "MIOPEN_SEARCH_CUTOFF",
)
# Each of these narrows a search in a way that depends on its value.
_CHOICES = "MIOPEN_DEBUG_FIND_ONLY_SOLVER", "MIOPEN_GEMM_ENFORCE_BACKEND"
# These find modes copy times from the system database, or from a model, as if they were measured.
_TRUSTING = re.compile("[67]|trust_verify(_full)?", re.IGNORECASE)
_MAX_TAG = 900


def restrictions(
    variables: Mapping[str, str], is_deterministic: bool = False, mode: int | None = None
) -> frozenset[str]:
    """Returns each setting that keeps solvers out of MIOpen's search, in one spelling.

    `is_deterministic` is the attribute of a convolution, which does as the variable does.
    Its find `mode`, if that is known, likewise takes the place of MIOPEN_FIND_MODE.
    """
    found = {f"{_DETERMINISTIC}=1"} if is_deterministic else set()
    if _TRUSTING.fullmatch(str(mode or variables.get("MIOPEN_FIND_MODE", ""))):
        found.add("MIOPEN_FIND_MODE=TRUST_VERIFY")
    for name, value in variables.items():
        if name in _CHOICES and value not in ("", "0"):
            found.add(f"{name}={ascii(value)[1:-1]}")
        elif name in _SHORTCUTS and _is_on(value.lower()):
            found.add(f"{name}=1")
        elif value and not _is_on(value.lower()) and _SOLVER_SWITCH.fullmatch(name):
            found.add(f"{name}=0")
    return frozenset(found)


def restricted(environment: Environment, settings: frozenset[str]) -> Environment:
    """Returns the environment of the searches that are made under some `restrictions`."""
    text = " ".join(sorted(settings))
    if len(text) > _MAX_TAG:
        text = f"{text[:_MAX_TAG]} {hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return (
        replace(environment, tags={**environment.tags, RESTRICTED: text}) if text else environment
    )


def is_deterministic(environment: Environment) -> bool:
    return _DETERMINISTIC in environment.tags.get(RESTRICTED, "")


def retunes(variables: Mapping[str, str]) -> bool:
    """Returns whether these settings make MIOpen search even on a hit."""
    return any(
        effect in (_RETUNES, _IGNORES) and defeats(variables.get(name, "").lower())
        for name, defeats, effect in _MIOPEN_SETTINGS
    )


def warnings(variables: Mapping[str, str]) -> Iterator[str]:
    if restricting := sorted(restrictions(variables)):
        yield (
            f"{' '.join(restricting)} restricts MIOpen's search, so what a process finds under it"
            " is shared only with jobs that set the same"
        )
    for name, defeats, effect in _MIOPEN_SETTINGS:
        value = variables.get(name, "")
        if defeats(value.lower()):
            yield f"{name}={value} makes MIOpen {effect}"


def _is_on(value: str) -> bool:
    return value not in _OFF


_RETUNES = "tune again, whatever the cache holds"
_IGNORES = "ignore the cache"
_MIOPEN_SETTINGS: list[tuple[str, Callable[[str], bool], str]] = [
    ("MIOPEN_FIND_MODE", lambda value: value in ("normal", "1"), _RETUNES),
    (
        "MIOPEN_FIND_MODE",
        lambda value: value in ("fast", "2"),
        "guess on a miss, so the job reads the cache and adds nothing to it",
    ),
    ("MIOPEN_FIND_ENFORCE", lambda value: value not in ("", "none", "0", "1"), _RETUNES),
    ("MIOPEN_DEBUG_DISABLE_FIND_DB", _is_on, _IGNORES),
]
