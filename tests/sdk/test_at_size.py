"""Whatever is within the limits can be listed, in a number of calls and reads that stays linear."""

import gzip
import json
from collections import Counter

import grpc
import pytest

from convcache import Environment, Measurement
from convcache._cli import output
from convcache._core import limits
from convcache._core.checks import InvalidInputError
from convcache._formats.xla import reading
from convcache._session import Session
from convcache.v1 import service_pb2 as rpc
from support import xla
from support.miopen import FIND_DB, KEY
from support.samples import ENV, conv, timed


def test_environments_with_the_largest_tags(cache, cli, stub, namespace):
    tags = {f"{n:02}".ljust(1024, "k"): "v" * 1024 for n in range(64)}
    envs = [Environment("gpu", "library", f"{n:02}", tags) for n in range(33)]
    for env in envs:
        cache.record(env, conv(), [timed(1, 1.0)])
    assert cache.environments() == envs
    assert json.loads(cli("stats", "--json").stdout)["entries"] == 33

    # A client that knows nothing of pages gets an error, never just the first page.
    with pytest.raises(grpc.RpcError, match="larger than max"):
        stub.ListEnvironments(rpc.ListEnvironmentsRequest(namespace=namespace))
    page = stub.GetStats(rpc.GetStatsRequest(namespace=namespace, page_size=1000))
    assert (0 < len(page.environments) < 33, bool(page.next_page_token)) == (True, True)
    assert "33 entries" in cli("delete-namespace", namespace, "--yes").stdout


def test_every_listing_follows_its_pages(each_server, connect, namespace, monkeypatch):
    monkeypatch.setattr(limits, "PAGE_ITEMS", 2)
    cache = connect(each_server.address)
    envs = [Environment("gpu", "library", str(n)) for n in range(5)]
    for number, env in enumerate(envs):
        cache.record(env, conv(), [])
        cache.block(envs[0], "abcde"[number])
        cache.freeze(f"{namespace}-{number}")
    assert cache.environments() == envs
    assert [row.environment.version for row in cache.namespace_stats().environments] == [*"01234"]
    assert [block.name for block in cache.blocks(envs[0])] == [*"abcde"]
    ours = [each.entries for each in cache.namespaces() if each.name.startswith(namespace)]
    assert ours == [5, 1, 2, 3, 4, 5]


def test_small_environments_share_a_call(each_server, connect, sent, monkeypatch):
    monkeypatch.setattr(limits, "PAGE_ITEMS", 20)
    cache = connect(each_server.address)
    sizes = {Environment("gpu", "library", f"{n:02}"): 25 if n == 7 else 1 for n in range(30)}
    for env, size in sizes.items():
        cache.record_many(env, [(conv(n + 1), []) for n in range(size)])
    cache.block(blocked := next(iter(sizes)), "x")
    sent.clear()
    bulk = Session.of(cache).bulk()
    assert Counter(env for env, _ in bulk.entries(bulk.environments)) == sizes
    assert [env for env in sizes if bulk.blocks(env)] == [blocked]
    assert len(sent) <= 8


@pytest.mark.parametrize("limit", [None, 1])
def test_large_answers_are_asked_for_about_twice(each_server, connect, sent, limit):
    cache, problems = connect(each_server.address), [conv(n) for n in range(1, 25)]
    natives = [bytes([n]) * (limits.MiB if n % 4 else 9) for n in range(24)]
    for problem, native in zip(problems, natives, strict=True):
        cache.record(ENV, problem, [Measurement(native=native, workspace=0)])
    sent.clear()
    assert [a.native for a in cache.lookup_many(ENV, problems, max_workspace=limit)] == natives
    assert sum(len(request.fingerprints) for request in sent) <= 3 * len(problems)


def test_later_pages_of_a_diff_keep_their_order_while_entries_change(cache, stub, namespace):
    cache.record_many(ENV, [(conv(n), [timed(1, 1.0)]) for n in range(1, 10)])
    cache.freeze(frozen := namespace + "-frozen")
    cache.record_many(ENV, [(conv(n), [timed(1, 20.0 - n)]) for n in range(1, 10)])
    sides = {"before": {"namespace": frozen}, "after": {"namespace": namespace}}
    request, batches = rpc.DiffRequest(page_size=2, **sides), []
    while request.page_token or not batches:
        page = stub.Diff(request)
        batches += [each.problem.input.dimensions[0] for each in page.differences]
        request.page_token = page.next_page_token
        if len(batches) == 4:  # A new comparison would now put this one first.
            cache.record(ENV, conv(9), [timed(1, 99.0)])
    assert batches == list(range(1, 10))


def test_a_long_table_prints_its_rows_as_they_come(capsys):
    def rows():
        for number in range(1000):
            if number == 300:
                assert "row 199" in capsys.readouterr().out
            yield f"row {number}", "[bold]\x1b", number

    output.print_table(["name", "text", output.number_column("number")], rows())
    assert capsys.readouterr().out.splitlines()[-1] == "row 999  [bold]\\x1b     999"


@pytest.mark.parametrize(
    ("name", "content"), [("tiny.pb.gz", b"\x22\x00"), ("tiny.txtpb.gz", b"results{}")]
)
def test_a_small_file_of_countless_entries_is_refused(cli, tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(limits, "XLA_FILE_ENTRIES", 1000)
    (tmp_path / name).write_bytes(gzip.compress(content * 100_000))
    assert "limit of 1,000 entries" in cli("import", name, status=1).output


def test_a_repeated_entry_is_kept_once(tmp_path):
    path = xla.write(tmp_path / "repeats.pb", *[xla.legacy(xla.engine(1))] * 100)
    contents = reading.read(path, pytest.fail)
    assert (len(contents), contents.repeated) == (1, 99)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InvalidInputError, match="cut short"):
        reading.read(path, pytest.fail)


def test_a_line_of_countless_items_is_refused(cli, tmp_path):
    (tmp_path / FIND_DB).write_text(f"{KEY}=" + "a;" * 100_000)
    assert "the limit is 1,024" in cli("import", FIND_DB, status=1).output
    header = '{"format":"convcache","version":1}\n'
    (tmp_path / "export").write_text(header + "[" + "{}," * 2_000_000 + "{}]")
    assert "values; the limit" in cli("import", "export", status=1).output
