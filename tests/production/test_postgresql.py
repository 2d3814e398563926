"""What only PostgreSQL has: a connection pooler, and writers that really run at once."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import timedelta

import pytest

import convcache
from convcache import Environment
from convcache_server.store import open_database
from servers import find_postgres
from support.postgres import Postgres
from support.processes import Server, administer, new_token
from support.proxies import pgbouncer
from support.samples import ENV, Tuner, conv, eventually, timed


@pytest.mark.parametrize("option", ["", "&prepare_threshold=None"])
def test_behind_pgbouncer_a_fleet_tunes_once_and_loses_nothing(postgres, connect, cli, option):
    problems, tune = [conv(n) for n in range(1, 41)], Tuner()
    with pgbouncer(postgres.new_database()) as pooled:
        url = pooled + option
        token = new_token(url, "admin")  # This migrates.
        with Server(url, "--auth", "token") as one, Server(url, "--auth", "token") as other:
            workers = [connect(server.address, token=token) for server in (one, other) * 2]
            with ThreadPoolExecutor(4) as pool:
                first, *rest = pool.map(lambda w: w.get_or_tune_many(ENV, problems, tune), workers)
            assert (all(first), rest, len(tune.calls)) == (True, [first] * 3, 40)
            assert workers[0].block(ENV, timed(1, 1.0).algorithm) == 0
            assert workers[1].freeze("v1") == 40
            assert "ERROR" not in one.log + other.log
        assert "Entries: 80" in administer("copy", postgres.new_database(), "--database", url)


def test_statements_are_prepared_on_a_direct_connection_or_as_the_url_says(postgres):
    def thresholds(url):
        with closing(open_database(url)) as database, database.read() as r, database.write() as w:
            return {each.connection.driver_connection.prepare_threshold for each in (r, w)}

    url, option = postgres.new_database(), "&prepare_threshold="
    assert (thresholds(url), thresholds(f"{url}{option}None")) == ({5}, {None})
    with pgbouncer(url) as pooled:
        assert (thresholds(pooled), thresholds(f"{pooled}{option}3")) == ({None}, {3})
    refusal = administer("migrate", "--database", f"{url}{option}x", status=1)
    assert "must be a number or None" in refusal


def test_writes_of_every_kind_on_two_replicas_never_deadlock(postgres, connect):
    url, names = postgres.new_database(), ("a", "b")
    envs = [Environment("gpu", "library", str(n)) for n in range(3)]

    def work(seed, address):
        chance = random.Random(seed)
        caches = [connect(address, namespace=name) for name in names]
        for step in range(100):
            cache, env = chance.choice(caches), chance.choice(envs)
            calls = [
                *[(cache.record, env, conv(step + 1), [timed(1, 1.0)])] * 3,
                (cache.block, env, str(step)),
                (cache.forget, env),
                (cache.prune, timedelta(seconds=1e-6)),
                (cache.freeze, chance.choice(("v1", "v2"))),
                *[(cache.delete_namespace, chance.choice((*names, "v1", "v2")))] * 2,
            ]
            method, *arguments = chance.choice(calls)
            with suppress(convcache.BadRequestError):  # It is empty, or the name is taken.
                method(*arguments)

    with Server(url) as one, Server(url) as other, ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6), [one.address, other.address] * 3))
        assert "deadlock" not in one.log + other.log


def test_a_write_waits_for_its_namespace_before_it_locks_an_environment(postgres, connect):
    url = postgres.new_database()
    with Server(url) as server, closing(open_database(url)) as database:
        cache = connect(server.address)
        cache.record(ENV, conv(), [])

        def is_waiting():
            with database.read() as connection:
                return connection.exec_driver_sql("SELECT 1 FROM pg_locks WHERE NOT granted").all()

        with ThreadPoolExecutor(1) as pool:
            with database.write() as connection:  # As DeleteNamespace begins.
                database.lock_namespace(connection, cache.namespace, shared=False)
                write = pool.submit(cache.block, ENV, "x")
                eventually(lambda: is_waiting() or write.done())
                assert not write.done()
                connection.exec_driver_sql("SELECT * FROM environments FOR UPDATE NOWAIT")
            assert write.result() == 0


@pytest.mark.usefixtures("postgres")
def test_of_several_hosts_it_writes_to_the_primary_and_follows_a_failover(connect):
    def write(batch):
        with suppress(convcache.UnavailableError):
            return connect(server.address).record(ENV, conv(batch), [timed(1, 1.0)])

    def read(batch):
        with suppress(convcache.UnavailableError):
            return connect(server.address).lookup(ENV, conv(batch))

    with closing(primary := Postgres(find_postgres())):
        first = primary.listen()
        with closing(standby := Postgres(find_postgres(), standby_of=first)):
            with Server(f"postgresql://tests@{standby.listen()},{first}/postgres") as server:
                assert write(1)
                primary.stop()  # It hands the standby all that it has.
                eventually(lambda: read(1))
                standby.promote()
                eventually(lambda: write(2))
            primary.start()
