"""Blocks that hold in every namespace, and what `block` says that it affects."""

import json
from contextlib import closing
from dataclasses import replace

import pytest

import convcache
from convcache.v1 import service_pb2 as rpc
from convcache_server.service import Services, blocking, sweeping
from convcache_server.service.usage import UsageCounter
from convcache_server.store import LeaseTerms, Store, open_database
from support.processes import Server, new_token
from support.samples import ENV, algo_id, conv, timed

RUNS = [timed(1, 1.0), timed(2, 2.0)]
EVERYWHERE = "--everywhere", "--library", "cudnn", "--algo-id", 1


@pytest.fixture
def server(database_url):
    with Server(database_url) as running:
        yield running


@pytest.fixture
def served(connect):
    return lambda namespace, env=ENV: algo_id(connect(namespace=namespace).lookup(env, conv()))


@pytest.fixture(autouse=True)
def filled(cache):
    cache.record_many(ENV, [(conv(), RUNS), (conv(1), RUNS[:1]), (conv(2), [timed(3, 0.1), *RUNS])])
    cache.freeze("frozen")


def test_it_covers_frozen_and_future_environments_and_lifting_it_restores_them(
    cli, cache, connect, served, namespace
):
    before = cli("export", "--output", "-", namespace="frozen").stdout
    assert "overrides 1 frozen namespace: 'frozen' (2 entries)" in cli("block", *EVERYWHERE).stdout
    later, other = replace(ENV, version="next"), replace(ENV, library="other")
    for env in (later, other):
        connect(namespace="later").record(env, conv(), RUNS)
    assert [served(namespace), served("frozen"), served("later", later)] == [2] * 3
    assert served("later", other) == 1
    cache.freeze("frozen-meanwhile")

    cli("unblock", *EVERYWHERE)
    assert [served("frozen"), served("frozen-meanwhile"), served("later", later)] == [1] * 3
    assert cli("export", "--output", "-", namespace="frozen").stdout == before
    assert "there is no block" in cli("unblock", *EVERYWHERE, status=1).stderr


@pytest.mark.parametrize("field", ["device", "version"])
def test_it_can_be_narrowed(cli, cache, served, namespace, field):
    cache.record(other := replace(ENV, **{field: "other"}), conv(), RUNS)
    cli("block", *EVERYWHERE, f"--{field}", getattr(ENV, field))
    assert (served("frozen"), served(namespace, other)) == (2, 1)


def test_a_dry_run_says_the_same_and_changes_nothing(cli, served, namespace):
    dry = json.loads(cli("block", "--algo-id", 1, "--dry-run", "--json").stdout)
    assert served(namespace) == 1
    assert json.loads(cli("block", "--algo-id", 1, "--json").stdout) == dry | {"dry_run": False}
    assert [dry[f"{x}_entries"] for x in ("matching", "serving")] == [3, 2]
    assert (dry["entries_with_no_alternative"], dry["frozen_copies"]) == (1, {"frozen": 2})
    assert "still served in 1 frozen namespace" in cli("block", "--algo-id", 1).stdout


def test_a_reason_shows_wherever_its_control_does(cli, server):
    cli("block", *EVERYWHERE, "--reason", "<NaN>")
    cli("pin", str(conv(2)), "--algo-id", 2, "--reason", "<steady>")
    for command in (["environments"], ["history"], ["show", str(conv())], ["lookup", str(conv())]):
        assert "<NaN>" in cli(*command).stdout, command
    for command in (["history"], ["show", str(conv(2))], ["lookup", str(conv(2))]):
        assert "<steady>" in cli(*command).stdout, command
    entry = f"/entries/{conv(2).fingerprint.hex()}"
    for path in ("/", "/environments/1", "/environments/2", f"/environments/1{entry}"):
        assert "&lt;NaN&gt;" in server.get(path)[1], path
    assert "&lt;steady&gt;" in server.get(f"/environments/1{entry}")[1]
    assert "overrides" in server.get("/environments/2")[1]


def test_an_export_carries_it_to_a_snapshot_and_to_another_server(cli, connect, tmp_path):
    cli("block", *EVERYWHERE)
    cli("export", "--output", "out.jsonl", namespace="frozen")
    assert algo_id(convcache.load("out.jsonl").lookup(ENV, conv())) == 2
    with Server(f"sqlite:///{tmp_path}/other.db") as other:
        cli("import", "out.jsonl", address=other.address)
        (there := connect(other.address)).record(later := replace(ENV, version="10"), conv(), RUNS)
        assert [algo_id(there.lookup(env, conv())) for env in (ENV, later)] == [2, 2]


def test_it_needs_an_admin_of_all_namespaces_who_alone_learns_of_others(
    cli, database_url, namespace, monkeypatch
):
    with Server(database_url, "--auth", "token") as guarded:
        monkeypatch.setenv("CONVCACHE_TOKEN", new_token(database_url, "admin", namespace))
        for command in (["block"], ["block", "--dry-run"], ["unblock"]):
            refused = cli(*command, *EVERYWHERE, address=guarded.address, status=1)
            assert "admin of all namespaces" in refused.stderr
        assert "frozen" not in cli("block", "--algo-id", 1, address=guarded.address).stdout
        monkeypatch.setenv("CONVCACHE_TOKEN", new_token(database_url, "admin"))
        assert "'frozen'" in cli("block", *EVERYWHERE, address=guarded.address).stdout


def test_any_server_finishes_one_that_was_interrupted(database_url, served, monkeypatch):
    with closing(open_database(database_url)) as database, monkeypatch.context() as patch:
        patch.setattr(blocking, "announce_everywhere", lambda *_: pytest.fail("killed"))
        patch.setattr(blocking, "_checked", lambda request: request.selector)
        services = Services(store := Store(database), UsageCounter(store), LeaseTerms())
        selector = {"algorithm": {"algo_id": 1}, "everywhere": {"library": "cudnn"}}
        with pytest.raises(pytest.fail.Exception):
            services.blocking.block(rpc.BlockRequest(selector=selector))
        assert served("frozen") == 1
        sweeping.resume(store)
    assert served("frozen") == 2
