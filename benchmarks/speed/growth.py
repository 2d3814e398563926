"""Whether look-ups slow down, or the server swells, as an environment grows tenfold."""

import os
from collections.abc import Sequence
from contextlib import closing

import sqlalchemy as sa

from convcache import Problem
from convcache._connection import Connection
from convcache_server.store import copy, open_database
from convcache_server.store.schema import entries
from servers import convcache_server
from speed.data import ENVIRONMENT
from speed.lookups import MODEL, first_reading
from speed.sides import Ours
from speed.timing import interleave, megabytes, report

_GROWTH = 10
_RANDOM_KEY = {"sqlite": "randomblob(16)", "postgresql": "uuid_send(gen_random_uuid())"}


def run(name: str, url: str, empty_url: str, problems: Sequence[Problem], rounds: int) -> None:
    _fill(url, empty_url)
    small, large = (f"{len(problems) * times:,} entries" for times in (1, _GROWTH))
    # First, since it also brings both databases into the operating system's cache.
    memory = {small: _read_everything(url), large: _read_everything(empty_url)}
    os.sync()
    with convcache_server(url) as one, convcache_server(empty_url) as other:
        sides = {small: Ours(one.address), large: Ours(other.address)}
        ways = {size: first_reading(x, x.many, problems, MODEL) for size, x in sides.items()}
        report(f"{MODEL} problems as {name} grows", interleave(ways, 5 * rounds), small)
    for size, (before, after) in memory.items():
        print(f"  the server with {size}: {before} MB, and {after} MB once it has given them all")


def _read_everything(url: str) -> tuple[int, int]:
    """A new server's peak memory, before and after."""
    with closing(open_database(url)) as database, database.read() as connection:
        keys = connection.scalars(sa.select(entries.c.fingerprint)).all()
    with (
        convcache_server(url) as server,
        closing(Connection(server.address, "default", timeout=60)) as client,
    ):
        before = megabytes(server.pid)
        for start in range(0, len(keys), 10_000):
            client.answers(ENVIRONMENT, keys[start : start + 10_000], None)
        return before, megabytes(server.pid)


def _fill(url: str, empty_url: str) -> None:
    """Copies of the real rows, under random fingerprints that scatter them among the real ones."""
    with closing(open_database(url)) as source, closing(open_database(empty_url)) as target:
        copy(source, target)
        with target.write() as connection:
            kind = connection.dialect.name
            if kind == "sqlite":
                connection.exec_driver_sql("PRAGMA cache_size = -1000000")
            key = sa.literal_column(_RANDOM_KEY[kind], sa.LargeBinary)
            copies = sa.union_all(*(sa.select(sa.literal(n)) for n in range(1, _GROWTH))).subquery()
            columns = (key if column is entries.c.fingerprint else column for column in entries.c)
            rows = sa.select(*columns).select_from(entries.join(copies, sa.true()))
            connection.execute(entries.insert().from_select(list(entries.c), rows))
