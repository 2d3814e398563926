"""Who changed an answer or used a control. On both databases."""

import time
from contextlib import closing
from dataclasses import replace
from datetime import timedelta

import pytest

from convcache._core import limits
from convcache._core.environment import environment_to_proto
from convcache._display.explanation import describe_action, describe_change, describe_subject
from convcache.v1 import service_pb2 as rpc
from convcache_server.service.writes import Writes
from convcache_server.store import Store, migrate, open_database
from convcache_server.store.history import History
from support.processes import Server, new_token
from support.samples import ENV, Tuner, conv, timed


@pytest.fixture
def server(each_server):
    return each_server


def lines(events):
    """Oldest first."""
    told = ((describe_action(e), describe_change(e) or describe_subject(e)) for e in events)
    return [": ".join(filter(None, parts)) for parts in told][::-1]


def test_each_change_of_an_answer_says_from_what_and_to_what(connect):
    cache, second = connect(source="a"), timed(2, 1).algorithm
    cache.get_or_tune(ENV, conv(), Tuner())
    cache.record(ENV, conv(1), [timed(1, 1.0)])
    connect(source="b").record(ENV, conv(), [timed(1, 0.9), timed(2, 1.9)])
    connect(source="c").record(ENV, conv(), [timed(3, 0.5)])
    cache.pin(ENV, conv(), second), cache.pin(ENV, conv(), second), cache.unpin(ENV, conv())
    cache.block(ENV, timed(3, 1).algorithm), cache.unblock(ENV, timed(3, 1).algorithm)
    cache.forget_source("c", env=ENV), cache.forget(ENV, [conv(), conv(), conv(2)])
    assert lines(cache.history(ENV, conv())) == [
        "tune from a: nothing -> 1 (1 s)",
        "record from c: 1 (900 ms) -> 3 (500 ms)",
        "pin 2: 3 (500 ms) -> 2 (1.9 s, pinned)",
        "unpin: 2 (1.9 s, pinned) -> 3 (500 ms)",
        "block 3: 3 (500 ms) -> 1 (900 ms)",
        "unblock 3: 1 (900 ms) -> 3 (500 ms)",
        "forget source c: 3 (500 ms) -> 1 (900 ms)",
        "forget: 1 (900 ms) -> nothing",
    ]
    [event] = cache.history(problem=conv(1))
    assert (event.token, event.address, event.problem) == ("anyone", "127.0.0.1", str(conv(1)))
    assert abs(event.time.ToSeconds() - time.time()) < 600
    assert list(cache.history(replace(ENV, version="other"))) == []


def test_controls_on_many_entries_are_a_line_each_and_outlive_them(connect, namespace):
    cache, pairs = connect(source="a"), [(conv(n), [timed(1, 1.0)]) for n in range(1, 4)]
    cache.record_many(ENV, pairs), cache.freeze(f"{namespace}-v1")
    cache.prune(timedelta(days=1), dry_run=True), cache.prune(timedelta(microseconds=1))
    cache.block_source("b"), cache.block_source("b"), cache.unblock_source("b")
    connect(source="c").record_many(ENV, pairs), cache.forget(ENV)
    assert lines(cache.history()) == [
        "record from a: 3 new entries",
        freeze := f"freeze {namespace} as {namespace}-v1: 3 entries",
        "prune 0 s: 3 entries",
        *(
            "block source b",
            "unblock source b",
            "record from c: 3 new entries",
            "forget: 3 entries",
        ),
    ]
    frozen = connect(namespace=f"{namespace}-v1")
    assert lines(frozen.history()) == [freeze]
    cache.delete_namespace(frozen.namespace), cache.delete_namespace(frozen.namespace)
    assert lines(frozen.history()) == [f"delete namespace {frozen.namespace}: 3 entries"]


def test_entries_that_come_back_after_their_removal_are_a_new_line(connect):
    cache, pairs = connect(source="a"), [(conv(n), [timed(1, 1.0)]) for n in range(1, 4)]
    cache.record_many(ENV, pairs), cache.forget(ENV), cache.record_many(ENV, pairs)
    recorded = "record from a: 3 new entries"
    assert lines(cache.history()) == [recorded, "forget: 3 entries", recorded]


def test_an_import_of_new_entries_is_one_line(connect, cli, namespace):
    cache = connect(source="sha256:12ab")
    cache.record_many(ENV, [(conv(n), [timed(1, 1.0)]) for n in range(1, 1002)])
    cli("export", "--output", "saved.jsonl")
    for _ in range(2):
        cli("import", "saved.jsonl", namespace=f"{namespace}-2")
    assert lines(cache.history()) == ["import from sha256:12ab: 1,001 new entries"]
    assert lines(connect(namespace=f"{namespace}-2").history()) == ["import: 1,001 new entries"]


def test_every_replica_tells_the_same_with_each_tokens_name(database_url, connect, monkeypatch):
    tokens = [new_token(database_url, "admin", name=name) for name in ("ci", "ops")]
    guarded = database_url, "--auth", "token"
    with Server(*guarded) as one, Server(*guarded) as other:
        first, second = (
            connect(s.address, token=t) for s, t in zip((one, other), tokens, strict=True)
        )
        for number in range(1, 6):
            (first if number % 2 else second).record(ENV, conv(), [timed(number, 0.5**number)])
        monkeypatch.setattr(limits, "PAGE_ITEMS", 2)
        assert list(first.history()) == list(second.history())
        assert [event.token for event in first.history()] == ["ci", "ops", "ci", "ops", "ci"]


@pytest.fixture
def store(database_url):
    with closing(open_database(database_url)) as database:
        migrate(database)
        yield Store(database)


def record(store, batch):
    item = {"problem": conv(batch).to_proto(), "measurements": [{"name": "a"}]}
    where = environment_to_proto(ENV)
    Writes(store).record(rpc.RecordRequest(environment=where, source="a", items=[item]))


def test_a_change_whose_event_cannot_be_written_does_not_happen(store, monkeypatch):
    monkeypatch.setattr(History, "add", None)
    with pytest.raises(TypeError):
        record(store, 1)
    with store.read() as tables:
        assert tables.environments.of("default") == []


def test_only_the_newest_are_kept_and_not_for_ever(store, monkeypatch):
    def kept():
        store.trim()
        with monkeypatch.context() as patch, store.read() as tables:
            patch.setattr(limits, "HISTORY_SECONDS", 10**9)
            newest = tables.history("default").newest(None, "", None)
            return [event.problem for _, event in newest]

    for batch in range(1, 8):
        record(store, batch)
    monkeypatch.setattr("convcache_server.store.history._DELETED_AT_ONCE", 2)
    monkeypatch.setattr(limits, "HISTORY_EVENTS", 2)
    assert kept() == [str(conv(7)), str(conv(6))]
    monkeypatch.setattr(limits, "HISTORY_SECONDS", -1)
    assert kept() == []
