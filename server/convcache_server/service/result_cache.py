"""An in-memory cache of look-up results, since all of a job's workers ask the same questions."""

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
    """A thread-safe LRU cache of serialized results, with one table for each key.

    It is never stale. The caller first reads the environment's revision from the database, and gets
    only results that were read under that same revision.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._tables: OrderedDict[Hashable, _Table] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable, revision: int) -> Mapping[bytes, bytes]:
        """Returns results by fingerprint. Other threads may add to them, but never remove any."""
        with self._lock:
            table = self._tables.get(key)
            if table is None or table.revision != revision:
                return {}
            self._tables.move_to_end(key)
            return table.results

    def add(self, key: Hashable, revision: int, results: Mapping[bytes, bytes]) -> None:
        if not results:
            return
        size = sum(map(len, results.values())) + _RESULT_OVERHEAD * len(results)
        with self._lock:
            table = self._tables.pop(key, None)
            self._size -= table.size if table else 0
            if table is None or table.revision != revision:
                table = _Table(revision)
            table.results.update(results)
            table.size += size
            if table.size > self._max_bytes:
                return  # Drop this table alone, instead of evicting all the others first.
            self._tables[key] = table
            self._size += table.size
            while self._size > self._max_bytes:
                self._size -= self._tables.popitem(last=False)[1].size
