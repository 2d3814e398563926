import json
import re
import shlex

import click
import pytest
from click.testing import CliRunner
from rich.console import Console

from convcache import Environment, Measurement, Problem
from convcache._cli import main, options, output
from support.miopen import KEY, WINNER, write_database
from support.samples import ENV, conv, timed

SHAPES = ["--input", "32x64x56x56", "--filter", "64,64,3,3", "--padding", "1", "--dtype", "f16"]
DRIVER = "MIOpenDriver convfp16 -n 32 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -p 1 -q 1 --forw 1"


@pytest.fixture
def imported(cli, tmp_path):
    cli("import", write_database(tmp_path))


def parsed(result):
    return json.loads(result.stdout)


@pytest.mark.usefixtures("imported")
class TestLookup:
    @pytest.mark.parametrize(
        "problem",
        [[KEY], SHAPES, [DRIVER], DRIVER.split(), [conv(dtype="f16").fingerprint.hex()[:12]]],
    )
    def test_a_problem_can_be_named_in_any_way(self, cli, problem):
        assert cli("lookup", *problem).stdout == (
            "forward f16 NCHW 32x64x56x56 * 64x64x3x3 padding=1x1\n"
            f"  algorithm   {WINNER} (algo_id 107)\n"
            "  time        125 us\n"
            "  workspace   25 MiB (26,214,400 bytes)\n"
            "  no scratch  ConvBinWinogradRxSf3x2\n"
        )

    def test_a_limit_and_json(self, cli):
        [found] = parsed(cli("lookup", *DRIVER.split(), "--max-workspace", "24MiB", "--json"))
        assert (found["name"], found["seconds"], found["workspace"]) == (
            "ConvBinWinogradRxSf3x2",
            250e-6,
            0,
        )
        assert found["config"]["algorithm"] == {"algo_id": "37", "workspace_size": "0"}

    def test_a_driver_line_may_name_three_problems(self, cli):
        found = parsed(cli("lookup", DRIVER.replace("--forw 1", ""), "--json", status=1))
        assert [result["miss"] for result in found] == [None, "not_tuned", "not_tuned"]

    @pytest.mark.parametrize(
        ("arguments", "miss", "words"),
        [
            ([KEY, "--device", "gfx942"], "unknown_environment", "--device gfx90a68"),
            ([KEY.replace("FP16", "BF16")], "not_tuned", "not tuned in gfx90a68"),
            (
                ["2-1-1-5x5-8-1-1-4-0x0-1x1-1x1-0-NCHW-FP32-B", "--max-workspace", "0"],
                "nothing_fits",
                "the smallest workspace is 64 B",
            ),
        ],
    )
    def test_a_miss_says_why(self, cli, arguments, miss, words):
        assert words in cli("lookup", *arguments, status=1).output
        assert parsed(cli("lookup", *arguments, "--json", status=1))[0]["miss"] == miss

    @pytest.mark.parametrize(
        ("arguments", "status", "words"),
        [
            ([], 2, "give a PROBLEM"),
            ([KEY, "--dtype", "f16"], 2, "not both"),
            ([KEY, "--max-workspce", "0"], 2, "--max-workspace"),
            ([*DRIVER.split(), "--namespace", "x"], 2, "before the command"),
            ([KEY, "--max-workspace", "512Q"], 2, "512MiB"),
            (["--input", "1x2", "--filter", "1x2"], 1, "input needs 3 to 5"),
            ([*SHAPES, "--dtype", "16"], 1, "dtype must be one of"),
            (["conv --batch_size 1"], 1, "no MIOpenDriver flag"),
            (["ffffffff"], 1, "no entry with the id"),
        ],
    )
    def test_a_mistake_is_named(self, cli, arguments, status, words):
        assert words in cli("lookup", *arguments, status=status).stderr


class TestEnvironments:
    @pytest.fixture
    def several(self, cache):
        environments = [
            ENV,
            Environment(ENV.device, "cudnn"),
            Environment("cpu", "x", "1", {"t": "2"}),
        ]
        environments.append(Environment("cpu", "x", "1"))
        for algo_id, environment in enumerate(environments):
            cache.record(environment, conv(dtype="f16"), [timed(algo_id, 1.0)])

    def test_the_options_that_an_ambiguous_call_lists_each_pick_one(self, cli, several):
        choices = cli("lookup", KEY, status=1).stderr.splitlines()[1:]
        picked = [parsed(cli("lookup", KEY, "--json", *shlex.split(line))) for line in choices]
        assert sorted(found["algo_id"] for [found] in picked) == [0, 1, 2, 3]

    def test_one_option_is_enough_where_one_matches(self, cli, several):
        assert parsed(cli("lookup", KEY, "--json", "--version", "9.23.0"))[0]["algo_id"] == 0

    def test_they_are_listed(self, cli, several):
        assert parsed(cli("environments", "--json"))[3] == {
            "device": "cpu",
            "library": "x",
            "version": "1",
            "tags": {"t": "2"},
            "entries": 1,
            "blocks": [],
            "block_details": [],
        }
        assert cli("environments").stdout.splitlines()[-1].split() == ["cpu", "x", "1", "t=2", "1"]


class TestRecord:
    def test_it_makes_an_environment_and_then_finds_it(self, cli, cache):
        assert "--device and --library" in cli("record", KEY, "--name", "a", status=1).stderr
        where = ["--device", ENV.device, "--library", ENV.library, "--version", ENV.version]
        run = ["--algo-id", 28, "--knob", "2=4", "--time", "41us", "--workspace", "25MiB"]
        assert "It is served 28{k2=4}" in cli("record", *SHAPES, *where, *run).stdout
        assert parsed(cli("record", KEY, *run, "--json"))["changed"] is False
        answer = cache.lookup(ENV, conv(dtype="f16"))
        assert (answer.seconds, answer.workspace) == (41e-6, 25 << 20)

    def test_a_failure_withholds(self, cli, imported):
        assert f"Withheld {WINNER} for" in cli("record", KEY, "--name", WINNER, "--failed").stdout
        assert "reported a wrong result" in cli("show", KEY).stdout
        assert parsed(cli("lookup", KEY, "--json"))[0]["name"] == "ConvBinWinogradRxSf3x2"

    @pytest.mark.parametrize(
        ("arguments", "status", "words"),
        [
            ([KEY], 2, "--name or --algo-id"),
            ([KEY, "--name", "a", "--time", "41"], 2, "with its unit"),
            ([KEY, "--name", "a", "--workspace", str(2**64)], 2, "past the limit"),
            ([KEY, "--algo-id", 2**64], 1, "--algo-id"),
            (["conv -n 1", "--name", "a"], 1, "several directions"),
        ],
    )
    def test_a_mistake_is_named(self, cli, imported, arguments, status, words):
        assert words in cli("record", *arguments, status=status).stderr


@pytest.mark.usefixtures("imported")
class TestBrowsing:
    def test_show_draws_bars_with_workspaces(self, cli):
        rows = cli("show", KEY, "--max-workspace", "4MiB").stdout.splitlines()[-3:]
        assert [row.count("\N{BLACK SQUARE}") for row in rows] == [4, 8, 19]
        assert [row.split()[4:] for row in rows] == [
            ["25", "MiB", "1", "over", "the", "limit"],
            ["0", "B", "1", "served"],
            ["3.445", "MiB", "1", "49.38x", "the", "time"],
        ]

    def test_in_a_narrow_terminal_a_name_stands_above_its_bar(self, cli, monkeypatch):
        monkeypatch.setattr(output, "console", lambda **_: Console(width=80))
        lines = [line.split() for line in cli("show", KEY).stdout.splitlines()]
        assert lines[5:8] == [
            [WINNER, "125", "us", "25", "MiB", "1"],
            ["\N{BLACK SQUARE}" * 4],
            ["served"],
        ]

    def test_show_as_json(self, cli):
        [entry] = parsed(cli("show", KEY, "--json"))
        assert [candidate["served"] for candidate in entry["candidates"]] == [True, False, False]
        assert "not tuned" in cli("show", KEY + "_x", status=1).stderr

    @pytest.mark.parametrize(
        ("where", "algorithms"),
        [
            (["--kind", "opaque"], ["GemmBwdRest"]),
            (["--dtype", "F16"], [WINNER]),
            (["--algorithm", "GemmWrwUniversal"], ["GemmWrwUniversal"]),
            (["--dtype", "bf16"], []),
        ],
    )
    def test_list_filters(self, cli, where, algorithms):
        assert [row["algorithm"] for row in parsed(cli("list", "--json", *where))] == algorithms

    def test_a_table_says_that_it_is_cut_and_json_is_whole(self, cli, cache):
        cache.record_many(ENV, [(Problem.opaque(str(n)), []) for n in range(1100)])
        table = cli("list", "--library", "cudnn")
        assert (table.stdout.count("opaque"), "first 50" in table.stderr) == (50, True)
        assert len(parsed(cli("list", "--library", "cudnn", "--json"))) == 1100

    def test_stats(self, cli):
        cli("lookup", DRIVER.replace("--forw 1", ""), status=1)
        stats = parsed(cli("stats", "--json"))
        assert (stats["entries"], stats["hits"], stats["misses"]) == (3, 1, 2)
        assert cli("stats").stdout.splitlines()[-1].split()[:6] == [
            "total",
            "3",
            "1",
            "0",
            "2",
            "33.3%",
        ]


def test_text_from_users_is_neither_markup_nor_escape_codes(cli, cache):
    text = "[/bold]:smile:\x1b[2J"
    cache.record(
        Environment(text, text, text, {text: text}), Problem.opaque(text), [Measurement(name=text)]
    )
    problem = ["--variant", text]
    for command in (
        ["list"],
        ["environments"],
        ["stats"],
        ["show", *problem],
        ["lookup", *problem],
    ):
        printed = cli(*command).output
        assert "[/bold]:smile:\\x1b[2J" in printed
        assert "\x1b" not in printed
    assert "\x1b" not in cli("list", "--device", "other", status=1).output


def test_with_no_server_a_command_says_so(cli, tmp_path):
    result = cli("stats", address=f"unix:{tmp_path}/nobody", status=1)
    assert result.stderr.startswith("Error: the convcache server at unix:")


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 512 << 20), ("1.5 gib", 3 << 29), ("2MB", 2_000_000), ("0", 0), ("4096B", 4096)],
)
def test_sizes(text, size):
    assert options.size_type(text) == size


@pytest.mark.parametrize("text", ["", "-1", "1,5GiB", "5X", "nan", "1e99"])
def test_bad_sizes(text):
    with pytest.raises(click.BadParameter):
        options.size_type(text)


@pytest.mark.parametrize("text", ["41us", "41 \N{MICRO SIGN}s", "0.041ms", "4.1e-5s"])
def test_times(text):
    assert options.seconds_type(text) == 41e-6


@pytest.mark.parametrize("empty", [{"namespace": ""}, {"address": ""}])
def test_an_empty_namespace_or_server_does_not_mean_the_default(cli, empty):
    assert "cannot be empty" in cli("forget", "--all", "--yes", status=1, **empty).stderr


def test_the_help_lists_every_command():
    listed = re.findall(r"(?m)^  ([a-z][a-z-]+)  ", CliRunner().invoke(main, ["--help"]).stdout)
    assert sorted(listed) == sorted(main.commands)
