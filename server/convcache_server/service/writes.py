"""Record and MergeEntries, and the read-modify-write step of every change to an entry."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import Any, TypeVar

from convcache._core import checks, limits
from convcache._core.checks import InvalidInputError
from convcache._core.entry import check_size, keep_last_runs, merge, normalize_entry, record
from convcache._core.fingerprint import fingerprint
from convcache._core.measurement import normalize_item
from convcache._core.sources import FILE_SOURCE, is_from, origin, remove_sources
from convcache._core.withholding import withhold
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache.v1.service_pb2 import Event
from convcache_server.errors import EntryFullError
from convcache_server.service import events
from convcache_server.service.requests import env_key_of, limit_of, now, refusal
from convcache_server.store import Contents, EnvironmentKey, Store

_PERMISSION_DENIED, _OUT_OF_RANGE = 7, 11  # gRPC's status codes.

Item = TypeVar("Item", rpc.RecordItem, pb.Entry)


class Editor:
    """Loads some entries, changes them in memory, and saves what differs, with its events."""

    def __init__(self, contents: Contents, fingerprints: Iterable[bytes], cause: Event) -> None:
        self._contents, self._cause = contents, cause
        self._changed: dict[bytes, pb.Entry] = {}
        self.entries = contents.entries.load(fingerprints)
        self._before = dict(self.entries)

    def edit(
        self, key: bytes, problem: pb.Problem, change: Callable[..., None], *more: Any
    ) -> bool:
        """Calls `change(entry, *more)`, and returns whether the entry is then new or different.

        If this raises, the entry is unchanged.
        """
        before = self.entries.get(key)
        entry = pb.Entry(problem=problem) if before is None else deepcopy(before)
        change(entry, *more)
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


class Writes:
    def __init__(self, store: Store) -> None:
        self._store = store

    def record(self, request: rpc.RecordRequest) -> rpc.RecordResponse:
        checks.at_most("items", len(request.items), limits.BATCH_ITEMS)
        source, limit = checks.required_text("source", request.source), limit_of(request)
        instant = now()

        def apply(entry: pb.Entry, item: rpc.RecordItem) -> None:
            record(
                entry,
                item.measurements,
                source=source,
                max_workspace=limit,
                now=instant,
                could_not_run=item.could_not_run,
            )

        is_file = source.startswith(FILE_SOURCE)
        cause = events.cause("import" if is_file else "record", source=source)
        results = self._write(env_key_of(request), request.items, normalize_item, apply, cause)
        return rpc.RecordResponse(results=results)

    def merge_entries(self, request: rpc.MergeEntriesRequest) -> rpc.MergeEntriesResponse:
        checks.at_most("entries", len(request.entries), limits.BATCH_ITEMS)
        cause = events.cause("import")
        results = self._write(env_key_of(request), request.entries, normalize_entry, merge, cause)
        return rpc.MergeEntriesResponse(results=results)

    def _write(
        self,
        env_key: EnvironmentKey,
        items: Sequence[Item],
        normalize: Callable[[Item], None],
        apply: Callable[[pb.Entry, Item], None],
        cause: rpc.Event,
    ) -> list[rpc.WriteResult]:
        results = [rpc.WriteResult() for _ in items]
        accepted = []
        for item, result in zip(items, results, strict=True):
            try:
                normalize(item)
            except InvalidInputError as error:
                result.error.CopyFrom(refusal(error))
            else:
                accepted.append((fingerprint(item.problem), item, result))
        if not accepted:
            return results
        _reconcile((key, item) for key, item, _ in accepted)
        keys = [key for key, _, _ in accepted]

        def edit(contents: Contents) -> None:
            editor, blocked = Editor(contents, keys, cause), contents.blocked_sources
            for key, item, result in accepted:
                result.Clear()
                if blocked and is_from(cause.source, blocked):
                    message = f"the source {origin(cause.source)!r} is blocked"
                    result.error.CopyFrom(refusal(message, _PERMISSION_DENIED))
                    continue
                if blocked and isinstance(item, pb.Entry):
                    remove_sources(item, blocked)
                try:
                    result.changed = editor.edit(key, item.problem, apply, item)
                except EntryFullError as error:
                    result.error.CopyFrom(refusal(error, _OUT_OF_RANGE))
            editor.save()

        self._store.write_together(env_key, keys, edit)
        return results


def _reconcile(items: Iterable[tuple[bytes, rpc.RecordItem | pb.Entry]]) -> None:
    """Makes a Record's items for the same problem agree. Whole entries merge in any order."""
    by_problem = defaultdict(list)
    for key, item in items:
        if isinstance(item, rpc.RecordItem):
            by_problem[key].append(item.measurements)
    for runs in by_problem.values():
        if len(runs) > 1:
            keep_last_runs(runs)
