"""A real tuner in NumPy: three ways to convolve, timed here, with their measured workspaces."""

import platform
import time
import tracemalloc
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from convcache import Environment, Measurement, Problem

Array = NDArray[np.float32]

ENVIRONMENT = Environment(
    device=f"{platform.machine()} CPU", library="numpy", version=np.__version__
)


def direct(x: Array, w: Array, y: Array) -> None:
    """Adds up one shifted matrix product for each tap of the filter."""
    height, width = y.shape[2:]
    y[:] = 0
    for i, j in np.ndindex(w.shape[2:]):
        shifted = x[:, :, i : i + height, j : j + width]
        y += np.einsum("nchw,kc->nkhw", shifted, w[:, :, i, j], optimize=True)


def im2col(x: Array, w: Array, y: Array) -> None:
    """Copies every window out, for one large matrix product."""
    windows = sliding_window_view(x, y.shape[2:], axis=(2, 3))
    columns = windows.reshape(len(x), w[0].size, -1)
    np.matmul(w.reshape(len(w), -1), columns, out=y.reshape(len(x), len(w), -1))


def fft(x: Array, w: Array, y: Array) -> None:
    """Multiplies spectra, at a cost that hardly grows with the filter."""
    size = x.shape[2:]
    spectra = np.einsum("nchw,kchw->nkhw", np.fft.rfft2(x), np.fft.rfft2(w, size).conj())
    y[:] = np.fft.irfft2(spectra, size)[:, :, : y.shape[2], : y.shape[3]]


ALGORITHMS = {"direct": direct, "im2col": im2col, "fft": fft}


def tune(problem: Problem) -> list[Measurement]:
    """Measures every algorithm on a 2-D forward convolution with no stride, padding or groups."""
    random = np.random.default_rng(0)
    x, w, y = (
        random.standard_normal(tensor.dimensions, dtype=np.float32)
        for tensor in (problem.input, problem.filter, problem.output)
    )
    direct(x, w, y)
    expected = y.copy()

    workspaces, wrong = {}, {}
    for name, algorithm in ALGORITHMS.items():
        y[:] = np.nan
        workspaces[name] = peak_memory(algorithm, x, w, y)
        wrong[name] = not np.allclose(y, expected, atol=1e-4 * np.abs(expected).max())

    # Interleaving spreads any burst of noise over all the candidates.
    times: dict[str, list[float]] = {name: [] for name in ALGORITHMS}
    for _ in range(5):
        for name, algorithm in ALGORITHMS.items():
            start = time.perf_counter()
            algorithm(x, w, y)
            times[name].append(time.perf_counter() - start)

    return [
        Measurement(
            name=name, seconds=min(times[name]), workspace=workspaces[name], failed=wrong[name]
        )
        for name in ALGORITHMS
    ]


def peak_memory(algorithm: Callable[[Array, Array, Array], None], *tensors: Array) -> int:
    tracemalloc.start()
    try:
        algorithm(*tensors)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
