"""The job should not be able to tell that it has a wrapper."""

import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from convcache._run import folder
from convcache._run.miopen import settings
from convcache._run.xla import flags
from support.processes import CONVCACHE, run


@pytest.fixture
def launch():
    def launch(*arguments, **options):
        # Under nohup, or in the background, the tests themselves ignore some signals.
        command = ["env", "--default-signal", *CONVCACHE, *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, **pipes, **options)

    return launch


def test_a_failed_job_keeps_its_status_and_its_results(job):
    assert job("find(1)", "sys.exit(3)", status=3).moved == (0, 1)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP"])
def test_a_signal_ends_the_job_and_then_us_after_a_push(start, name):
    run = start("find(1)", "sleep()")
    run.until_it_waits()
    run.process.send_signal(signal.Signals[name])
    assert run.finish(-signal.Signals[name]).moved == (0, 1)


def test_a_job_may_handle_a_signal_and_go_on(start):
    run = start("import signal", "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))", "sleep()")
    run.until_it_waits()
    run.process.send_signal(signal.SIGUSR1)
    assert run.finish(7).moved == (0, 0)


def test_a_killed_job_keeps_its_results(job):
    assert job("find(1)", "os.kill(os.getpid(), 9)", status=-9).moved[1] == 1


def test_a_signal_that_was_ignored_stays_so(variables):
    check = "import signal; print(signal.getsignal(signal.SIGHUP).name)"
    command = ["nohup", *CONVCACHE, "run", sys.executable, "-c", check]
    assert subprocess.run(command, env=variables, capture_output=True).stdout == b"SIG_IGN\n"


def test_the_job_has_the_terminal_and_gets_one_ctrl_c(variables):
    script = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
signal.sigtimedwait([signal.SIGINT], 1)
print("terminal", os.tcgetpgrp(0) == os.getpgrp(), flush=True)
signal.sigwait([signal.SIGINT])
print("again", signal.sigtimedwait([signal.SIGINT], 1), flush=True)
print("killed", signal.sigtimedwait([signal.SIGINT], 60).si_pid, flush=True)
"""
    keyboard, terminal = os.openpty()
    command = [
        "env",
        "--default-signal",
        "setsid",
        "--ctty",
        *CONVCACHE,
        "run",
        sys.executable,
        "-c",
        script,
    ]
    with subprocess.Popen(command, env=variables, stdin=terminal, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"terminal True\n"
        os.write(keyboard, b"\x03")
        assert run.stdout.readline() == b"again None\n"
        run.send_signal(signal.SIGINT)
        assert run.stdout.readline() == b"killed %d\n" % run.pid
    os.close(keyboard)
    os.close(terminal)
    assert run.returncode == 0


COUNT_SIGNALS = """
import shlex
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.{0}])
for _ in range(2):
    wait()
    signal.sigwait([signal.{0}])
    say(signal.sigtimedwait([signal.{0}], 1) is None)
"""


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
@pytest.mark.parametrize("in_own_group", [False, True])
def test_a_signal_to_the_whole_group_arrives_once(start, name, in_own_group):
    """Jupyter interrupts a kernel in that way."""
    run = start("os.setpgrp()" if in_own_group else "", COUNT_SIGNALS.format(name))
    run.until_it_waits()
    os.killpg(run.process.pid, signal.Signals[name])
    run.resume()
    assert run.until_it_waits() == [[True]]
    os.killpg(run.process.pid, signal.Signals[name])
    run.resume()
    assert run.finish().said == [[True]]


@pytest.fixture
def as_process_1(variables):
    unshare = "unshare", "--pid", "--fork", "--mount-proc", "--kill-child"
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs the right to make a PID namespace")

    def start(*command, **more):
        pipes = {"stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            [*unshare, *CONVCACHE, "run", *command], env=variables | more, **pipes
        )

    return start


def test_as_process_1_it_obeys_a_signal_before_the_job_starts(as_process_1):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with as_process_1("echo", "started", CONVCACHE_SERVER=address) as outer, silent.accept()[0]:
            inner = Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text()
            os.kill(int(inner), signal.SIGTERM)
            assert (outer.stdout.read(), outer.wait()) == ("", 128 + signal.SIGTERM)


def test_as_process_1_it_reaps_the_jobs_orphans(as_process_1):
    zombies = "grep -l '^State:.Z' /proc/[0-9]*/status"
    script = (
        f"for n in $(seq 50); do (true &); done; while {zombies}; do sleep 0.1; done; echo none"
    )
    with as_process_1("timeout", "60", "sh", "-c", script) as outer:
        assert outer.stdout.read().endswith("none\n")


def test_a_closed_output_stays_closed(variables):
    command = 'exec "$@" >&-', "-", *CONVCACHE, "run", "sh", "-c", "[ ! -e /dev/fd/1 ]"
    assert subprocess.run(["sh", "-c", *command], env=variables).returncode == 0


def test_open_files_and_arguments_reach_the_job(job, tmp_path):
    with (tmp_path / "inherited").open("w") as file:
        job(f"os.write({file.fileno()}, b'hello')", pass_fds=[file.fileno()])
    assert (tmp_path / "inherited").read_text() == "hello"
    assert job(command=["printf", '["%s"]', "--version $HOME"]).said == [["--version $HOME"]]


def test_a_command_that_cannot_run_ends_as_in_a_shell(job, tmp_path):
    assert job(command=["no-such-job"], status=127).summary.startswith("cannot run no-such-job")
    assert "Permission denied" in job(command=[tmp_path], status=126).summary


def test_a_script_with_no_first_line_runs_as_in_a_shell(job, tmp_path):
    (tmp_path / "job").write_text("exit $1")
    (tmp_path / "job").chmod(0o755)
    assert job(command=["./job", 7], status=7).summary.startswith("no library")


def test_the_status_survives_a_parent_that_ignores_its_children(variables):
    command = ["env", "--ignore-signal=CHLD", *CONVCACHE, "run", "sh", "-c", "exit 7"]
    assert subprocess.run(command, env=variables, capture_output=True).returncode == 7


def test_a_folder_that_cannot_be_used_does_not_stop_the_job(job, tmp_path):
    (tmp_path / "host").touch()
    run = job(command=["sh", "-c", 'echo "[\\"$XLA_FLAGS\\"]"'])
    assert run.said == [[""]]
    assert "the job runs without the cache" in run.stderr


@pytest.mark.parametrize(("user", "mode"), [(1000, 0o700), (0, 0o711)])
def test_the_default_folder_must_be_the_users_alone(tmp_path, monkeypatch, user, mode):
    monkeypatch.setattr(os, "geteuid", lambda: user)
    assert folder.own_folder(tmp_path).stat().st_mode & 0o777 == mode
    folder.own_folder(tmp_path).chmod(0o777)
    with pytest.raises(PermissionError, match="others can write"):
        folder.own_folder(tmp_path)


@pytest.mark.parametrize(
    ("name", "defeating", "harmless"),
    [
        ("MIOPEN_FIND_MODE", "NORMAL", "HYBRID"),
        ("MIOPEN_FIND_MODE", "FAST", "DYNAMIC_HYBRID"),
        ("MIOPEN_FIND_MODE", "1", "5"),
        ("MIOPEN_FIND_ENFORCE", "SEARCH", "NONE"),
        ("MIOPEN_FIND_ENFORCE", "4", "1"),
        ("MIOPEN_DEBUG_DISABLE_FIND_DB", "1", "0"),
        ("XLA_FLAGS", "--xla_gpu_autotune_level=0", "--xla_gpu_autotune_level=4"),
        ("XLA_FLAGS", "--xla_gpu_autotune_level=2", "--xla_gpu_autotune_level=5"),
        ("XLA_FLAGS", "--xla_gpu_deterministic_ops", "--xla_gpu_deterministic_ops=false"),
    ],
)
def test_settings_that_defeat_the_cache(name, defeating, harmless):
    def warnings(value):
        return [*settings.warnings({name: value}), *flags.warnings({name: value})]

    [warning] = warnings(defeating)
    assert defeating in warning
    assert warnings(harmless) == []


def test_the_warnings_are_printed(job):
    assert "warning: MIOPEN_FIND_MODE=NORMAL" in job("pass", MIOPEN_FIND_MODE="NORMAL").stderr
    assert "srun convcache run" in job(command=["./srun"], status=127).stderr


def test_with_standard_output_closed_no_file_of_ours_takes_its_place(variables, tmp_path):
    command = shlex.join([*map(str, CONVCACHE), "run", "--", "sh", "-c", "echo stray; true"])
    run("sh", "-c", f"{command} >&-", env=variables, check=True)
    assert not any(b"stray" in x.read_bytes() for x in tmp_path.glob("host/**/*") if x.is_file())
