"""Merges MIOpen databases as text, so that lines that cannot be parsed pass through."""

from collections.abc import Iterable, Iterator

from convcache._formats.miopen.keys import PERF_KEY


class Seed:
    """A merged database. The first added wins: per key in a find-db, per solver in a perf-db."""

    def __init__(self) -> None:
        self._items: dict[str, list[str]] = {}

    def add(self, lines: Iterable[tuple[int, str]]) -> list[tuple[int, str]]:
        """Merges numbered lines. Returns the part of each that was new."""
        taken = []
        for number, line in lines:
            key = line.partition("=")[0]
            items = self._items.setdefault(key, [])
            if items and not PERF_KEY.fullmatch(key):
                continue
            solvers = {item.partition(":")[0] for item in items}
            if new := [item for _, item in pairs(line) if item.partition(":")[0] not in solvers]:
                items += new
                taken.append((number, join(key, new)))
        return taken

    def lines(self) -> Iterator[str]:
        return (join(key, items) for key, items in self._items.items() if items)


def pairs(line: str) -> list[tuple[str, str]]:
    """Returns a (key, item) pair for each item of a line."""
    key, _, items = line.strip().partition("=")
    return [(key, item) for item in items.split(";") if item]


def join(key: str, items: Iterable[str]) -> str:
    return f"{key}={';'.join(items)}"
