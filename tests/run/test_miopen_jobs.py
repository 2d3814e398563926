import json

import pytest

from support.miopen import FIND_DB, FIND_LINES, KEY, PERF_DB, PERF_LINES, WINNER, write_database
from support.processes import Server
from support.samples import eventually

OTHER_BUILD = "gfx942130.HIP.3_6_0_def.ufdb.txt"


def count(cli):
    return json.loads(cli("stats", "--json").stdout)["entries"]


def test_eight_ranks_on_one_host_then_a_job_on_another_finds_everything(start, job, tmp_path):
    ranks = [start("find(1)", "wait()", f"find({10 + rank})") for rank in range(8)]
    for rank in ranks:
        rank.until_it_waits()
    for rank in ranks:
        rank.resume()
    assert [rank.finish().said for rank in ranks] == [[["tuned", "ConvFresh"]]] * 8

    elsewhere = {"HOME": tmp_path / "empty", "CONVCACHE_FOLDER": tmp_path / "other-host"}
    later = job("for batch in (1, *range(10, 18)): find(batch)", **elsewhere)
    assert later.said == [["hit", "ConvFresh"]] * 9
    assert (later.moved, later.stderr.count("\n")) == ((9, 0), 1)


def test_an_echo_is_no_vote_even_in_a_line_that_grew(cli, job, sources, tmp_path):
    cli("import", write_database(tmp_path), write_database(tmp_path, PERF_DB, PERF_LINES))
    assert job("find(32)").moved == (4, 0)
    assert sources() == {"sha256"}

    grow = "text.replace('GemmFwdRest', 'ConvNew:7,0,miopenConvolutionFwdAlgoDirect;GemmFwdRest')"
    rewrite = ["path = DATABASE / FIND_DB", "text = path.read_text()", f"path.write_text({grow})"]
    assert job(*rewrite).moved == (4, 1)
    [shown] = json.loads(cli("show", KEY, "--json").stdout)
    assert [len(candidate["samples"]) for candidate in shown["entry"]["candidates"]] == [1] * 4


@pytest.mark.parametrize("named", [False, True])
def test_it_starts_from_the_users_own_database_and_leaves_that_alone(cli, job, tmp_path, named):
    cli("import", write_database(tmp_path))
    own = tmp_path / ("mine" if named else "home/.config/miopen")
    own.mkdir(parents=True)
    lines = [
        KEY.replace("-32-", f"-{n}-") + "=Mine:0.01,0,miopenConvolutionFwdAlgoFFT" for n in (32, 2)
    ]
    (own / FIND_DB).write_text("\r\n".join(lines))
    (own / "batchnorm_gfx90a68.udb.txt").write_text("kept")
    (own / f"{FIND_DB}.time").write_text("123")
    before = {path: path.read_bytes() for path in own.iterdir()}

    where = {"MIOPEN_USER_DB_PATH": own} if named else {}
    run = job("find(32)", "find(2)", "find(3)", "say(*sorted(os.listdir(DATABASE)))", **where)
    assert run.said[:3] == [["hit", WINNER], ["hit", "Mine"], ["tuned", "ConvFresh"]]
    assert run.said[3] == ["batchnorm_gfx90a68.udb.txt", FIND_DB]
    assert run.moved == (3, 2)
    assert {path: path.read_bytes() for path in own.iterdir()} == before


def test_the_users_lines_count_as_an_import_and_fill_the_gaps_of_a_perf_db(
    cli, job, sources, tmp_path
):
    cli("import", write_database(tmp_path, PERF_DB, PERF_LINES))
    (tmp_path / "own").mkdir()
    write_database(tmp_path / "own")
    key = PERF_LINES[0].partition("=")[0]
    write_database(tmp_path / "own", PERF_DB, [f"{key}={WINNER}:stale;Mine:7,7"])
    own = {"MIOPEN_USER_DB_PATH": tmp_path / "own"}
    assert job("find(32)", options=["--library", "xla"], **own).moved[1] == 0
    run = job(f"say((DATABASE / {PERF_DB!r}).read_text())", **own)
    assert run.said == [[PERF_LINES[0] + ";Mine:7,7\n"]]
    assert (run.moved[1], sources()) == (4, {"sha256"})


def test_a_job_that_outlives_its_wrapper_keeps_its_database(start, job):
    orphan = start("find(1)", "say(DATABASE)", "wait()", "find(1)")
    _, its_own = orphan.until_it_waits()
    orphan.process.kill()
    orphan.process.wait()
    assert job("say(DATABASE)").said != [its_own]
    orphan.resume()
    assert json.loads(orphan.process.stdout.readline()) == ["hit", "ConvFresh"]


def test_it_pulls_every_user_environment_unless_narrowed(cli, job, tmp_path):
    names = FIND_DB, OTHER_BUILD, "gfx90a68.HIP.fdb.txt"
    cli("import", *(write_database(tmp_path, name) for name in names))
    cli("record", KEY, "--name", "A", "--device", "a/b", "--library", "miopen", "--version", "1")
    listing = "say(*sorted(os.listdir(DATABASE)))"
    assert job(listing).said == [[FIND_DB, OTHER_BUILD]]
    assert job(listing, options=["--device", "gfx942130"]).said == [[OTHER_BUILD]]
    assert "no environment matches" in job(listing, options=["--device", "none"]).stderr
    cli("forget", "--all", "--yes", "--device", "gfx942130")
    assert job(listing).said == [[FIND_DB]]


def test_results_are_pushed_while_the_job_runs_but_never_half_a_line(cli, start):
    first, rest = PERF_LINES[0][:-9], PERF_LINES[0][-9:] + "\n"
    run = start(
        f"append({first!r}, {PERF_DB!r})", "find(1)", "wait()", f"append({rest!r}, {PERF_DB!r})"
    )
    eventually(lambda: count(cli))
    assert count(cli) == 1
    run.resume()
    assert run.finish().moved == (0, 2)
    cli("export", "--format", "miopen", "--output", "out")
    with open(f"out/{PERF_DB}") as exported:  # noqa: PTH123
        assert exported.read() == first + rest


def test_a_bad_line_is_named_and_the_others_are_pushed(job):
    run = job("append(KEY + '=nonsense\\n')", "find(1)")
    assert f"{FIND_DB}:1: 'nonsense' is not" in run.stderr
    assert run.moved == (0, 1)


def test_an_outage_costs_nothing_but_time(cli, job, sqlite_url, tmp_path):
    with Server(sqlite_url) as server:
        there = {"CONVCACHE_SERVER": server.address}
        cli("import", write_database(tmp_path, lines=FIND_LINES[:1]), address=server.address)
        job("pass", **there)
        server.kill()
        run = job("find(32)", "find(1)", **there)
        assert run.said == [["hit", WINNER], ["tuned", "ConvFresh"]]
        assert run.stderr.count("is unavailable") == 1
        assert run.last_line.startswith(
            "MIOpen: 1 search, 1 entry pulled. Kept 1 result on this host until the server is back."
        )
        assert job("find(1)", **there).said == [["hit", "ConvFresh"]]

        server.start()
        run = job("find(1)", **there)
        assert (run.said, run.moved) == ([["hit", "ConvFresh"]], (2, 1))


def test_a_frozen_namespace_serves_and_takes_nothing(cli, job, namespace, tmp_path):
    cli("import", write_database(tmp_path))
    cli("freeze", f"{namespace}-v1")
    frozen = {"CONVCACHE_NAMESPACE": f"{namespace}-v1"}
    run = job("find(32)", "find(1)", **frozen)
    assert "frozen" in run.stderr
    assert run.last_line.startswith("MIOpen: 1 search, 3 entries pulled. The server refused 1 ")
    again = job("find(1)", **frozen)
    assert again.said == [["hit", "ConvFresh"]]
    assert (again.moved, again.stderr.count("\n")) == ((4, 0), 1)


def test_it_warns_when_the_job_picks_a_blocked_solver(cli, job, tmp_path):
    cli("import", write_database(tmp_path))
    for name in ("ConvBad", "ConvSlow"):
        cli("block", "--name", name)
    assert "blocked" not in job("find(1)").stderr
    assert "picked ConvBad, which is blocked" in job("find(2, 'ConvBad')").stderr
