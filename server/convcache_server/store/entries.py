"""Rows of entries."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import sqlalchemy as sa

from convcache._core import limits
from convcache._core.answer import look_up, scratch_size_of
from convcache._core.fingerprint import FINGERPRINT_BYTES, FINGERPRINT_VERSION
from convcache._core.pins import is_pinned
from convcache._core.summary import describe_answer, summarize
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import EntryFilter
from convcache_server.store.rows import EnvironmentRows
from convcache_server.store.schema import entries


class Page(NamedTuple):
    entries: dict[bytes, pb.Entry]
    continues_after: bytes | None


class Entries(EnvironmentRows):
    def load(self, fingerprints: Iterable[bytes]) -> dict[bytes, pb.Entry]:
        """The entry of each fingerprint that has one."""
        stored = self._fetch(entries.c.entry, fingerprints)
        return {key: pb.Entry.FromString(entry) for key, entry in stored.items()}

    def unlimited_results(self, fingerprints: Iterable[bytes]) -> dict[bytes, bytes]:
        """The serialized LookupResult, under no limit, of each fingerprint that has an entry."""
        return self._fetch(entries.c.lookup_result, fingerprints)

    def page(self, where: EntryFilter, after: bytes, size: int) -> Page:
        """The next entries in order of fingerprint: at most `size`, and what fits one reply."""
        lowest, highest = (
            bytes.fromhex(where.fingerprint_prefix.ljust(2 * FINGERPRINT_BYTES, digit))
            for digit in "0f"
        )
        # One lower bound, since SQLite seeks by only one.
        start = (
            entries.c.fingerprint > after if after >= lowest else entries.c.fingerprint >= lowest
        )
        query = sa.select(entries.c.fingerprint, sa.func.length(entries.c.entry))
        query = query.where(self._here, start, entries.c.fingerprint <= highest)
        for column in ("kind", "dtype", "algorithm"):
            if wanted := getattr(where, column):
                query = query.where(entries.c[column] == wanted)
        # Sizes first, so that large entries are not read only to be left for the next page. One
        # more than fits tells whether there is such a page.
        sizes = self.connection.execute(query.order_by(entries.c.fingerprint).limit(size + 1)).all()
        keys = [key for key, _ in next(limits.batches(sizes, lambda row: row[1], size), [])]
        found = self.load(keys)
        return Page(
            {key: found[key] for key in keys if key in found},
            continues_after=keys[-1] if len(keys) < len(sizes) else None,
        )

    def scan(self) -> Iterator[dict[bytes, pb.Entry]]:
        """Every entry, a page at a time."""
        after: bytes | None = b""
        while after is not None:
            page, after = self.page(EntryFilter(), after, limits.PAGE_ITEMS)
            yield page

    def save(self, changed: Mapping[bytes, pb.Entry], *, as_use: bool = True) -> None:
        """`as_use` says whether the write shows that someone still needs these entries."""
        if not changed:
            return
        rows = [self._row(fingerprint, entry) for fingerprint, entry in changed.items()]
        insert = self.database.insert(entries)
        replacing = {c.name: insert.excluded[c.name] for c in entries.c if not c.primary_key}
        if not as_use:
            del replacing["used_at"]
        upsert = insert.on_conflict_do_update(index_elements=entries.primary_key, set_=replacing)
        self.connection.execute(upsert, rows)

    def mark_used(self, fingerprints: Iterable[bytes]) -> None:
        update = entries.update().where(self._here).values(used_at=self.now)
        for among in self._among(fingerprints):
            self.connection.execute(update.where(among))

    def delete(self, fingerprints: Iterable[bytes]) -> int:
        return sum(map(self._delete, self._among(fingerprints)))

    def delete_all(self) -> int:
        return self._delete(sa.true())

    def delete_unused(self, seconds: float) -> int:
        return self._delete(self._unused(seconds))

    def count_unused(self, seconds: float) -> int:
        query = sa.select(sa.func.count()).where(self._here, self._unused(seconds))
        return self.connection.execute(query).scalar_one()

    @property
    def _here(self) -> sa.ColumnElement[bool]:
        return entries.c.environment_id == self.environment_id

    def _among(self, fingerprints: Iterable[bytes]) -> list[sa.ColumnElement[bool]]:
        return self.database.among(entries.c.fingerprint, list(set(fingerprints)))

    def _unused(self, seconds: float) -> sa.ColumnElement[bool]:
        return (entries.c.used_at < self.now - seconds) & ~entries.c.has_pin

    def _delete(self, condition: sa.ColumnElement[bool]) -> int:
        return self.connection.execute(entries.delete().where(self._here, condition)).rowcount

    def _fetch(self, column: sa.Column[bytes], fingerprints: Iterable[bytes]) -> dict[bytes, bytes]:
        query = sa.select(entries.c.fingerprint, column).where(self._here)
        found: dict[bytes, bytes] = {}
        for among in self._among(fingerprints):
            found.update(self.connection.execute(query.where(among)).all())
        return found

    def _row(self, fingerprint: bytes, entry: pb.Entry) -> dict[str, object]:
        result = look_up(entry)
        answer, served = result.answer, result.HasField("answer")
        return {
            "environment_id": self.environment_id,
            "fingerprint": fingerprint,
            "fingerprint_version": FINGERPRINT_VERSION,
            "used_at": self.now,
            "has_pin": is_pinned(entry),
            "lookup_result": result.SerializeToString(),
            **summarize(entry.problem)._asdict(),
            "algorithm": describe_answer(answer) if served else None,
            "algo_id": answer.config.algorithm.algo_id if served else None,
            "seconds": answer.seconds or None,
            "workspace": scratch_size_of(answer),
            "entry": entry.SerializeToString(),
        }
