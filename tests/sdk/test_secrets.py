"""A client's token and private key stay out of what it saves and prints."""

import copy
import pickle
import traceback

import pytest

import convcache
from convcache._session import Session
from support.processes import Server, new_token
from support.samples import ENV, conv, timed

TOKEN = "the-token-of-this-test"


@pytest.mark.parametrize("passed", [None, TOKEN], ids=["left to connect", "passed on"])
def test_a_pickle_does_not_hold_the_variables_token(connect, monkeypatch, passed):
    monkeypatch.setenv("CONVCACHE_TOKEN", f"{TOKEN}\n")
    cache = connect(token=passed)
    monkeypatch.delenv("CONVCACHE_TOKEN")
    checkpoint = {"cache": cache, "look_up": cache.lookup}
    assert TOKEN.encode() not in pickle.dumps(checkpoint)


def test_a_copy_uses_the_variable_of_its_own_process(sqlite_url, connect, monkeypatch):
    reader, writer = new_token(sqlite_url, "read"), new_token(sqlite_url, "write")
    with Server(sqlite_url, "--auth", "token") as server:
        monkeypatch.setenv("CONVCACHE_TOKEN", reader)
        saved = pickle.dumps(connect(server.address))
        given = copy.deepcopy(connect(server.address, token=writer))
        with given, pickle.loads(saved) as cache:
            assert given.record(ENV, conv(), [timed(7, 1.0)])
            with pytest.raises(convcache.ForbiddenError):
                cache.record(ENV, conv(), [timed(7, 1.0)])
        monkeypatch.setenv("CONVCACHE_TOKEN", writer)
        with pickle.loads(saved) as cache:
            assert cache.record(ENV, conv(), [timed(7, 1.0)])


def test_a_key_given_in_place_of_its_path_is_not_kept(connect, monkeypatch):
    monkeypatch.setenv("CONVCACHE_TLS_KEY", "-----BEGIN PRIVATE KEY-----\nconfidential\n")
    cache = connect()
    assert b"confidential" not in pickle.dumps(cache)
    assert "confidential" not in repr(Session.of(cache).server.credentials)


@pytest.mark.parametrize("call", [lambda c: c.lookup(ENV, conv()), lambda c: c.environments()])
def test_a_traceback_with_local_variables_does_not_show_the_token(connect, nobody, call):
    with pytest.raises(convcache.UnavailableError) as raised:
        call(connect(nobody, token=TOKEN))
    report = traceback.TracebackException.from_exception(raised.value, capture_locals=True)
    text = "".join(report.format())
    assert "authorization" in text
    assert TOKEN not in text
