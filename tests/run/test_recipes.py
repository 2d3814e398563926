"""The recipe for torchrun in docs/run.md."""

import shlex
import sys
from importlib.util import find_spec

import pytest

from support.docs import code_blocks

TRAIN = """
import time, torch
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(4, 4, 5))
for _ in range(8):
    model(torch.randn(2, 4, 16, 16)).sum().backward()
    time.sleep(0.3)  # A rank that lost the lease asks again after a pause.
torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
@pytest.mark.usefixtures("local_cache")
def test_the_ranks_of_torchrun_tune_once_and_then_hit(job, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    [(_, recipe)] = code_blocks("docs/run.md", "Launchers")
    arguments = shlex.split(recipe.partition("-- torchrun")[2])
    command = sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *arguments

    def run(*options):
        return job(command=command, options=["--tune-torch", *options], GLOO_SOCKET_IFNAME="lo")

    assert " 2 searches" in run("--tune-budget=1").summary
    assert run("--require-hits").summary == "PyTorch: 4 hits, 0 searches"
