"""The RPCs for a client that keeps its own copy of the cache, and counts for itself."""

import pytest

from convcache import Problem
from convcache._core.environment import environment_to_proto
from convcache.v1 import service_pb2 as rpc
from support.samples import ENV, conv, timed


@pytest.fixture
def server(each_server):
    return each_server


@pytest.fixture
def where(namespace):
    return {"namespace": namespace, "environment": environment_to_proto(ENV)}


def counts(stub, namespace):
    stats = stub.GetStats(rpc.GetStatsRequest(namespace=namespace))
    rows = [(row.hits, row.misses, row.searches, row.seconds_saved) for row in stats.environments]
    return rows, stats.unknown_environment_misses


def test_list_changes_is_the_first_response_of_follow(cache, stub, where):
    def changes(cursor):
        listed = stub.ListChanges(rpc.ListChangesRequest(cursor=cursor, **where))
        stream = stub.Follow(rpc.FollowRequest(cursor=cursor, **where))
        followed = next(stream)
        stream.cancel()
        followed.ClearField("next_seconds")
        assert listed == followed
        assert listed.HasField("blocks")
        return listed

    absent = changes("")
    assert absent.start_over
    cache.record(ENV, conv(1), [timed(1, 1.0)])
    first = changes(absent.cursor)
    assert first.start_over
    assert changes(first.cursor) == rpc.FollowResponse(cursor=first.cursor, blocks={})

    cache.record(ENV, conv(2), [timed(1, 1.0)])
    cache.forget(ENV, [conv(1)])
    cache.block(ENV, "fft")
    later = changes(first.cursor)
    assert list(later.entries) == list(cache.entries(ENV))
    assert later.deleted == [conv(1).fingerprint]
    assert list(later.blocks.selectors) == cache.blocks(ENV)
    assert not any((later.start_over, later.has_more, later.frozen))


def test_has_more_stays_set_until_the_caller_is_up_to_date(cache, stub, where):
    cache.block(ENV, "makes the environment")
    change = stub.ListChanges(rpc.ListChangesRequest(**where))
    cache.record_many(ENV, [(Problem.opaque(str(n)), []) for n in range(1200)])
    pages = []
    for page in range(3):
        change = stub.ListChanges(rpc.ListChangesRequest(cursor=change.cursor, **where))
        pages.append((len(change.entries), change.has_more))
        if page == 0:
            cache.record(ENV, conv(), [])
    assert pages == [(1000, True), (200, True), (1, False)]


@pytest.mark.parametrize("device", [ENV.device, "a device that it does not have"])
def test_changes_say_whether_the_namespace_is_frozen(cache, stub, where, namespace, device):
    cache.record(ENV, conv(), [])
    cache.freeze(f"{namespace}-v1")
    where["environment"].device = device
    assert not stub.ListChanges(rpc.ListChangesRequest(**where)).frozen
    where["namespace"] += "-v1"
    first = stub.ListChanges(rpc.ListChangesRequest(**where))
    assert first.frozen
    assert stub.ListChanges(rpc.ListChangesRequest(cursor=first.cursor, **where)).frozen


@pytest.mark.parametrize(("uncounted", "expected"), [(True, (0, 0, 0, 0)), (False, (4, 1, 2, 6))])
def test_uncounted_look_ups_are_not_counted(stub, where, namespace, uncounted, expected):
    item = rpc.RecordItem(problem=conv(1).to_proto(), measurements=[{"name": "fft"}])
    stub.RecordTuning(rpc.RecordTuningRequest(item=item, tuning_seconds=2, **where))

    def lookup(missed, **fields):
        problems = [item.problem, conv(missed).to_proto()]
        return rpc.LookupRequest(problems=problems, uncounted=uncounted, **fields, **where)

    stub.Lookup(lookup(2))
    stub.Lookup(lookup(2, will_tune=True))
    stub.AcquireLeases(rpc.AcquireLeasesRequest(lookup=lookup(2), holder="a"))
    list(stub.AwaitLeases(rpc.AcquireLeasesRequest(lookup=lookup(3), holder="b")))
    assert counts(stub, namespace) == ([expected], 0)
