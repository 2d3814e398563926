"""Idle workers make the real MIOpen search, through a stand-in for its driver."""

import json
import os
import shlex
import signal
import sys
from contextlib import ExitStack, closing

import pytest

from convcache import Problem
from convcache._session import Session
from convcache._tuning.leases import Leases
from support import hip
from support.forks import Fork
from support.processes import CONVCACHE, run
from support.samples import eventually

DRIVER = shlex.join([sys.executable, "-S", str(hip.SOURCES / "driver.py")])
LAYERS = (
    "Conv(8).immediate()",
    "Conv(4, (16, 9, 11), (8, 8, 3, 5), 'W', groups=2, stride=[2, 1], dtype='f16', nhwc=1)"
    ".immediate()",
    "Conv(2, (4, 5, 6, 7), (8, 4, 1, 3, 2), 'B', padding=[0, 1, 1]).immediate()",
)


@pytest.fixture
def worker_variables(variables, built, host):
    return lambda n, **more: (
        variables | host(n) | {"STAND_IN_JOB": "\n".join(map(str, built[0]))} | more
    )


@pytest.fixture
def work(worker_variables):
    def work(number, **more):
        command = (
            *CONVCACHE,
            "tune",
            "--wanted",
            "--library",
            "miopen",
            "--program",
            DRIVER,
            "--json",
        )
        done = run(*command, env=worker_variables(number, **more))
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["tuned"], done.stderr

    return work


def test_what_a_job_missed_is_tuned_and_confirmed_and_the_next_job_hits(job, work, cache, stored):
    assert job(*LAYERS).summary == "MIOpen: 0 hits, 0 searches, 3 misses"
    assert [work(1)[0], work(1)[0], work(2, STAND_IN_SEED="1")[0], work(3)[0]] == [3, 0, 3, 0]
    assert cache.wanted(stored.environment) == []
    timed = [c for e in stored.entries if e.problem.kind for c in e.candidates]
    assert {tuple(sample.source for sample in c.samples) for c in timed} == {("host-1", "host-2")}
    assert job(*LAYERS).summary.endswith("MIOpen: 3 hits, 0 searches")


def test_a_second_opinion_is_a_search_of_its_own(job, work, stored):
    job("find(benchmark=True)")
    assert work(1)[0] == 1
    [entry] = (each for each in stored.entries if each.problem.kind)
    assert all(len({sample.seconds for sample in c.samples}) == 2 for c in entry.candidates)


def test_a_worker_keeps_to_its_own_environment_and_skips_what_it_cannot_run(job, work, cache):
    job(LAYERS[0])
    [environment] = Session.of(cache).bulk().environments_with_misses()
    cache.want(environment, [Problem.opaque("a fusion")])
    assert work(1, STAND_IN_ARCH="gfx942")[0] == work(1, MIOPEN_DEBUG_CONV_FFT="0")[0] == 0
    tuned, said = work(1)
    assert (tuned, said.count("Skipped opaque a fusion: no MIOpenDriver line runs it")) == (1, 1)


def test_a_stopped_worker_frees_its_lease_at_once(job, work, worker_variables, cache, tmp_path):
    job("find()")
    pause, options = tmp_path / "pause", ("--library", "miopen", "--program", DRIVER)
    variables = worker_variables(1, STAND_IN_PAUSE_WHILE=str(pause))
    [environment] = cache.environments()
    follow = *CONVCACHE[1:], "tune", "--wanted", "--follow", *options
    with Fork(*follow, env=variables) as worker, ExitStack() as cleanup:
        cleanup.callback(worker.kill)
        eventually(lambda: len(cache.sources()) == 2)
        pause.touch()
        cache.want(environment, [problem := Problem.convolution((3, 8, 9, 9), (8, 8, 3, 3))])
        [mark] = eventually(lambda: list(tmp_path.glob("pause.*")))
        worker.send_signal(signal.SIGTERM)
        assert worker.wait() == 128 + signal.SIGTERM
    with pytest.raises(ProcessLookupError):
        os.kill(int(mark.suffix[1:]), 0)
    with closing(Leases(Session.of(cache).fail_open, environment, None)) as leases:
        leases.acquire([problem.fingerprint], 1, lambda _: None)
        assert leases.granted == {problem.fingerprint}


def test_a_blocked_hosts_own_database_does_not_bring_its_results_back(
    job, cache, cli, stored, tmp_path
):
    job("find()")
    own = tmp_path / "home/.config/miopen"
    cli("export", "--format", "miopen", "--output", own)
    cache.forget(stored.environment)
    job("Conv(9).immediate()")
    assert [source.name for source in cache.sources()] == ["host-0"]

    assert cache.block_source("host-0").lost_answers
    assert "the source 'host-0' is blocked" in job("Conv(9).immediate()").stderr
    assert cache.environments() == []
