"""The report that `tune` returns."""

from dataclasses import dataclass

from convcache._core.problem import Problem

NOT_TUNED = "not tuned"


@dataclass(frozen=True)
class LayerReport:
    """What `tune` did for one layer at one input shape."""

    layer: str
    """The layer's name in `model.named_modules()`."""
    status: str
    """One of "tuned" (by this call), "cached" and "not tuned"."""
    problem: Problem | None = None
    """The layer's convolution, or None if it has none that can be tuned."""
    algorithm: str = "default"
    """The name of the algorithm that the layer now runs."""
    seconds: float | None = None
    """That algorithm's time for one call, if known."""
    speedup: float | None = None
    """The default's time divided by this algorithm's, on the host that last timed both."""
    note: str = ""
    """Why the layer is not tuned, or does not run what the cache serves."""


@dataclass(frozen=True, repr=False)
class Report:
    """What `tune` did for each layer. It prints as a table."""

    layers: tuple[LayerReport, ...]
    """One row per layer and input shape, then the layers that were not tuned."""

    def __repr__(self) -> str:
        rows = [("layer", "algorithm", "time", "vs default", "status"), *map(_cells, self.layers)]
        a, b, c, d, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            f"{layer:{a}}  {algorithm:{b}}  {time:>{c}}  {speedup:>{d}}  {status}"
            for layer, algorithm, time, speedup, status in rows
        )


def _cells(row: LayerReport) -> tuple[str, ...]:
    return (
        row.layer or "(the model)",
        row.algorithm,
        f"{row.seconds * 1000:,.3f} ms" if row.seconds else "",
        f"{row.speedup:.2f}x" if row.speedup else "",
        f"{row.status}: {row.note}" if row.note else row.status,
    )
