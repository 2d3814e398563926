import copy
import gc
import os
import socket
import threading
import uuid

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

import convcache
from convcache._cli import main
from convcache._transport.channel import Channel
from convcache.v1.service_pb2_grpc import ConvCacheServiceStub
from servers import find_postgres
from support.postgres import Postgres
from support.processes import Server, plain_channel

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A developer's own settings must not point a test at their server.
for variable in [name for name in os.environ if name.startswith("CONVCACHE_")]:
    del os.environ[variable]
os.environ["CONVCACHE_HTTP"] = "127.0.0.1:0"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests on PostgreSQL or in a browser as slow, and starts the longest first."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        on_postgresql = parameters.get("new_database") == "postgresql"
        if on_postgresql or {"postgres", "browser"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: not item.get_closest_marker("timeout"))


def pytest_collection_finish():
    # Otherwise every full collection would walk all of torch, and Hypothesis sets off many.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def postgres():
    programs = find_postgres()
    if programs is None:
        pytest.skip("needs PostgreSQL's initdb and pg_ctl")
    cluster = Postgres(programs)
    yield cluster
    cluster.close()


@pytest.fixture(scope="session", params=["sqlite", "postgresql"])
def new_database(request, tmp_path_factory):
    """Makes the URL of an empty database. A test that uses it runs on both kinds."""
    if request.param == "postgresql":
        return request.getfixturevalue("postgres").new_database
    return lambda: f"sqlite:///{tmp_path_factory.mktemp('db') / 'convcache.db'}"


@pytest.fixture
def database_url(new_database):
    return new_database()


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path / 'convcache.db'}"


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A server on SQLite that tests share, each in a namespace of its own."""
    with Server(f"sqlite:///{tmp_path_factory.mktemp('db') / 'convcache.db'}") as running:
        yield running


@pytest.fixture
def private_server(tmp_path):
    """A server that no other test uses, as a block that holds everywhere needs."""
    with Server(f"sqlite:///{tmp_path / 'private.db'}") as running:
        yield running


@pytest.fixture(scope="session")
def each_server(new_database):
    """As `server`, but a test that uses it runs on both kinds of database."""
    with Server(new_database()) as running:
        yield running


@pytest.fixture
def nobody():
    """An address that refuses connections, held so that nothing else can take it."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


@pytest.fixture
def namespace():
    return uuid.uuid4().hex


@pytest.fixture
def stub(server):
    with plain_channel(server.address) as channel:
        yield ConvCacheServiceStub(channel)


@pytest.fixture
def connect(server, namespace):
    """Makes strict clients of the test's namespace."""
    clients = []

    def connect(address=server.address, **options):
        defaults = {"namespace": namespace, "strict": True, "timeout": 60}
        clients.append(convcache.connect(address, **defaults | options))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def cache(connect):
    return connect()


@pytest.fixture
def sent(monkeypatch):
    """The requests that the test's own thread sent, and so waited for.

    A client's other threads report misses, renew leases and probe at times of their own.
    """
    requests, send = [], Channel.send

    def noting(self, request, *arguments, **options):
        if threading.current_thread() is threading.main_thread():
            requests.append(copy.deepcopy(request))
        return send(self, request, *arguments, **options)

    monkeypatch.setattr(Channel, "send", noting)
    return requests


@pytest.fixture
def cli(server, namespace, tmp_path, monkeypatch):
    """Runs `convcache` in the test's namespace and folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def cli(*arguments, status=0, namespace=namespace, address=server.address, input=None):
        command = ["--server", address, "--namespace", namespace, *map(str, arguments)]
        result = CliRunner().invoke(main, command, input=input, catch_exceptions=False)
        assert status in (None, result.exit_code), result.output
        return result

    return cli
