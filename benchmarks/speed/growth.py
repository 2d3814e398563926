"""Measures look-up time and server memory as an environment grows tenfold."""

import os
import random
from collections.abc import Sequence
from contextlib import closing

import sqlalchemy as sa

from convcache import Problem
from convcache._transport.rpc_client import RpcClient
from convcache_server.store import copy, open_database
from convcache_server.store.schema import entries
from servers import convcache_server
from speed.data import ENVIRONMENT
from speed.lookups import MODEL
from speed.sides import Ours
from speed.timing import Way, Work, interleave, megabytes, report

_GROWTH = 10
_RANDOM_KEY = {"sqlite": "randomblob(16)", "postgresql": "uuid_send(gen_random_uuid())"}


def run(name: str, url: str, empty_url: str, problems: Sequence[Problem], rounds: int) -> None:
    _fill(url, empty_url)
    small, large = (f"{len(problems) * times:,} entries" for times in (1, _GROWTH))
    urls = {small: url, large: empty_url}
    keys = {size: _fingerprints(source) for size, source in urls.items()}
    # First, since it also brings both databases into the operating system's cache.
    memory = {size: _read_everything(source, keys[size]) for size, source in urls.items()}
    os.sync()
    with convcache_server(url) as one, convcache_server(empty_url) as other:
        ways = {
            size: _reading_any(server.address, keys[size], problems[0])
            for size, server in ((small, one), (large, other))
        }
        report(f"{MODEL} problems as {name} grows", interleave(ways, 5 * rounds), small)
    for size, (before, after) in memory.items():
        print(f"  the server with {size}: {before} MB, and {after} MB once it has given them all")


def _reading_any(address: str, keys: Sequence[bytes], written: Problem) -> Way:
    """Looks up by fingerprint, since the copies have no problems, after a write."""
    writer, reader = Ours(address), RpcClient(address, "default", timeout=60)

    def prepare() -> Work:
        writer.write(written, random.uniform(1, 2))
        drawn = random.sample(keys, MODEL)
        return lambda: [each and each.config for each in reader.answers(ENVIRONMENT, drawn, None)]

    return prepare


def _fingerprints(url: str) -> Sequence[bytes]:
    with closing(open_database(url)) as database, database.read() as connection:
        return connection.scalars(sa.select(entries.c.fingerprint)).all()


def _read_everything(url: str, keys: Sequence[bytes]) -> tuple[int, int]:
    """Returns a new server's peak memory before and after it serves every entry."""
    with (
        convcache_server(url) as server,
        closing(RpcClient(server.address, "default", timeout=60)) as client,
    ):
        before = megabytes(server.pid)
        for start in range(0, len(keys), 10_000):
            client.answers(ENVIRONMENT, keys[start : start + 10_000], None)
        return before, megabytes(server.pid)


def _fill(url: str, empty_url: str) -> None:
    """Adds copies of the real rows, under random fingerprints that scatter them in the index."""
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
            for index in entries.indexes:  # Quicker to build afresh. Look-ups use none of these.
                index.drop(connection)
            connection.execute(entries.insert().from_select(list(entries.c), rows))
            for index in entries.indexes:
                index.create(connection)
