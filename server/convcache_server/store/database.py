"""Connections and transactions, and everything that differs between SQLite and PostgreSQL."""

# ruff: noqa: B027 - a method with no body is a step that only one of the two needs.

import fcntl
import functools
import logging
import os
import re
import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import urlsplit

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.dialects.sqlite.base import SQLiteCompiler

from convcache._core.fingerprint import short_hash
from convcache_server.errors import DatabaseUnavailableError, StartupError

_WAIT_SECONDS = 30
_LOCK_SECONDS = 10
_STALL_SECONDS = 30
_READERS = 12
_PREPARE_THRESHOLD = 5  # psycopg's default.
_READ_ONLY, _CANCELED, _DEADLOCK, _NO_SUCH_TABLE = "25006", "57014", "40P01", "42P01"  # SQLSTATEs.
# What clients may see, by SQLSTATE or SQLite's message. A driver's may name hosts, users or SQL.
_SAFE_CAUSES = {
    "53100": "its disk is full",
    _READ_ONLY: "it is read-only",
    "database or disk is full": "its disk is full",
    "disk I/O error": "its disk is failing, or over a quota",
}
_LONGEST_PAUSE = 10.0
_MIGRATION_LOCK = int.from_bytes(b"convcach", "big")

log = logging.getLogger(__name__)


class _Unconverted(sa.types.UserDefinedType[Any]):
    """A column type whose values go to the driver without conversion."""

    cache_ok = True


class _CompilerWithHints(SQLiteCompiler):
    """Emits table hints, which SQLAlchemy drops for SQLite. INDEXED BY needs them."""

    def get_from_hint_text(self, table: Any, text: str | None) -> str | None:
        return text


class Database(ABC):
    _reader: sa.Engine
    _quick: sa.Engine
    _writer: sa.Engine
    CLOCK: ClassVar[str]
    """An SQL expression for the seconds since 1970."""
    MAX_IN_LIST: ClassVar[int]
    IS_LOCAL: ClassVar[bool]
    """Whether `read_rows` waits for no network, and no other reader."""
    insert: "staticmethod[[sa.Table], sqlite.Insert | postgresql.Insert]"
    """Returns an INSERT that supports ON CONFLICT."""

    def __init__(self) -> None:
        self._spare: list[Any] = []  # A reader that stays out of the pool, for `read_rows`.

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """Opens a connection with no transaction, so each statement sees the latest commit."""
        with _outages(), self._reader.connect() as connection:
            yield connection

    def read_rows(self, query: Any, parameters: Mapping[str, object]) -> Sequence[Any]:
        """Runs a query directly on the driver.

        This is for the queries that every look-up makes. SQLAlchemy's overhead would be several
        times their cost.
        """
        pooled, dialect = self._spare_reader(), self._quick.dialect
        try:
            sql = _compiled(query, dialect)
            rows: Sequence[Any] = pooled.driver_connection.execute(sql, parameters).fetchall()
        except dialect.loaded_dbapi.Error:
            pooled.invalidate()
            # Retry through SQLAlchemy, which classifies the error and resets the pool if needed.
            with _outages(), self._quick.connect() as connection:
                return connection.execute(query, parameters).all()
        if self._spare:
            pooled.close()
        else:
            self._spare.append(pooled)
        return rows

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """Opens a transaction, which is durable when the block ends."""
        with _outages(), self._writer.begin() as connection:
            yield connection

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """Opens a connection on which every statement sees the same commit. Writers go on."""
        with self.read() as connection:
            self._begin_snapshot(connection)
            try:
                yield connection
            finally:
                connection.rollback()

    def now(self, connection: sa.Connection) -> float:
        """Returns the database's clock, in seconds since 1970."""
        return float(connection.exec_driver_sql(f"SELECT {self.CLOCK}").scalar_one())

    def close(self) -> None:
        # SQLite's last connection checkpoints as it closes, and only the writer may do that.
        while self._spare:
            self._spare.pop().close()
        self._quick.dispose()
        self._reader.dispose()
        self._writer.dispose()

    def _spare_reader(self) -> Any:
        with suppress(IndexError):
            return self._spare.pop()
        try:
            return self._quick.raw_connection()
        except (sa.exc.TimeoutError, self._quick.dialect.loaded_dbapi.Error) as error:
            raise DatabaseUnavailableError from error

    def __str__(self) -> str:
        url = self._writer.url
        # `str` hides the password, but the query may hold one too.
        return str(url.set(drivername=url.get_backend_name(), query={}))

    def execute_many(
        self, connection: sa.Connection, statement: sa.Insert, rows: list[dict[str, object]]
    ) -> None:
        """Inserts rows of plain values, skipping SQLAlchemy's conversion of each value."""
        connection.exec_driver_sql(_compiled(statement, connection.dialect), rows)

    @staticmethod
    @abstractmethod
    def in_list(column: sa.Column[Any]) -> sa.ColumnElement[bool]:
        """Matches the list in the parameter `in_list`, of at most `MAX_IN_LIST` values."""

    @abstractmethod
    def contains(self, column: sa.Column[bytes], part: bytes) -> sa.ColumnElement[bool]: ...

    @abstractmethod
    def any_value(self, column: sa.Column[bytes]) -> sa.ColumnElement[bytes]:
        """Returns an aggregate that picks one of a group's values."""

    # SQLite needs none of these three locks, since BEGIN IMMEDIATE locks the whole file.
    def lock_schema(self, connection: sa.Connection) -> None:
        """Keeps other servers from migrating until this write ends."""

    def lock_tables(self, connection: sa.Connection, names: Collection[str]) -> None:
        """Keeps other servers out of these tables until this write ends, without a deadlock."""

    def lock_namespace(self, connection: sa.Connection, name: str, *, shared: bool) -> None:
        """Locks a namespace, whether or not it exists, until this write ends."""

    def require_existing(self) -> None:
        """Raises StartupError if connecting would create a new database."""

    def skip_used_ids(self, connection: sa.Connection, table: sa.Table) -> None:
        """Advances the table's id sequence, after rows were inserted with their own ids."""

    @abstractmethod
    def _begin_snapshot(self, connection: sa.Connection) -> None: ...


class SQLite(Database):
    CLOCK = "(julianday('now') - julianday('1970-01-01')) * 86400"
    MAX_IN_LIST = 900  # Before 3.32, a statement takes at most 999 parameters.
    IS_LOCAL = True
    insert = staticmethod(sqlite.insert)

    def __init__(self, url: sa.URL) -> None:
        super().__init__()
        if url.database in (None, "", ":memory:"):
            raise StartupError("a SQLite database needs a file, as in sqlite:///convcache.db")
        self.path = Path(url.database or "")
        url = url.set(drivername="sqlite+pysqlite")
        # A write during another connection's checkpoint can corrupt the file in SQLite up to
        # 3.51.2. So one connection does both, and holds `sole_writer` meanwhile.
        self._writer = self._engine(url, connections=1)
        self._reader = self._engine(url, connections=_READERS)
        self._quick = self._engine(url, connections=0)  # As many as there are threads that ask.
        sa.event.listen(self._writer, "connect", self._set_up_writer)
        # A transaction that reads before it writes fails at once if another committed meanwhile.
        sa.event.listen(self._writer, "begin", lambda c: c.exec_driver_sql("BEGIN IMMEDIATE"))

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        # The connection comes first, so that this process's threads queue in the pool.
        with (
            _outages(),
            self._writer.connect() as connection,
            self.sole_writer(),
            connection.begin(),
        ):
            yield connection

    def close(self) -> None:
        with ExitStack() as held:
            with suppress(DatabaseUnavailableError):
                if self.path.exists():
                    held.enter_context(self.sole_writer())
            super().close()

    @contextmanager
    def sole_writer(self) -> Iterator[None]:
        """Keeps other processes, such as `token create`, from writing or checkpointing.

        SQLite's own lock ends with the commit, before the checkpoint that may follow it.
        """
        with ExitStack() as held:
            try:
                descriptor = os.open(f"{self.path.resolve()}-lock", os.O_RDONLY | os.O_CREAT, 0o644)
                held.callback(os.close, descriptor)
                _lock_file(descriptor)
            except OSError as error:
                raise DatabaseUnavailableError from error
            yield

    @staticmethod
    def in_list(column: sa.Column[Any]) -> sa.ColumnElement[bool]:
        return column.in_(sa.bindparam("in_list", expanding=True, type_=_Unconverted()))

    def contains(self, column: sa.Column[bytes], part: bytes) -> sa.ColumnElement[bool]:
        return sa.func.instr(column, part) > 0

    def any_value(self, column: sa.Column[bytes]) -> sa.ColumnElement[bytes]:
        return sa.func.min(column)

    def require_existing(self) -> None:
        if not self.path.is_file():
            raise StartupError(f"{self} does not exist; give --database")

    def _begin_snapshot(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    @staticmethod
    def _engine(url: sa.URL, connections: int) -> sa.Engine:
        # With no isolation level, the driver leaves BEGIN to us, and so DDL rolls back too.
        driver_options = {"isolation_level": None, "timeout": _WAIT_SECONDS}
        engine = _pooled_engine(url, connections, connect_args=driver_options)
        engine.dialect.statement_compiler = _CompilerWithHints
        return engine

    @staticmethod
    def _set_up_writer(connection: sqlite3.Connection, _record: object) -> None:
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA foreign_keys = ON")
        # Fingerprints are random, so each batch changes pages all over the index. It pays to keep
        # those in memory, and to copy them from the WAL to the file less often.
        connection.execute("PRAGMA cache_size = -32000")  # KiB.
        connection.execute("PRAGMA wal_autocheckpoint = 10000")  # Pages.
        # Otherwise the WAL keeps the size that it reached beside a long reader, such as a freeze.
        connection.execute(f"PRAGMA journal_size_limit = {64 * 2**20}")
        # Switching to WAL ignores the busy timeout, and servers may start together.
        give_up = time.monotonic() + _WAIT_SECONDS
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if "locked" not in str(error) or time.monotonic() > give_up:
                    raise
                time.sleep(0.05)


class PostgreSQL(Database):
    # now() would be the start of the transaction, which may since have waited for a lock.
    CLOCK = "extract(epoch FROM clock_timestamp())"
    MAX_IN_LIST = 10_000
    IS_LOCAL = False
    insert = staticmethod(postgresql.insert)

    def __init__(self, url: sa.URL) -> None:
        super().__init__()
        url = url.set(drivername="postgresql+psycopg")
        # Without these, a call would wait many minutes for a host that has vanished.
        timeouts = {"connect_timeout": "5", "tcp_user_timeout": "15000", "keepalives_idle": "15"}
        query = {**timeouts, **url.query}
        threshold = str(query.pop("prepare_threshold", "")).lower()
        if not (threshold.isdecimal() or threshold in ("", "none")):
            raise StartupError("in the database's URL, prepare_threshold must be a number or None")
        driver = {"prepare_threshold": int(threshold) if threshold.isdecimal() else None}
        engine = functools.partial(_pooled_engine, url.set(query=query), connect_args=driver)
        try:
            # Separate pools, so that writers who wait for a lock never hold up a look-up.
            self._writer = engine(4, isolation_level="READ COMMITTED")
            self._reader = self._quick = engine(_READERS, isolation_level="AUTOCOMMIT")
        except ImportError:
            raise StartupError(
                "PostgreSQL needs the extra 'postgres'."
                " In a checkout of convcache, run: pip install '.[postgres]'"
            ) from None
        if not threshold:
            sa.event.listen(self._writer, "connect", self._prepare_unless_pooled)
            sa.event.listen(self._reader, "connect", self._prepare_unless_pooled)
        if "," in str(query.get("host")) or isinstance(query.get("host"), tuple):
            for each in (self._writer, self._reader) if "target_session_attrs" not in query else ():
                sa.event.listen(each, "do_connect", self._connect_to_primary)
        sa.event.listen(self._writer, "begin", self._limit_waits)
        sa.event.listen(self._writer, "handle_error", self._disconnect_from_standby)

    @staticmethod
    def in_list(column: sa.Column[Any]) -> sa.ColumnElement[bool]:
        return column == sa.any_(sa.bindparam("in_list", type_=_Unconverted()))

    def contains(self, column: sa.Column[bytes], part: bytes) -> sa.ColumnElement[bool]:
        return sa.func.pg_catalog.position(column, part) > 0

    def any_value(self, column: sa.Column[bytes]) -> sa.ColumnElement[bytes]:
        as_text = sa.func.encode(column, "hex").collate("C")  # Before 18, it has no min of bytes.
        return sa.func.decode(sa.func.min(as_text), "hex")

    def lock_schema(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("SET LOCAL lock_timeout = 0")  # A migration may take long.
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))

    def lock_tables(self, connection: sa.Connection, names: Collection[str]) -> None:
        lock, pause = f"LOCK TABLE {', '.join(names)}", 0.05
        # This waits long enough for PostgreSQL to cancel an autovacuum, and holds up no call.
        connection.exec_driver_sql(f"{lock} IN SHARE UPDATE EXCLUSIVE MODE")
        # Running servers take the tables in many orders. So it gives way before the second has
        # passed after which PostgreSQL would end a deadlock by failing a transaction.
        while True:
            try:
                with connection.begin_nested():
                    connection.exec_driver_sql("SET LOCAL statement_timeout = '500ms'")
                    connection.exec_driver_sql(lock)
                    connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
                    return
            except sa.exc.OperationalError as error:
                if getattr(error.orig, "sqlstate", None) not in (_CANCELED, _DEADLOCK):
                    raise
            if (pause := min(2 * pause, _LONGEST_PAUSE)) > 1:
                log.warning("the migration waits for a long transaction, such as pg_dump's")
            time.sleep(pause)

    def lock_namespace(self, connection: sa.Connection, name: str, *, shared: bool) -> None:
        lock = "pg_advisory_xact_lock" + "_shared" * shared
        connection.exec_driver_sql(f"SELECT {lock}({short_hash(name.encode())}::bigint)")

    def skip_used_ids(self, connection: sa.Connection, table: sa.Table) -> None:
        sequence = sa.func.pg_get_serial_sequence(table.name, "id")
        connection.execute(sa.select(sa.func.setval(sequence, sa.func.max(table.c.id))))

    def _begin_snapshot(self, connection: sa.Connection) -> None:
        connection.execution_options(isolation_level="REPEATABLE READ")

    def _connect_to_primary(self, dialect: Any, _record: object, given: Any, options: Any) -> Any:
        """Picks the primary among several hosts. With none, a standby still answers look-ups."""
        try:
            return dialect.connect(*given, **options, target_session_attrs="read-write")
        except dialect.loaded_dbapi.OperationalError:
            if dialect is self._writer.dialect:
                raise
            return dialect.connect(*given, **options)

    @staticmethod
    def _prepare_unless_pooled(connection: Any, _record: object) -> None:
        """Turns prepared statements on for a direct connection. Behind a pooler they collide."""
        # A pooler announces a made-up process id, since it has no single backend.
        [backend] = connection.execute("SELECT pg_backend_pid()").fetchone()
        connection.rollback()
        if backend == connection.info.backend_pid:
            connection.prepare_threshold = _PREPARE_THRESHOLD

    @staticmethod
    def _disconnect_from_standby(context: sa.engine.ExceptionContext) -> None:
        """Drops connections to a read-only server, to find the new primary after a failover."""
        if getattr(context.original_exception, "sqlstate", None) == _READ_ONLY:
            context.is_disconnect = True

    @staticmethod
    def _limit_waits(connection: sa.Connection) -> None:
        """Sets timeouts, so that a server that stalls in a write cannot block others for ever."""
        # For this transaction alone, which also works behind PgBouncer.
        connection.exec_driver_sql(
            f"SELECT set_config('lock_timeout', '{_LOCK_SECONDS}s', true),"
            f" set_config('idle_in_transaction_session_timeout', '{_STALL_SECONDS}s', true)"
        )


def open_database(url: str) -> Database:
    """Returns the database for a URL, without connecting yet."""
    try:
        parsed = _parse(url)
        if "@" in (parsed.host or ""):  # Then the "host" holds some of the password.
            raise StartupError("in the database's URL, write an @ in the password as %40")
        if parsed.get_backend_name() == "sqlite":
            return SQLite(parsed)
        if parsed.get_backend_name() in ("postgresql", "postgres"):
            return PostgreSQL(parsed)
    except (sa.exc.ArgumentError, ValueError):
        pass  # Its message repeats the URL, which may hold a password.
    raise StartupError(
        "the database must be sqlite:///FILE or postgresql://USER:PASSWORD@HOST/NAME"
    )


def _parse(url: str) -> sa.URL:
    """Parses a URL. SQLAlchemy takes libpq's list of hosts, `a:5432,b:5432`, only in the query."""
    if not (several := re.fullmatch(r"(postgres[^:]*://(?:[^/?]*@)?)([^/?@]*,[^/?@]*)(.*)", url)):
        return sa.make_url(url)
    hosts = [urlsplit(f"//{each}") for each in several[2].split(",")]
    query = {
        "host": ",".join(each.hostname or "" for each in hosts),
        "port": ",".join(str(each.port or 5432) for each in hosts),
    }
    return sa.make_url(several[1] + several[3]).update_query_dict(query)


def _lock_file(descriptor: int) -> None:
    """Takes an exclusive lock. It polls, since a blocking `flock` has no timeout."""
    give_up = time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < give_up:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.002)
    raise TimeoutError("another process keeps the database locked")


@functools.lru_cache(64)
def _compiled(statement: sa.ClauseElement, dialect: sa.Dialect) -> str:
    named = sqlite.dialect(paramstyle="named") if dialect.name == "sqlite" else dialect
    return str(statement.compile(dialect=named))


def _pooled_engine(url: sa.URL, connections: int, **options: Any) -> sa.Engine:
    return sa.create_engine(
        url,
        pool_size=connections,
        max_overflow=0,
        pool_timeout=_WAIT_SECONDS,
        pool_use_lifo=True,  # The connection last used has the pages last used.
        hide_parameters=True,
        **options,
    )


@contextmanager
def _outages() -> Iterator[None]:
    """Turns temporary database errors into DatabaseUnavailableError."""
    try:
        yield
    except sa.exc.TimeoutError as error:
        raise DatabaseUnavailableError from error
    except sa.exc.DBAPIError as error:
        cause = getattr(error.orig, "sqlstate", None) or str(error.orig)
        if cause == _NO_SUCH_TABLE or cause.startswith("no such table"):
            raise DatabaseUnavailableError("another release has migrated it") from error.orig
        is_temporary = isinstance(error, sa.exc.OperationalError | sa.exc.InterfaceError)
        if is_temporary or error.connection_invalidated:
            raise DatabaseUnavailableError(_SAFE_CAUSES.get(cause, "")) from error.orig
        raise
