"""What each release stored opens, whole. Never change a saved folder: add one."""

import gzip
import json
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import sqlalchemy as sa

import convcache
from convcache._formats.pasted import problems_in
from convcache._session import Session
from convcache.v1.service_pb2 import EntryFilter, Wanted
from convcache_server.store import open_database
from support.miopen import KEY
from support.processes import Server, new_token

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/export.jsonl"))
MIOPEN = convcache.Environment("gfx90a68", "miopen", "3_2_0_abc")

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


@pytest.fixture
def server(private_server):
    return private_server


def contents(export):
    lines = map(json.loads, export.splitlines())
    return [line for line in lines if line.keys() & {"environment", "blocked_source", "block"}]


def make_recent(url):
    """Moves the history, the wanted list and the jobs to today, since each is kept only so long."""
    with closing(open_database(url)) as database, database.write() as connection:
        for (_, table), columns in sa.inspect(connection).get_multi_columns().items():
            for name in {each["name"] for each in columns} & {"at", "asked_at", "heard_at"}:
                connection.exec_driver_sql(f"UPDATE {table} SET {name} = {time.time() - 60}")


def test_its_database(request, release, database_url, cli, connect, monkeypatch):
    if database_url.startswith("sqlite"):
        saved = gzip.decompress((release / "sqlite.db.gz").read_bytes())
        Path(database_url.removeprefix("sqlite:///")).write_bytes(saved)
    else:
        load = "--set", "ON_ERROR_STOP=1", "--file", release / "postgresql.sql"
        request.getfixturevalue("postgres").tool("psql", database_url, *load)
    make_recent(database_url)

    monkeypatch.setenv("CONVCACHE_TOKEN", (release / "reader.token").read_text())
    with Server(database_url, "--auth", "token") as server:
        for namespace in ("default", "frozen"):
            export = cli("export", "--output", "-", address=server.address, namespace=namespace)
            assert contents(export.stdout) == contents((release / "export.jsonl").read_text())
            cache = connect(server.address, namespace=namespace)
            assert cache.lookup(MIOPEN, *problems_in(KEY)).name == "GemmFwdRest"
            overridden = Session.of(cache).bulk().entries([MIOPEN], EntryFilter(overridden=True))
            assert [convcache.Problem(entry.problem) for _, entry in overridden] == problems_in(KEY)
        listing = json.loads(cli("namespaces", "--json", address=server.address).stdout)
        assert [each["frozen"] for each in listing] == [False, True]

        cache = connect(server.address, namespace="default")
        assert "host" in {source.name for source in cache.sources(MIOPEN)}
        assert {each.reason for each in cache.wanted(MIOPEN)} <= {Wanted.REASON_SECOND_OPINION}
        later = list(cache.history()), cache.wanted(replace(MIOPEN, version="next"))
        assert [bool(each) for each in later] == [release.name != "0.1.0"] * 2
        jobs = json.loads(cli("jobs", "--json", address=server.address, namespace="default").stdout)
        assert [each["name"] for each in jobs] == ["saved"] * (release.name >= "0.3.0")

        token = new_token(database_url, "read", "default")
        limited = connect(server.address, namespace="default", token=token)
        freezes = [event.argument for event in limited.history() if event.action == "freeze"]
        assert freezes == ["default as another namespace"] * (release.name != "0.1.0")


def test_its_export(release, cli):
    saved = release / "export.jsonl"
    cli("import", saved)
    assert contents(cli("export", "--output", "-").stdout) == contents(saved.read_text())
    assert convcache.load(saved).lookup(MIOPEN, *problems_in(KEY)).name == "GemmFwdRest"
