"""An algorithm means the same in every command, however it is spelled."""

import json
from contextlib import closing
from dataclasses import replace
from datetime import timedelta

import pytest

from convcache import Environment, Measurement, Problem
from convcache._core.environment import environment_to_proto
from convcache.v1.cache_pb2 import Selector
from convcache.v1.dnn_pb2 import AlgorithmProto
from convcache.v1.service_pb2 import BlockRequest
from convcache_server.service import Services
from convcache_server.service.usage import UsageCounter
from convcache_server.store import EnvironmentKey, LeaseTerms, Store, migrate, open_database
from support.samples import ENV, algo_id, conv, failed, timed

ENGINE = AlgorithmProto(algo_id=31, tuning_knobs={2: 6, 13: 1})
SPELLINGS = [
    "31",
    "eng31",
    "31{k2=6}",
    "31{k2=6,k13=1}",
    "eng31{k13=1, k2=6}",
    "algorithm 31{k2=6,k13=1}",
    "ConvFwd_eng31_k2=6_k13=1",
    "ConvBwdFilter_eng31_k2=6",
    '{"engineId":31,"smVersion":900,"knobChoices":{}}',
    '{"engineId":31,"knobChoices":{"CUDNN_KNOB_TYPE_TILE_SIZE":6}}',
    '{"algo_id":"31","tuning_knobs":{"2":"6","13":"1"}}',
    "algo_id: 31 tuning_knobs { key: 2 value: 6 }",
]


def as_json(cli, *arguments):
    return json.loads(cli(*arguments, "--json").stdout)


@pytest.fixture
def filled(cache):
    other = AlgorithmProto(algo_id=310, tuning_knobs={2: 6})
    cache.record(ENV, conv(), [Measurement(ENGINE, seconds=1, workspace=0), timed(5, 2.0)])
    cache.record(ENV, conv(1), [Measurement(other, seconds=1, workspace=0)])


@pytest.mark.parametrize("name", SPELLINGS)
def test_list_pin_and_block_agree(cli, cache, filled, name):
    assert [each["problem"] for each in as_json(cli, "list", "--algorithm", name)] == [str(conv())]
    assert as_json(cli, "pin", str(conv()), "--name", name)["served"] == "31{k2=6,k13=1}"
    assert as_json(cli, "block", "--name", name)["matching_entries"] == 1
    assert algo_id(cache.explain(ENV, conv()).answer) == 5
    cli("unblock", "--name", name)


@pytest.mark.parametrize("name", ["31{k2=5}", "ConvFwd_eng31_k2=60", "3"])
def test_other_knobs_and_numbers_do_not_match(cli, filled, name):
    assert as_json(cli, "list", "--algorithm", name) == []
    assert "No entry has" in cli("block", "--name", name).stderr


def test_a_block_that_matches_nothing_names_what_is_near(cli, cache):
    runs = [Measurement(name="ConvBinWinogradRxSf2x3g1", seconds=1, workspace=0)]
    cache.record(Environment("gfx90a68", "miopen", "3_4"), conv(), runs)
    said = cli("block", "--name", "ConvBinWinogradRxSf2x3G1").stderr
    assert "Did you mean ConvBinWinogradRxSf2x3g1?" in said
    assert as_json(cli, "block", "--name", "84/ConvBinWinogradRxSf2x3g1")["matching_entries"] == 1


def test_a_wrong_result_is_withheld_whatever_others_time_until_it_is_cleared(cli, connect):
    def search(*sources):
        for source in sources:
            connect(source=source).record(ENV, conv(), [timed(28, 1.0), timed(1, 2.0)])
        return as_json(cli, "lookup", str(conv()))[0]["algo_id"]

    assert search("a", "b") == 28
    report = "record", str(conv()), "--name", "eng28", "--failed", "--source", "c"
    assert as_json(cli, *report)["served"] == "1"
    assert search("c", "d", "e") == 1
    assert as_json(cli, "clear-reports", str(conv())) == {"reports": 1}
    assert search() == 28


def test_an_upgrade_carries_the_blocks_and_names_the_pins_that_it_leaves(cli, cache, filled):
    cli("block", "--name", "31", "--reason", "NaN")
    cli("pin", str(conv(1)), "--algo-id", 1, "--workspace", 256)
    done = cli("wanted", "--like-version", ENV.version, "--version", "10", "--queue")
    assert "Queued 2 problems" in done.stdout
    assert f"Not carried over: 1 is pinned for {conv(1)}" in done.stderr
    new = replace(ENV, version="10")
    assert [(x.algorithm.algo_id, x.reason) for x in cache.blocks(new)] == [(31, "NaN")]

    assert as_json(cli, "wanted", "--clear", "--version", "10") == {"removed": 2}
    assert [Problem(each.problem) for each in cache.wanted(new)] == []


def test_a_report_by_number_withholds_the_engine_with_any_knobs(cli, cache, filled):
    twin = AlgorithmProto(algo_id=31, tuning_knobs={2: 7})
    cache.record(ENV, conv(), [Measurement(twin, seconds=1.5, workspace=0)])
    assert as_json(cli, "record", str(conv()), "--algo-id", 31, "--failed")["served"] == "5"
    assert as_json(cli, "clear-reports", str(conv())) == {"reports": 2}
    assert "Did you mean 5?" in cli("record", str(conv()), "--algo-id", 55, "--failed").stderr


def test_a_report_outlives_the_sources_that_timed_it_and_prune(cli, cache, connect):
    def search(source):
        connect(source=source).record(ENV, conv(), [timed(1, 1.0), timed(2, 2.0), timed(3, 3.0)])
        return algo_id(cache.explain(ENV, conv(), max_workspace=0).answer)

    search("a")
    cache.record(ENV, conv(1), [timed(1, 1.0)])
    cache.record(ENV, conv(), [failed(2)])
    cache.forget_source("a")
    assert [cache.prune(timedelta(microseconds=1), dry_run=x) for x in (True, False)] == [1, 1]
    cache.block(ENV, "1")
    assert search("b") == 3
    cache.unblock(ENV, "1")
    queued = cli("wanted", "--like-version", ENV.version, "--version", "10", "--queue")
    assert "Not carried over: 2 is reported wrong" in queued.stderr


def test_a_name_that_looks_like_our_own_wording_can_be_blocked(cache):
    cache.record(ENV, conv(), [Measurement(name="engine winograd", seconds=1)])
    assert cache.block(ENV, "engine winograd") == 1


def test_a_block_that_was_stored_in_an_idle_spelling_is_put_right(sqlite_url):
    with closing(open_database(sqlite_url)) as database:
        migrate(database)
        services = Services(store := Store(database), UsageCounter(store), LeaseTerms())
        with store.writing(place := EnvironmentKey("default", ENV)) as contents:
            contents.set_blocks([Selector(name="ConvFwd_eng31", reason="NaN")])
        where = environment_to_proto(ENV)
        services.blocking.block(BlockRequest(environment=where, selector={"name": "31"}))
        with store.reading(place) as contents:
            assert contents.blocks == [Selector(algorithm={"algo_id": 31}, reason="NaN")]


def test_a_scope_is_read_in_any_case_and_one_that_covers_nothing_is_named(cli, cache, filled):
    def block(*scope):
        return cli("block", "--everywhere", "--dry-run", "--name", 31, "--library", *scope)

    assert block("cuDNN").stderr == ""
    assert "--version 9.23.0" in block("cudnn", "--version", "9.23").stderr
