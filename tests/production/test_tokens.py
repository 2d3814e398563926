import json
import pickle
import secrets
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from urllib.parse import urlencode

import pytest
import sqlalchemy as sa
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

import convcache
from convcache._transport.credentials import Credentials
from convcache.v1 import service_pb2 as rpc
from convcache.v1.service_pb2_grpc import ConvCacheServiceStub
from convcache_server import access
from convcache_server.errors import ForbiddenError
from convcache_server.rpc.routes import Route
from convcache_server.store import Grant, Role, Tokens, open_database
from support.processes import Server, administer, new_token, plain_channel, status_of
from support.samples import ENV, Tuner, conv, eventually, timed

METHODS = rpc.DESCRIPTOR.services_by_name["ConvCacheService"].methods_by_name
LISTS = {"ListNamespaces", "ListEnvironments", "ListEntries", "ListBlocks"}
LISTS |= {"ListWanted", "ListHistory", "ListChanges"}
READS = LISTS | {"Lookup", "LookupStream", "Follow", "Suggest", "Diff", "GetStats", "Want"}
READS |= {"ReportUsage", "ListJobs", "GetJob"}
WRITES = READS | {"Record", "RecordTuning", "AcquireLeases", "RenewLeases", "ReleaseLeases"}
WRITES |= {"AwaitLeases", "LeaseWanted"}
DENIED = "PERMISSION_DENIED"


@pytest.fixture(scope="module")
def url(new_database):
    return new_database()


@pytest.fixture(scope="module")
def guarded(url):
    with Server(url, "--auth", "token") as server:
        yield server


@pytest.fixture
def channel(guarded):
    with plain_channel(guarded.address) as opened:
        yield opened


def first_response(channel, name):
    """Returns a function that calls any method, streaming or not, with one request."""
    path = f"/convcache.v1.ConvCacheService/{name}"
    call = channel.unary_stream(path, lambda request: request.SerializeToString())
    return lambda request, **options: next(call(request, **options))


def walk(channel, token, namespace="a", frozen_as="a"):
    """The status of each method. Only an admitted caller learns that its request is invalid."""
    statuses = {}
    for name in METHODS:
        request = getattr(rpc, METHODS[name].input_type.name)()
        scoped = getattr(request, "lookup", request)
        if hasattr(scoped, "namespace"):
            scoped.namespace = namespace
        if name == "Diff":
            request.before.namespace = request.after.namespace = namespace
        if name == "Freeze":
            request.name = frozen_as
        statuses[name] = status_of(first_response(channel, name), request, token)
    return statuses


def admitted(statuses):
    assert set(statuses.values()) <= {"OK", "INVALID_ARGUMENT", DENIED}
    return {name for name, status in statuses.items() if status != DENIED}


@pytest.mark.parametrize(
    ("role", "allowed"), [("read", READS), ("write", WRITES), ("admin", set(METHODS))]
)
def test_every_method_with_every_role(channel, url, role, allowed):
    assert admitted(walk(channel, new_token(url, role))) == allowed
    limited = new_token(url, role, "a", "team-*")
    assert admitted(walk(channel, limited)) == allowed
    assert admitted(walk(channel, limited, "team-x", frozen_as="b")) == allowed - {"Freeze"}
    for elsewhere in ("b", "aa", "team", ""):
        assert admitted(walk(channel, limited, elsewhere)) == {"ListNamespaces"}


@pytest.mark.parametrize("token", [None, "nonsense", "cct_" + "a" * 43])
def test_without_a_valid_token_only_health_answers(channel, guarded, token):
    assert set(walk(channel, token).values()) == {"UNAUTHENTICATED"}
    assert status_of(HealthStub(channel).Check, HealthCheckRequest(), token) == "OK"
    assert guarded.get("/readyz")[0] == 200


def test_reflection_needs_a_token(channel, url):
    def reflect(request, **options):
        return list(ServerReflectionStub(channel).ServerReflectionInfo(iter([request]), **options))

    request = ServerReflectionRequest(list_services="")
    assert status_of(reflect, request) == "UNAUTHENTICATED"
    assert status_of(reflect, request, new_token(url, "read")) == "OK"


def test_a_new_rpc_starts_out_protected():
    with pytest.raises(ForbiddenError, match="needs the role admin"):
        access.check_role(Grant("job", Role.WRITE, ()), "BrandNew", Route(str, "write").role)
    with pytest.raises(ForbiddenError, match="not limited"):
        access.check_namespaces(Grant("job", Role.ADMIN, ("a",)), HealthCheckRequest())


def test_a_limited_token_sees_only_its_namespaces(cli, connect, guarded, url, monkeypatch):
    for name in ("default", "theirs"):
        connect(guarded.address, namespace=name, token=new_token(url, "write")).record(
            ENV, conv(), []
        )
    monkeypatch.setenv("CONVCACHE_TOKEN", new_token(url, "read", "default") + "\n")
    listing = json.loads(cli("namespaces", "--json", address=guarded.address).stdout)
    assert [each["name"] for each in listing] == ["default"]


def test_a_job_carries_on_with_a_weak_token_or_a_wrong_one(connect, guarded, url, caplog):
    writer = connect(guarded.address, token=new_token(url, "write"))
    assert pickle.loads(pickle.dumps(writer)).record(ENV, conv(), [timed(7, 1.0)])
    for token, tuned, cause in [
        (new_token(url, "read"), 1, "needs the role write"),
        ("cct_" + "b" * 43, 2, "unknown, or was revoked"),
        ("two\nlines", 2, "characters that no token has"),
        (None, 2, "set CONVCACHE_TOKEN"),
    ]:
        tuner, cache = Tuner(), connect(guarded.address, token=token, strict=False)
        assert all(cache.get_or_tune_many(ENV, [conv(), conv(1)], tuner))
        assert len(tuner.calls) == tuned
        assert cause in caplog.text
        assert token is None or token not in caplog.text


def test_a_revoked_token_stops_working_on_every_replica(channel, guarded, url):
    token, request = new_token(url, "read", name="leaked"), rpc.ListNamespacesRequest()
    with Server(url, "--auth", "token") as second, plain_channel(second.address) as other:
        calls = [ConvCacheServiceStub(each).ListNamespaces for each in (channel, other)]
        assert [status_of(call, request, token) for call in calls] == ["OK", "OK"]
        administer("token", "revoke", "leaked", "--database", url)
        eventually(lambda: {status_of(c, request, token) for c in calls} == {"UNAUTHENTICATED"})
    assert "no token has" in administer("token", "revoke", "leaked", "--database", url, status=1)


def test_a_token_is_shown_once_and_never_stored_or_logged(connect, sqlite_url, tmp_path):
    database = ["--database", sqlite_url]
    assert "does not exist" in administer("token", "list", *database, status=1)
    token = new_token(sqlite_url, "admin", "team-*", name="ops")
    assert "exists" in administer("token", "create", "ops", "--role=read", *database, status=1)
    [listed] = json.loads(administer("token", "list", "--json", *database))
    assert (listed["name"], listed["role"], listed["namespaces"]) == ("ops", "admin", ["team-*"])

    with Server(sqlite_url, "--auth", "token") as server:
        cache = connect(server.address, namespace="team-a", token=token)
        cache.block(ENV, "bad")
        with pytest.raises(convcache.Error, match="does not cover") as refusal:
            cache.freeze("elsewhere")
        assert f"Block 'bad' in ['team-a', '{ENV}'] by 'ops' from 127.0.0.1" in server.log
        stored = b"".join(path.read_bytes() for path in tmp_path.iterdir()).decode("latin-1")
        seen = [stored, server.log, server.get("/metrics")[1], str(refusal.value)]
    seen += administer("token", "list", *database), repr(Credentials(token))
    assert not any(token[4:] in text for text in seen)


@pytest.mark.parametrize(
    ("target", "is_sent"),
    [
        ("localhost:1", True),
        ("127.0.0.2:1", True),
        ("[::1]:1", True),
        ("unix:/run/convcache", True),
        ("dns:///localhost:1", True),
        ("cache.example:1", False),
        ("localhost.example:1", False),
        ("127.0.0.1.example:1", False),
        ("ipv4:127.0.0.1:1,192.0.2.1:1", False),
    ],
)
def test_a_token_goes_in_clear_text_only_to_loopback_or_when_allowed(target, is_sent):
    assert Credentials("t", tls=True).metadata(target)
    assert Credentials("t", cleartext_token=True).metadata(target)
    if is_sent:
        assert Credentials("t").metadata(target)
    else:
        with pytest.raises(convcache.Error, match="in clear text"):
            Credentials("t").metadata(target)


def test_the_sdk_keeps_to_that(connect, guarded, url, monkeypatch):
    # Our own server, under a name that does not say that it is loopback.
    monkeypatch.setattr("convcache._transport.credentials.is_loopback", lambda _: False)
    token = new_token(url, "read")
    with pytest.raises(convcache.Error, match="in clear text"):
        connect(guarded.address, token=token).lookup(ENV, conv())
    monkeypatch.setenv("CONVCACHE_CLEARTEXT_TOKEN", "1")
    assert connect(guarded.address, token=token).lookup(ENV, conv()) is None


@pytest.mark.parametrize("sides", [("a", "b"), ("b", "a"), ("a", "")])
def test_a_diff_needs_both_namespaces(url, channel, sides):
    request = rpc.DiffRequest(before={"namespace": sides[0]}, after={"namespace": sides[1]})
    token = new_token(url, "read", "a")
    assert status_of(ConvCacheServiceStub(channel).Diff, request, token) == DENIED


def test_a_token_from_a_file_can_be_stored_again_and_replaced(url, channel, tmp_path):
    def store(token, name="from-file", status=0):
        (tmp_path / "token").write_text(f"\ufeff{token}\r\n")
        options = "--role", "read", "--from-file", tmp_path / "token", "--database", url
        return administer("token", "create", name, *options, status=status)

    def status(token):
        stub = ConvCacheServiceStub(channel)
        return status_of(stub.ListNamespaces, rpc.ListNamespacesRequest(), token)

    first, second = "cct_" + "a" * 43, "cct_" + "b" * 43
    assert all(store(first).startswith("Stored from-file.\n") for _ in range(2))
    assert status(first) == "OK"
    store(first, name="renamed")
    assert "from-file" not in administer("token", "list", "--database", url)
    assert "a token must be cct_" in store("secret", status=1)
    store(second, name="renamed")
    assert status(second) == "OK"
    eventually(lambda: status(first) == "UNAUTHENTICATED")


@pytest.mark.parametrize(("source", "name"), [("vision", "project-x"), ("a as b", "c as d")])
def test_the_history_names_no_namespace_beyond_the_token(
    cli, connect, guarded, url, monkeypatch, source, name
):
    def freeze_as_read(namespace, *covered):
        token = new_token(url, "read", *covered)
        reader = connect(guarded.address, namespace=namespace, token=token)
        [argument] = (event.argument for event in reader.history() if event.action == "freeze")
        monkeypatch.setenv("CONVCACHE_TOKEN", token)
        page = f"/history?{urlencode({'namespace': namespace})}"
        shown = [guarded.get(page, Authorization=f"Bearer {token}")[1]]
        for options in ([], ["--json"]):
            done = cli("history", *options, address=guarded.address, namespace=namespace)
            shown.append(" ".join(done.stdout.split()))
        assert all(argument in text for text in shown)
        assert all((f"{source} as {name}" in text) == (len(covered) != 1) for text in shown)
        return argument

    admin = connect(guarded.address, namespace=source, token=new_token(url, "admin"))
    admin.record(ENV, conv(), [])
    admin.freeze(name)
    for namespace, other in ((source, name), (name, source)):
        hidden = freeze_as_read(namespace, namespace)
        assert hidden.replace("another namespace", other) == f"{source} as {name}"
        assert freeze_as_read(namespace, source, name) == f"{source} as {name}"
    assert freeze_as_read(name) == f"{source} as {name}"


def test_a_freeze_that_reads_both_ways_hides_its_origin_too(connect, guarded, url):
    admin = connect(guarded.address, namespace="x as secret", token=new_token(url, "admin"))
    admin.record(ENV, conv(), [])
    admin.freeze("x")
    reader = connect(guarded.address, namespace="x", token=new_token(url, "read", "x", "secret*"))
    assert [event.argument for event in reader.history()] == ["another namespace as x"]


@pytest.fixture
def store(url, tmp_path, namespace):
    """Stores a token as each start of a pod does, under a name of the test's own."""

    def store(token, name=namespace):
        (tmp_path / "token").write_text(token)
        options = "--role", "read", "--from-file", tmp_path / "token", "--database", url
        return administer("token", "create", name, *options)

    return store


def works(channel, token):
    listing = ConvCacheServiceStub(channel).ListNamespaces
    return status_of(listing, rpc.ListNamespacesRequest(), token) == "OK"


def made_up():
    return f"cct_{secrets.token_urlsafe(32)}"


def test_a_revoked_token_cannot_be_stored_again(store, url, channel, namespace):
    store(leaked := made_up())
    administer("token", "revoke", namespace, "--database", url)
    successor = new_token(url, "read", name=namespace)
    for name in (namespace, "another name"):
        assert store(leaked, name).startswith(f"Did not store {name}: its token was revoked")
    assert (works(channel, leaked), works(channel, successor)) == (False, True)


def test_a_replaced_token_cannot_be_stored_again(store, channel):
    old, new = made_up(), made_up()
    for token in (old, new, old):
        store(token)
    assert (works(channel, old), works(channel, new)) == (False, True)


def test_a_token_that_is_stored_while_it_is_being_revoked_stays_revoked(
    store, url, channel, namespace
):
    def store_before_the_commit(_connection):
        storing.append(pool.submit(access.issue, Tokens(other), grant, leaked))
        wait(storing, timeout=1)

    store(leaked := made_up())
    grant, storing = Grant(namespace, Role.READ, ()), []
    with (
        closing(open_database(url)) as one,
        closing(open_database(url)) as other,
        ThreadPoolExecutor(1) as pool,
    ):
        sa.event.listen(one._writer, "commit", store_before_the_commit)
        assert Tokens(one).revoke(namespace)
        assert storing[0].result() is None
    assert not works(channel, leaked)
