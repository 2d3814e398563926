"""`run --suggest`, on the real MIOpen."""

import json
import random

import pytest

from convcache import Measurement, Problem
from convcache._run.verdict import NOT_ALL_HITS
from support.faults import FaultyRelay

SUGGEST = ["--suggest"]


def problem(batch):
    return Problem.convolution((batch, 64, 28, 28), (64, 64, 3, 3), padding=1)


@pytest.fixture
def winner(job, host):
    """The solver that a host has found for a batch of 8."""
    return job("find(8)", **host(1)).said[0][1]


@pytest.mark.parametrize("call", ["find(9)", "say('hit', Conv(9).immediate())"])
def test_a_new_size_runs_a_guess_which_is_neither_stored_nor_a_hit(job, winner, cli, stored, call):
    done = job(call, call, options=[*SUGGEST, "--job", "serve"])
    assert done.said == [["hit", winner]] * 2
    assert done.only_summary == "MIOpen: 0 hits, 0 searches, 1 guess"
    assert stored.problem == problem(8)
    found = json.loads(cli("jobs", "serve", "--json").stdout)
    assert (found["hits"], found["guesses"]) == (0, 1)
    assert job("find(9)").said[0][0] == "searched"


def test_find_2_searches_since_miopen_cannot_be_asked_whether_a_guess_applies(job, winner):
    assert job("Conv(9).find_2()", options=SUGGEST).summary == "MIOpen: 0 hits, 1 search"


def test_a_problem_that_is_unlike_the_others_is_searched(job, winner):
    done = job("find(8, (64, 224, 224))", "find(9, dtype='f16')", options=SUGGEST)
    assert done.summary == "MIOpen: 0 hits, 2 searches"


def test_a_guess_that_does_not_apply_or_fit_gives_way_to_the_next_and_then_to_a_search(
    job, winner, cache, stored
):
    def teach(*names):
        cache.forget(environment)
        cache.record(
            environment, problem(8), [Measurement(name=x, seconds=1, workspace=0) for x in names]
        )

    environment = stored.environment
    teach("fft", "GemmFwdRest", "ConvDirectNaiveConvFwd")
    done = job("find(9)", "find(10, workspace=0)", options=SUGGEST)
    assert done.said == [["hit", "GemmFwdRest"], ["hit", "ConvDirectNaiveConvFwd"]]
    teach("fft")
    assert job("find(9)", options=SUGGEST).summary == "MIOpen: 0 hits, 1 search"
    assert "fft" not in {x.name for e in stored.entries for x in e.candidates if x.seconds != 1}


def test_a_guess_stays_and_the_ranks_of_a_host_agree(start, job, winner, cli, host):
    first, second = (
        start(*script, options=SUGGEST)
        for script in (["find(9)", "wait()", "find(9)"], ["find(8)", "wait()", "find(9)"])
    )
    first.until_it_waits(), second.until_it_waits()
    assert job("find(9)", **host(3)).said[0][1] != winner
    for rank in (first, second):
        rank.resume()
        assert rank.finish().said == [["hit", winner]]
    assert job("find(9)", options=SUGGEST).summary == "MIOpen: 1 hit, 0 searches"


def test_reproducible_jobs_and_required_hits_take_no_guess(job, winner):
    job("find(8, deterministic=True)")
    done = job("Conv(9, deterministic=True).immediate()", options=SUGGEST)
    assert done.summary == "MIOpen: 0 hits, 0 searches, 1 miss"
    strict = job("find(9)", options=[*SUGGEST, "--require-hits"], status=NOT_ALL_HITS)
    assert strict.said[0][0] == "searched"


def test_it_guesses_in_an_outage_and_from_a_snapshot(job, winner, cli, server):
    cli("export", "--output", "image.jsonl")
    assert job("find(9)", options=[*SUGGEST, "--snapshot", "image.jsonl"]).said == [["hit", winner]]
    with FaultyRelay(server.address) as relay:
        job("find(8)", CONVCACHE_SERVER=relay.address)
        relay.fault = "away"
        done = job("find(9)", options=SUGGEST, CONVCACHE_SERVER=relay.address)
    assert done.said == [["hit", winner]]


def test_only_a_shape_that_recurs_is_wanted(job, winner, cache, stored):
    def wanted():
        return [
            Problem(each.problem) for each in cache.wanted(stored.environment) if not each.sources
        ]

    job("find(9), find(9), find(10)", options=SUGGEST)
    assert wanted() == []
    job("find(9), find(11)", options=SUGGEST)
    assert wanted() == [problem(9)]


def test_a_job_that_searches_many_sizes_is_told_once_and_then_searches_few(job):
    def encode(lengths, **options):
        layer = "find(1, (64, 1, n), (64, 64, 1, 3), padding=[0, 1])"
        return job(f"[{layer} for n in {lengths}]", **options)

    lengths = random.Random(0).sample(range(200, 3000), 45)
    assert "--suggest" not in encode(lengths[:3]).stderr
    assert encode(lengths[3:15]).stderr.count("--suggest") == 1
    assert [how for how, _ in encode(lengths[15:], options=SUGGEST).said].count("searched") <= 3
