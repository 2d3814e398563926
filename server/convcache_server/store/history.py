"""The `history` table: who changed an answer or used a control."""

from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from convcache._core import limits
from convcache._core.environment import environment_to_proto
from convcache._core.fingerprint import FINGERPRINT_BYTES, prefix_range, short_hash
from convcache.v1.service_pb2 import Event
from convcache_server.store.database import Database
from convcache_server.store.environments import EnvironmentKey, digest_of
from convcache_server.store.rows import Rows
from convcache_server.store.schema import history

_SHARED_SECONDS = 3600
_DELETED_AT_ONCE = 5000
_INSERT = history.insert().values(
    {name: sa.bindparam(name) for name in ("namespace", "digest", "fingerprint", "at", "event")}
)
_NEWEST_FIRST = (
    sa.select(*history.c["id", "at", "event"])
    .where(history.c.namespace == sa.bindparam("of"), history.c.at > sa.bindparam("since"))
    .order_by(history.c.id.desc())
)
_control = history.alias()
# A batch joins no event from before a control, or it would hide that removed entries came back.
_SHARED = _NEWEST_FIRST.where(
    history.c.fingerprint == sa.bindparam("key"),
    history.c.digest == sa.bindparam("environment"),
    ~sa.exists().where(
        _control.c.namespace == history.c.namespace,
        _control.c.fingerprint == b"",
        _control.c.id > history.c.id,
    ),
).limit(1)


class History(Rows):
    """One namespace's events, on one connection."""

    def __init__(self, database: Database, connection: sa.Connection, namespace: str) -> None:
        super().__init__(database, connection)
        self._namespace = namespace

    def add(self, events: Sequence[Event], env_key: EnvironmentKey | None = None) -> None:
        """Stores events of an environment, which must be locked, or of the whole namespace."""
        digest, rows = digest_of(env_key.environment) if env_key else b"", []
        environment = environment_to_proto(env_key.environment) if env_key else None
        for event in events:
            if environment:
                event.environment.CopyFrom(environment)
            key = event.fingerprint or _sharing_key(event)
            if key and not event.fingerprint and self._add_to_earlier(event, digest, key):
                continue
            place = {"namespace": self._namespace, "digest": digest, "fingerprint": key}
            rows.append(place | {"at": self.now, "event": event.SerializeToString()})
        if rows:
            self.connection.execute(_INSERT, rows)

    def newest(
        self, env_key: EnvironmentKey | None, prefix: str, before: int | None
    ) -> Iterator[tuple[int, Event]]:
        """Lazily yields events with their numbers, from the one before a number."""
        query = _NEWEST_FIRST
        if env_key:
            query = query.where(history.c.digest == digest_of(env_key.environment))
        if prefix:
            low, high = prefix_range(prefix)
            is_whole = sa.func.length(history.c.fingerprint) == FINGERPRINT_BYTES
            is_its = history.c.fingerprint.between(low, high) & is_whole
            query = query.where(is_its | (history.c.fingerprint == b"") if env_key else is_its)
        wanted, count = {"of": self._namespace, "since": self.now - limits.HISTORY_SECONDS}, 64
        while True:
            some = query.limit(count).where(history.c.id < before if before else sa.true())
            for row in (rows := self.connection.execute(some, wanted).all()):
                event = Event.FromString(row.event)
                event.time.FromMilliseconds(round(row.at * 1000))
                yield row.id, event
            if len(rows) < count:
                return
            before, count = rows[-1].id, min(4 * count, limits.PAGE_ITEMS)

    def clear(self) -> None:
        self.connection.execute(history.delete().where(history.c.namespace == self._namespace))

    def trim(self) -> bool:
        """Deletes some of the events that are past the limits. Returns whether more are left."""
        ours = sa.select(history.c.id).where(history.c.namespace == self._namespace)
        first_extra = ours.order_by(history.c.id.desc()).offset(limits.HISTORY_EVENTS).limit(1)
        is_extra = history.c.id <= (self.connection.scalar(first_extra) or 0)
        is_past = is_extra | (history.c.at <= self.now - limits.HISTORY_SECONDS)
        some = history.c.id.in_(ours.where(is_past).limit(_DELETED_AT_ONCE))
        return self.connection.execute(history.delete().where(some)).rowcount == _DELETED_AT_ONCE

    def _add_to_earlier(self, event: Event, digest: bytes, key: bytes) -> bool:
        wanted = {"of": self._namespace, "environment": digest, "key": key}
        row = self.connection.execute(
            _SHARED, wanted | {"since": self.now - _SHARED_SECONDS}
        ).first()
        if row:
            event.entries += Event.FromString(row.event).entries
            update = history.update().where(history.c.id == row.id)
            self.connection.execute(update, {"event": event.SerializeToString()})
        return row is not None


def namespaces(connection: sa.Connection) -> list[str]:
    return list(connection.scalars(sa.select(history.c.namespace).distinct()))


def _sharing_key(event: Event) -> bytes:
    """Returns what the batches of one import have in common, or nothing for a control."""
    if event.action not in ("import", "record"):
        return b""
    who = "\0".join((event.action, event.token, event.address, event.source))
    return short_hash(who.encode()).to_bytes(8, "big", signed=True)
