"""Counts what became of the problems that a job asked about."""

import logging
import threading
from collections import Counter
from enum import Enum

from convcache._display.units import plural

unserved = logging.getLogger("convcache.unserved")
"""Hears of whatever a job runs, or may run, that is no hit. `--require-hits` fails on any of it.

The user sees its warnings like any others, and the rest only with that option.
"""


class Outcome(Enum):
    HIT = "hit", "hits"
    SEARCH = "search", "searches"
    MISS = "miss", "misses"
    FALLBACK = "fallback", "fallbacks"


class Tally:
    def __init__(self, library: str) -> None:
        self._library, self._lock = library, threading.Lock()
        self.counts: Counter[Outcome] = Counter()

    def add(self, outcome: Outcome, count: int = 1) -> None:
        with self._lock:
            self.counts[outcome] += count

    def __str__(self) -> str:
        """Returns the counts, or an empty string if the job asked nothing."""
        counts = self.counts
        shown = (each for each in Outcome if counts[each] or each in (Outcome.HIT, Outcome.SEARCH))
        text = ", ".join(plural(counts[each], *each.value) for each in shown)
        return f"{self._library}: {text}" if counts else ""
