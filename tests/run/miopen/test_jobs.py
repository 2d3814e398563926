"""What a job is told that it gained, and what the server keeps of that."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

import convcache
from convcache import Problem
from support.processes import Server, new_token
from support.samples import eventually

TRAIN = ["--job", "train"]


def as_json(cli, *arguments):
    return json.loads(cli(*arguments, "--json").stdout)


def test_the_last_line_the_report_and_the_server_agree(job, cli, host, tmp_path):
    cold = job("find(1), find(2)", options=TRAIN)
    assert re.fullmatch(
        r"MIOpen: 0 hits, 2 searches. Spent .* searching. Stored 2 results.", cold.last_line
    )
    warm = job("find(1), find(2), find(3)", options=[*TRAIN, "--report", "r.json"], **host(1))
    assert re.match(r"MIOpen: 2 hits, 1 search. Saved [\d.]+ s, and spent ", warm.last_line)

    report = json.loads((tmp_path / "r.json").read_text())
    listed = [(each["outcome"], each["algorithm"]) for each in report["problems"]]
    assert listed == [(how.removesuffix("ed"), solver) for how, solver in warm.said]
    found, stats = as_json(cli, "jobs", "train"), as_json(cli, "stats")
    assert [(run["hosts"], run["state"]) for run in found["history"]] == [
        (["host-1"], "succeeded"),
        (["host-0"], "succeeded"),
    ]
    for counts in (found, stats):
        assert (counts["hits"], counts["searches"], counts["misses"]) == (2, 3, 0)
        assert counts["seconds_saved"] == pytest.approx(report["seconds_saved"])
    assert all(solver in cli("jobs", "train").stdout for _, solver in warm.said)
    assert "Did you mean 'train'?" in cli("jobs", "trian", status=1).stderr


def test_a_search_that_miopen_would_have_kept_is_saved_once_on_each_host(job, host):
    job("find(1)")
    assert "Saved" not in job("find(1)").last_line
    assert ["Saved" in job("find(1)", **host(1)).last_line for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    ("call", "settings", "cause"),
    [
        ("find(2)", {}, "stored for other batch sizes"),
        ("find(1, (64, 14, 14))", {}, "stored for other spatial sizes"),
        ("find(1, dtype='f16')", {}, "stored with the type f32"),
        ("find(1)", {"MIOPEN_DEBUG_CONV_FFT": 0}, None),
    ],
)
def test_causes(job, call, settings, cause):
    job("find(1)")
    assert re.findall(r"Main cause: (.*?)\.$", job(call, **settings).last_line) == [cause] * bool(
        cause
    )


def test_a_new_version_is_named_as_the_cause(job, cli, cache, stored, host):
    job("find(1)")
    new, text = stored.environment, cli("export", "--output", "-").stdout
    Path("old.jsonl").write_text(text.replace(new.version, "3_0_0_old"))
    cache.forget(new)
    cli("import", "old.jsonl")
    cause = f"MIOpen {new.version} is new here; 3_0_0_old has these problems"
    assert job("find(1)", options=TRAIN, **host(1)).last_line.endswith(f"Main cause: {cause}.")
    assert as_json(cli, "jobs", "train")["run"]["causes"] == {cause: 1}


def test_a_service_is_listed_while_it_runs(start, cli):
    running = start("find(1)", "wait()", options=["--job", "serve"])
    running.until_it_waits()
    eventually(lambda: [each["run"]["state"] for each in as_json(cli, "jobs")] == ["running"])
    running.finish()
    assert "succeeded" in cli("jobs", "--since", "1h").stdout


def test_list_export_and_wanted_take_only_a_jobs_problems(job, cli, cache, stored):
    job("find(1), find(2)", options=TRAIN)
    job("find(3)", options=["--job", "other"])
    assert len(as_json(cli, "list", "--job", "train")) == 2
    cli("export", "--job", "train", "--output", "image.jsonl")
    problems = sorted((Problem(each.problem) for each in stored.entries), key=str)
    found = convcache.load("image.jsonl").lookup_many(where := stored.environment, problems)
    assert [each is not None for each in found] == [True, True, False]
    cli("wanted", "--like-version", where.version, "--version", "9", "--job", "other", "--queue")
    [wanted] = cache.wanted(replace(where, version="9"))
    assert Problem(wanted.problem) == problems[2]


def test_a_report_needs_no_server(job, cli, nobody, tmp_path):
    job("find(1), find(2, dtype='f16')")
    cli("export", "--output", "image.jsonl")
    options = "--snapshot", "image.jsonl", "--report", "r.json"
    job("find(1), Conv(1, dtype='f16').immediate()", options=options, CONVCACHE_SERVER=nobody)
    problems = json.loads((tmp_path / "r.json").read_text())["problems"]
    assert [(each["outcome"], each["cause"]) for each in problems] == [
        ("hit", None),
        ("miss", "stored for other batch sizes"),
    ]


def test_a_reader_is_recorded_without_its_secrets_in_a_few_calls(job, sqlite_url, tmp_path):
    with Server(sqlite_url, "--auth", "token") as server:
        writer, reader = (new_token(sqlite_url, role) for role in ("write", "read"))
        there = {"CONVCACHE_SERVER": server.address, "CONVCACHE_NAMESPACE": "default"}
        job("[find(n) for n in range(1, 13)]", CONVCACHE_TOKEN=writer, **there)
        before = server.metrics
        secrets = {"MASTER_ADDR": "SECRET", "KEY": "SECRET", "CONVCACHE_TOKEN": reader}
        job("[find(n) for n in range(1, 13)]", "'SECRET'", options=TRAIN, **there | secrets)
        added = server.metrics - before
        assert sum(n for (name, *_), n in added.items() if name == "convcache_calls_total") <= 10
        with convcache.connect(server.address, token=reader) as cache:
            assert len(list(cache.entries(cache.environments()[0], job="train"))) == 12
    assert not any(b"SECRET" in path.read_bytes() for path in tmp_path.glob("convcache.db*"))
