import pickle

import pytest
import trustme

import convcache
from convcache._transport.credentials import Credentials
from support.processes import Server, new_token
from support.samples import ENV, conv, timed


@pytest.fixture
def files(tmp_path):
    """PEM files: an authority, its server and its client, and a stranger's of each."""
    for prefix in ("", "other-"):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(tmp_path / f"{prefix}ca")
        for name in ("server", "client"):
            issued = authority.issue_cert("127.0.0.1", "cache.example")
            issued.cert_chain_pems[0].write_to_path(tmp_path / f"{prefix}{name}")
            issued.private_key_pem.write_to_path(tmp_path / f"{prefix}{name}-key")
    return lambda name: tmp_path / name


@pytest.fixture
def tls(files):
    return ["--tls-cert", files("server"), "--tls-key", files("server-key")]


def refusal(cache):
    with pytest.raises(convcache.Error) as caught:
        cache.lookup(ENV, conv())
    return str(caught.value)


def test_tls_with_a_token(sqlite_url, tls, files, connect, cli, monkeypatch):
    token = new_token(sqlite_url, "write")
    with Server(sqlite_url, *tls, "--auth", "token") as server:
        trusting = {"token": token, "tls_ca": files("ca")}
        cache = pickle.loads(pickle.dumps(connect(server.address, **trusting)))
        assert cache.record(ENV, conv(), [timed(7, 1.0)])
        cache.close()

        assert "If it uses TLS" in refusal(connect(server.address, token=token))
        for wrong in ({"tls": True}, {"tls_ca": files("other-ca")}):
            assert "CERTIFICATE_VERIFY_FAILED" in refusal(connect(server.address, **wrong))
        assert "Hostname" in refusal(connect(server.address, tls_server_name="other", **trusting))
        named = connect(server.address, tls_server_name="cache.example", **trusting)
        assert named.lookup(ENV, conv())

        monkeypatch.setenv("CONVCACHE_TOKEN", token)
        monkeypatch.setenv("CONVCACHE_TLS_CA", str(files("ca")))
        assert "32x64x56x56" in cli("list", address=server.address).stdout


def test_mutual_tls_admits_only_the_authoritys_clients(sqlite_url, tls, files, connect):
    with Server(sqlite_url, *tls, "--tls-client-ca", files("ca")) as server:

        def client(name):
            own = {"tls_cert": files(name), "tls_key": files(f"{name}-key")} if name else {}
            return connect(server.address, tls_ca=files("ca"), **own)

        assert client("client").record(ENV, conv(), [timed(7, 1.0)])
        assert "unavailable" in refusal(client("other-client"))
        assert "CONVCACHE_TLS_CERT" in refusal(client(None))


def test_a_bad_file_is_named_and_takes_no_job_down(connect, files, caplog):
    files("notes").write_text("not PEM")
    assert "No such file" in refusal(connect(tls_ca=files("missing")))
    assert "not a PEM file" in refusal(connect(tls_ca=files("notes")))
    assert "needs both" in refusal(connect(tls_cert=files("client")))
    key = files("client-key").read_text()
    assert key[40:80] not in refusal(connect(tls_cert=files("client"), tls_key=key))
    assert connect(tls_ca=files("missing"), strict=False).lookup(ENV, conv()) is None
    assert "missing, for TLS" in caplog.text


@pytest.mark.parametrize(("options", "status"), [([], 403), (["--pages", "on"], 200)])
def test_the_pages_are_no_way_round_mutual_tls(sqlite_url, tls, files, options, status):
    with Server(sqlite_url, *tls, "--tls-client-ca", files("ca"), *options) as server:
        assert server.get("/")[0] == status


@pytest.mark.parametrize("name", ["tls", "cleartext_token"])
@pytest.mark.parametrize("value", ["required", "2", "enable"])
def test_an_unclear_switch_sends_nothing(cache, connect, monkeypatch, caplog, name, value):
    with monkeypatch.context() as patch:
        patch.setenv(f"CONVCACHE_{name.upper()}", value)
        strict, job = connect(), connect(strict=False)
    for client in (strict, pickle.loads(pickle.dumps(strict)), connect(**{name: value})):
        with pytest.raises(convcache.Error, match=f"CONVCACHE_{name.upper()}.* is '{value}'"):
            client.record(ENV, conv(), [])
    assert job.record(ENV, conv(), []) is False
    job.close()
    assert (value in caplog.text, cache.environments()) == (True, [])


@pytest.mark.parametrize(("value", "is_on"), [("1 ", True), ("ON\n", True), (" false", False)])
def test_a_switch_is_read_as_it_was_meant(monkeypatch, value, is_on):
    assert Credentials.resolve(cleartext_token=value).cleartext_token == is_on
    monkeypatch.setenv("CONVCACHE_TLS", value)
    assert Credentials.resolve().tls == is_on


@pytest.mark.parametrize("name", ["tls_ca", "tls_cert", "tls_key", "tls_server_name"])
def test_no_tls_overrides_a_variable_but_not_an_argument(connect, monkeypatch, name):
    with pytest.raises(ValueError, match=f"{name} needs TLS"):
        connect(tls=False, **{name: "given"})
    monkeypatch.setenv(f"CONVCACHE_{name.upper()}", "given")
    assert connect(tls=False).record(ENV, conv(), [])
