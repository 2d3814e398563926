"""Names a job, and tells which of its launchers belong to one run.

Arguments and variables hold secrets. So a name is only ever that of a scheduler's job, a script, a
module or a program, and the rest leaves this host only as a hash.
"""

import hashlib
import re
import shutil
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

_JOB_NAMES = "SLURM_JOB_NAME", "PBS_JOBNAME", "LSB_JOBNAME", "TRAINING_JOB_NAME", "JOB_NAME"
# Schedulers name a job after its command unless they are told better, and LSF after all its words.
_NO_NAME = re.compile(
    r"(.*/)?((ba|z)?sh|convcache|interactive|python[\d.]*|s(batch|run)|STDIN|wrap)"
)
_ONE_WORD = re.compile(r"[\w.+@/\[\]-]{1,200}")
_LAUNCHERS = re.compile(
    r"python[\d.]*|(ba|da|z)?sh|env|nice|nohup|time(out)?|numactl|taskset|uv|poetry|pixi|conda"
    r"|torchrun|accelerate|deepspeed|horovodrun|mpirun|mpiexec|srun"
    r"|torch\.distributed\.\w+|accelerate\.\S+"
)
_LAUNCH = (
    *("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
    *("PBS_JOBID", "LSB_JOBID", "LSB_JOBINDEX", "TRAINING_JOB_NAME", "PMIX_NAMESPACE"),
    *("MASTER_ADDR", "MASTER_PORT", "PET_MASTER_ADDR", "PET_RDZV_ENDPOINT", "TORCHELASTIC_RUN_ID"),
    *("JAX_COORDINATOR_ADDRESS", "TPU_WORKER_HOSTNAMES"),
)
_RANK = (
    *("SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK", "LOCAL_RANK", "NODE_RANK"),
    *("PET_NODE_RANK", "JOB_COMPLETION_INDEX"),
)


def job_name(command: Sequence[str], variables: Mapping[str, str]) -> str:
    """Returns the scheduler's name for the job, or else that of its script, module or program."""
    for name in (variables.get(each, "") for each in _JOB_NAMES):
        if _ONE_WORD.fullmatch(name) and not _NO_NAME.fullmatch(name):
            return name
    return ascii(_script_in(command))[1:-1][:200] or "unnamed"


def launch_of(variables: Mapping[str, str]) -> str:
    """Returns what all launchers of this run have in common, or "" if nothing tells."""
    return _digest(variables, _LAUNCH)


def rank_of(variables: Mapping[str, str], host: str, slot: str) -> str:
    """Returns what tells this launcher from the others of its run.

    With no scheduler, two jobs on one host are two runs. With one, they may be two ranks.
    """
    return f"{host} {_digest(variables, _RANK) or slot}" if launch_of(variables) else host


def _script_in(command: Sequence[str]) -> str:
    program = Path(command[0]).name
    for before, word in pairwise(command) if _LAUNCHERS.fullmatch(program) else ():
        path = Path(word)
        if word == "-c":
            break
        if _LAUNCHERS.fullmatch(path.name):
            program = path.name
        elif before == "-m" and re.fullmatch(r"[A-Za-z_][\w.]*", word):
            return word
        elif "=" not in word and path.suffix in (".py", ".sh"):
            return path.name
        elif not before.startswith("-") and (found := shutil.which(word)):
            return Path(found).name  # Its own arguments follow.
    return program


def _digest(variables: Mapping[str, str], names: Sequence[str]) -> str:
    found = [(name, variables[name]) for name in names if name in variables]
    return hashlib.sha256(ascii(found).encode()).hexdigest()[:16] if found else ""
