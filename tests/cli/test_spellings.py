"""An algorithm means the same in every command, however it is spelled."""

import json
from dataclasses import replace

import pytest

from convcache import Environment, Measurement, Problem
from convcache.v1.dnn_pb2 import AlgorithmProto
from support.samples import ENV, algo_id, conv, timed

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
