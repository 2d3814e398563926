"""The progress bar of the SDK and the commands."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.progress import Progress


def new_progress(**options: Any) -> Progress:
    """Returns a display of bars on standard error. `options` are those of rich's `Progress`."""
    # Imported here, so that a job which draws nothing does not load rich.
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        redirect_stdout=False,
        **options,
    )


@contextmanager
def progress_bar(description: str, total: int, *, shown: bool) -> Iterator[Callable[[], None]]:
    """Yields a function that advances one bar by one. Draws nothing unless `shown`."""
    if not shown:
        yield lambda: None
        return
    with new_progress() as progress:
        task = progress.add_task(description, total=total)
        yield lambda: progress.advance(task)
