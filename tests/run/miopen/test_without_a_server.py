"""The local cache, snapshots and `--require-hits`, with the real MIOpen."""

import re

from convcache._run.verdict import NOT_ALL_HITS

OFFLINE = "--snapshot", "image.jsonl", "--require-hits"


def test_cold_then_warm_on_the_local_cache_and_then_on_its_export(job, local_cache, host):
    [[how, solver]] = job("find()").said
    local_cache.stop()
    assert (how, job("find()").said) == ("searched", [["hit", solver]])

    local_cache.command("block", "--name", solver)
    local_cache.command("export", "--output", "image.jsonl")
    [[how, other]] = (warm := job("find()", options=OFFLINE, **host(1))).said
    assert (how, warm.only_summary) == ("hit", "MIOpen: 1 hit, 0 searches")
    assert other != solver


def test_searches_and_guesses_are_listed(job, cli):
    job("find()")
    cli("export", "--output", "image.jsonl")
    done = job("find(), find(2), Conv(3).immediate()", options=OFFLINE, status=NOT_ALL_HITS)
    listed = re.findall(r"convcache:   (\w+) forward f32 NCHW (\d+)x", done.stderr)
    assert listed == [("searched", "2"), ("missed", "3")]


def test_without_the_preloaded_library_hits_cannot_be_checked(job, cli):
    job("find()")
    cli("export", "--output", "image.jsonl")
    script = "import time; find(), time.sleep(2)"
    done = job(script, options=OFFLINE, status=NOT_ALL_HITS, CONVCACHE_PRELOAD=0)
    assert done.said[0][0] == "hit"
    assert "its guesses do not show" in done.summary
