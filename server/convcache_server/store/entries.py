"""Rows of entries."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import sqlalchemy as sa

from convcache._core.answer import look_up, scratch_size_of
from convcache._core.fingerprint import FINGERPRINT_BYTES, FINGERPRINT_VERSION
from convcache._core.summary import describe_answer, summarize
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import EntryFilter
from convcache_server.store.database import Database
from convcache_server.store.schema import entries


@dataclass(frozen=True)
class Entries:
    """The entries of one environment, on one connection. Messages come back serialized."""

    database: Database
    connection: sa.Connection
    environment_id: int

    def load(self, fingerprints: Iterable[bytes]) -> dict[bytes, bytes]:
        """The Entry of each fingerprint that has one."""
        return self._fetch(entries.c.entry, fingerprints)

    def unlimited_results(self, fingerprints: Iterable[bytes]) -> dict[bytes, bytes]:
        """The LookupResult, under no limit, of each fingerprint that has an entry."""
        return self._fetch(entries.c.lookup_result, fingerprints)

    def page(self, where: EntryFilter, *, after: bytes, size: int) -> list[tuple[bytes, bytes]]:
        """Fingerprints and their Entry, in order of fingerprint."""
        lowest, highest = (
            bytes.fromhex(where.fingerprint_prefix.ljust(2 * FINGERPRINT_BYTES, digit))
            for digit in "0f"
        )
        # One lower bound, since SQLite seeks by only one.
        start = (
            entries.c.fingerprint > after if after >= lowest else entries.c.fingerprint >= lowest
        )
        query = self._select(entries.c.entry).where(start, entries.c.fingerprint <= highest)
        for column in ("kind", "dtype", "algorithm"):
            if wanted := getattr(where, column):
                query = query.where(entries.c[column] == wanted)
        rows = self.connection.execute(query.order_by(entries.c.fingerprint).limit(size))
        return [(fingerprint, entry) for fingerprint, entry in rows]

    def save(self, changed: Mapping[bytes, pb.Entry]) -> None:
        if not changed:
            return
        rows = [self._row(fingerprint, entry) for fingerprint, entry in changed.items()]
        insert = self.database.insert(entries)
        replacing = {c.name: insert.excluded[c.name] for c in entries.c if not c.primary_key}
        upsert = insert.on_conflict_do_update(index_elements=entries.primary_key, set_=replacing)
        self.connection.execute(upsert, rows)

    def _select(self, column: sa.Column[bytes]) -> sa.Select[bytes, bytes]:
        query = sa.select(entries.c.fingerprint, column)
        return query.where(entries.c.environment_id == self.environment_id)

    def _fetch(self, column: sa.Column[bytes], fingerprints: Iterable[bytes]) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        for condition in self.database.among(entries.c.fingerprint, list(set(fingerprints))):
            found.update(self.connection.execute(self._select(column).where(condition)).all())
        return found

    def _row(self, fingerprint: bytes, entry: pb.Entry) -> dict[str, object]:
        result = look_up(entry)
        answer, served = result.answer, result.HasField("answer")
        return {
            "environment_id": self.environment_id,
            "fingerprint": fingerprint,
            "fingerprint_version": FINGERPRINT_VERSION,
            "lookup_result": result.SerializeToString(),
            **summarize(entry.problem)._asdict(),
            "algorithm": describe_answer(answer) if served else None,
            "algo_id": answer.config.algorithm.algo_id if served else None,
            "seconds": answer.seconds or None,
            "workspace": scratch_size_of(answer),
            "entry": entry.SerializeToString(),
        }
