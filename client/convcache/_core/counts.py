"""Sums the counts of look-ups. Any object with the fields of a `Counts` message will do."""

from collections.abc import Iterable

from convcache.v1.cache_pb2 import Counts

OUTCOMES = {
    "hits": "hit",
    "searches": "search",
    "misses": "miss",
    "fallbacks": "fallback",
    "guesses": "guess",
}
"""Each field that counts look-ups, and the word for one of them."""

FIELDS = (*OUTCOMES, "seconds_saved", "seconds_searching", "seconds_waiting")


def add(counts: Counts, more: Counts, factor: int = 1) -> None:
    for field, value in more.ListFields():
        setattr(counts, field.name, getattr(counts, field.name) + factor * value)


def total(rows: Iterable[object]) -> Counts:
    counts = Counts()
    for row in rows:
        for name in FIELDS:
            setattr(counts, name, getattr(counts, name) + getattr(row, name))
    return counts


def as_dict(counts: object) -> dict[str, float]:
    return {name: getattr(counts, name) for name in FIELDS}


def look_ups(counts: object) -> int:
    return sum(getattr(counts, name) for name in OUTCOMES)
