"""Settings, blocks and broken hosts that must not give a job, or the fleet, a wrong answer."""

import json
import time
from datetime import timedelta

import pytest

from convcache._run.miopen import home as miopen_home
from convcache._run.miopen import settings
from support import xla
from support.miopen import FIND_DB, FIND_LINES, KEY, PERF_DB, PERF_LINES, WINNER, write_database
from support.processes import CONVCACHE, Server
from support.samples import eventually

SYSTEM_DB = "gfx90a68.HIP.fdb.txt"
RUNNER_UP = "ConvBinWinogradRxSf3x2"
USER = "--version", "3_2_0_abc"


def test_what_a_job_pulls_is_not_pruned_but_listing_is_no_use(cli, cache, job, tmp_path):
    dump = xla.write(tmp_path / "dump.pb", xla.legacy(xla.engine(1)))
    cli("import", dump, write_database(tmp_path), write_database(tmp_path, SYSTEM_DB))
    imported = time.time()
    cli("export", "--output", "-")
    cache.namespace_stats()
    job("pass")
    since = timedelta(seconds=time.time() - imported - 0.1)
    assert cache.prune(since) == len(FIND_LINES)
    assert [env.version for env in cache.environments() if env.library == "miopen"] == [USER[1]]
    assert cli("stats").stdout.count(" - ") > 3


@pytest.mark.parametrize(
    "wrap",
    [
        lambda command: ([], {"MIOPEN_DEBUG_CONV_WINOGRAD": "Off"}),
        lambda command: (["env", "MIOPEN_DEBUG_CONV_WINOGRAD=0", *command], {}),
        lambda command: (["sh", "-c", ". ./job.sh", "sh", *command], {}),
    ],
    ids=["outside", "env", "sourced"],
)
def test_a_restricted_search_is_shared_only_with_its_like(
    cli, job, start, stand_in, tmp_path, wrap
):
    (tmp_path / "job.sh").write_text('export MIOPEN_DEBUG_CONV_WINOGRAD=no\n"$@"')
    statements = (
        "time.sleep(0.5)",
        "find(1, 'Gemm')",
        f"append({PERF_LINES[0]!r} + '\\n', {PERF_DB!r})",
    )
    command, variables = wrap(stand_in(*statements))
    restricted = job(*statements, command=command, **variables)
    assert "MIOPEN_DEBUG_CONV_WINOGRAD=0 restricts" in restricted.stderr
    assert "ufdb" not in cli("export", "--format", "miopen", "--output", "out").stdout

    plain = job("find(1)", f"say((DATABASE / {PERF_DB!r}).exists())")
    assert plain.said == [["tuned", "ConvFresh"], [True]]
    assert job("find(1)", MIOPEN_DEBUG_CONV_WINOGRAD="false").said == [["hit", "Gemm"]]
    assert job("find(1)").said == [["hit", "ConvFresh"]]


def test_a_restriction_that_a_script_never_sets_hides_nothing(job, stand_in, tmp_path):
    (tmp_path / "job.sh").write_text(
        'if [ -n "$DEBUG" ]; then export MIOPEN_DEBUG_CONV_WINOGRAD=0; fi\n"$@"'
    )
    assert job(command=["sh", "job.sh", *stand_in("find(1)")]).said == [["tuned", "ConvFresh"]]
    assert job("find(1)").said == [["hit", "ConvFresh"]]


def test_results_that_may_be_under_either_of_two_restrictions_are_not_stored(job, cache):
    both = 'MIOPEN_DEBUG_CONV_FFT=0 "$@" & MIOPEN_DEBUG_CONV_GEMM=0 "$@"; wait'
    done = job("time.sleep(2)", "find(1)", under=["sh", "-c", both, "-"])
    assert "restrict MIOpen differently" in done.stderr
    assert cache.environments() == []


def test_a_command_selects_a_restricted_search_only_by_its_tag(cli, job):
    job("find(2, 'Restricted')", MIOPEN_DEBUG_CONV_FFT="0")
    assert "--tag restricted=MIOPEN_DEBUG_CONV_FFT=0" in cli("list", status=1).stderr
    cli("block", "--name", "Gemm", "--device", "gfx90a68", "--library", "miopen", *USER)
    job("find(1, 'Gemm')")
    assert job("find(1)").said == [["hit", "ConvSlow"]]
    assert "ConvSlow" in cli("list").stdout
    assert "Restricted" in cli("list", "--tag", "restricted=MIOPEN_DEBUG_CONV_FFT=0").stdout


def test_a_winner_of_unknown_workspace_costs_only_itself(cli, job, tmp_path):
    cli("import", write_database(tmp_path))
    cli("record", KEY, "--name", "ConvDirectNaiveConvFwd", "--time", "1ns")
    assert job("find(32)").said == [["hit", WINNER]]


@pytest.mark.parametrize(
    ("name", "restricting", "harmless"),
    [
        ("MIOPEN_DEBUG_CONV_DIRECT_NAIVE_CONV_FWD", "DISABLED", "1"),
        ("MIOPEN_DEBUG_3D_CONV_IMPLICIT_GEMM_HIP_FWD_XDLOPS", "0", ""),
        ("MIOPEN_DEBUG_AMD_WINOGRAD_RXS_F2X3", "false", "on"),
        ("MIOPEN_DEBUG_GCN_ASM_KERNELS", "0", "1"),
        ("MIOPEN_DEBUG_FIND_ONLY_SOLVER", "GemmFwdRest", ""),
        ("MIOPEN_DEBUG_CONVOLUTION_DETERMINISTIC", "1", "0"),
        ("MIOPEN_FIND_CONV_INSUFFICIENT_WORKSPACE_ALLOW_FINDDB_UPDATE", "on", "off"),
        ("MIOPEN_SEARCH_CUTOFF", "1", "0"),
    ],
)
def test_settings_that_restrict_a_search(name, restricting, harmless):
    assert [each.partition("=")[0] for each in settings.restrictions({name: restricting})] == [name]
    others = "CONV_IMMED_FALLBACK", "CONV_PRECISE_ROCBLAS_TIMING", "AMD_ROCM_METADATA_ENFORCE"
    assert not [
        *settings.restrictions({name: harmless} | {f"MIOPEN_DEBUG_{x}": "0" for x in others})
    ]


@pytest.mark.parametrize(
    ("command", "warning"),
    [
        (["env", "MIOPEN_FIND_MODE=NORMAL", "true"], "MIOPEN_FIND_MODE=NORMAL makes"),
        (
            ["nice", "sh", "-c", "MIOPEN_FIND_MODE='2' true"],
            "MIOPEN_FIND_MODE=2 makes MIOpen guess",
        ),
        (
            ["sh", "-c", "export MIOPEN_USER_DB_PATH=$(pwd); true"],
            "sets MIOPEN_USER_DB_PATH itself",
        ),
        (["env", "XLA_FLAGS=--a --b", "true"], "sets XLA_FLAGS itself"),
        (["sh", "-c", 'XLA_FLAGS="$XLA_FLAGS --a" sleep 0.3'], None),
        (["sh", "-c", 'XLA_FLAGS="${XLA_FLAGS} --xla_gpu_autotune_level=0" true'], "level=0 makes"),
    ],
)
def test_settings_in_the_command_are_noticed(job, command, warning):
    *warnings, _summary = job(command=command).stderr.splitlines()
    assert [warning in each for each in warnings] == [True] * bool(warning)


def test_searching_again_for_a_pulled_problem_names_cudnn_benchmark(cli, job, tmp_path):
    cli("import", write_database(tmp_path))
    assert "benchmark" not in job("find(32)", "find(1)").stderr
    retime = f"(DATABASE / FIND_DB).write_text({FIND_LINES[0].replace('0.125', '0.13')!r} + '\\n')"
    assert "cudnn.benchmark" in job(retime).stderr


def test_a_block_or_a_failure_holds_in_the_users_own_lines(cli, job, tmp_path):
    only = f"{KEY.replace('-32-', '-1-')}=miopenConvolutionFwdAlgoGEMM:{WINNER},1,0,a,b"
    failing = f"{KEY.replace('-32-', '-2-')}=Crashes:1,0,miopenConvolutionFwdAlgoGEMM"
    (tmp_path / "own").mkdir()
    write_database(tmp_path / "own", lines=[FIND_LINES[0], only, failing])
    cli("block", "--name", WINNER, "--device", "gfx90a68", "--library", "miopen", *USER)
    cli("record", failing, "--name", "Crashes", "--failed")
    run = job("find(32)", "find(1)", "find(2)", MIOPEN_USER_DB_PATH=tmp_path / "own")
    assert run.said == [["hit", RUNNER_UP], ["tuned", "ConvFresh"], ["tuned", "ConvFresh"]]
    assert "blocked" not in run.stderr


@pytest.mark.parametrize(
    "control",
    [
        ["block", "--name", WINNER, "--version", ""],
        ["block", "--name", WINNER, *USER],
        ["pin", KEY, "--name", RUNNER_UP, "--version", ""],
        ["record", KEY, "--name", WINNER, "--failed", "--version", ""],
    ],
    ids=["block", "block for users", "pin", "failure"],
)
def test_a_control_reaches_a_line_of_the_system_database(cli, job, tmp_path, control):
    cli(
        "import", write_database(tmp_path, SYSTEM_DB), write_database(tmp_path, PERF_DB, PERF_LINES)
    )
    cli(*control)
    run = job("find(32)", "say(len((DATABASE / FIND_DB).read_text().splitlines()))")
    assert run.said == [["hit", RUNNER_UP], [1]]
    assert run.moved[1] == 0


def test_a_block_that_cannot_reach_the_system_database_is_named(cli, job, tmp_path):
    cli("import", write_database(tmp_path, SYSTEM_DB))
    cli("block", "--name", WINNER)
    assert "the cache has no user database for this GPU" in job("pass").stderr


def test_a_block_that_leaves_a_system_line_empty_is_named(cli, job, tmp_path):
    only = write_database(tmp_path, SYSTEM_DB, [FIND_LINES[0].split(";")[0]])
    cli("import", only, write_database(tmp_path, PERF_DB, PERF_LINES))
    cli("block", "--name", WINNER, *USER)
    assert "may still run a blocked" in job("pass").stderr


def test_a_fusion_database_stays_on_its_host(cli, job, tmp_path):
    name = FIND_DB.replace(".ufdb", ".fusion.ufdb")
    run = job(f"append('6, 24FP16biasOn=X:0.1,0,fusion\\n', {name!r})")
    assert (run.moved, "skipped" in run.stderr) == ((0, 0), False)
    assert job("say(*os.listdir(DATABASE))").said == [[name]]
    assert "fusions" in cli("import", write_database(tmp_path, name), status=1).output


def test_with_a_networked_home_the_users_database_is_in_the_temporary_folder(tmp_path, monkeypatch):
    (mounts := tmp_path / "mounts").write_text(
        "/dev/a / ext4 rw 0 0\nfiler:/h /our\\040homes nfs4 rw 0 0\n"
        "/dev/b /our\\040homes/ssd xfs rw 0 0\n"
    )
    monkeypatch.setattr(miopen_home, "_MOUNTS", mounts)

    def first(**variables):
        return str(miopen_home.own_databases(variables)[0])

    assert first(HOME="/our homes/ann", TMPDIR="/scratch") == "/scratch/.config/miopen"
    assert first(HOME="/our homes/ssd/ann") == "/our homes/ssd/ann/.config/miopen"
    assert first(HOME="/our homes/ann", MIOPEN_USER_DB_PATH="~/db") == "/our homes/ann/db"
    assert first() == "/tmp/.config/miopen"


def test_an_unreadable_home_or_flag_file_costs_only_itself(cli, job, tmp_path):
    cli("import", write_database(tmp_path))
    (tmp_path / "home").mkdir()
    (tmp_path / "home/.config").symlink_to(".config")  # Not even root can read this.
    run = job("find(32)", XLA_FLAGS="absent.flags")
    assert run.said == [["hit", WINNER]]
    assert "without your own database" in run.stderr
    assert "XLA runs without the cache" in run.stderr


def test_a_run_inside_another_keeps_to_its_own_namespace(cli, job, connect, namespace, tmp_path):
    dump = xla.write(tmp_path / "dump.pb", xla.legacy(xla.engine(1), xla.batch_key(1)))
    cli("import", dump, write_database(tmp_path))
    cli("block", "--name", RUNNER_UP, "--library", "miopen")  # The outer run sets its switch.
    inner = [*CONVCACHE, "--namespace", namespace[::-1], "run", "--"]
    done = job("find(32)", "compile(1)", "time.sleep(1)", under=inner)
    assert done.said == [["tuned", "ConvFresh"], ["tuned", 5]]
    assert done.stderr.splitlines() == [
        "convcache: XLA: 0 hits, 1 search; MIOpen: 0 hits, 1 search. Stored 2 results.",
        "convcache: no library was seen to use the cache.",
    ]
    tags = [each.tags for each in connect(namespace=namespace[::-1]).environments()]
    assert not any("restricted" in each for each in tags)


def test_many_warnings_of_one_kind_do_not_hide_another(start, sqlite_url):
    with Server(sqlite_url) as server:
        bad = "for n in range(30): append(f'{n}{KEY}=nonsense\\n')"
        run = start(bad, "wait()", "find(1)", CONVCACHE_SERVER=server.address)
        eventually(lambda: "nonsense" in run.stderr)
    run.resume()
    assert run.finish().stderr.count("nonsense") == 5
    assert "is unavailable" in run.stderr


def test_retuned_parameters_replace_the_stored_ones(cli, job, tmp_path):
    cli("import", write_database(tmp_path, PERF_DB, PERF_LINES))
    retuned = PERF_LINES[0].replace("fp16,0,1", "fp16,4,4")
    job(f"(DATABASE / {PERF_DB!r}).write_text({retuned!r} + '\\n')")
    cli("import", write_database(tmp_path, PERF_DB, [PERF_LINES[0].replace("0,1", "9,9")]))
    assert job(f"say((DATABASE / {PERF_DB!r}).read_text())").said == [[retuned + "\n"]]


def test_a_misspelt_namespace_is_named(cli, job, namespace, tmp_path):
    cli("import", write_database(tmp_path))
    cli("freeze", f"resnet-{namespace}")
    hint = f"is empty. Did you mean 'resnet-{namespace}'?"
    assert hint in job("pass", CONVCACHE_NAMESPACE=f"Resent-{namespace}").stderr
    assert hint in cli("list", namespace=f"resnet_{namespace}", status=1).stderr
    assert json.loads(cli("stats", "--json").stdout)["entries"] == len(FIND_LINES)


def test_the_next_numbered_namespace_is_no_misspelling(cli, job, namespace, tmp_path):
    cli("import", write_database(tmp_path), namespace=f"{namespace}-week-22")
    assert "Did you mean" not in job("pass", CONVCACHE_NAMESPACE=f"{namespace}-week-23").stderr
