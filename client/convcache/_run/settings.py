"""Reads a job's XLA and MIOpen settings, and warns about those that bypass the cache."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

# The first of each is the name that every release knows. An unknown flag would abort the job.
LOAD_FLAGS = ("xla_gpu_load_autotune_results_from", "xla_load_autotune_cache_from")
DUMP_FLAGS = ("xla_gpu_dump_autotune_results_to", "xla_dump_autotune_cache_to")

_DETERMINISM_FLAGS = ("xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops")
_FLAG = re.compile(r"""--(\w+)(?:=(?:"([^"]*)"|'([^']*)'|(\S*)))?""")
_OFF = ("", "0", "false", "no", "off", "disable", "disabled")
_REMOTE_LAUNCHERS = ("srun", "mpirun", "mpiexec")


def xla_flags(variables: Mapping[str, str]) -> str:
    flags = variables.get("XLA_FLAGS", "").strip()
    # As in XLA, what does not start with a dash names a file of flags.
    return Path(flags).read_text().strip() if flags and not flags.startswith("-") else flags


def flag_value(flags: str, names: Sequence[str]) -> str:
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


def is_a_rank_of_jax(variables: Mapping[str, str], has_jax: bool) -> bool:
    counts = (variables.get(name, "") for name in ("SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"))
    is_one_of_several = any(count not in ("", "1") for count in counts)
    return "JAX_COORDINATOR_ADDRESS" in variables or (has_jax and is_one_of_several)


def warnings(command: Sequence[str], variables: Mapping[str, str]) -> Iterator[str]:
    for name, defeats, effect in _MIOPEN_SETTINGS:
        value = variables.get(name, "")
        if defeats(value.lower()):
            yield f"{name}={value} makes MIOpen {effect}"

    flags = xla_flags(variables)
    if flag_value(flags, LOAD_FLAGS):
        yield "XLA_FLAGS names its own results to load, so XLA gets nothing from the cache"
    if flag_value(flags, ["xla_gpu_autotune_level"]) == "0":
        yield "--xla_gpu_autotune_level=0 makes XLA ignore the cache"
    for name in _DETERMINISM_FLAGS:
        if flag_value(flags, [name]).lower() not in _OFF:
            yield (
                f"--{name} makes JAX ignore the cache from 0.11.2. Earlier releases use any cached"
                " algorithm, deterministic or not: give such jobs a namespace of their own"
            )
    if (launcher := Path(command[0]).name) in _REMOTE_LAUNCHERS:
        yield (
            "the job's files are on this host alone, and XLA fails where they are missing."
            f" Put the launcher first: {launcher} convcache run -- ..."
        )


def _is_on(value: str) -> bool:
    return value not in _OFF


_RETUNES = "tune again, whatever the cache holds"
_MIOPEN_SETTINGS: list[tuple[str, Callable[[str], bool], str]] = [
    ("MIOPEN_FIND_MODE", lambda value: value in ("normal", "1"), _RETUNES),
    ("MIOPEN_FIND_ENFORCE", lambda value: value not in ("", "none", "0", "1"), _RETUNES),
    ("MIOPEN_DEBUG_DISABLE_FIND_DB", _is_on, "ignore the cache"),
]
