"""One writer at a time on a SQLite file, and restoring a backup."""

import fcntl
import gzip
import sqlite3
import subprocess
from contextlib import closing

import pytest
from sqlalchemy.engine.default import DefaultDialect

import convcache
from convcache_server.errors import DatabaseUnavailableError
from convcache_server.store import database, migrate, open_database
from support.forks import Fork
from support.processes import SERVER, Server, administer, new_token
from support.samples import ENV, ROOT, algo_id, conv, timed


def is_locked(folder):
    with (folder / "convcache.db-lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False


@pytest.mark.parametrize("step", ["do_commit", "do_close"])
def test_the_lock_is_held_wherever_sqlite_may_checkpoint(sqlite_url, tmp_path, monkeypatch, step):
    def noting(dialect, connection):
        original(dialect, connection)
        held.append(is_locked(tmp_path))

    original, held = getattr(DefaultDialect, step), []
    monkeypatch.setattr(DefaultDialect, step, noting)
    new_token(sqlite_url, "read")
    assert (set(held), is_locked(tmp_path)) == ({True}, False)


def test_a_command_waits_for_the_lock_under_any_name_of_the_file(sqlite_url, tmp_path):
    (link := tmp_path / "link.db").symlink_to("convcache.db")
    command = "token", "create", "jobs", "--role", "read", "--database", f"sqlite:///{link}"
    with closing(open_database(sqlite_url)) as ours:
        migrate(ours)
        with ours.sole_writer():
            rival = Fork(*SERVER[1:], *command)
            with pytest.raises(subprocess.TimeoutExpired):
                rival.wait(2)
            with ours.read() as connection:
                assert connection.exec_driver_sql("SELECT name FROM tokens").all() == []
        with rival:
            assert rival.wait() == 0


def test_a_write_gives_up_on_a_lock_that_is_never_released(sqlite_url, monkeypatch):
    monkeypatch.setattr(database, "_WAIT_SECONDS", 0.1)
    with (
        closing(open_database(sqlite_url)) as one,
        closing(open_database(sqlite_url)) as other,
        one.sole_writer(),
        pytest.raises(DatabaseUnavailableError),
        other.write(),
    ):
        pytest.fail("two processes write at once")


@pytest.fixture
def restore(sqlite_url, tmp_path):
    def restore(path=tmp_path / "backup.db", status=0):
        return administer("restore", path, "--yes", "--database", sqlite_url, status=status)

    return restore


def served(cache):
    cache.refresh()
    return list(map(algo_id, cache.lookup_many(ENV, [conv(1), conv(300)])))


@pytest.mark.parametrize("state", ["running", "killed", "killed, with only its -wal left"])
def test_a_restore_brings_back_exactly_the_backup(sqlite_url, tmp_path, connect, restore, state):
    with Server(sqlite_url) as server:
        cache = connect(server.address)
        cache.record(ENV, conv(1), [timed(1, 1.0)])
        administer("backup", tmp_path / "backup.db", "--database", sqlite_url)
        cache.record_many(ENV, [(conv(n), [timed(2, 0.5)]) for n in range(1, 301)])
        assert served(cache) == [2, 2]
        if state != "running":
            server.kill()
        if "only" in state:
            (tmp_path / "convcache.db").unlink()
        assert (tmp_path / "convcache.db-wal").stat().st_size
        restore()
        if state != "running":
            server.start()
        cache = connect(server.address)
        assert served(cache) == [1, None]
        assert cache.record(ENV, conv(300), [timed(3, 1.0)])
        assert served(cache) == [1, 3]
    with closing(sqlite3.connect(tmp_path / "convcache.db")) as file:
        assert file.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert not list(tmp_path.glob(".*"))


def test_a_restore_brings_no_revoked_token_back(sqlite_url, tmp_path, connect, restore):
    kept, leaked = (new_token(sqlite_url, "read", name=name) for name in ("kept", "leaked"))
    administer("backup", tmp_path / "backup.db", "--database", sqlite_url)
    administer("token", "revoke", "leaked", "--database", sqlite_url)
    restore()
    with Server(sqlite_url, "--auth", "token") as server:
        assert connect(server.address, token=kept).environments() == []
        with pytest.raises(convcache.Error, match="was revoked"):
            connect(server.address, token=leaked).environments()


def test_an_earlier_releases_backup_serves_at_once(sqlite_url, tmp_path, connect, restore):
    saved = gzip.decompress((ROOT / "tests/releases/0.1.0/sqlite.db.gz").read_bytes())
    (tmp_path / "backup.db").write_bytes(saved)
    with Server(sqlite_url) as server:
        restore()
        assert connect(server.address, namespace="frozen").environments()
    assert (tmp_path / "backup.db").read_bytes() == saved


def test_what_is_no_sound_backup_replaces_nothing(sqlite_url, tmp_path, restore):
    new_token(sqlite_url, "read", name="jobs")
    administer("backup", backup := tmp_path / "backup.db", "--database", sqlite_url)
    new_token(sqlite_url, "read", name="later")
    assert "Aborted" in administer("restore", backup, "--database", sqlite_url, status=1)
    for content, cause in (
        (backup.read_bytes()[:8192], "malformed"),
        (b"text" * 1000, "not a database"),
        (b"", "not a database of convcache"),
    ):
        backup.write_bytes(content)
        assert cause in restore(status=1)
    assert "later" in administer("token", "list", "--database", sqlite_url)


def test_a_file_that_sqlite_cannot_open_must_be_moved_away(sqlite_url, tmp_path, restore):
    new_token(sqlite_url, "read", name="jobs")
    administer("backup", tmp_path / "backup.db", "--database", sqlite_url)
    (live := tmp_path / "convcache.db").write_bytes(b"text" * 1000)
    assert f"move {live} away" in restore(status=1)
    live.rename(tmp_path / "damaged")
    restore()
    assert "jobs" in administer("token", "list", "--database", sqlite_url)
