"""`run --snapshot` serves an export with no server, and `--require-hits` checks that it did."""

import json
import os
import re
import subprocess
import sys
import time

import pytest

from convcache._run.processes import Process
from convcache._run.verdict import NOT_ALL_HITS
from support.local import until
from support.processes import CONVCACHE, Server

BOTH = "compile(1, 9)", "find(1, 'Other')"
STRICT = ["--require-hits"]
USES_A_GPU = """
import mmap, time
with open("libMIOpen.so", "r+b") as file, mmap.mmap(file.fileno(), 0):
    time.sleep(2)  # `run` looks once a second.
"""
# As setproctitle does.
BLANKS_ITS_VARIABLES = """
import ctypes
begin, end = map(int, open("/proc/self/stat").read().split()[49:51])
ctypes.memset(begin, 0, end - begin)
"""


@pytest.fixture
def offline(job, cli, tmp_path, nobody):
    """Tunes two problems. Returns what runs a job on their export, on a host with no server."""
    job("compile(1)", "find(1)")

    def offline(*statements, options=(), **more):
        cli("export", "--output", "image.jsonl.gz")
        there = {"CONVCACHE_SERVER": nobody, "CONVCACHE_FOLDER": tmp_path / "image"}
        return job(*statements, options=["--snapshot", "image.jsonl.gz", *options], **there | more)

    return offline


def reasons(done):
    return re.findall(r"convcache:   (.*)", done.stderr)


def test_a_snapshot_serves_its_entries_pins_and_blocks(offline, cli, tmp_path):
    done = offline(*BOTH)
    assert done.said == [["hit", 5], ["hit", "ConvFresh"]]
    assert (
        done.only_summary == "XLA: 0 searches, 1 entry pulled; MIOpen: 0 searches, 1 entry pulled"
    )
    assert offline("compile(1)", options=STRICT).said == [["hit", 5]]

    cli("block", "--library", "miopen", "--name", "ConvFresh")
    [entry] = json.loads(cli("list", "--library", "xla", "--json").stdout)
    cli("pin", "--library", "xla", entry["fingerprint"], "--algo-id", "3", "--workspace", "0")
    assert offline(*BOTH).said == [["hit", 3], ["hit", "ConvSlow"]]
    assert not (tmp_path / "home").exists()


def test_nothing_that_a_job_tunes_outlasts_it(offline):
    for algorithm in (5, 9):
        done = offline(f"compile(2, {algorithm})", "find(2)")
        assert done.said == [["tuned", algorithm], ["tuned", "ConvFresh"]]


def test_jobs_with_other_snapshots_do_not_share_files(offline, cli):
    paths = [offline("say(os.environ['XLA_FLAGS'])").said for _ in range(2)]
    cli("block", "--library", "xla", "--algo-id", "5")
    assert paths[0] == paths[1] != offline("say(os.environ['XLA_FLAGS'])").said


@pytest.mark.parametrize("text", [None, "", "{}\n"])
def test_a_bad_snapshot_is_named_and_stops_only_a_job_that_requires_hits(job, tmp_path, text):
    if text is not None:
        (tmp_path / "bad.jsonl").write_text(text)
    options, command = ["--snapshot", "bad.jsonl"], ["echo", "1"]
    done = job(command=command, options=options)
    assert done.said == [1]
    assert "the job runs without the cache: bad.jsonl" in done.stderr
    assert job(command=command, options=options + STRICT, status=NOT_ALL_HITS).said == []


def test_each_search_is_listed(offline):
    done = offline(*BOTH, "compile(2)", "find(3)", options=STRICT, status=NOT_ALL_HITS)
    assert len(done.said) == 4
    assert sorted(re.findall(r"  searched forward .*? (\d+)x", done.stderr)) == ["2", "3"]
    assert "MIOpen was called past the preloaded library" in done.stderr


def test_the_jobs_own_failure_keeps_its_status(offline):
    assert len(reasons(offline("compile(2)", "sys.exit(7)", options=STRICT, status=7))) == 1


def test_with_nothing_to_serve_the_job_does_not_start(job, nobody, offline):
    for done in (
        job("say(1)", options=STRICT, status=NOT_ALL_HITS, CONVCACHE_NAMESPACE="empty"),
        job("say(1)", options=STRICT, status=NOT_ALL_HITS, CONVCACHE_SERVER=nobody),
        offline("say(1)", options=[*STRICT, "--device", "other"], status=NOT_ALL_HITS),
    ):
        assert (done.said, reasons(done)) == ([], ["the cache has nothing to serve to this job"])


def test_in_an_outage_the_host_copy_is_enough(job, sqlite_url):
    with Server(sqlite_url) as server:
        job("compile(1)", CONVCACHE_SERVER=server.address)
    assert job("compile(1)", options=STRICT, CONVCACHE_SERVER=server.address).said == [["hit", 5]]


def test_a_job_that_goes_past_the_cache_does_not_pass(job, offline):
    [reason] = reasons(offline("pass", options=STRICT, status=NOT_ALL_HITS))
    assert reason == "no library was seen to use a result from the cache"
    done = offline(
        *BOTH, options=STRICT, status=NOT_ALL_HITS, XLA_FLAGS="--xla_gpu_autotune_level=0"
    )
    assert "makes XLA choose without tuning" in reasons(done)[0]


def test_without_a_compiler_cudnn_is_said_to_do_nothing(offline):
    lacking = {"CC": "/nonexistent", "CONVCACHE_PRELOAD": "1"}
    warning = offline(*BOTH, options=["--cudnn"], **lacking).stderr
    assert re.search("--cudnn does nothing.*no C compiler.*build-preload", warning)
    assert offline(*BOTH, options=["--cudnn", *STRICT], status=NOT_ALL_HITS, **lacking).said == []
    assert "on files alone" in offline("compile(1)", options=STRICT, **lacking).stderr


@pytest.mark.parametrize(
    ("launcher", "title", "is_stray"),
    [
        ([], "", False),
        ([], BLANKS_ITS_VARIABLES, False),
        (["env", "-i", "LANG=C"], "", True),
        (["env", "-u", "CONVCACHE_CHANNEL"], "", True),
        ([*CONVCACHE, "run", "--snapshot", "image.jsonl.gz", "--"], "", True),
    ],
    ids=["ordinary", "retitled", "cleared", "filtered", "nested"],
)
def test_hits_do_not_excuse_a_process_that_cannot_reach_run(
    offline, tmp_path, launcher, title, is_stray
):
    (tmp_path / "libMIOpen.so").write_text("a library")
    command = [*launcher, sys.executable, "-c", title + USES_A_GPU]
    spawns = f"import subprocess; subprocess.run({command!r}, check=True)"
    done = offline("compile(1)", spawns, options=STRICT, status=NOT_ALL_HITS if is_stray else 0)
    stray = "a process ran without this job's CONVCACHE_CHANNEL, or under another `run`"
    assert reasons(done) == [stray] * is_stray


def test_a_map_that_was_cut_short_does_not_seem_to_lack_the_hook(tmp_path):
    process = Process(os.getpid())
    process._folder = tmp_path
    (tmp_path / "maps").write_text("7f00-7f01 r-xp 0 0 0 /lib/libMIOpen.so.1\n")
    assert not process.uses_without_the_hook("/libMIOpen")


def test_a_process_that_has_just_ended_does_not_seem_to_lack_its_libraries():
    """Otherwise one that ends during a poll counts as a caller of MIOpen without our hook."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as cat:
        process = Process(cat.pid)
        until(lambda: process.has_mapped("/libc"))
        cat.stdin.close()
        os.waitid(os.P_PID, cat.pid, os.WEXITED | os.WNOWAIT)
        time.sleep(0.1)  # Until its map is read again.
        assert process.has_mapped("/libc")
