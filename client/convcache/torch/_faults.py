"""Sorts the errors that running or racing an algorithm can raise, and warns of them."""

import logging
import re

import torch

log = logging.getLogger("convcache")

# What a bug raises, ours or torch's.
FAULTS = (
    *(RuntimeError, ValueError, TypeError, LookupError),
    *(ArithmeticError, AttributeError, AssertionError, MemoryError),
)
# Only the CUDA allocator has an error type of its own. The rest raise a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(
    "can't allocate memory|out of memory|std::bad_alloc|(_STATUS|FFT)_(\\w+_)?ALLOC(ATION)?_FAILED"
    "|miopenStatusAllocFailed|rocblas_status_memory_error"
)

BUSY = "the host is too busy to time it. Use an idle host, or no more threads than free cores"
NO_ROOM = "there is no room for a race"

_MAX_WARNINGS = 10
_warned_of: set[object] = set()


class HostBusyError(Exception):
    """Other processes kept taking the CPU, so the race's times would mislead every other host."""


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


def why_host_cannot_race(error: Exception) -> str:
    """Returns the reason if this host ended a race early, and otherwise an empty string."""
    if isinstance(error, HostBusyError):
        return BUSY
    return NO_ROOM if is_out_of_memory(error) else ""


def warn_once(message: str, about: object = None) -> None:
    """Logs a warning, unless one `about` the same thing, or else with the same text, was logged."""
    if (about or message) not in _warned_of and len(_warned_of) < _MAX_WARNINGS:
        _warned_of.add(about or message)
        log.warning("%s", message)
