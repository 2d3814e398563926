"""`sources`, `history`, `wanted`, and `--source` in the controls."""

import json
from dataclasses import replace

import pytest

from convcache import BadRequestError, Environment, Problem
from support.samples import ENV, Tuner, conv, timed

HOSTILE = "[red]bro\x1bken"


@pytest.fixture(autouse=True)
def filled(connect):
    connect(source="good").get_or_tune_many(ENV, [conv(1), conv(2)], Tuner())
    connect(source=HOSTILE).record_many(ENV, [(conv(n), [timed(2, 1.9e-9)]) for n in (2, 3)])


def rows(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines()[2:]]


def test_a_broken_host_is_found_and_undone(cli):
    assert rows(cli("sources")) == [
        "[red]bro\\x1bken 2 0 2 1 1.05e+09x 1.9 ns",
        "good 4 0 1 1 - 1 s",
    ]
    assert json.loads(cli("sources", "--library", "cudnn", "--json").stdout)[0]["name"] == HOSTILE
    assert len(rows(cli("list", "--source", HOSTILE))) == 2

    what = "2 samples of 2 entries: 1 answer changed, and 1 lost"
    assert cli("forget", "--source", HOSTILE, "--dry-run").stdout == f"Would remove {what}.\n"
    assert "nothing was deleted" in cli("forget", "--source", HOSTILE, input="n", status=1).stderr
    assert (
        cli("forget", "--source", HOSTILE, "--library", "cudnn", "--yes").stdout
        == f"Removed {what}.\n"
    )
    assert "has no samples" in cli("forget", "--source", HOSTILE).stderr
    assert cli("forget", "--all", "--dry-run").stdout == "Would delete 2 entries.\n"
    assert len(rows(cli("list"))) == 2


def test_a_source_is_blocked_and_unblocked(cli):
    assert json.loads(cli("block", "--source", "good", "--json").stdout)["samples"] == 4
    assert rows(cli("sources"))[-1] == "good (blocked) 0 0 0 0 - -"
    record = "record", "--variant", "k", "--name", "a", "--source", "good"
    assert "the source 'good' is blocked" in cli(*record, status=1).stderr
    assert "Those that are: good" in cli("unblock", "--source", "god", status=1).stderr
    cli("unblock", "--source", "good")
    cli(*record)


def test_an_import_says_what_a_block_left_out(cli):
    cli("export", "--output", "saved.jsonl")
    assert cli("import", "saved.jsonl").stderr == ""
    cli("block", "--source", "good")
    assert " ".join(cli("import", "saved.jsonl").stderr.split()) == (
        "The source 'good' is blocked here. Its samples of 2 entries were left out."
    )
    assert rows(cli("sources"))[-1] == "good (blocked) 0 0 0 0 - -"


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["forget", "--source", "a", "--all"], 2),
        (["forget", "--source", "", "--yes"], 1),
        (["block", "--source", ""], 1),
        (["block", "--source", "a", "--name", "b"], 2),
        (["block", "--source", "a", "--device", "b"], 2),
        (["wanted", "--queue"], 2),
        (["wanted", "--like-version", "9.23.0"], 2),
        (["wanted", "--like-version", "8", "--version", "10"], 1),
        (["tune", "--follow"], 2),
        (["tune", "--wanted", "shapes.txt"], 2),
        (["tune", "--wanted", "--library", "miopen", "--program", "/nonexistent"], 1),
        (["tune", "--wanted", "--library", "miopen", "--program", "'"], 1),
    ],
)
def test_a_wrong_command_changes_nothing(cli, command, status):
    cli(*command, status=status)
    assert len(rows(cli("sources"))) == 2


def test_history_takes_a_problem_in_any_form_even_after_its_environment_is_gone(cli):
    key = conv(2).fingerprint.hex()
    shapes = "--input", "2x64x56x56", "--filter", "64x64x3x3", "--padding", 1
    changed, tuned = rows(cli("history", *shapes))
    assert (
        f"anyone at 127.0.0.1 record from [red]bro\\x1bken {conv(2)} 1 (1 s) -> 2 (1.9 ns)"
        in changed
    )
    assert tuned.endswith(f"tune from good {conv(2)} nothing -> 1 (1 s) {ENV}")
    assert "These are the newest 1." in cli("history", "--limit", 1).stderr

    cli("forget", "--all", "--yes")
    assert rows(cli("history", key[:12])) == rows(cli("history", *shapes)) == [changed, tuned]
    newest, *older = json.loads(cli("history", "--json").stdout)
    assert (newest["action"], newest["entries"], newest["after"]) == ("forget", 3, None)
    assert [each["after"]["algorithm"] for each in older if each["fingerprint"] == key] == [
        "2",
        "1",
    ]
    assert cli("history", "--library", "miopen").stdout == "Nothing has changed.\n"


def test_wanted_covers_environments_with_no_entries_and_prints_driver_lines(cli, cache):
    amd = Environment("gfx942130", "miopen", "3_6_0")
    cache.want(amd, {conv(7, dtype="f16"): 3, Problem.opaque("fusion"): 9})
    assert [row.split(" / ")[0] for row in rows(cli("wanted", "--limit", 3))][:2] == [
        "opaque fusion missed 9 gfx942130",
        f"{conv(7, dtype='f16')} missed 3 gfx942130",
    ]
    reasons = [each["reason"] for each in json.loads(cli("wanted", "--json").stdout)]
    assert reasons == ["missed"] * 2 + ["second opinion"] * 3
    lines = cli("wanted", "--library", "miopen", "--driver-lines")
    assert lines.stdout == (
        "MIOpenDriver convfp16 -n 7 -c 64 -k 64 -H 56 -W 56 -y 3 -x 3 -p 1 -q 1 -u 1 -v 1 -l 1 -j 1"
        " -m conv -g 1 -F 1\n"
    )
    assert "Left out 1 problem" in lines.stderr
    assert cli("wanted", "--library", "xla").stdout == "No environment matches.\n"


def test_what_an_upgrade_lacks_is_listed_and_queued(cli, cache):
    upgrade = "wanted", "--version", "10", "--like-version", ENV.version
    assert len(rows(cli(*upgrade))) == 3
    assert cache.wanted(replace(ENV, version="10")) == []
    assert cli(*upgrade, "--queue").stdout.startswith("Queued 3 problems for")
    assert len(cache.wanted(replace(ENV, version="10"))) == 3


def test_an_upgrade_may_change_a_tag_too(cli, cache):
    def image(version, cuda, threads="1"):
        return Environment("A100", "torch", version, {"cuda": cuda, "threads": threads})

    cache.record(image("1", "12"), conv(1), [timed(1, 1.0)])
    cache.record(image("1", "12", threads="4"), conv(4), [timed(1, 1.0)])
    upgrade = "wanted", "--library", "torch", "--like-version", 1, "--version", 2, "--queue"
    assert "2 environments match" in cli(*upgrade, "--tag", "cuda=13", status=1).stderr
    cli(*upgrade, "--tag", "cuda=13", "--tag", "threads=4")
    [queued] = cache.wanted(image("2", "13", threads="4"))
    assert Problem(queued.problem) == conv(4)
    with pytest.raises(BadRequestError, match="2 environments"):
        cache.wanted(image("2", "13", threads="8"), like_version="1")
