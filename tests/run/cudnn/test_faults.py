"""The library sits inside other people's jobs, so it must never crash or hang one."""

import os
import re
import signal
from pathlib import Path

import pytest

from convcache._run.preload import build
from support import cuda
from support.cuda.calls import chosen, names, number
from support.faults import FaultyRelay
from support.processes import Server, build_preloaded, new_token, run


def test_a_job_outlives_a_killed_run(start, searched):
    running = start("forward()", "wait()", "spy(lambda: forward(9))")
    running.until_it_waits()
    running.process.kill()
    running.resume()
    with running.process.stdout as stdout:
        assert stdout.read().count('"timed"') == 10


def test_a_stopped_run_delays_a_process_once(start, searched):
    impatient = ["sh", "-c", 'CONVCACHE_CHANNEL=1:${CONVCACHE_CHANNEL#*:} exec "$@"', "-"]
    script = "wait()", "spy(lambda: forward(9))", "wait()", "spy(forward)"
    running = start(*script, under=impatient)
    running.until_it_waits()
    running.process.send_signal(signal.SIGSTOP)
    running.resume()
    [during] = running.until_it_waits()
    running.process.send_signal(signal.SIGCONT)
    running.resume()
    [after] = running.finish().said
    assert len(names(during, "timed")) == len(names(after, "timed")) == 10


def test_with_the_server_away_a_search_is_kept_for_the_next_run(start, server):
    with FaultyRelay(server.address) as relay:
        running = start("wait()", "spy(forward)", "forward(9)", CONVCACHE_SERVER=relay.address)
        running.until_it_waits()
        relay.fault = "silent"
        running.resume()
        done = running.finish()
        assert done.stderr.count("warning") == 1
        assert done.summary == "cuDNN: 0 hits, 2 searches"
        assert "Kept 2 results on this host until the server is back" in done.last_line

        relay.fault = None
        later = start("spy(forward)", SPY_SEED=2, CONVCACHE_SERVER=relay.address).finish()
    assert (later.summary, later.moved) == ("cuDNN: 1 hit, 0 searches", (0, 2))
    assert chosen(*later.said) == chosen(*done.said)


def test_with_the_server_away_a_job_keeps_its_hits_pins_and_blocks(job, cli, sqlite_url):
    script = "spy(forward)", "spy(lambda: forward(9))", "cudnn.benchmark = False"
    with Server(sqlite_url) as server:
        there = {"CONVCACHE_SERVER": server.address}
        *_, guessed = map(chosen, job(*script, "spy(lambda: forward(10))", **there).said)
        cli("block", "--algo-id", number(guessed), address=server.address)
        shapes = "--input", "9x64x28x28", "--filter", "64x64x3x3", "--padding", 1
        cli("pin", *shapes, "--algo-id", 0, "--workspace", 0, address=server.address)
        before = job(*script, **there)
    away = job(*script, "spy(lambda: forward(10))", SPY_SEED=2, **there)
    hit, pinned, guess = map(chosen, away.said)
    assert (hit, pinned) == (chosen(before.said[0]), "0")
    assert number(guess) != number(guessed)
    assert away.summary == "cuDNN: 2 hits, 0 searches, 1 miss"


def test_a_server_that_cannot_write_still_serves(job, small_disk, tmp_path):
    stored = "for batch in range(1, 11): forward(batch)"
    with Server(f"sqlite:///{small_disk.path}/convcache.db") as server:
        there = {"CONVCACHE_SERVER": server.address}
        job(stored, CONVCACHE_FOLDER=tmp_path / "other-host", **there)
        small_disk.fill()
        assert job("forward(11)", stored, **there).summary.endswith("cuDNN: 10 hits, 1 search")
        again = job(stored, "forward(11)", **there)
    assert (again.summary, "Kept 1 result" in again.last_line) == (
        "cuDNN: 11 hits, 0 searches",
        True,
    )


def test_a_plan_that_is_serialized_and_loaded_on_another_thread_passes_through(job, searched):
    """An open pull request has PyTorch share its plans between threads in that way."""
    done = job("spy(forward)", SPY_RELOADS=1)
    assert names(*done.said, "reloaded") == searched[:1]
    assert done.only_summary == "cuDNN: 1 hit, 0 searches"


def test_a_job_that_drops_root_is_served(job, searched, variables, python):
    if os.geteuid():
        pytest.skip("needs root")
    Path(variables["CONVCACHE_FOLDER"]).chmod(0o700)
    done = job("forward(9)", "os.setuid(65534)", "forward()")
    assert done.only_summary == "cuDNN: 1 hit, 1 search"


def test_with_no_server_a_job_runs_as_it_would_alone(job, nobody):
    ours, stock = (job("spy(forward)", CONVCACHE_SERVER=nobody, CONVCACHE_CUDNN=n) for n in (1, 0))
    assert ours.said == stock.said
    assert ours.stderr.count("warning") == 1


def test_a_job_with_a_readers_token_searches_for_itself(job, sqlite_url):
    token = new_token(sqlite_url, "read")
    with Server(sqlite_url) as guarded:
        done = job("spy(forward)", CONVCACHE_SERVER=guarded.address, CONVCACHE_TOKEN=token)
    assert len(names(*done.said, "timed")) == 10
    assert done.summary.endswith("cuDNN: 0 hits, 1 search")


def test_forks_and_child_processes_are_served(job, searched):
    done = job(
        "if not (child := os.fork()): spy(forward), os._exit(0)",
        "os.waitpid(child, 0)",
        "spy(forward)",
        "loader = torch.utils.data.DataLoader(range(4), num_workers=1)",
        "for _ in loader: in_threads(forward)",
        "import subprocess",
        "subprocess.run([sys.executable, __file__, 'spy(forward)'], check=True)",
    )
    assert list(map(chosen, done.said)) == searched[:1] * 3
    assert done.only_summary == "cuDNN: 7 hits, 0 searches"


def test_a_job_that_closes_every_file_is_served(job, searched):
    done = job("os.closerange(3, 1000)", "os.environ.pop('CONVCACHE_CHANNEL')", "spy(forward)")
    assert chosen(*done.said) == searched[0]


def test_a_caller_that_is_not_pytorch_passes_through(job, searched, built):
    """With the spy preloaded in front of our library, every call comes from the spy."""
    in_front = ["sh", "-c", f'LD_PRELOAD="{built}/spy.so $LD_PRELOAD" exec "$@"', "-"]
    assert len(names(*job("spy(forward)", under=in_front).said, "timed")) == 10


def test_unreadable_settings_mean_that_nothing_is_served(job, searched, variables):
    """A release of PyTorch that renames a getter looks like a library that misspells it."""
    for library in Path(variables["CONVCACHE_FOLDER"]).glob("libconvcache-*"):
        library.write_bytes(library.read_bytes().replace(b"allowTF32CuDNN", b"allowTF64CuDNN"))
    done = job("spy(forward)", "forward(9)")
    assert len(names(*done.said, "timed")) == 10
    assert done.stderr.count("TF32 and determinism settings of this release of PyTorch") == 1


def test_the_library_is_clean_under_the_sanitizers(
    job, python, on_stand_in, cli, stored, tmp_path, monkeypatch
):
    runtimes = [
        run("cc", f"-print-file-name={name}").stdout.strip()
        for name in ("libasan.so", "libubsan.so", "libstdc++.so.6")
    ]
    if not all(map(os.path.isabs, runtimes)):
        pytest.skip("needs GCC's AddressSanitizer and UndefinedBehaviorSanitizer")
    monkeypatch.setenv("CC", "cc -fsanitize=address,undefined -fno-sanitize-recover=all")
    (tmp_path / "checked").mkdir()
    preloaded = " ".join(
        [
            str(build_preloaded(tmp_path / "checked", with_cudnn=True)),
            *runtimes,
            *on_stand_in.values(),
        ]
    )
    checked = {
        "under": ["env", f"LD_PRELOAD={preloaded}"],
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0",
        # Behind the sanitizer's own dlopen, cuDNN does not find its parts.
        "LD_LIBRARY_PATH": ":".join(map(str, cuda.site_packages(python).glob("nvidia/*/lib"))),
    }
    script = "in_threads(forward, forward)", "train(nn.Conv3d(8, 8, 3), 2, 8, 6, 7, 8)"
    assert job(*script, **checked).summary == "cuDNN: 1 hit, 4 searches"

    first, *others = stored.served()
    cli("block", "--name", first)
    off = "cudnn.benchmark = False", "in_threads(forward, lambda: forward(9))"
    assert "fallback" in job(*script, *off, SPY_NO_RUN=f"@({'|'.join(others)})", **checked).summary


def test_our_numbers_are_those_of_cudnns_header(python, tmp_path):
    ours = re.findall(r"(\w+) = (\d+),", (build.PACKAGE.parent / "cudnn/api.h").read_text())
    assert len(ours) > 30
    checks = (f'_Static_assert(CUDNN_{name} == {value}, "{name}");\n' for name, value in ours)
    (tmp_path / "check.c").write_text("#include <cudnn_graph.h>\n" + "".join(checks))
    cuda.compile_c(python, tmp_path / "check.o", "-c", "-w", tmp_path / "check.c")
