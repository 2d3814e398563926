"""The `namespaces` table, and operations on a whole namespace."""

import json
from collections.abc import Collection

import sqlalchemy as sa

from convcache._core import limits
from convcache._core.counts import as_dict, total
from convcache.v1.cache_pb2 import Counts
from convcache.v1.service_pb2 import NamespaceInfo
from convcache_server.store.rows import Rows, adding
from convcache_server.store.schema import IS_LISTED, days, entries, environments, namespaces

_DAYS = 7

IS_VISIBLE = namespaces.c.drafted_at.is_(None)

FROZEN = sa.select(namespaces.c.id).where(
    namespaces.c.name == sa.bindparam("name"), namespaces.c.frozen_by.is_not(None)
)


class Namespaces(Rows):
    def find_or_create(self, name: str) -> int:
        """Returns a namespace's id."""
        query = sa.select(namespaces.c.id).where(namespaces.c.name == name)
        while (namespace_id := self.connection.scalar(query)) is None:
            insert = self.database.insert(namespaces).on_conflict_do_nothing()
            self.connection.execute(insert, {"name": name})
        return int(namespace_id)

    def is_frozen(self, name: str) -> bool:
        return self.connection.scalar(FROZEN, {"name": name}) is not None

    def blocked_sources(self, name: str) -> frozenset[str]:
        query = sa.select(namespaces.c.blocked_sources).where(namespaces.c.name == name)
        return parse_sources(self.connection.scalar(query))

    def set_blocked_sources(self, name: str, sources: Collection[str]) -> None:
        stored = json.dumps(sorted(sources), ensure_ascii=False) if sources else None
        self.update(name, blocked_sources=stored)

    def counted_elsewhere(self, name: str) -> Counts:
        """Returns the look-ups in environments that the namespace did not have, or has no more."""
        row = self.connection.execute(namespaces.select().where(namespaces.c.name == name)).first()
        return total([row] if row else [])

    def count_elsewhere(self, name: str, counts: Counts) -> None:
        self.update(name, **adding(namespaces, counts))

    def counted_last_week(self, name: str) -> Counts:
        is_recent = days.c.day > self.now // limits.DAY - _DAYS
        query = sa.select(days).join(namespaces).where(namespaces.c.name == name, is_recent)
        return total(self.connection.execute(query))

    def count_today(self, name: str, counts: Counts) -> None:
        key = {"namespace_id": self.find_or_create(name), "day": int(self.now // limits.DAY)}
        insert = self.database.insert(days).values(key | as_dict(counts))
        self.connection.execute(
            insert.on_conflict_do_update(index_elements=days.primary_key, set_=adding(days, counts))
        )

    def drop_old_days(self) -> None:
        self.connection.execute(days.delete().where(days.c.day < self.now // limits.DAY - _DAYS))

    def infos(self) -> list[NamespaceInfo]:
        """Returns the namespaces that have an environment, sorted, without their counts."""
        # A row with no environment only counts the look-ups that found nothing there.
        is_filled = sa.exists().where(environments.c.namespace_id == namespaces.c.id, IS_LISTED)
        query = sa.select(*namespaces.c["name", "frozen_by"]).where(is_filled, IS_VISIBLE)
        rows = self.connection.execute(query)
        return [
            NamespaceInfo(name=name, frozen=by is not None) for name, by in sorted(map(tuple, rows))
        ]

    def names(self) -> list[str]:
        """Returns all names, including those of empty namespaces that have had look-ups."""
        return sorted(self.connection.scalars(sa.select(namespaces.c.name).where(IS_VISIBLE)))

    def drafts(self, idle_seconds: float) -> list[str]:
        """Returns the hidden namespaces of the freezes that have been idle for so long."""
        is_idle = namespaces.c.drafted_at < self.now - idle_seconds
        return list(self.connection.scalars(sa.select(namespaces.c.name).where(is_idle)))

    def delete(self, name: str) -> int:
        """Deletes a namespace, and returns how many entries it had."""
        count = self.count_entries(name)
        self.connection.execute(namespaces.delete().where(namespaces.c.name == name))
        return count

    def count_entries(self, name: str) -> int:
        query = sa.select(sa.func.count()).select_from(entries.join(environments).join(namespaces))
        return self.connection.execute(query.where(namespaces.c.name == name)).scalar_one()

    def update(self, name: str, /, **columns: object) -> None:
        update = namespaces.update().where(namespaces.c.id == self.find_or_create(name))
        self.connection.execute(update.values(columns))


def parse_sources(stored: str | None) -> frozenset[str]:
    return frozenset(json.loads(stored) if stored else ())
