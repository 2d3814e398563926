"""The service as a client in any language sees it: descriptors in, configs out."""

import math

import grpc
import pytest

from convcache import Problem
from convcache._core.environment import environment_to_proto
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache.v1.dnn_pb2 import AlgorithmConfigProto
from support.samples import ENV, conv

INVALID_ARGUMENT = grpc.StatusCode.INVALID_ARGUMENT


@pytest.fixture
def call(stub, namespace):
    def call(method, **fields):
        request = getattr(rpc, f"{method}Request")
        defaults = {"namespace": namespace, "environment": environment_to_proto(ENV)}
        defaults = {k: v for k, v in defaults.items() if k in request.DESCRIPTOR.fields_by_name}
        return getattr(stub, method)(request(**defaults | fields), timeout=60)

    return call


def item(problem, **measurement):
    return rpc.RecordItem(problem=problem.to_proto(), measurements=[{"name": "fft"} | measurement])


def opaque(count):
    return [Problem.opaque(str(number)) for number in range(count)]


def test_descriptors_and_fingerprints_find_the_same_config(call):
    config = AlgorithmConfigProto(algorithm={"algo_id": 28, "tuning_knobs": {2: 4}}, scratch_size=9)
    terse = conv().to_proto()
    terse.conv.CopyFrom(type(terse.conv)(paddings=[1, 1], name="layer1"))
    call("Record", items=[{"problem": terse, "config": config}])

    [by_problem] = call("Lookup", problems=[terse]).results
    [by_key] = call("Lookup", fingerprints=[conv().fingerprint], fingerprint_version=1).results
    [by_limit] = call("Lookup", problems=[terse], max_workspace=9).results
    config.algorithm.workspace_size.value = 9
    assert by_problem == by_key == by_limit == rpc.LookupResult(answer={"config": config})


def test_each_miss_says_why(call):
    def misses():
        problems = [conv(n).to_proto() for n in (1, 2, 3)]
        results = call("Lookup", problems=problems, max_workspace=60).results
        return [(result.miss, result.wants_tuning) for result in results]

    assert misses() == [(rpc.MISS_UNKNOWN_ENVIRONMENT, True)] * 3
    items = [item(conv(2), workspace=61), item(conv(3), outcome=pb.OUTCOME_FAILED)]
    call("Record", items=items, max_workspace=100)
    assert misses() == [
        (rpc.MISS_NOT_TUNED, True),
        (rpc.MISS_NOTHING_FITS, False),
        (rpc.MISS_ALL_WITHHELD, False),
    ]


@pytest.mark.parametrize(
    ("bad", "field"),
    [
        (item(conv(), seconds=math.nan), "measurements[0].seconds"),
        (item(conv(), seconds=-1), "measurements[0].seconds"),
        (item(conv(), workspace=-1), "measurements[0].workspace"),
        (item(conv(), name="a\0b"), "measurements[0].name"),
        (item(conv(), name=""), "measurements[0].algorithm"),
        (item(conv(), outcome=9), "measurements[0].outcome"),
        (
            item(conv(), algorithm={"workspace_size": {"value": 2**64 - 1}}),
            "measurements[0].algorithm.workspace_size",
        ),
        ({"problem": conv().to_proto(), "config": {"scratch_size": -1}}, "config.scratch_size"),
        ({"problem": conv().to_proto(), "config": {}, "measurements": [{"name": "a"}]}, "config"),
        ({"problem": conv().to_proto(), "measurements": [{"name": "a"}] * 1025}, "measurements"),
        ({"problem": {"variant": "a\0"}}, "problem.variant"),
        ({"problem": {"kind": "FORWARD"}}, "problem.input"),
        ({"problem": {"kind": -1}}, "problem.kind"),
        ({}, "problem.kind"),
    ],
)
def test_an_invalid_item_is_refused_alone(call, bad, field):
    first, refused, last = call("Record", items=[item(conv(1)), bad, item(conv(2))]).results
    assert refused.error.code == INVALID_ARGUMENT.value[0]
    assert refused.error.message.startswith(field)
    assert first == last == rpc.WriteResult(changed=True)
    assert len(call("ListEntries").entries) == 2


def test_an_invalid_look_up_is_refused_alone(call):
    call("Record", items=[item(conv())])
    bad, good = call("Lookup", problems=[{"kind": "FORWARD"}, conv().to_proto()]).results
    assert (bad.error.message.split()[0], good.answer.name) == ("problem.input", "fft")
    keys = [b"short", conv().fingerprint]
    bad, good = call("Lookup", fingerprints=keys, fingerprint_version=1).results
    assert (bad.error.code, good.answer.name) == (INVALID_ARGUMENT.value[0], "fft")


def test_a_batch_with_nothing_valid_makes_no_environment(call):
    call("Record", items=[{}])
    assert not call("ListEnvironments").environments


@pytest.mark.parametrize(
    ("method", "fields", "named"),
    [
        ("Lookup", {"environment": {"library": "x"}}, "environment.device"),
        ("Lookup", {"max_workspace": -1}, "max_workspace"),
        ("Lookup", {"problems": [{}] * 10_001}, "problems has 10,001"),
        ("Lookup", {"problems": [{}], "fingerprints": [b""]}, "fingerprints"),
        ("Record", {"source": "\0"}, "source"),
        ("Record", {"environment": {"device": "d", "library": "l", "tags": {"a": "\0"}}}, "env"),
        ("Record", {"items": [{}] * 10_001}, "items has 10,001"),
        ("ListEntries", {"page_token": "nonsense"}, "page_token"),
        ("ListEntries", {"filter": {"algorithm": "\0"}}, "filter.algorithm"),
        ("ListEntries", {"filter": {"fingerprint_prefix": "xyz"}}, "filter.fingerprint_prefix"),
        ("GetStats", {"namespace": "\0"}, "namespace"),
    ],
)
def test_a_bad_request_names_the_field(call, method, fields, named):
    with pytest.raises(grpc.RpcError) as refusal:
        call(method, **fields)
    assert refusal.value.code() == INVALID_ARGUMENT
    assert refusal.value.details().startswith(named)


def test_another_fingerprint_version_is_refused(call):
    with pytest.raises(grpc.RpcError) as refusal:
        call("Lookup", fingerprints=[bytes(16)], fingerprint_version=2)
    assert refusal.value.code() == grpc.StatusCode.FAILED_PRECONDITION


def test_a_full_entry_refuses_more_and_stays_as_it_was(call):
    full = {"problem": conv().to_proto(), "measurements": [{"name": str(n)} for n in range(1024)]}
    _, refused = call("Record", items=[full, item(conv(), seconds=1)]).results
    assert refused.error.code == grpc.StatusCode.OUT_OF_RANGE.value[0]
    assert call("Lookup", problems=[conv().to_proto()]).results[0].answer.name == "0"


def test_the_source_defaults_to_the_address_of_the_caller(call):
    call("Record", items=[item(conv())])
    assert call("ListEntries").entries[0].candidates[0].samples[0].source == "127.0.0.1"


def pages(call, **fields):
    page = call("ListEntries", **fields)
    yield page.entries
    while page.next_page_token:
        page = call("ListEntries", **fields, page_token=page.next_page_token)
        yield page.entries


def test_pages_give_each_entry_once(call):
    call("Record", items=map(item, opaque(30)))
    found = list(pages(call, page_size=10))
    assert list(map(len, found)) == [10, 10, 10]
    assert {Problem(entry.problem) for page in found for entry in page} == set(opaque(30))


def test_replies_fit_the_default_limit_of_a_client(call):
    call("Record", items=[item(problem, native=bytes(2**20)) for problem in opaque(5)])
    assert list(map(len, pages(call))) == [2, 2, 1]
    assert len(call("Lookup", problems=[problem.to_proto() for problem in opaque(5)]).results) == 2


def test_statistics_count_entries_hits_and_misses(call):
    problems = [conv(n).to_proto() for n in (1, 1, 2)]
    call("Lookup", problems=problems)
    call("Record", items=[item(conv(1))])
    call("Lookup", problems=[*problems, {}])
    reply = call("GetStats")
    [stats] = reply.environments
    assert (stats.entries, stats.hits, stats.misses) == (1, 2, 1)
    assert reply.unknown_environment_misses == 3
