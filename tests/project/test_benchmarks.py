"""That the benchmarks run. How long things take is no business of a test."""

import os
import re
import shutil
import sys

import pytest

from support import cuda, hip
from support.processes import run
from support.samples import ROOT, shared


@pytest.mark.slow
def test_the_speed_benchmark_reports_every_row():
    if sys.platform != "linux" or not shutil.which("redis-server"):
        pytest.skip("needs Linux and redis-server")
    small = "--keys", 1600, "--rounds", 1, "--clients", 3, "--seconds", 1, "--workers", 200
    environment = os.environ | {"PYTHONPATH": f"{ROOT / 'benchmarks'}:{ROOT / 'tests'}"}
    done = run(sys.executable, "-m", "speed", *small, env=environment)
    assert done.returncode == 0, done.stderr
    for title in (
        "Import into SQLite",
        "Importing the module",
        "A repeated look-up",
        "One remote look-up, by the first client",
        "1,600 problems, by a later client",
        "16,000 entries",
        "16 cold workers",
        "tuned 160; sets of answers 1; refused 0",
        "tuned 0; sets of answers 1; refused 0",
        "SQLite, during an import",
    ):
        assert title in done.stdout
    if cuda.find_python().exists() and hip.find_library():
        assert "A warm ResNet-50's first step" in done.stdout
        assert "run's CPU for one search" in done.stdout
        assert "a U-Net in cuDNN" in done.stdout
    assert done.stdout.count(" errors") == done.stdout.count(" 0 errors")


@pytest.mark.slow
def test_suggestions_beat_a_guess_that_ignores_the_shape():
    path = shared("data/miopen/gfx942130.HIP.fdb.txt.bz2")
    options = "--split", "validation", "--sample", 300
    done = run(sys.executable, ROOT / "benchmarks/suggestions.py", path, *options)
    assert done.returncode == 0, done.stderr
    blind, ours = map(float, re.findall(r"mean slowdown (\S+)", done.stdout))
    assert ours - 1 < (blind - 1) / 2


@pytest.mark.slow
def test_guesses_that_pass_the_threshold_lose_little():
    path = shared("data/miopen/gfx942130.HIP.fdb.txt.bz2")
    done = run(sys.executable, ROOT / "benchmarks/guesses.py", path, "--split", "validation")
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"\* guesses \S+ geometric-mean slowdown (\S+);", done.stdout)[1]) < 1.05


@pytest.mark.slow
def test_the_scaling_benchmark_runs_under_its_cap():
    if not shutil.which("prlimit"):
        pytest.skip("needs prlimit")
    done = run(sys.executable, ROOT / "benchmarks/scaling.py", "--scale", 0.01, "--only", "wanted")
    assert done.stdout.startswith("1 and 10 XLA environments"), done.stderr
