"""A job's name, which never holds its arguments."""

import shlex

import pytest

from convcache._run.naming import job_name, launch_of, rank_of


@pytest.mark.parametrize(
    ("command", "variables", "name"),
    [
        ("python src/train.py --key=SECRET", {}, "train.py"),
        ("python -u -m vision.train SECRET", {}, "vision.train"),
        ("torchrun --nproc-per-node 8 train.py SECRET.py", {}, "train.py"),
        ("python -m torch.distributed.run train.py", {}, "train.py"),
        ("env KEY=SECRET.py python serve.py", {}, "serve.py"),
        ("python -c 'SECRET' SECRET.py", {}, "python"),
        ("./serve --config SECRET.py", {}, "serve"),
        ("python train.py", {"SLURM_JOB_NAME": "nightly"}, "nightly"),
        ("python train.py", {"SLURM_JOB_NAME": "bash"}, "train.py"),
        ("python train.py", {"LSB_JOBNAME": "python train.py --key SECRET"}, "train.py"),
    ],
)
def test_names(command, variables, name):
    assert job_name(shlex.split(command), variables) == name


def test_ranks_share_their_launch_and_no_variable_leaves_the_host():
    ranks = [{"MASTER_ADDR": "SECRET", "RANK": rank} for rank in "01"]
    launches, names = zip(*((launch_of(x), rank_of(x, "host", "slot")) for x in ranks), strict=True)
    assert (len(set(launches)), len(set(names))) == (1, 2)
    assert "SECRET" not in repr((launches, names))
