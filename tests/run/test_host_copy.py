"""The host copy, against a real server."""

import os
import random
import signal
import sqlite3
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import timedelta

import pytest

from convcache import Measurement, Problem
from convcache._arguments import record_item
from convcache._core import limits
from convcache._core.answer import answer_in, look_up
from convcache._core.environment import environment_to_proto
from convcache._run.claims import Claims
from convcache._run.host_copy import entries, queue
from convcache._run.host_copy.database import Database
from convcache._run.host_copy.mirror import Mirror
from convcache._transport import fail_open
from convcache._transport.rpc_client import RpcClient
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn
from convcache.v1 import service_pb2 as rpc
from support.faults import FaultyRelay
from support.forks import Fork
from support.processes import Server
from support.samples import ENV, conv, eventually, timed


@pytest.fixture
def new_run(server, namespace, tmp_path):
    """Opens the host's copy, as each `convcache run` does."""

    def new_run(address=server.address, namespace=namespace, folder=tmp_path):
        mirror = Mirror(RpcClient(address, namespace, 60), "this-host", folder / "copy")
        return opened.enter_context(closing(mirror))

    with ExitStack() as opened:
        yield new_run


def served(mirror, batch=8, environment=ENV, limit=None):
    answer = answer_in(look_up(mirror.find(environment, conv(batch)).entry, limit))
    return answer and answer.config.algorithm.algo_id


def tune(cache, batches, algo_id=1, environment=ENV):
    cache.record_many(environment, [(conv(n), [timed(algo_id, 1 / algo_id)]) for n in batches])


def calls(server):
    return sum(n for key, n in server.metrics.items() if key[0] == "convcache_calls_total")


def test_it_serves_what_the_server_does_after_any_change(cache, new_run):
    chance = random.Random(1)
    for _ in range(40):
        problem, algo_id = conv(chance.randint(1, 3)), chance.randint(1, 4)
        algorithm = dnn.AlgorithmProto(algo_id=algo_id, workspace_size={"value": algo_id})
        change, *arguments = chance.choice(
            [
                *[(cache.record, problem, [timed(algo_id, chance.random(), algo_id)])] * 4,
                (cache.pin, problem, algorithm),
                (cache.unpin, problem),
                (cache.block, algorithm),
                (cache.unblock, algorithm),
                (cache.forget, [problem]),
                (cache.forget,),
            ]
        )
        change(ENV, *arguments)
        cache.refresh()
        with closing(new_run()) as mirror:
            for batch, limit in [(1, None), (2, None), (3, None), (1, 2)]:
                ours = answer_in(look_up(mirror.find(ENV, conv(batch)).entry, limit))
                assert ours == cache.lookup(ENV, conv(batch), max_workspace=limit)


def test_a_second_job_transfers_only_what_changed(cache, server, new_run):
    tune(cache, range(1, 900))
    with FaultyRelay(server.address) as relay:
        with closing(new_run(relay.address)) as first:
            assert served(first) == 1
        whole, relay.relayed_bytes = relay.relayed_bytes, 0
        tune(cache, [8], algo_id=2)
        with closing(new_run(relay.address)) as second:
            assert (served(second), served(second, 9)) == (2, 1)
        assert relay.relayed_bytes < whole / 20


def test_a_job_fetches_only_the_environments_that_it_uses(cache, server, new_run):
    tune(cache, range(1, 900), environment=replace(ENV, device="another"))
    tune(cache, [8])
    with FaultyRelay(server.address) as relay, closing(new_run(relay.address)) as mirror:
        assert (len(mirror.environments), served(mirror)) == (2, 1)
        assert relay.relayed_bytes < 5000


def test_hits_and_misses_make_no_call_and_are_reported_together(sqlite_url, connect, new_run):
    with Server(sqlite_url) as server:
        tune(cache := connect(server.address), range(1, 101))
        mirror = new_run(server.address)
        assert (list(mirror.environments), served(mirror)) == ([ENV], 1)
        eventually(lambda: server.metrics["convcache_streams", "Follow"])
        began, before = time.monotonic(), calls(server)
        hit = [batch for batch in range(51, 151) if served(mirror, batch)]
        counts = {"hits": len(hit), "misses": 100 - len(hit), "seconds_saved": 2 * len(hit)}
        where = {"environment": environment_to_proto(ENV)}
        uses = [{"fingerprint": conv(batch).fingerprint} for batch in hit]
        mirror.usage.save_report(
            pb.Launcher(id="a", job="train", environments=[where | {"counts": counts}]),
            [pb.JobProblems(job="train", problems=uses, **where)],
        )
        assert calls(server) == before
        mirror.finish()
        assert calls(server) == before + 1
        [stats] = cache.namespace_stats().environments
        assert (stats.hits, stats.misses, stats.seconds_saved) == (50, 50, 100)
        assert cache.prune(timedelta(seconds=time.monotonic() - began), dry_run=True) == 50


def test_a_refused_report_does_not_take_the_other_jobs_with_it(cache, new_run, caplog):
    mirror = new_run()
    for name, host in (("first", "a"), ("refused", "a" * 100_000), ("last", "a")):
        mirror.usage.save_report(pb.Launcher(id=name, job=name, host=host), [])
    mirror.finish()
    jobs = mirror.session.server.send(rpc.ListJobsRequest(namespace=cache.namespace)).jobs
    assert {each.name for each in jobs} == {"first", "last"}
    assert "the server refused a job's report" in caplog.text


def test_a_large_environment_does_not_hold_up_the_first_look_up(cache, new_run, monkeypatch):
    monkeypatch.setattr(limits, "PAGE_ITEMS", 10)
    tune(cache, range(1, 101))
    mirror = new_run()
    monkeypatch.setattr(mirror.feed, "_follow", lambda _: None)  # As if that took long.
    assert [served(mirror, batch) for batch in (1, 50, 100, 101)] == [1, 1, 1, None]
    assert len(mirror.changed(ENV, 0)[0]) <= 10 + 3

    tune(cache, range(1, 101), algo_id=2)
    later = new_run()
    served(later)
    eventually(lambda: later.feed.sync(ENV).is_complete)
    assert [each.candidates[0].algorithm.algo_id for each in later.pull(ENV)] == [2] * 100


def test_a_running_job_gets_each_change(cache, new_run):
    mirror = new_run()
    assert served(mirror) is None
    tune(cache, [8])
    eventually(lambda: served(mirror) == 1)
    cache.block(ENV, dnn.AlgorithmProto(algo_id=1))
    eventually(lambda: served(mirror) is None)


@pytest.mark.parametrize("late", ["changes", "page", "entry"])
def test_a_reply_that_another_run_has_overtaken_is_dropped(late):
    def entry(name):
        return pb.Entry(problem=conv(8).to_proto(), candidates=[pb.Candidate(name=name)])

    copy = entries.Entries(database := Database(None), "origin")
    with closing(database):
        copy.apply(ENV, "", rpc.FollowResponse(cursor="1", start_over=True), began=0)
        before, old = copy.state(ENV), [entry("old")]
        copy.apply(ENV, "1", rpc.FollowResponse(cursor="3", entries=[entry("new")]), began=0)
        if late == "changes":
            assert not copy.apply(ENV, "1", rpc.FollowResponse(cursor="2", entries=old), began=0)
        elif late == "page":
            copy.add_page(ENV, before, rpc.ListEntriesResponse(entries=old))
        else:
            assert not copy.add(ENV, "1", old)
        assert copy.get(ENV, conv(8).fingerprint) == (before._replace(cursor="3"), entry("new"))


def test_a_server_that_was_restored_replaces_what_the_copy_had(tmp_path, connect, new_run):
    with Server(f"sqlite:///{tmp_path}/first.db") as first:
        tune(connect(first.address), [8, 9])
        assert served(new_run(first.address)) == 1
    with Server(f"sqlite:///{tmp_path}/second.db", listen=first.address):
        tune(connect(first.address), [9], algo_id=2)
        mirror = new_run(first.address)
        assert (served(mirror), served(mirror, 9)) == (None, 2)


def test_in_an_outage_it_keeps_the_controls_and_reuses_this_hosts_results(
    sqlite_url, connect, new_run
):
    with Server(sqlite_url) as server:
        cache = connect(server.address)
        cache.record(ENV, conv(8), [timed(1, 1), timed(2, 2)])
        cache.block(ENV, dnn.AlgorithmProto(algo_id=1))
        with closing(new_run(server.address)) as before:
            assert served(before) == 2
        server.kill()
        with closing(new_run(server.address)) as during:
            during.record(
                ENV, [record_item(conv(n), [timed(1, 0.1), timed(3, 0.5)]) for n in (8, 9)]
            )
        with closing(new_run(server.address)) as later:
            assert (served(later), served(later, 9), later.queue.waiting()) == (2, 3, 2)
        server.start()
        (after := new_run(server.address)).finish()
        assert (after.stored, after.queue.waiting()) == (2, 0)
        assert connect(server.address).lookup(ENV, conv(9)).config.algorithm.algo_id == 3


@pytest.mark.parametrize("sender", ["the same job", "a later job"])
def test_what_was_sent_from_the_queue_still_serves_in_the_next_outage(
    server, new_run, sender, monkeypatch
):
    monkeypatch.setattr(fail_open, "_FIRST_COOL_DOWN", 600)  # Only a job's last try sends.
    with FaultyRelay(server.address) as relay:
        relay.fault, mirror = "away", new_run(relay.address)
        mirror.record(ENV, [record_item(conv(8), [timed(3, 1)])])
        if sender == "a later job":
            mirror.close()
            mirror = new_run(relay.address)
        relay.fault = None
        mirror.finish()
        assert (mirror.stored, mirror.queue.waiting()) == (1, 0)
    later = new_run(relay.address)
    assert (list(later.environments), served(later)) == ([ENV], 3)


def test_refused_results_serve_this_host_and_are_sent_once_they_may_be(cache, namespace, new_run):
    tune(cache, [8])
    cache.freeze(frozen := f"{namespace}-frozen")
    new_run(namespace=frozen).record(ENV, [record_item(conv(9), [timed(3, 1)])])
    (later := new_run(namespace=frozen)).finish()
    assert (served(later, 9), later.stored) == (3, 0)
    assert not later.find(ENV, conv(9), is_reproducible=True).entry.candidates
    cache.delete_namespace(frozen)
    (last := new_run(namespace=frozen)).finish()
    assert (last.stored, last.queue.oldest_refused()) == (1, None)


def test_the_queue_drops_the_old_and_the_refused_before_it_takes_no_more(
    nobody, new_run, monkeypatch
):
    monkeypatch.setattr(queue, "MAX_RESULTS", 3)
    mirror = new_run(nobody)

    def write(batch):
        request = {"items": [record_item(conv(batch), [timed(1, 1)])], "source": "a"}
        return mirror.session.server.request(rpc.RecordRequest, ENV, **request)

    mirror.queue.set_aside(write(1))
    assert [mirror.queue.add(write(batch)) for batch in (2, 3, 4, 5)] == [True, True, True, False]
    assert mirror.queue.oldest_refused() is None
    monkeypatch.setattr(queue, "MAX_SECONDS", 0)
    assert (mirror.queue.add(write(6)), mirror.queue.waiting()) == (True, 1)


def test_it_stays_within_its_size_and_still_serves_everything(
    cache, new_run, tmp_path, monkeypatch
):
    monkeypatch.setattr(entries, "MAX_BYTES", 200_000)
    monkeypatch.setattr(limits, "PAGE_ITEMS", 50)
    environments = [replace(ENV, version=str(number)) for number in range(5)]
    for environment, count in zip(environments, [200, 200, 200, 200, 2000], strict=True):
        tune(cache, range(1, count + 1), environment=environment)
        with closing(new_run()) as mirror:
            assert len(list(mirror.pull(environment))) >= 200
            assert served(mirror, count, environment) == 1
    assert (tmp_path / "copy/copy-1.db").stat().st_size < 250_000
    assert served(new_run(), 200, environments[0]) == 1


@pytest.mark.parametrize("seed", range(12))
def test_a_damaged_copy_is_made_again(cache, new_run, tmp_path, seed):
    tune(cache, range(1, 301))
    with closing(new_run()) as mirror:
        served(mirror)
    chance, data = (
        random.Random(seed),
        bytearray((path := tmp_path / "copy/copy-1.db").read_bytes()),
    )
    start = [0, len(data) // 2, chance.randrange(len(data))][min(seed, 2)]
    size = len(data) if seed < 2 else chance.choice([1, 8, 4096])
    data[start : start + size] = chance.randbytes(size if seed % 2 else 0) or bytes(size)
    path.write_bytes(data)
    claims = Claims(new_run(), max_wait=0)
    for batch in range(1, 301):
        claim = claims.claim(os.getpid(), ENV, conv(batch))
        # Damage that only hides an entry comes to light when the job is about to search.
        assert claim.look_up().HasField("answer") or not claim.take_turn()
        assert Problem(claim.entry.problem) == conv(batch)
        assert claim.look_up().answer.config.algorithm.algo_id == 1


def in_sql(statement):
    def damage(path):
        with closing(sqlite3.connect(path, isolation_level=None)) as sql:
            assert sql.execute(statement).rowcount

    return damage


def in_bytes(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new))


DAMAGE = {
    "cursor": in_sql("UPDATE places SET cursor = 'g' || substr(cursor, 2)"),
    "text": in_sql("UPDATE places SET cursor = CAST(x'ff' AS TEXT)"),
    "frozen": in_sql("UPDATE places SET is_frozen = 1"),
    "time": in_sql("UPDATE listings SET synced_at = x'00'"),
    "entry": in_bytes(b"stored", b"stoned"),
    "unsent key": in_sql(f"UPDATE unsent SET fingerprint = x'{conv(8).fingerprint.hex()}'"),
    "unsent kind": in_sql("UPDATE unsent SET is_tuning = 1"),
    "column's name": in_bytes(b"synced_at", b"synced_ax"),
    "definition": in_bytes(b"CREATE TABLE met", b"CREATE \xd4ABLE met"),
}


@pytest.mark.parametrize("where", DAMAGE)
def test_damage_that_sqlite_does_not_report_as_such_is_repaired(
    cache, new_run, tmp_path, caplog, where
):
    cache.record(ENV, conv(8), [Measurement(name="stored", seconds=1)])
    with closing(new_run()) as mirror:
        assert (list(mirror.environments), served(mirror, 9)) == ([ENV], None)
        request = {"items": [record_item(conv(9), [timed(1, 1)])], "source": "a"}
        mirror.queue.add(mirror.session.server.request(rpc.RecordRequest, ENV, **request))
    DAMAGE[where](tmp_path / "copy/copy-1.db")
    for _ in range(2):
        with closing(new_run()) as mirror:
            assert list(mirror.environments) == [ENV]
            assert [each.name for each in mirror.find(ENV, conv(8)).entry.candidates] == ["stored"]
            assert not mirror.find(ENV, conv(8), is_reproducible=True).entry.candidates
    assert caplog.messages == ["this host's copy of the cache was damaged, and is made again"]


def test_on_a_full_disk_it_goes_on_in_memory_and_saves_its_queue_later(
    sqlite_url, connect, new_run, small_disk
):
    with Server(sqlite_url) as server:
        tune(connect(server.address), [8])
        with closing(new_run(server.address, folder=small_disk.path)) as before:
            served(before)
    small_disk.fill()
    mirror = new_run(server.address, folder=small_disk.path)
    mirror.record(ENV, [record_item(conv(9), [timed(3, 1)])])
    assert (served(mirror), served(mirror, 9)) == (1, 3)
    small_disk.free()
    mirror.finish()
    assert (mirror.queue.lost, new_run(server.address, folder=small_disk.path).queue.waiting()) == (
        0,
        1,
    )


def test_a_stopped_run_that_holds_the_file_does_not_hang_another(cache, new_run, tmp_path):
    tune(cache, [8])
    served(new_run())
    with closing(sqlite3.connect(tmp_path / "copy/copy-1.db", isolation_level=None)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        assert served(new_run()) == 1


FILLS = """
import sys, pathlib
from convcache._core import limits
from convcache._run.host_copy.mirror import Mirror
from convcache._transport.rpc_client import RpcClient
from support.samples import ENV
limits.PAGE_ITEMS = 5
mirror = Mirror(RpcClient(*sys.argv[1:3], 60), "this-host", pathlib.Path(sys.argv[3]))
mirror.feed.sync(ENV)
print(flush=True)
list(mirror.pull(ENV))
"""


def test_it_survives_being_killed_while_it_is_filled(
    cache, server, namespace, new_run, tmp_path, caplog
):
    (script := tmp_path / "fills.py").write_text(FILLS)
    for algo_id in range(1, 7):
        tune(cache, range(1, 601), algo_id)
        with Fork(script, server.address, namespace, tmp_path / "copy") as process:
            process.stdout.readline()
            time.sleep(0.01 * algo_id)
            process.send_signal(signal.SIGKILL)
    assert [each.candidates[0].algorithm.algo_id for each in new_run().pull(ENV)] == [6] * 600
    assert not caplog.records
