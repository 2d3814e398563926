"""Limits, as the protos and docs/api.md state them. A release may raise one, never lower it."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

MiB = 1 << 20

STRING_BYTES = 1024
VARIANT_BYTES = 2 * MiB
NATIVE_BYTES = 1 * MiB
TAGS = 64
KNOBS = 256
CANDIDATES = 1024
SAMPLES = 16
BLOCKS = 1024
TUNING_SECONDS = 10**9
ENTRY_BYTES = 3 * MiB

REQUEST_BYTES = 16 * MiB
BATCH_ITEMS = 10_000
PAGE_ITEMS = 1000
MORE_ENVIRONMENTS = 100
FILTER_SHAPES = 400
LEASE_WANTED_ITEMS = 100
SUGGEST_ITEMS = 100
SUGGESTIONS = 32
# Leaves room for framing under the 4 MiB that a gRPC client accepts by default.
BATCH_BYTES = 3 * MiB
# Other writers wait while a batch is applied, so the client writes smaller batches than it may.
_WRITE_BATCH_ITEMS = 500

DAY = 86_400
WANTED_PROBLEMS, WANTED_SECONDS = 10_000, 30 * DAY
WANTED_BYTES = 8192
HISTORY_EVENTS, HISTORY_SECONDS = 100_000, 90 * DAY

JOBS, JOB_RUNS, JOB_PROBLEMS, JOB_SECONDS = 10_000, 1000, 20_000, 90 * DAY
RUN_HOSTS, RUN_ALGORITHMS = 100, 256
RUN_ITEMS = 32
"""How many environments, causes and stale algorithms a run lists."""
REPORT_SECONDS = 7 * DAY
"""How long a launcher's report may wait on its host. The server remembers the last one as long."""
HEARTBEAT_SECONDS, SILENT_SECONDS = 60, 300

# A line holds at most one entry, and JSON can take six characters for one byte.
LINE_LENGTH = 32 * MiB
# An XLA file is one protobuf message, so it is read whole.
XLA_FILE_BYTES = 512 * MiB
XLA_FILE_ENTRIES = 1_000_000


def batches(
    items: Iterable[T], size_of: Callable[[T], int], limit: int = BATCH_ITEMS
) -> Iterator[list[T]]:
    """Splits items, lazily, into batches that each fit one message."""
    batch: list[T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if batch and (len(batch) == limit or total + size > BATCH_BYTES):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch


def write_batches(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Splits items, lazily, into the batches that a client writes one per call."""
    return batches(items, size_of, _WRITE_BATCH_ITEMS)
