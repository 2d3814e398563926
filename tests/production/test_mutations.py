"""Damaged files and requests get a refusal: no crash, no hang, and no internal error."""

import random

import pytest

from convcache._arguments import record_item
from convcache._core.environment import environment_to_proto
from convcache.v1 import service_pb2 as rpc
from support import xla
from support.entries import entry_of
from support.miopen import FIND_LINES, PERF_LINES, write_database
from support.processes import plain_channel, status_of
from support.samples import ENV, conv, timed


def mutants(original, count):
    chance = random.Random(0)
    for _ in range(count):
        data = bytearray(original)
        for _ in range(chance.choice([1, 1, 2, 5])):
            start, length = chance.randrange(len(data) + 1), chance.choice([0, 1, 1, 4, 40])
            elsewhere = chance.randrange(len(original))
            patches = b"", chance.randbytes(length), b"\xff" * 9, b"-", b"9" * 30
            data[start : start + length] = chance.choice([*patches, original[elsewhere:][:20]])
        yield bytes(data)


@pytest.mark.filterwarnings("ignore:invalid .*escape sequence")  # From protobuf's text parser.
@pytest.mark.parametrize("name", ["miopen", "native", "old.pb", "old.txtpb", "new.pb", "new.txtpb"])
def test_files(cli, tmp_path, name):
    path = write_database(tmp_path, lines=FIND_LINES + PERF_LINES)
    if name == "native":
        cli("import", path)
        cli("block", "--name", "bad")
        cli("export", "--output", path := tmp_path / "all.jsonl")
    elif name != "miopen":
        make = xla.legacy if name.startswith("old") else xla.new
        path = xla.write(
            tmp_path / name, make(xla.engine(1, tuning_knobs={2: 4})), make({"gemm": {}}, "a")
        )

    statuses = set()
    for mutant in mutants(path.read_bytes(), 60):
        path.write_bytes(mutant)
        result = cli("import", path, status=None)
        assert "INTERNAL" not in result.output
        statuses.add(result.exit_code)
    assert statuses == {0, 1}
    # Whatever got in must come out again.
    cli("export", "--output", "out.jsonl")
    cli("import", "out.jsonl")
    if "." in name:
        cli("export", "--format", "xla", "--output", "out.pb")


def test_requests(each_server, namespace):
    where = {"namespace": namespace, "environment": environment_to_proto(ENV)}
    item = record_item(conv(), [timed(1, 1.0, 64), timed(2, 2.0)])
    lookup = rpc.LookupRequest(problems=[item.problem], max_workspace=1, **where)
    selector = {"algorithm": {"algo_id": 3, "workspace_size": {"value": 1}}}
    used = {"environment": where["environment"], "counts": {"hits": 1, "seconds_saved": 1}}
    use = {"fingerprint": bytes(16), "outcome": "hit", "algorithm": {"name": "fft", "seconds": 1}}
    requests = [
        rpc.RecordRequest(items=[item], source="a", max_workspace=9, **where),
        rpc.RecordTuningRequest(item=item, tuning_seconds=1, holder="h", **where),
        rpc.MergeEntriesRequest(entries=[entry_of([timed(1, 1.0)])], **where),
        lookup,
        rpc.AcquireLeasesRequest(lookup=lookup, holder="h", max_leases=1),
        rpc.PinRequest(problem=item.problem, selector=selector, **where),
        rpc.BlockRequest(selector=selector, **where),
        rpc.ListEntriesRequest(
            filter={"fingerprint_prefix": "a"}, page_size=1, page_token="0" * 32, **where
        ),
        rpc.ListChangesRequest(cursor="1" * 16, **where),
        rpc.ReportUsageRequest(
            namespace=where["namespace"],
            launchers=[{"id": "a", "job": "j", "causes": {"new": 1}, "environments": [used]}],
            problems=[{"job": "j", "environment": used["environment"], "problems": [use]}],
            marks=[{"environment": used["environment"], "used": [bytes(16)]}],
        ),
        rpc.ListJobsRequest(fingerprint=bytes(16), name_contains="j", **where),
        rpc.GetJobRequest(namespace=where["namespace"], name="j", page_token="1"),
        rpc.PruneRequest(unused_seconds=1e6, dry_run=True, **where),
    ]
    with plain_channel(each_server.address) as channel:
        for request in requests:
            name = type(request).__name__.removesuffix("Request")
            method = channel.unary_unary(f"/convcache.v1.ConvCacheService/{name}")
            statuses = {
                status_of(method, each) for each in mutants(request.SerializeToString(), 100)
            }
            assert statuses - {"FAILED_PRECONDITION"} == {"OK", "INVALID_ARGUMENT"}, name
