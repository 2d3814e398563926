import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import xla
from support.processes import CONVCACHE
from support.samples import eventually
from support.xla import H100, batch_key, engine, legacy, write

FLAGS = "say(os.environ['XLA_FLAGS'])"
DUMP = "flag('dump_autotune_results_to')"

PRINT_FLAGS = "import json, os; print(json.dumps(os.environ['XLA_FLAGS']))"


@pytest.fixture
def given(cli, tmp_path):
    def given(batch, algo_id, version=45):
        entry = legacy({**engine(algo_id), "run_time": {"nanos": 9}}, batch_key(batch), version)
        cli("import", write(tmp_path / "given.pb", entry))

    return given


def pretend_jax(folder, version):
    (folder / f"jaxlib-{version}.dist-info").mkdir(parents=True)
    (folder / f"jaxlib-{version}.dist-info/METADATA").write_text(f"Version: {version}\n")
    return folder


def count(cli):
    return json.loads(cli("stats", "--json").stdout)["entries"]


@pytest.mark.parametrize("is_new", [False, True])
def test_what_one_job_tuned_the_next_is_served(job, is_new):
    narrowed = {"options": ["--device", H100]}
    first = job(f"compile(1, 5, {is_new})", **narrowed)
    assert (first.said, first.moved) == ([["tuned", 5]], (0, 1))
    second = job(f"compile(1, 6, {is_new})", **narrowed)
    assert (second.said, second.moved) == ([["hit", 5]], (1, 0))


@pytest.mark.parametrize(("version", "is_new"), [(45, False), (0, False), (45, True)])
def test_an_echo_is_no_vote(given, job, sources, version, is_new):
    given(1, 28, version)
    assert job(f"compile(1, 5, {is_new})").said == [["hit", 28]]
    assert sources() == {"sha256"}


def test_nor_is_the_echo_of_another_jobs_later_pull(given, start, job, sources):
    slow = start("wait()", "compile(1)")
    slow.until_it_waits()
    given(1, 28)
    job("pass")
    slow.resume()
    assert slow.finish().said == [["hit", 28]]
    assert sources() == {"sha256"}


def test_what_was_forgotten_is_pushed_again_only_if_it_is_tuned_again(cli, start, job):
    start("wait()").until_it_waits()  # The host is never idle.
    job("compile(1)")
    job("compile(1)")
    cli("forget", "--all", "--yes")
    assert job("pass").moved == (0, 0)
    assert job("compile(1)").moved == (0, 1)


@pytest.mark.parametrize(
    "how", [{"SLURM_NTASKS": 4}, {"JAX_COORDINATOR_ADDRESS": "x", "options": ["--own-dump"]}]
)
def test_jobs_on_one_host_keep_their_dumps_apart(cli, start, how):
    runs = [start("wait()", f"compile({batch})", **how) for batch in range(1, 5)]
    for run in runs:
        run.until_it_waits()
    for run in runs:
        run.resume()
    assert sum(run.finish().moved[1] for run in runs) == 4
    assert count(cli) == 4


def test_the_users_flags_are_kept_and_the_paths_never_change(job, tmp_path):
    own = '--xla_dump_to="a b" --xla_gpu_enable_triton_gemm=false'
    [[first]] = job(FLAGS, "compile(1)", XLA_FLAGS=own).said[:1]
    assert first.startswith(own + " --xla_gpu_load_autotune_results_from=")
    (tmp_path / "flags").write_text(own + "\n")
    assert job(FLAGS, XLA_FLAGS=tmp_path / "flags").said == [[first]]


def test_ranks_of_jax_get_the_same_flags_for_its_cache_key(cli, start, variables, tmp_path):
    beside = f"{variables['PYTHONPATH']}:{pretend_jax(tmp_path, '0.12.1')}"
    ranks = [start(FLAGS, "wait()", "compile(1)", SLURM_NTASKS=2, PYTHONPATH=beside) for _ in "ab"]
    assert ranks[0].until_it_waits() == ranks[1].until_it_waits()
    for rank in ranks:
        rank.resume()
    assert all("warning" not in rank.finish().stderr for rank in ranks)
    assert count(cli) == 1


def test_the_users_own_files_stay_theirs(job, tmp_path):
    write(tmp_path / "mine.txtpb", legacy(engine(9), batch_key(1)))
    own = "--xla_gpu_load_autotune_results_from=mine.txtpb --xla_gpu_dump_autotune_results_to=d.txt"
    run = job(FLAGS, "compile(1)", "compile(2)", XLA_FLAGS=own)
    assert run.said == [[own], ["hit", 9], ["tuned", 5]]
    assert "XLA gets nothing from the cache" in run.stderr
    assert run.moved == (0, 1)


def test_a_half_written_dump_is_tried_again(cli, start):
    run = start(
        "whole = whole_dump(7)",
        f"{DUMP}.write_bytes(whole[:-4])",
        "find(1)",  # Once this is pushed, the dump was read too.
        "wait()",
        f"{DUMP}.write_bytes(whole)",
    )
    assert eventually(lambda: count(cli)) == 1
    run.resume()
    assert (run.finish().moved, run.stderr.count("\n")) == ((0, 2), 1)


def test_a_dump_that_stays_half_written_is_named(job):
    whole = "whole_dump(7)"
    run = job(f"{DUMP}.write_bytes({whole}[:-4])")
    assert "xla-dump.pb is cut short" in run.stderr
    assert run.moved == (0, 0)


@pytest.mark.parametrize("damage", [b"", b"\x08\x03\x22\x7f"])
def test_with_no_server_and_no_usable_pull_there_is_still_a_file_to_load(job, nobody, damage):
    load = "flag('load_autotune_results_from')"
    run = job("compile(1)", f"{load}.write_bytes({damage})", CONVCACHE_SERVER=nobody)
    assert run.last_line.startswith("XLA: 0 hits, 1 search. Kept 1 result on this host")
    assert job("compile(1, algo_id=9)", CONVCACHE_SERVER=nobody).said == [["hit", 5]]


@pytest.mark.parametrize("is_new", [False, True])
def test_an_outage_reuses_results_for_a_gpu_that_the_server_never_heard_of(job, nobody, is_new):
    runs = [job(f"compile(1, {each}, {is_new})", CONVCACHE_SERVER=nobody) for each in (5, 9)]
    assert [run.said for run in runs] == [[["tuned", 5]], [["hit", 5]]]
    assert "Kept 1 result on this host" in runs[1].last_line


def test_a_folder_that_fills_fails_no_compile_and_loses_no_result(given, start, small_disk):
    given(1, 28)
    run = start("wait()", "compile(1)", "compile(2)", CONVCACHE_FOLDER=small_disk.path)
    run.until_it_waits()
    small_disk.fill()
    run.resume()
    assert run.finish().said == [["hit", 28], ["tuned", 5]]
    assert run.moved == (1, 1)


def test_with_no_room_for_a_dump_xla_is_asked_for_none(given, variables, small_disk):
    given(1, 28)
    small_disk.fill()
    mount = f'mount --bind {small_disk.path} /dev/shm && exec "$@"'
    command = *CONVCACHE, "run", "printenv", "XLA_FLAGS"
    unshare = "unshare", "--mount", "sh", "-c", mount, "-"
    done = subprocess.run([*unshare, *command], env=variables, capture_output=True, text=True)
    assert ("load_autotune" in done.stdout, "dump_autotune" in done.stdout) == (True, False)
    assert "has no room for XLA's results" in done.stderr


@pytest.mark.parametrize(
    ("flag", "loads"),
    [
        ("--xla_gpu_deterministic_ops", False),
        ("--xla_gpu_exclude_nondeterministic_ops=true", False),
        ("--xla_gpu_autotune_level=0", False),
        ("--xla_gpu_autotune_level=2", True),
    ],
)
@pytest.mark.parametrize("where", ["outside", "script"])
def test_a_job_that_does_not_tune_and_check_stores_nothing(given, job, cli, flag, loads, where):
    given(1, 28)
    script = (
        "say('load_autotune' in os.environ['XLA_FLAGS']), time.sleep(1)",
        "if 'dump_autotune' in os.environ['XLA_FLAGS']: compile(2, load=False)",
    )
    appends = {"under": ["sh", "-c", f'XLA_FLAGS="$XLA_FLAGS {flag}" "$@"', "-"]}
    done = job(*script, **{"XLA_FLAGS": flag} if where == "outside" else appends)
    assert done.said[0] == [loads]
    assert count(cli) == 1


@pytest.mark.parametrize("is_new", [False, True])
def test_it_warns_when_xla_picks_a_blocked_engine_again(cli, given, job, is_new):
    given(1, 28)
    cli("block", "--algo-id", 28)
    run = job(f"compile(1, 28, {is_new})")
    assert run.said == [["tuned", 28]]
    assert "picked 28, which is blocked" in run.stderr
    assert job(f"compile(1, 29, {is_new})").said == [["tuned", 29]]


def test_an_xla_from_before_entry_versions_is_given_none(given, job, tmp_path):
    given(1, 28, version=0)
    given(2, 28, version=45)
    pretend_jax(tmp_path / "venv/lib/python3.11/site-packages", "0.5.3")
    (tmp_path / "venv/bin").mkdir()
    (tmp_path / "venv/bin/python").symlink_to(sys.executable)
    [flags] = job(command=["venv/bin/python", "-c", PRINT_FLAGS]).said
    loaded, _ = xla.load(Path(re.search("load_autotune_results_from=([^ ]+)", flags)[1]))
    assert [each.version for each in loaded] == [0]


@pytest.mark.parametrize(
    "setting",
    [
        {"XLA_FLAGS": "--xla_gpu_per_fusion_autotune_cache_dir=own"},
        {"XLA_FLAGS": "--xla_autotune_cache_dir=own"},
        {"JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES": "all"},
    ],
)
def test_a_second_cache_of_picks_is_named(job, setting):
    [(name, value)] = setting.items()
    owner = value.partition("=")[0] if name == "XLA_FLAGS" else name
    assert f"warning: {owner} gives XLA a second cache" in job("pass", **setting).stderr


def test_the_paths_change_with_the_controls_and_with_nothing_else(given, job, cli, tmp_path):
    def paths():
        return job(FLAGS).said[0][0]

    seen = [paths()]
    given(1, 28)
    assert paths() == seen[0]
    cli("block", "--algo-id", 3)
    seen.append(paths())
    cli("pin", "--variant", batch_key(1), "--algo-id", 7, "--workspace", 0)
    assert len({*seen, paths()}) == 3
    cli("unpin", "--variant", batch_key(1))
    assert paths() == seen[1]
    assert len(list(tmp_path.glob("host/*/xla-load-*.pb"))) == 1
