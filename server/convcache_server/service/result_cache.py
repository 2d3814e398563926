"""Results that this server has lately given, since all of a job's workers ask the same."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from convcache._core import limits

MAX_BYTES = 64 * limits.MiB

# What Python needs beyond a result's own bytes.
_RESULT_OVERHEAD, _TABLE_OVERHEAD = 160, 600


@dataclass
class _Table:
    revision: int
    results: dict[bytes, bytes] = field(default_factory=dict)
    size: int = _TABLE_OVERHEAD


class ResultCache:
    """Bounded and thread-safe.

    It is never stale: a caller first reads the environment's revision from the database, and gets
    only what was read under that same revision.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._tables: OrderedDict[Hashable, _Table] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, env_key: Hashable, revision: int) -> Mapping[bytes, bytes]:
        """By fingerprint. Other threads may add to it, but none takes from it."""
        with self._lock:
            table = self._tables.get(env_key)
            if table is None or table.revision != revision:
                return {}
            self._tables.move_to_end(env_key)
            return table.results

    def add(self, env_key: Hashable, revision: int, results: Mapping[bytes, bytes]) -> None:
        if not results:
            return
        size = sum(map(len, results.values())) + _RESULT_OVERHEAD * len(results)
        with self._lock:
            table = self._tables.pop(env_key, None)
            self._size -= table.size if table else 0
            if table is None or table.revision != revision:
                table = _Table(revision)
            table.results.update(results)
            table.size += size
            if table.size > self._max_bytes:
                return  # It starts again, rather than push all the others out first.
            self._tables[env_key] = table
            self._size += table.size
            while self._size > self._max_bytes:
                self._size -= self._tables.popitem(last=False)[1].size
