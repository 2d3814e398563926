"""The local cache, snapshots and `--require-hits`, with the real cuDNN."""

import re

from convcache._run.verdict import NOT_ALL_HITS
from support.cuda.calls import chosen
from support.docs import code_blocks

OFF = "cudnn.benchmark = False"
OFFLINE = "--snapshot", "image.jsonl", "--require-hits"


def test_ranks_tune_once_on_the_local_cache_and_its_export_is_warm(start, job, local_cache):
    ranks = [start("spy(forward)", SPY_SEED=seed) for seed in (1, 2)]
    assert sorted(each.finish().summary for each in ranks) == [
        "cuDNN: 0 hits, 1 search",
        "cuDNN: 1 hit, 0 searches",
    ]
    local_cache.command("export", "--output", "image.jsonl")
    local_cache.stop()

    warm = job("spy(forward)", OFF, "in_threads(forward)", options=OFFLINE, SPY_SEED=3)
    assert warm.only_summary == "cuDNN: 2 hits, 0 searches"
    assert chosen(warm.said[0]) == chosen(ranks[0].said[0]) == chosen(ranks[1].said[0])
    assert not local_cache.servers()


def test_the_readmes_quick_start_prints_what_it_shows(job, local_cache):
    (_, commands), (_, shown) = code_blocks("README.md", "Quick start")
    runs = re.findall(r"convcache run (.*) -- python train.py", commands)
    train = "resnet(50, torch.bfloat16)()"
    printed = "".join(job(train, options=each.split(), CONVCACHE_CUDNN="").stderr for each in runs)
    assert re.sub(r"[\d.]+ s\b", "25 s", printed).endswith(shown)


def test_searches_and_guesses_are_listed(job, searched, cli):
    cli("export", "--output", "image.jsonl")
    script = "forward()", "forward(9)", OFF, "forward(10)"
    *_, search, guess = job(*script, options=OFFLINE, status=NOT_ALL_HITS).stderr.splitlines()
    assert search.startswith("convcache:   searched forward f32 NCHW 9x64x28x28")
    assert guess.startswith("convcache:   missed forward f32 NCHW 10x64x28x28")


def test_a_fallback_is_listed(job, searched, cli):
    cli(
        "pin",
        "--input",
        "8x64x28x28",
        "--filter",
        "64x64x3x3",
        "--padding",
        1,
        "--algo-id",
        999,
        "--workspace",
        0,
    )
    done = job("forward()", options=["--require-hits"], status=NOT_ALL_HITS)
    assert done.summary.startswith("  fell back on forward f32 NCHW 8x64x28x28")
