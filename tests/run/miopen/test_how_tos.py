"""The commands of each how-to page, on the real MIOpen. Only names and addresses are replaced."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from shlex import join

import pytest

from convcache import Problem
from convcache._core.answer import served_candidate
from servers import free_port
from support import hip
from support.docs import commands_in
from support.samples import timed

PYTHON = """#!/bin/sh
case "$*" in
    train.py | "serve.py --warm-up") exec {job} "find(4), find(8)" ;;
    serve.py) exec {job} "find(5), find(9)" ;;
    *) exit 2 ;;
esac
"""
ON_AMD = {"--library cudnn": "--library miopen", " --cudnn": ""}


@pytest.fixture
def server(private_server):
    return private_server


@pytest.fixture
def follow(variables, built, tmp_path):
    """Runs commands in one shell, which stops at the first that fails. Returns all they print."""
    (programs := tmp_path / "bin").mkdir()
    hip.write_driver(programs, built[0])
    (programs / "python").write_text(PYTHON.format(job=join(map(str, built[0]))))
    (programs / "python").chmod(0o755)
    variables["PATH"] = f"{programs}:{Path(sys.executable).parent}:{variables['PATH']}"

    def follow(script, replacements=()):
        for old, new in dict(replacements).items():
            assert old in script
            script = script.replace(old, new)
        with (tmp_path / "said").open("w+") as said:
            place = {"env": variables, "cwd": tmp_path, "start_new_session": True}
            with subprocess.Popen(
                ["sh", "-ec", script], stdout=said, stderr=said, **place
            ) as shell:
                status = shell.wait()
                with suppress(ProcessLookupError):  # It may have started a server.
                    os.killpg(shell.pid, signal.SIGKILL)
        assert status == 0, (tmp_path / "said").read_text()
        return (tmp_path / "said").read_text()

    return follow


def summaries(said):
    return re.findall(r"(?m)^convcache: MIOpen: ([^.]*)", said)


def test_a_workstation(follow, local_cache, server, variables, stored):
    said = follow(commands_in("docs/workstation.md"), {"cache.example.com:7411": server.address})
    assert summaries(said) == ["0 hits, 2 searches", "2 hits, 0 searches"]
    assert len(stored.entries) == 2


def test_a_fleet(follow, variables):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    del variables["CONVCACHE_SERVER"], variables["CONVCACHE_NAMESPACE"]
    variables |= {"CONVCACHE_HTTP": "off", "CONVCACHE_TLS_SERVER_NAME": "cache.example.com"}
    address = f"127.0.0.1:{free_port()}"
    replacements = dict.fromkeys(("0.0.0.0:7411", "cache.example.com:7411"), address)
    replacements["server.key &\n"] = (
        "server.key &\nuntil grep -q listening said; do sleep 0.1; done\n"
    )
    said = follow(commands_in("docs/fleet.md"), replacements)
    assert summaries(said) == ["0 hits, 2 searches", "2 hits, 0 searches"]
    assert "warning" not in said


def test_an_offline_image(follow):
    assert summaries(follow(commands_in("docs/offline.md")))[-1] == "2 hits, 0 searches"


def test_a_job_with_no_hits(follow, tmp_path):
    assert "0 hits, 2 searches" in follow(commands_in("docs/no-hits.md"))
    assert '"outcome": "search"' in (tmp_path / "report.json").read_text()


def test_a_wrong_result(follow, stored):
    follow("convcache run -- python train.py")
    entry = stored.entries[0]
    solver, key = served_candidate(entry).name, Problem(entry.problem).fingerprint.hex()
    names = {"011372f077a8": key, "'62{k2=5,k13=1}'": solver, "name 62": f"name {solver}"}
    said = follow(commands_in("docs/wrong-result.md"), names | {"y cudnn": "y miopen"})
    assert re.search(f"(?s)Would block {solver}.*train.py.*Blocked {solver}.*Unblocked", said)
    assert [served_candidate(each).name == solver for each in stored.entries] == [False, True]


def test_an_upgrade(follow, job, cache, variables, stored):
    job("find(1)")
    new = stored.environment
    cache.forget(new)
    old, blocked = replace(new, version="3_0_0_old"), "ConvBinWinogradRxSf2x3g1"
    problems = [Problem.convolution((n, 64, 28, 28), (64, 64, 3, 3), padding=1) for n in (4, 8)]
    cache.record_many(old, [(problem, [timed(1, 1e-6)]) for problem in problems])
    cache.block(old, blocked)

    variables |= {"OLD": old.version, "NEW": new.version}
    said = follow(commands_in("docs/upgrade.md"), ON_AMD)
    assert re.search(f"(?s){new}.*Queued 2 problems.*{blocked}.*Tuned 2 problems.*Froze", said)
    assert summaries(said) == ["2 hits, 0 searches"]
    assert blocked not in {served_candidate(each).name for each in cache.entries(new)}


def test_variable_shapes(follow):
    page = "docs/variable-shapes.md"
    serve = commands_in(page, "2. Serve with guesses")
    said = follow(
        commands_in(page) + serve, {serve + "convcache wanted": serve * 2 + "convcache wanted"}
    )
    guessed = "0 hits, 0 searches, 2 guesses"
    assert summaries(said) == ["0 hits, 2 searches", guessed, guessed, "2 hits, 0 searches"]
