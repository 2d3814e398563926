"""`convcache diff` and its RPC, on both databases."""

import json
from dataclasses import replace
from functools import partial

import grpc
import pytest

from convcache import Measurement, Problem
from convcache._core.environment import environment_to_proto
from convcache.v1 import service_pb2 as rpc
from support.samples import ENV, conv, shared, timed

NEW = replace(ENV, version="10")
VERSIONS = "--version", ENV.version, "--to-version", NEW.version
FAILED = Measurement(name="a", failed=True)

# By batch size: what is recorded before and after.
CASES = {
    1: ([timed(1, 1.0)], [timed(1, 1.02)]),
    2: ([timed(1, 1.0)], [timed(1, 0.5)]),
    3: ([timed(1, 1.0)], [timed(2, 1.5)]),
    4: ([timed(1, 1.0)], [timed(1, 4.0)]),
    5: ([timed(1, 1.0)], [FAILED]),
    6: ([Measurement(native=b"x")], [Measurement(native=b"y")]),
    7: ([FAILED], [FAILED]),
    8: ([timed(1, 5e-324)], [timed(1, 1e308)]),
    9: ([timed(1, 1.0)], None),
}


@pytest.fixture
def cache(connect, each_server):
    return connect(each_server.address)


@pytest.fixture
def diff(cli, cache, each_server):
    for env, side in ((ENV, 0), (NEW, 1)):
        cache.record_many(env, [(conv(n), runs[side]) for n, runs in CASES.items() if runs[side]])
    return partial(cli, "diff", address=each_server.address)


def batches(report):
    by_fingerprint = {conv(n).fingerprint.hex(): n for n in CASES}
    return [by_fingerprint[row["fingerprint"]] for row in report["differences"]]


def test_lost_answers_come_first_and_then_the_largest_slowdowns(diff):
    report = json.loads(diff(*VERSIONS, "--json").stdout, parse_constant=pytest.fail)
    assert batches(report) == [5, 8, 4, 3, 6, 2]
    counts = ("in_both", "changed_winners", "slower", "faster", "only_before", "only_after")
    assert [report[name] for name in counts] == [8, 3, 3, 1, 1, 0]
    assert report["differences"][0]["after"] is None
    after = {"algorithm": "2", "seconds": 1.5, "workspace": 0, "pinned": False}
    assert report["differences"][3]["after"] == after
    assert batches(json.loads(diff(*VERSIONS, "--json", "--winners").stdout)) == [5, 3, 6]


def test_the_table(diff):
    done = diff(*VERSIONS, "--limit", 4)
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert lines[2].startswith("8 problems in both: 3 changed winner, 3 slower and 1 faster")
    assert lines[-2].endswith("1 1 s (the same) 4 s 4.00x")
    assert lines[-1].endswith("1 1 s 2 1.5 s 1.50x")
    assert "the first 4 of 7" in done.stderr


def test_pins_and_blocks_are_marked(diff, cache):
    cache.record(NEW, conv(2), [timed(1, 0.001)])
    cache.pin(NEW, conv(2), timed(1, 1.0).algorithm)
    cache.block(ENV, "old")
    lines = [" ".join(line.split()) for line in diff(*VERSIONS).stdout.splitlines()]
    assert lines[1] == "blocked there: old"
    assert lines[-2].endswith("(the same) (pinned) 1 ms 0.001x pin added")


def test_namespaces_are_compared_environment_by_environment(diff, cache, namespace):
    cache.freeze(frozen := f"{namespace}-frozen")
    cache.record(ENV, conv(1), [timed(1, 2.0)])
    cache.record(NEW, conv(2), [timed(1, 4.0)])
    cache.record(replace(ENV, device="another"), conv(1), [timed(1, 1.0)])
    report = json.loads(diff("--to-namespace", namespace, "--json", namespace=frozen).stdout)
    found = [(row["environment"]["version"], row["slowdown"]) for row in report["differences"]]
    assert found == [(NEW.version, 8), (ENV.version, 2)]
    assert (report["in_both"], report["only_before"], report["only_after"]) == (17, 0, 1)

    one = diff("--version", NEW.version, "--to-namespace", frozen, "--json")
    assert [row["slowdown"] for row in json.loads(one.stdout)["differences"]] == [1 / 8]


def test_large_differences_come_in_several_replies(diff, cache):
    problems = [Problem.opaque(str(n) * 2**20) for n in range(5)]
    cache.record_many(ENV, [(problem, [timed(1, 1.0)]) for problem in problems])
    cache.record_many(NEW, [(p, [timed(1, 10.0 + n)]) for n, p in enumerate(problems)])
    report = json.loads(diff(*VERSIONS, "--json").stdout)
    assert [row["slowdown"] for row in report["differences"][2:8]] == [14, 13, 12, 11, 10, 4]


def test_many_differences_of_several_environments_stay_in_order(diff, cache, namespace):
    places = [(replace(ENV, device=f"device {n % 3}"), conv(n)) for n in range(2, 42)]
    for env, problem in places:
        cache.record(env, problem, [timed(1, 1.0)])
    cache.freeze(frozen := f"{namespace}-frozen")
    for seconds, (env, problem) in enumerate(places, 2):
        cache.record(env, problem, [timed(1, seconds)])
    report = json.loads(diff("--to-namespace", namespace, "--json", namespace=frozen).stdout)
    found = [(row["environment"]["device"], row["slowdown"]) for row in report["differences"]]
    assert found == [(f"device {n % 3}", n) for n in range(41, 1, -1)]


def test_a_side_that_is_not_there_is_named(diff, cache):
    cache.record(replace(ENV, device="another", version="11"), conv(), [])
    assert "the same" in diff(*VERSIONS[:2], "--to-library", ENV.library, status=1).stderr
    assert "side is another / cudnn / 11" in diff(*VERSIONS[:2], "--to-device", "another").stderr
    assert "say what to compare with" in diff(status=2).stderr
    assert "3 environments match" in diff("--to-version", "10", status=1).stderr
    assert "second side" in diff(*VERSIONS[:3], "11", status=1).stderr
    assert "'typo' is empty" in diff("--to-namespace", "typo", status=1).stderr


def test_an_environment_on_one_side_alone_is_refused(stub):
    with pytest.raises(grpc.RpcError, match="on both sides"):
        stub.Diff(rpc.DiffRequest(before={"environment": environment_to_proto(ENV)}))


def test_two_real_versions_of_miopen(cli):
    old, new = "3_5_2_9d056e8e328", "3_6_0_f18b55d6dcc"
    cli("import", *(shared(f"data/miopen/gfx942130.HIP.{v}.ufdb.txt") for v in (old, new)))
    report = json.loads(cli("diff", "--version", old, "--to-version", new, "--json").stdout)
    # AMD's files agree on 90.2% of their 599 common keys.
    assert (report["in_both"], report["only_before"], report["changed_winners"]) == (599, 276, 59)


def test_every_change_since_a_freeze_is_listed(each_server, connect, cli, namespace):
    cache = connect(each_server.address)
    cache.record_many(ENV, [(conv(n), [timed(1, 1.0), timed(2, 2.0)]) for n in range(1, 5)])
    cache.freeze(frozen := namespace + "-frozen")
    cache.pin(ENV, conv(1), timed(1, 1.0).algorithm)
    cache.record(ENV, conv(2), [timed(1, 1.0, workspace=64)])
    cache.forget(ENV, [conv(3)])
    cache.record(ENV, conv(5), [timed(1, 1.0)])
    cache.block(ENV, "unused")

    def diff(*options):
        where = {"address": each_server.address, "namespace": frozen}
        return cli("diff", "--to-namespace", namespace, *options, **where).stdout

    result = json.loads(diff("--json"))
    assert {
        row["problem"]: [k for k, v in row.items() if v is True]
        for row in result["other_differences"]
    } == {
        str(conv(1)): ["changed_pin"],
        str(conv(2)): ["changed_workspace"],
        str(conv(3)): ["only_before"],
        str(conv(5)): ["only_after"],
    }
    assert [(each["change"], each["algorithm"]) for each in result["blocks"]] == [
        ("blocked", "unused")
    ]
    table = diff()
    assert all(
        x in table
        for x in ("pin added", "0 B to 64 B", "only before", "unused is blocked only after")
    )
    assert json.loads(diff("--json", "--winners"))["differences"] == []
    pinned = cli("list", "--pinned", "--json", address=each_server.address).stdout
    assert [row["problem"] for row in json.loads(pinned)] == [str(conv(1))]
