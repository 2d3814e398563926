"""Reads and writes XLA_FLAGS."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

# The first of each is the name that every release knows. An unknown flag would abort the job.
LOAD = "xla_gpu_load_autotune_results_from", "xla_load_autotune_cache_from"
DUMP = "xla_gpu_dump_autotune_results_to", "xla_dump_autotune_cache_to"
DIRECTORY = "xla_gpu_per_fusion_autotune_cache_dir", "xla_autotune_cache_dir"
LOG = "xla_gpu_dump_autotune_logs_to", "xla_dump_autotune_logs_to"
READ_ONLY = "--xla_gpu_experimental_autotune_cache_mode=AUTOTUNE_CACHE_MODE_READ"
JAX_CACHES = "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES"

_DETERMINISM = "xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops"
_LEVEL = "xla_gpu_autotune_level"
_FLAG = re.compile(r"""--(\w+)(?:=(?:"([^"]*)"|'([^']*)'|(\S*)))?""")


def read(variables: Mapping[str, str]) -> str:
    """Returns the flags. As in XLA, a value that starts with no dash names a file of them."""
    flags = variables.get("XLA_FLAGS", "").strip()
    return Path(flags).read_text().strip() if flags and not flags.startswith("-") else flags


def read_if_possible(variables: Mapping[str, str]) -> str:
    with suppress(OSError, ValueError):
        return read(variables)
    return variables.get("XLA_FLAGS", "")


def value_of(flags: str, names: Sequence[str]) -> str:
    """Returns the value of the last flag with one of these names, or an empty string."""
    value = ""
    for flag in _FLAG.finditer(flags):
        if flag[1] in names:
            value = (flag[2] or flag[3] or flag[4] or "") if "=" in flag[0] else "true"
    return value


def path_flag(name: str, path: Path) -> str:
    """Returns `--name=path`, quoted by XLA's rules, which differ from a shell's."""
    if re.fullmatch(r"[\w/.+-]+", str(path)):
        return f"--{name}={path}"
    escaped = str(path).replace("\\", "\\\\").replace('"', '\\"')
    return f'--{name}="{escaped}"'


def against_tuning(flags: str) -> str:
    """Returns a flag that makes XLA take the first algorithm that compiles, or an empty string."""
    for name in _DETERMINISM:
        if value_of(flags, [name]).lower() not in ("", "0", "false"):
            return f"--{name}"
    return f"--{_LEVEL}=0" if value_of(flags, [_LEVEL]) == "0" else ""


def evades_errata(variables: Mapping[str, str]) -> bool:
    """Returns whether XLA gets picks from elsewhere than a list of engines that errata filter."""
    flags = read_if_possible(variables)
    has_own_picks = value_of(flags, DIRECTORY + LOAD) or has_jaxs_directory(variables)
    return bool(has_own_picks) or value_of(flags, [_LEVEL]) == "0"


def against_checking(flags: str) -> str:
    """Returns a flag under which XLA picks without comparing outputs, or an empty string."""
    level = value_of(flags, [_LEVEL])
    return against_tuning(flags) or (f"--{_LEVEL}={level}" if level in ("1", "2", "3") else "")


def has_jaxs_directory(variables: Mapping[str, str]) -> bool:
    """Returns whether JAX is told to give XLA a directory inside its own compilation cache."""
    return bool(re.search("all|per_fusion", variables.get(JAX_CACHES, "")))


def warnings(variables: Mapping[str, str]) -> Iterator[str]:
    flags = read_if_possible(variables)
    owners = [f"--{name}" for name in DIRECTORY if value_of(flags, [name])]
    for owner in owners + [JAX_CACHES] * has_jaxs_directory(variables):
        yield f"{owner} gives XLA a second cache of picks, which pins and blocks do not reach"
    if value_of(flags, LOAD):
        yield "XLA_FLAGS names its own results to load, so XLA gets nothing from the cache"
    if flag := against_tuning(flags):
        yield f"{flag} makes XLA choose without tuning, so it runs without the cache"
    elif flag := against_checking(flags):
        yield f"{flag} makes XLA tune without checking outputs, so its results are not stored"
