"""A blocked solver does not run. support/blocks.py has the table of paths."""

import pytest

from support import hip
from support.blocks import Paths, Subject, paths_of, play_the_incident
from support.processes import CONVCACHE, run
from support.samples import eventually

SUBJECT = Subject(
    "miopen",
    search="find({})",
    algorithm_in=lambda said: said[1],
    own_guess="say('immediate', Conv({}).immediate())",
    restriction={"MIOPEN_DEBUG_CONV_FFT": 0},
)
# With this seed a solver wins that has a switch, and a kernel that no other solver shares.
SEED, SOLVER, KERNEL = "4", "ConvBinWinogradRxSf3x2", "f3x2"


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


def test_a_whole_incident(paths, variables, built, tmp_path):
    variables |= {"STAND_IN_LOG": str(log := tmp_path / "kernels"), "STAND_IN_SEED": SEED}

    def times_launched(solver):
        assert solver == SOLVER
        count = log.read_text().count(KERNEL)
        log.write_text("")
        return count

    def work():
        driver = hip.write_driver(tmp_path, built[0])
        command = *CONVCACHE, "tune", "--wanted", "--library", "miopen", "--program", driver
        assert "Tuned 1 problem" in run(*command, env=variables, check=True).stdout

    play_the_incident(paths, work, times_launched)


def test_a_guess_avoids_a_solver_that_has_no_switch(job, paths):
    only_two = {"MIOPEN_DEBUG_CONV_WINOGRAD": 0, "MIOPEN_DEBUG_CONV_IMPLICIT_GEMM": 0}
    guess = "say('', Conv({}, (64, 7, 7), (64, 64, 1, 1), padding=[0, 0]).immediate())"
    assert paths.block(paths.ran(guess, **only_two)) == "GemmFwd1x1_0_1"
    assert paths.ran(guess, **only_two) != "GemmFwd1x1_0_1"


def test_a_job_past_the_hook_is_warned_of_such_a_solver(job, paths):
    paths.ran(), paths.block("GemmFwdRest")
    assert "the job may run GemmFwdRest, despite" in job("by_dlsym = True", "find(9)").stderr


def test_a_job_that_runs_miopens_own_pick_is_warned_too(start, paths, tmp_path):
    key = "64-28-28-3x3-64-28-28-9-1x1-1x1-1x1-0-NCHW-FP32-F"
    line = f"{key}=ConvDirectNaiveConvFwd:1,0,miopenConvolutionFwdAlgoDirect\n"
    (tmp_path / "gfx90a68.HIP.fdb.txt").write_text(line)
    script = "say(Conv(8).immediate())", "Conv(9).immediate()", "wait()"
    running = start(*script, MIOPEN_SYSTEM_DB_PATH=tmp_path)
    for solver in (*running.until_it_waits(), "ConvDirectNaiveConvFwd"):
        paths.block(solver)
        eventually(lambda x=solver: f"this job runs {x}," in running.stderr)


def test_a_later_process_does_not_move_the_line_of_a_caller_past_the_hook(start, paths, stand_in):
    linked = f"subprocess.run({[*map(str, stand_in('Conv().find()'))]}, check=True)"
    ask = "say(Conv().immediate())"
    running = start("import subprocess", linked, "by_dlsym = True", ask, "wait()", linked, ask)
    [solver] = running.until_it_waits()
    paths.block(solver)
    eventually(lambda: "was just blocked" in running.stderr)
    running.resume()
    assert running.finish().said == [solver]
