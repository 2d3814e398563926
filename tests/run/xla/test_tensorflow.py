"""TensorFlow's GPU build, whose XLA is served through files."""

import sys
from importlib.util import find_spec

import pytest

from support import cuda, xla_gpu
from support.cuda.calls import number

pytestmark = pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")

JOB = """
import json, os, numpy as np, tensorflow as tf
convolve = tf.function(lambda x, w: tf.nn.conv2d(x, w, 1, "SAME"), jit_compile=True)
with tf.device("/GPU:0"):
    convolve(np.zeros((8, 28, 30, 16), "f"), np.zeros((3, 3, 16, 32), "f"))
ran = [line.split()[1] for line in open("calls") if line.startswith("ran")]
os.unlink("calls")
print(json.dumps(ran))
"""


@pytest.mark.parametrize("release", xla_gpu.RELEASES[:1])
def test_it_tunes_once_and_obeys_a_block(job, host, cli, cache):
    def ran(seed):
        toolkit = cuda.site_packages(xla_gpu.find_python(xla_gpu.RELEASES[0])) / "nvidia/cu13"
        flags = f"--xla_gpu_cuda_data_dir={toolkit} --xla_gpu_enable_command_buffer="
        command = sys.executable, "-c", JOB
        return job(command=command, XLA_FLAGS=flags, SPY_LOG="calls", **host(seed)).said[0]

    *timed, winner = ran(1)
    assert (len(timed) > 10, ran(2)) == (True, [winner])
    [cudnn] = (each.version for each in cache.environments() if each.version[0].isdigit())
    cli("block", "--version", cudnn, "--name", number(winner))
    assert number(winner) not in map(number, ran(1))
