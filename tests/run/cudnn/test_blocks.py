"""A blocked engine does not run. support/blocks.py has the table of paths."""

import re
from pathlib import Path

import pytest

from support.blocks import Paths, Subject, paths_of, play_the_incident
from support.cuda.calls import chosen, number
from support.processes import CONVCACHE, run
from support.samples import eventually

SUBJECT = Subject(
    "cudnn",
    search="spy(lambda: forward({}))",
    algorithm_in=lambda said: number(chosen(said)),
    own_guess="cudnn.benchmark = False; spy(lambda: forward({}))",
    restriction={"CUDNN_CONV_WSCAP_DBG": 4096},
)


@pytest.fixture
def server(private_server):
    return private_server


@pytest.fixture
def paths(start, cli, cache, server):
    return Paths(SUBJECT, start, cli, cache, server)


@pytest.mark.parametrize("path", paths_of(SUBJECT.library))
def test_a_block_holds(paths, path):
    blocked, ran = getattr(paths, path)()
    assert ran not in (blocked, None)


def test_a_whole_incident(paths, variables, python, tmp_path):
    variables["SPY_LOG"] = str(tmp_path / "calls-of-the-worker")

    def times_launched(engine):
        logs = list(tmp_path.glob("calls-*"))
        lines = [line.split(" ") for log in logs for line in log.read_text().splitlines()]
        for log in logs:
            log.unlink()
        return sum(event == "ran" and number(name) == engine for event, name in lines)

    def work():
        command = *CONVCACHE, "tune", "--wanted", "--library", "cudnn", "--program", python
        assert "Tuned 1 problem" in run(*command, env=variables, check=True).stdout

    play_the_incident(paths, work, times_launched)


def test_a_job_without_the_option_is_warned_of_the_engine(job, searched, cli):
    cli("block", "--algo-id", blocked := number(searched[0]))
    done = job("forward()", "time.sleep(1.5)", options=["--no-cudnn"])
    assert f"the job may run {blocked}, despite the block" in done.stderr


def test_a_job_that_missed_or_that_an_older_entry_serves_is_warned_too(start, paths, cli, cache):
    paths.ran()
    [environment], text = cache.environments(), cli("export", "--output", "-").stdout
    Path("old.jsonl").write_text(re.sub(r',"sms":"\d+"', "", text))
    cache.forget(environment)
    cli("import", "old.jsonl")

    running = start("spy(forward)", SUBJECT.own_guess.format(9), "wait()")
    for engine in map(SUBJECT.algorithm_in, running.until_it_waits()):
        cache.block(environment, engine)
        eventually(lambda x=engine: re.search(rf"this job runs {x}\b", running.stderr))
