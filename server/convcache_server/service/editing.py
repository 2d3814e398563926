"""The read-modify-write step that every change to an entry goes through."""

from collections.abc import Callable, Iterable

from convcache._core.checks import InvalidInputError
from convcache._core.entry import check_size
from convcache._core.withholding import withhold
from convcache.v1 import cache_pb2 as pb
from convcache_server.errors import EntryFullError
from convcache_server.store import Contents


class Editor:
    """Loads some entries, changes them in memory, and saves those that differ."""

    def __init__(self, contents: Contents, fingerprints: Iterable[bytes]) -> None:
        self._contents = contents
        self._changed: dict[bytes, pb.Entry] = {}
        self.entries = contents.entries.load(fingerprints)

    def edit(self, key: bytes, problem: pb.Problem, change: Callable[[pb.Entry], None]) -> bool:
        """Applies `change` to an entry, and returns whether the entry is new or different.

        If this raises, the entry is unchanged.
        """
        before = self.entries.get(key)
        entry = pb.Entry()
        if before is None:
            entry.problem.CopyFrom(problem)
        else:
            entry.CopyFrom(before)
        change(entry)
        withhold(entry, self._contents.blocks)
        try:
            check_size(entry)
        except InvalidInputError as error:
            raise EntryFullError(str(error)) from None
        if entry == before or (before is None and _is_blank(entry)):
            return False
        self.entries[key] = self._changed[key] = entry
        return True

    def save(self) -> None:
        """Saves the changed entries, and deletes those that have nothing left."""
        blank = {key for key, entry in self._changed.items() if _is_blank(entry)}
        self._contents.entries.save({k: e for k, e in self._changed.items() if k not in blank})
        if blank:
            self._contents.entries.delete(blank)
        if blank or not self.entries:
            self._contents.drop_if_empty()


def _is_blank(entry: pb.Entry) -> bool:
    return not (entry.candidates or entry.HasField("tuned_under"))
