"""The read-modify-write step that every change to an entry goes through."""

from collections.abc import Callable, Iterable

from convcache._core.checks import InvalidInputError
from convcache._core.entry import check_size
from convcache._core.withholding import withhold
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import Event
from convcache_server.errors import EntryFullError
from convcache_server.service import events
from convcache_server.store import Contents


class Editor:
    """Loads some entries, changes them in memory, and saves what differs, with its events."""

    def __init__(self, contents: Contents, fingerprints: Iterable[bytes], cause: Event) -> None:
        self._contents, self._cause = contents, cause
        self._changed: dict[bytes, pb.Entry] = {}
        self.entries = contents.entries.load(fingerprints)
        self._before = dict(self.entries)

    def edit(self, key: bytes, problem: pb.Problem, change: Callable[[pb.Entry], object]) -> bool:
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
        withhold(entry, self._contents.obeyed_blocks)
        try:
            check_size(entry)
        except InvalidInputError as error:
            raise EntryFullError(str(error)) from None
        if entry == before or (before is None and _is_blank(entry)):
            return False
        self.entries[key] = self._changed[key] = entry
        return True

    def save(self, *, as_use: bool = True) -> None:
        """Saves the changed entries, and deletes those that have nothing left."""
        blank = {key for key, entry in self._changed.items() if _is_blank(entry)}
        kept = {key: entry for key, entry in self._changed.items() if key not in blank}
        self._contents.entries.save(kept, as_use=as_use)
        if blank:
            self._contents.entries.delete(blank)
        if blank or not self.entries:
            self._contents.drop_if_empty()
        self._contents.events += self._events()

    def _events(self) -> Iterable[Event]:
        new = self._changed.keys() - self._before.keys()
        is_summed_up = len(new) > 1 or self._cause.action == "import"
        if new and is_summed_up:
            yield events.of_many(self._cause, len(new))
        for key, after in self._changed.items():
            if key in new and not is_summed_up:
                yield events.of_problem(self._cause, key, None, after)
            elif key not in new and events.answer_of(self._before[key]) != events.answer_of(after):
                yield events.of_problem(self._cause, key, self._before[key], after)


def _is_blank(entry: pb.Entry) -> bool:
    return not (entry.candidates or entry.HasField("tuned_under"))
