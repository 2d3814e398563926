"""The recipe in the docs, as written, on the real MIOpen."""

import sys
from dataclasses import replace
from pathlib import Path
from shlex import join

from convcache import Problem
from convcache._session import Session
from support import hip
from support.docs import code_blocks
from support.processes import run
from support.samples import timed


def test_an_upgrade_is_queued_tuned_diffed_frozen_and_launched(
    job, cache, variables, built, tmp_path
):
    job("Conv(8).immediate()")
    [new] = Session.of(cache).bulk().environments_with_misses()
    old = replace(new, version="3_0_0_old")
    problems = [Problem.convolution((n, 64, 28, 28), (64, 64, 3, 3), padding=1) for n in (4, 8)]
    cache.record_many(old, [(problem, [timed(1, 1e-6)]) for problem in problems])

    (programs := tmp_path / "bin").mkdir()
    for name, command in (
        ("MIOpenDriver", join([sys.executable, str(hip.SOURCES / "driver.py")]) + ' "$@"'),
        ("python", join([*map(str, built[0]), "find(4)", "find(8)"])),
    ):
        (programs / name).write_text(f"#!/bin/sh\nexec {command}\n")
        (programs / name).chmod(0o755)
    variables |= {
        "PATH": f"{programs}:{Path(sys.executable).parent}:{variables['PATH']}",
        "STAND_IN_JOB": "\n".join(map(str, built[0])),
        "OLD": old.version,
        "NEW": new.version,
    }
    queued, tuned, diffed, frozen, launched = (
        run("sh", "-ec", code.replace("with-", f"{cache.namespace}-"), env=variables, check=True)
        for _, code in code_blocks("docs/wanted.md", "Upgrading a library")
    )
    assert queued.stdout.startswith("Queued 2 problems")
    assert tuned.stdout == "Tuned 2 problems, and skipped 0.\n"
    assert all(str(problem) in diffed.stdout for problem in problems)
    assert frozen.stdout.startswith("Froze")
    assert "MIOpen: 2 hits, 0 searches. Saved" in launched.stderr
