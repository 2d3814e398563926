"""JAX's CUDA build, with XLA's real autotuner and cuDNN's real planner, over a stand-in GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

from convcache._core.summary import describe_algorithm
from support import cuda

SOURCES = Path(__file__).parent
RELEASES = "0.10.2", "0.12.1"
"""The first writes XLA's legacy format, and the second the new one."""

_NAMES = "cuda.so.1", "cudart.so.13", "cublas.so.13", "cublasLt.so.13", "cudnn.so.9"
_NAMES_FOR_TENSORFLOW = (
    "cudart.so.12",
    "cublas.so.12",
    "cublasLt.so.12",
    "cufft.so.11",
    "cusolver.so.11",
)


def find_python(release):
    return Path(
        os.environ.get("FRAMEWORK_VENVS", sys.prefix), f"jax-{release}/bin/python"
    ).absolute()


def build(folder):
    """Builds the stand-in beside PyTorch's CUDA libraries. Returns the variables that load it."""
    nvidia = cuda.site_packages(torch := cuda.find_python()) / "nvidia"
    libraries, cudnn = nvidia / "cu13/lib", nvidia / "cudnn/lib"
    (folder / "rest.c").write_text(
        "".join(
            f"__attribute__((weak)) long {name}(void) {{ return 0; }}\n"
            for name in sorted(_functions(nvidia))
        )
    )
    cuda.compile_c(
        torch,
        folder / "libnvidia-ml.so.1",
        *(
            "-shared",
            "-fPIC",
            '-DCUDNN="libcudnn_graph.so.9"',
            f"-Wl,--no-as-needed,-rpath,{cudnn}",
        ),
        *(SOURCES / "driver.c", cuda.SOURCES / "planner.c", folder / "rest.c"),
        *(cudnn / f"libcudnn_{part}.so.9" for part in ("graph", "ops", "cnn", "adv")),
    )
    for name in _NAMES + _NAMES_FOR_TENSORFLOW:
        (folder / f"lib{name}").symlink_to("libnvidia-ml.so.1")
    return {"LD_LIBRARY_PATH": f"{folder}:{cudnn}:{libraries}"}


def _functions(nvidia):
    """Returns the name of each function that XLA may look for in the driver and its libraries."""
    driver = re.findall(r"CUDAAPI (cu\w+)", (nvidia / "cu13/include/cuda.h").read_text())
    libraries = (nvidia / f"cu13/lib/lib{name}" for name in _NAMES[1:4])
    listed = subprocess.check_output(["nm", "-D", "--defined-only", *libraries], text=True)
    others = re.findall(r" T (_*cu(?:da|blas)\w+)", listed)
    return {*driver, *(f"{name}_v2" for name in driver), *others}


def engines_in(cache):
    """Returns the engines of a namespace's only convolution, best first."""
    entries = (entry for each in cache.environments() for entry in cache.entries(each))
    [entry] = (each for each in entries if each.problem.kind)
    return [describe_algorithm(each.algorithm) for each in entry.candidates]
