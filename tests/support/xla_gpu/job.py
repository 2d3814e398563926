"""A JAX job that knows nothing of convcache. Its arguments are Python statements to run."""

import json
import os
import re
import sys
from pathlib import Path

# JAX skips CUDA where it finds no device file, and the stand-in has no graphs.
exists = os.path.exists
os.path.exists = lambda path: path == "/dev/nvidia0" or exists(path)
os.environ.update(JAX_PLATFORMS="cuda", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")
# Triton's candidates for one matmul take ten seconds to compile.
flags = "--xla_gpu_enable_command_buffer= --xla_gpu_enable_triton_gemm=false"
os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}"

import jax  # noqa: E402
import numpy as np  # noqa: E402


def say(*facts):
    print(json.dumps(facts if len(facts) > 1 else facts[0]) + "\n", end="", flush=True)


def wait():
    """Waits until the test sends a line."""
    print('["waiting"]', flush=True)
    sys.stdin.readline()


def observe(function, *shapes, dtype=np.float32):
    """Compiles and runs a function. Returns what XLA timed meanwhile, and what it then ran."""

    def logged(event, work):
        log = Path(os.environ.setdefault("SPY_LOG", f"calls-{os.getpid()}"))
        log.write_text("")
        result, lines = work(), log.read_text().splitlines()
        return result, [line.partition(" ")[2] for line in lines if line.startswith(event)]

    arguments = [np.zeros(shape, dtype) for shape in shapes]
    compiled, timed = logged("timed", jax.jit(function).lower(*arguments).compile)
    _, ran = logged("ran", lambda: jax.block_until_ready(compiled(*arguments)))
    return {"timed": timed, "ran": ran}


def spy(*arguments):
    say(observe(*arguments))


def convolve(x, w, stride=1, padding="SAME", **options):
    spatial = "DHW"[5 - x.ndim :]
    layouts = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
    strides = [stride] * len(spatial)
    return jax.lax.conv_general_dilated(
        x, w, strides, padding, dimension_numbers=layouts, **options
    )


def forward(batch=8):
    spy(convolve, (batch, 28, 30, 16), (3, 3, 16, 32))


def fused(batch=8, activation=jax.nn.relu):
    def layer(x, w, bias):
        return activation(convolve(x, w) + bias)

    spy(layer, (batch, 28, 30, 16), (3, 3, 16, 32), (32,))


def as_a_rank(rank, port):
    """Compiles one program together with another process. Prints the engines in it."""
    jax.distributed.initialize(
        f"127.0.0.1:{port}", 2, rank, coordinator_bind_address=f"127.0.0.1:{port}"
    )
    mesh = jax.sharding.Mesh(jax.devices(), "batch")
    split, whole = (jax.NamedSharding(mesh, jax.P(*axes)) for axes in (["batch"], []))
    shapes = ((16, 28, 30, 16), split), ((3, 3, 16, 32), whole), ((1, 1, 32, 8), whole)
    arguments = (jax.ShapeDtypeStruct(shape, np.float32, sharding=how) for shape, how in shapes)
    program = jax.jit(lambda x, w, v: convolve(convolve(x, w), v)).lower(*arguments).compile()
    say(re.findall(r'"algorithm":\{.*?\}', program.as_text()))


def network():
    """Takes one training step of two convolutions and a matmul."""

    def loss(x, first, second, head):
        features = convolve(jax.nn.relu(convolve(x, first)), second, stride=2)
        return (features.mean((1, 2)) @ head).var()

    spy(jax.grad(loss, (1, 2, 3)), (32, 28, 28, 8), (3, 3, 8, 16), (3, 3, 16, 64), (64, 128))


if __name__ == "__main__":
    exec("\n".join(sys.argv[1:]))
