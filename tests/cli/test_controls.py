import json
import time

import pytest

from support.miopen import KEY, WINNER, write_database

RUNNER_UP = "ConvBinWinogradRxSf3x2"


@pytest.fixture(autouse=True)
def imported(cli, tmp_path):
    cli("import", write_database(tmp_path))


def parsed(result):
    return json.loads(result.stdout)


def statuses(cli, *options):
    return [c["status"] for c in parsed(cli("show", KEY, "--json", *options))[0]["candidates"]]


def count(cli):
    return parsed(cli("stats", "--json"))["entries"]


def test_pin_and_unpin(cli, tmp_path):
    cli("pin", KEY, "--name", "GemmFwdRest")
    assert "GemmFwdRest (algo_id 91), pinned" in cli("lookup", KEY).stdout
    assert "GemmFwdRest (pinned)" in cli("list").stdout
    assert statuses(cli) == ["behind the pin", "behind the pin", "served: pinned"]
    assert statuses(cli, "--max-workspace", "0")[2] == "pinned, but over the limit"

    cli("export", "--format", "miopen", "--output", "out")
    [exported] = (tmp_path / "out").iterdir()
    assert (
        f"{KEY}=GemmFwdRest:12.3457,3612672,miopenConvolutionFwdAlgoGEMM\n" in exported.read_text()
    )

    assert "Unpinned" in cli("unpin", KEY).stdout
    assert "had no pin" in cli("unpin", KEY).stdout
    assert statuses(cli)[0] == "served"


def test_pinning_an_algorithm_that_the_entry_lacks(cli):
    assert "no candidate 5" in cli("pin", KEY, "--algo-id", 5, status=1).stderr
    cli("pin", KEY, "--algo-id", 5, "--workspace", "1KiB")
    assert parsed(cli("lookup", KEY, "--json"))[0]["workspace"] == 1024


def test_block_says_how_many_entries_it_leaves_with_nothing(cli):
    said = cli("block", "--algo-id", 107).stdout
    assert "in 1 entry and the answer in 1, and leaves 0 with no alternative" in said
    assert parsed(cli("block", "--name", "GemmBwdRest", "--json")) == {
        "matching_entries": 1,
        "serving_entries": 1,
        "entries_with_no_alternative": 1,
        "frozen_copies": {},
        "jobs": [],
        "near": [],
        "dry_run": False,
    }
    assert statuses(cli)[:2] == ["withheld: blocked", "served"]
    assert f"withheld, so {RUNNER_UP} is served" in cli("pin", KEY, "--name", WINNER).stdout
    assert parsed(cli("environments", "--json"))[0]["blocks"] == ["107", "GemmBwdRest"]

    assert "The blocks there: 107, GemmBwdRest" in cli("unblock", "--name", WINNER, status=1).stderr
    cli("unblock", "--algo-id", 107)
    assert statuses(cli)[0] == "served: pinned"


def test_a_block_finds_the_environment_that_a_look_up_would(cli):
    where = ["--device", "H100", "--library", "cudnn", "--version", "9"]
    assert "makes a new one" in cli("record", KEY, *where, "--tag", "tf32=on", "--name", "A").stderr
    assert parsed(cli("block", "--name", "A", *where, "--json"))["matching_entries"] == 1
    assert "all withheld" in cli("lookup", KEY, *where, status=1).stdout


def test_a_failure_by_number_finds_the_named_solver(cli):
    assert f"now get {RUNNER_UP}" in cli("record", KEY, "--algo-id", 107, "--failed").stdout


@pytest.mark.parametrize(
    ("command", "left"),
    [
        (["forget", KEY], 2),
        (["forget", "--all"], 0),
        (["prune", "--unused-for", "0.01s"], 0),
        (["delete-namespace"], 0),
    ],
)
@pytest.mark.parametrize("consent", [{"input": "y\n"}, {}], ids=["answer", "flag"])
def test_a_command_that_deletes_asks_first(cli, namespace, command, left, consent):
    command = [*command, namespace] if command == ["delete-namespace"] else command
    time.sleep(0.02)
    for refusal in ("n\n", "\n", ""):
        assert "nothing was deleted" in cli(*command, input=refusal, status=1).stderr
    assert count(cli) == 3
    assert "Deleted" in cli(*command, *([] if consent else ["--yes"]), **consent).stdout
    assert count(cli) == left


def test_forgetting_everything_must_be_spelled_out(cli):
    assert "PROBLEM or --all" in cli("forget", "--yes", status=2).stderr
    cli("forget", "", "--yes", status=1)
    assert count(cli) == 3


def test_a_dry_run_only_counts(cli):
    time.sleep(0.02)
    assert cli("prune", "--unused-for", "0.01s", "--dry-run").stdout == "Would delete 3 entries.\n"
    assert cli("prune", "--unused-for", "90d").stdout == "Deleted 0 entries.\n"
    assert "is empty" in cli("prune", "--unused-for", "90d", namespace="absent").stderr
    assert "with its unit" in cli("prune", "--unused-for", "90", status=2).stderr
    assert count(cli) == 3


def test_freeze(cli, namespace, tmp_path):
    name = namespace + "-v1"
    assert "Froze 3 entries" in cli("freeze", name).stdout
    assert {"name": name, "entries": 3, "frozen": True} in parsed(cli("namespaces", "--json"))
    assert WINNER in cli("lookup", KEY, namespace=name).stdout
    assert "is frozen" in cli("import", write_database(tmp_path), namespace=name, status=1).stderr
    assert "no namespace" in cli("delete-namespace", name + "x", "--yes", status=1).stderr
