"""What may import what."""

import re
import sys

import pytest

from support.processes import run
from support.samples import ROOT


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("client", r"convcache(\..*)?"),
        ("client/convcache/_core", r"convcache\.(_core|v1).*"),
        ("client/convcache/_formats", r"convcache\.(_core|_formats|_xla|v1).*"),
        ("server", r"convcache\.(_core|v1).*|convcache_server.*"),
    ],
)
def test_imports_point_inwards(folder, allowed):
    text = "".join(path.read_text() for path in (ROOT / folder).rglob("*.py"))
    imported = set(re.findall(r"^\s*(?:from|import) (convcache[\w.]*)", text, re.MULTILINE))
    assert imported
    assert [name for name in imported if not re.fullmatch(allowed, name)] == []


def test_only_the_store_has_sql():
    with_sql = [p for p in (ROOT / "server").rglob("*.py") if "import sqlalchemy" in p.read_text()]
    assert {path.parent.name for path in with_sql} == {"store"}


def test_importing_the_sdk_loads_little():
    loaded = run(sys.executable, "-c", "import sys, convcache; print(*sys.modules)").stdout.split()
    assert "convcache" in loaded
    assert not {"click", "grpc", "rich", "numpy", "sqlalchemy", "torch", "tensorflow"} & set(loaded)
