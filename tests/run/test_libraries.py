"""A new library needs only its own class, and gets the rest from `run`."""

import pytest

from support.forks import Fork
from support.processes import Server

TUNES = (
    "sh",
    "-c",
    'grep -q ^matmul= "$TOY_FILE" && echo \'"hit"\' || echo matmul=tiled >>"$TOY_FILE"',
)


@pytest.fixture
def launch():
    return lambda *arguments, **options: Fork("-m", "support.toy_library", *arguments, **options)


def test_a_library_with_files_is_served_in_an_outage_and_then_on_other_hosts(
    job, sqlite_url, tmp_path
):
    with Server(sqlite_url) as server:
        server.kill()
        there = {"command": TUNES, "CONVCACHE_SERVER": server.address}
        assert [job(**there).said for _ in range(2)] == [[], ["hit"]]
        server.start()
        assert job(**there).moved == (1, 1)
        assert job(**there, CONVCACHE_FOLDER=tmp_path / "other-host").said == ["hit"]


def test_a_library_that_fails_costs_only_itself(job):
    done = job("os.unlink(os.environ['TOY_FILE'])", "find(1)")
    assert "warning: Toy's results are not stored" in done.stderr
    assert done.moved == (0, 1)
