"""The `entries` table."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby, zip_longest
from typing import Literal, NamedTuple

import sqlalchemy as sa

from convcache._core import limits
from convcache._core.answer import (
    as_reply,
    is_overridden,
    look_up,
    scratch_size_of,
    served_candidate,
)
from convcache._core.fingerprint import FINGERPRINT_VERSION, prefix_range, short_hash
from convcache._core.pins import is_pinned
from convcache._core.position import position
from convcache._core.sources import has_source, is_from, sole_source, wants_second_opinion
from convcache._core.spellings import read_selector
from convcache._core.summary import NO_ALGO_ID, UNNAMED, describe_answer, summarize
from convcache._core.withholding import has_wrong_result, is_spelled
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import EntryFilter
from convcache_server.store import jobs
from convcache_server.store.aggregates import has_sizes, is_in
from convcache_server.store.database import Database
from convcache_server.store.rows import ENVIRONMENT_ID, EnvironmentRows, by_index, upsert
from convcache_server.store.schema import POSITION_COLUMNS, entries

_IN_ENVIRONMENT = entries.c.environment_id == ENVIRONMENT_ID
_SIZES = (
    sa.select(entries.c.fingerprint, sa.func.length(entries.c.entry))
    .where(_IN_ENVIRONMENT, entries.c.fingerprint <= sa.bindparam("end"))
    .order_by(entries.c.fingerprint)
    .limit(sa.bindparam("count"))
)
# Two queries, because SQLite uses only one lower bound for an index seek.
_SIZES_AFTER = _SIZES.where(entries.c.fingerprint > sa.bindparam("start"))
_SIZES_FROM = _SIZES.where(entries.c.fingerprint >= sa.bindparam("start"))

_USES = sa.select(entries.c.fingerprint, entries.c.uses).where(_IN_ENVIRONMENT)

# `read` loads values up to this size at once, so 10,000 of them take at most 40 MB.
_SMALL_BYTES = 4096
_LOADED_AT_ONCE = 32  # An entry can take 3 MiB.

Column = Literal["entry", "lookup_reply"]


class Page(NamedTuple):
    entries: dict[bytes, pb.Entry]
    continues_after: bytes | None


class Entries(EnvironmentRows):
    def __init__(self, database: Database, connection: sa.Connection, environment_id: int) -> None:
        super().__init__(database, connection, environment_id)
        self.changed: set[bytes] = set()
        """The fingerprints written or deleted so far."""
        self._buffer: dict[bytes, pb.Entry | None] = {}
        self._unsaved: dict[bytes, pb.Entry] | None = None

    @contextmanager
    def buffering(self, fingerprints: Collection[bytes]) -> Iterator[None]:
        """Loads these entries at once, and holds back `save` until the end.

        Meanwhile only `load`, `save` and `delete` may be called.
        """
        self._buffer = dict.fromkeys(fingerprints) | self.load(fingerprints)
        unsaved = self._unsaved = {}
        yield
        self._buffer, self._unsaved = {}, None
        self.save(unsaved)

    def load(self, fingerprints: Iterable[bytes]) -> dict[bytes, pb.Entry]:
        """Returns the entries that exist, by fingerprint."""
        keys = set(fingerprints)
        buffered = {key: self._buffer[key] for key in keys & self._buffer.keys()}
        stored = self._fetch("entry", keys.difference(buffered))
        parsed = {key: pb.Entry.FromString(entry) for key, entry in stored.items()}
        return parsed | {key: entry for key, entry in buffered.items() if entry is not None}

    def each(self, fingerprints: Sequence[bytes]) -> Iterator[tuple[bytes, pb.Entry]]:
        """Lazily yields each fingerprint with its entry, which is empty if there is none."""
        for start in range(0, len(fingerprints), _LOADED_AT_ONCE):
            found = self.load(some := fingerprints[start : start + _LOADED_AT_ONCE])
            yield from ((key, found.get(key, pb.Entry())) for key in some)

    def read(self, column: Column, fingerprints: Sequence[bytes]) -> Iterator[bytes | None]:
        """Yields each entry's column in order, or None where there is no such entry.

        It reads the small values at once, and each large one only when the caller gets to it. So a
        caller that stops at the end of a message never loads much more than that.
        """
        small = self._fetch(column, fingerprints, only_small=True)
        for key in fingerprints:
            value = small.get(key)
            yield self._fetch(column, [key]).get(key) if value == b"" else value

    def page(self, where: EntryFilter, after: bytes, size: int) -> Page:
        """Returns the next entries by fingerprint: at most `size`, and no more than fit a reply."""
        lowest, highest = prefix_range(where.fingerprint_prefix)
        query = _SIZES_AFTER if after >= lowest else _SIZES_FROM
        if where.fingerprints:
            query = query.where(entries.c.fingerprint.in_(where.fingerprints[:]))
        query = query.where(*self._used_by(where.job))
        if conditions := list(_matching(where)):
            query = by_index(query.where(*conditions), entries)
        if where.source:  # Other fields may hold the same bytes, so it is checked again below.
            query = query.where(self.database.contains(entries.c.entry, where.source.encode()))
        # Read the sizes first, to avoid loading large entries that will not fit. The extra row
        # tells whether there is a next page.
        sizes = self.execute(query, start=max(after, lowest), end=highest, count=size + 1).all()
        keys = [key for key, _ in next(limits.batches(sizes, lambda row: row[1], size), [])]
        found = self.load(keys)
        if where.source or where.algorithm:
            found = {key: entry for key, entry in found.items() if _passes(entry, where)}
        return Page(
            {key: found[key] for key in keys if key in found},
            continues_after=keys[-1] if len(keys) < len(sizes) else None,
        )

    def save(self, changed: Mapping[bytes, pb.Entry], *, as_use: bool = True) -> None:
        """Inserts or replaces entries. With `as_use`, also marks them as used, for `prune`."""
        if self._unsaved is not None:
            self._buffer |= changed
            self._unsaved |= changed
            return
        if not changed:
            return
        rows = [self._row(fingerprint, entry) for fingerprint, entry in changed.items()]
        kept = ("uses",) if as_use else ("uses", "used_at")
        statement = upsert(type(self.database), entries, *kept)
        self.database.execute_many(self.connection, statement, rows)
        self.changed.update(changed)

    def mark_used(self, uses: Mapping[bytes, int]) -> None:
        in_list = self.database.in_list(entries.c.fingerprint)
        update = entries.update().where(_IN_ENVIRONMENT, in_list)
        update = update.values(uses=entries.c.uses + sa.bindparam("more"))
        for more, keys in groupby(sorted(uses, key=uses.__getitem__), uses.__getitem__):
            for chunk in self._chunks(keys):
                self.execute(update, in_list=chunk, used_at=self.now, more=more)

    def uses(self, fingerprints: Iterable[bytes]) -> dict[bytes, int]:
        query = _USES.where(self.database.in_list(entries.c.fingerprint))
        chunks = (self.execute(query, in_list=chunk) for chunk in self._chunks(fingerprints))
        return {key: uses for rows in chunks for key, uses in rows}

    def unsettled(self, count: int) -> dict[bytes, int]:
        """Returns the uses of the entries that may want a second opinion, the most used first."""
        return self._most_used(~entries.c.settled, count)

    def timed_and_not_in(self, other_id: int, job: str, count: int) -> dict[bytes, int]:
        """Returns the uses of the entries that may be timed, and that another environment lacks.

        With a `job`, it covers only that job's problems.
        """
        is_timed = entries.c.seconds.is_not(None) | entries.c.has_pin | entries.c.overridden
        is_lacking = ~is_in(other_id, entries.c.fingerprint)
        return self._most_used(sa.and_(is_timed, is_lacking, *self._used_by(job)), count)

    def delete(self, fingerprints: Collection[bytes]) -> int:
        self.changed.update(fingerprints)
        if self._unsaved is not None:
            for key in fingerprints:
                self._buffer[key] = None
                self._unsaved.pop(key, None)
        in_list = self.database.in_list(entries.c.fingerprint)
        delete = entries.delete().where(_IN_ENVIRONMENT, in_list)
        return sum(self.execute(delete, in_list=x).rowcount for x in self._chunks(fingerprints))

    def keys(self, after: bytes, count: int, unused_seconds: float | None = None) -> list[bytes]:
        """Returns the next fingerprints: of any entries, or of those that `prune` would delete."""
        query = sa.select(entries.c.fingerprint).where(
            _IN_ENVIRONMENT, entries.c.fingerprint > after
        )
        query = query.where(sa.true() if unused_seconds is None else self._unused(unused_seconds))
        return list(self.execute(query.order_by(entries.c.fingerprint).limit(count)).scalars())

    def count_unused(self, seconds: float) -> int:
        query = sa.select(sa.func.count()).where(_IN_ENVIRONMENT, self._unused(seconds))
        return int(self.execute(query).scalar_one()) - len(self.reported(self._unused(seconds)))

    def reported(self, condition: sa.ColumnElement[bool]) -> set[bytes]:
        """Returns those of some entries that have a report of a wrong result."""
        query = sa.select(entries.c.fingerprint).where(_IN_ENVIRONMENT, entries.c.overridden)
        keys = list(self.execute(query.where(condition)).scalars())
        return {key for key, entry in self.each(keys) if has_wrong_result(entry)}

    def delete_unreported(self, keys: list[bytes]) -> int:
        """Deletes these sorted entries, but for those whose report must keep an algorithm out."""
        kept = self.reported(entries.c.fingerprint.between(keys[0], keys[-1])) if keys else set()
        return self.delete([key for key in keys if key not in kept])

    def _used_by(self, job: str) -> list[sa.ColumnElement[bool]]:
        """Returns the condition for a job's entries, or none if it has used them all."""
        if not job or self.execute(jobs.reads_whole(job)).first():
            return []
        return [entries.c.fingerprint.in_(jobs.fingerprints_of(job))]

    def _most_used(self, condition: sa.ColumnElement[bool], count: int) -> dict[bytes, int]:
        query = _USES.where(condition).order_by(entries.c.uses.desc(), entries.c.fingerprint)
        return dict(self.execute(by_index(query.limit(count), entries)).all())

    def _chunks(self, fingerprints: Iterable[bytes]) -> list[list[bytes]]:
        # Sorted, so that each statement reads a different part of the index.
        keys, size = sorted(set(fingerprints)), self.database.MAX_IN_LIST
        return [keys[start : start + size] for start in range(0, len(keys), size)]

    def _unused(self, seconds: float) -> sa.ColumnElement[bool]:
        return (entries.c.used_at < self.now - seconds) & ~entries.c.has_pin

    def _fetch(
        self, column: Column, fingerprints: Iterable[bytes], *, only_small: bool = False
    ) -> dict[bytes, bytes]:
        query, found = _select(type(self.database), column, only_small), dict[bytes, bytes]()
        for chunk in self._chunks(fingerprints):
            found.update(self.execute(query, in_list=chunk).all())
        return found

    def _row(self, fingerprint: bytes, entry: pb.Entry) -> dict[str, object]:
        result = look_up(entry)
        answer, served = result.answer, result.HasField("answer")
        where = position(entry.problem) if entry.candidates else None
        return {
            "environment_id": self.environment_id,
            "fingerprint": fingerprint,
            "fingerprint_version": FINGERPRINT_VERSION,
            "used_at": self.now,
            "has_pin": is_pinned(entry),
            "overridden": is_overridden(entry) or has_wrong_result(entry),
            "uses": 0,
            "settled": not wants_second_opinion(entry),
            "lookup_reply": as_reply(result),
            **summarize(entry.problem)._asdict(),
            "algorithm": describe_answer(answer) if served else None,
            "winner": winner_of(answer) if served else None,
            "algo_id": answer.config.algorithm.algo_id if served else None,
            "seconds": answer.seconds or None,
            "workspace": scratch_size_of(answer),
            **dict(zip_longest(POSITION_COLUMNS.values(), where or ())),
            "entry": entry.SerializeToString(),
        }


def _matching(where: EntryFilter) -> Iterator[sa.ColumnElement[bool]]:
    """Yields a filter's conditions. The covering index answers most without reading the rows."""
    for column in ("kind", "dtype", "input_shape"):
        if wanted := getattr(where, column):
            yield entries.c[column] == wanted
    if where.algorithm == UNNAMED:
        yield entries.c.algorithm == UNNAMED
    elif where.algorithm and (block := read_selector(where.algorithm)).name:
        yield entries.c.winner.in_([short_hash(x.encode()) for x in (where.algorithm, block.name)])
    elif where.algorithm:  # A candidate may have its number in its name alone.
        yield entries.c.algo_id.in_([block.algorithm.algo_id, NO_ALGO_ID])
    if where.filter_shapes:
        yield entries.c.filter_shape.in_(where.filter_shapes[:])
    if where.sizes:
        yield has_sizes("input", where.sizes) | has_sizes("filter", where.sizes)
    if where.pinned:
        yield entries.c.has_pin
    if where.overridden:
        yield entries.c.overridden


def _passes(entry: pb.Entry, where: EntryFilter) -> bool:
    """Checks the parts of a filter that SQL only narrows down."""
    if where.algorithm and not (
        (served := served_candidate(entry)) and is_spelled(served, where.algorithm)
    ):
        return False
    if where.sole_answers:
        return is_from(where.source, [sole_source(entry)])
    return not where.source or has_source(entry, where.source)


def winner_of(answer: pb.Answer) -> int:
    """Returns a hash of the served candidate's name or algorithm, or else of its native bytes."""
    if answer.name or answer.config.algorithm.algo_id != NO_ALGO_ID:
        return short_hash(describe_answer(answer).encode())
    return short_hash(b"\0" + answer.native)  # No name holds a NUL.


@functools.cache
def _select(database: type[Database], column: Column, only_small: bool) -> sa.Executable:
    value: sa.ColumnElement[bytes] = entries.c[column]
    if only_small:
        value = sa.case((sa.func.length(value) <= _SMALL_BYTES, value), else_=b"")
    in_list = database.in_list(entries.c.fingerprint)
    return sa.select(entries.c.fingerprint, value).where(_IN_ENVIRONMENT, in_list)
