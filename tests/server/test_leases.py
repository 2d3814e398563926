"""The lease calls, one by one, on both databases."""

import asyncio
import time
from contextlib import closing

import pytest

from convcache._arguments import record_item
from convcache._core.environment import environment_to_proto
from convcache.v1 import service_pb2 as rpc
from convcache.v1.service_pb2 import LEASE_AVAILABLE, LEASE_GRANTED, LEASE_TAKEN
from convcache_server import service
from convcache_server.rpc.calls import CallPool
from convcache_server.rpc.quick import QuickCalls
from convcache_server.service.usage import UsageCounter
from convcache_server.store import EnvironmentKey, LeaseTerms, Store, migrate, open_database
from support.samples import ENV, conv, timed

WHERE = {"environment": environment_to_proto(ENV)}
SETTLED = rpc.LEASE_NOT_NEEDED


class Harness:
    """The service, with the database's clock set forward at will."""

    def __init__(self, database):
        self._database, self._clock, self.skipped = database, database.CLOCK, 0
        self.store = Store(database)
        usage = UsageCounter(self.store)
        services = service.Services(self.store, usage, LeaseTerms(100, 250))
        pools = {name: CallPool(name, max_calls=1) for name in ("read", "lease")}
        self.leases, self._quick = services.leases, QuickCalls(services, pools)

    @property
    def skipped(self):
        return self._skipped

    @skipped.setter
    def skipped(self, seconds):
        self._skipped, self._database.CLOCK = seconds, f"{self._clock} + {seconds}"

    def acquire(self, holder, batches=(1,), most=1):
        lookup = rpc.LookupRequest(**WHERE, problems=[conv(n).to_proto() for n in batches])
        request = rpc.AcquireLeasesRequest(lookup=lookup, holder=holder, max_leases=most)
        serialized = asyncio.run(self._quick.acquire_leases(request))
        return [result.lease for result in rpc.AcquireLeasesResponse.FromString(serialized).results]

    def renew(self, holder):
        self.leases.renew_leases(rpc.RenewLeasesRequest(**WHERE, holder=holder))

    def finish(self, holder, algo_id):
        item = record_item(conv(1), [timed(algo_id, 1 / algo_id)])
        request = rpc.RecordTuningRequest(
            **WHERE, source=f"{holder}-host", holder=holder, item=item
        )
        return self.leases.record_tuning(request).result.answer.config.algorithm.algo_id


@pytest.fixture
def leases(database_url):
    with closing(open_database(database_url)) as database:
        migrate(database)
        yield Harness(database)


def test_the_clock_is_the_databases(database_url):
    with closing(open_database(database_url)) as database, database.write() as connection:
        before = time.time()
        assert before - 0.01 <= database.now(connection) <= time.time() + 0.01


def test_holders_split_the_problems(leases):
    batches = [1, 1, 2, 3, 4]
    assert leases.acquire("a", batches, 2) == [LEASE_GRANTED] * 3 + [LEASE_AVAILABLE] * 2
    assert leases.acquire("b", batches) == [LEASE_TAKEN] * 3 + [LEASE_GRANTED, LEASE_AVAILABLE]


def test_a_retry_gets_the_same_leases_and_no_more(leases):
    assert leases.acquire("a", [1, 2]) == leases.acquire("a", [1, 2])
    assert leases.acquire("b", [1, 2]) == [LEASE_TAKEN, LEASE_GRANTED]


def test_a_record_frees_its_lease_and_settles_the_problem(leases):
    leases.acquire("a")
    assert leases.finish("a", 1) == leases.finish("a", 1) == 1
    assert leases.acquire("b") == [SETTLED]
    with leases.store.reading(EnvironmentKey("default", ENV)) as contents:
        assert contents.leases.holders() == {}


def test_a_release_frees_only_the_holders_own(leases):
    leases.acquire("a", [1])
    leases.acquire("b", [2])
    leases.leases.release_leases(rpc.ReleaseLeasesRequest(**WHERE, holder="a"))
    assert leases.acquire("c", [1, 2]) == [LEASE_GRANTED, LEASE_TAKEN]


def test_renewals_keep_a_lease_up_to_the_limit(leases):
    leases.acquire("a")
    for leases.skipped in (90, 180, 240):
        assert leases.acquire("b") == [LEASE_TAKEN]
        leases.renew("a")
    leases.skipped = 251
    leases.renew("a")
    assert leases.acquire("b") == [LEASE_GRANTED]


def test_a_write_under_a_lost_lease_is_dropped_if_the_entry_was_tuned_meanwhile(leases):
    leases.acquire("slow")
    leases.skipped = 101
    assert leases.acquire("b") == [LEASE_GRANTED]
    assert leases.finish("b", 1) == 1
    assert leases.finish("slow", 2) == 1


def test_it_counts_if_it_comes_first_and_then_the_new_holder_gives_way(leases):
    leases.acquire("slow")
    leases.skipped = 101
    leases.acquire("b")
    assert leases.finish("slow", 1) == 1
    assert leases.finish("b", 2) == 1


def test_a_tuning_with_no_lease_always_counts(leases):
    leases.finish("a", 1)
    assert leases.finish("", 2) == 2
