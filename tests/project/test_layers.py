"""What may import what."""

import ast
import re
import sys

import pytest

import convcache
from convcache._run.libraries import LIBRARIES
from convcache._session import Session
from support.processes import run
from support.samples import ROOT

# What each part may import, beside itself and the generated code. A part that is missing here
# fails a test, so a new one has to be given its place.
CLIENT = {
    "_core": "",
    "_display": "_core",
    "_formats": "_core _display.units _xla",
    "_local": "_core _errors _signals",
    "_transport": "_core _errors _forks _local _signals _stats",
    "_tuning": "_core _arguments _errors _memory _progress _session _transport",
    "_run": "Client _client _core _display _errors _formats _local _session _snapshot _transport"
    " _tuning.leases _xla torch._under_run",
    "_run.host_copy": "_core _display _errors _session _transport",
    "_cli": "Client _arguments _client _core _display _errors _formats _local _progress _run"
    " _session _transport.credentials _transport.rpc_client.RpcClient torch._serving",
    "torch": "_arguments _client _core _errors _forks _processor _session _signals _snapshot"
    " _tuning",
    "torch._algorithms": "_core _signals torch._conv torch._faults",
    "torch._hooks": "_core torch._algorithms torch._conv torch._environment",
}
SERVER = {
    "store": "errors",
    "service": "errors metrics store",
    "rpc": "access errors metrics readiness service store",
    "web": "access addresses errors server service store",
    "cli": "access addresses errors logs server service store tls web",
}
SHARED = ["convcache._core", "convcache._display", "convcache._formats.pasted", "convcache.v1"]


def imports_of(path):
    """Yields the full name of everything that a module imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def imports(folder):
    return [name for path in (ROOT / folder).rglob("*.py") for name in imports_of(path)]


def imports_beyond(folder, allowed):
    ours = {name for name in imports(folder) if name.startswith("convcache")}
    assert ours
    return {name for name in ours if not any(f"{name}.".startswith(f"{a}.") for a in allowed)}


@pytest.mark.parametrize("part", CLIENT)
def test_the_clients_imports_point_inwards(part):
    names = [part, "v1", *CLIENT[part].split()]
    names += convcache.__all__ if "Client" in names else []
    allowed = [f"convcache.{name}" for name in names]
    assert imports_beyond(f"client/convcache/{part.replace('.', '/')}", allowed) == set()


@pytest.mark.parametrize("part", SERVER)
def test_the_servers_imports_point_inwards(part):
    allowed = SHARED + [f"convcache_server.{name}" for name in (part, *SERVER[part].split())]
    assert imports_beyond(f"server/convcache_server/{part}", allowed) == set()


def test_the_two_sides_share_only_pure_code():
    assert imports_beyond("client", ["convcache"]) == set()
    assert imports_beyond("server", [*SHARED, "convcache_server"]) == set()


def test_migrations_import_no_code_that_can_change():
    # `buf breaking` keeps the protos' names and numbers as they are.
    assert imports_beyond("migrations", ["convcache_migrations", "convcache.v1.cache_pb2"]) == set()


def test_every_package_has_a_rule():
    for root, ruled in (
        ("client/convcache", {*CLIENT, "v1", "_xla"}),
        ("server/convcache_server", SERVER),
    ):
        assert {path.parent.name for path in (ROOT / root).glob("*/__init__.py")} <= {*ruled}


def test_grpc_stays_in_the_transport_layers():
    for folder in ("_cli", "_core", "_display", "_formats", "_local", "_run", "_tuning", "torch"):
        assert "grpc" not in imports(f"client/convcache/{folder}")
    for folder in ("service", "store"):
        assert "grpc" not in imports(f"server/convcache_server/{folder}")


def test_commands_build_no_requests():
    paths = (ROOT / "client/convcache/_cli").rglob("*.py")
    assert [p.name for p in paths if re.search(r"Request\(|\._server\b", p.read_text())] == []


def test_only_the_list_of_libraries_imports_a_librarys_folder():
    folders = {library.__module__.rpartition(".")[0] for library in LIBRARIES}
    for path in (ROOT / "client/convcache").rglob("*.py"):
        others = tuple(
            f"{each}." for each in folders if each != f"convcache._run.{path.parent.name}"
        )
        imported = [name for name in imports_of(path) if name.startswith(others)]
        assert bool(imported) == (path.name == "libraries.py"), path


@pytest.mark.parametrize("part", ["_cli", "_run", "torch", "tensorflow.py"])
def test_nothing_outside_the_sdk_uses_a_clients_private_names(part):
    client = convcache.connect()
    private = {name for each in (client, Session.of(client)) for name in dir(each)}
    private = {name for name in private if re.match("_[a-z]", name)}
    assert "_session" in private
    root = ROOT / "client/convcache" / part
    uses = [
        f"{path.name}: {ast.unparse(node)}"
        for path in (root.rglob("*.py") if root.is_dir() else [root])
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in private
        if ast.unparse(node.value) != "self"
    ]
    assert uses == []


def test_only_the_store_has_sql():
    with_sql = [p for p in (ROOT / "server").rglob("*.py") if "import sqlalchemy" in p.read_text()]
    assert {path.parent.name for path in with_sql} == {"store"}


def test_importing_the_sdk_loads_little():
    loaded = run(sys.executable, "-c", "import sys, convcache; print(*sys.modules)").stdout.split()
    assert "convcache" in loaded
    assert not {"click", "grpc", "rich", "numpy", "sqlalchemy", "torch", "tensorflow"} & set(loaded)
