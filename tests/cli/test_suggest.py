import json

import pytest

from convcache import Measurement
from support.samples import ENV, conv, timed

SHAPES = "--input", "16x64x56x56", "--filter", "64x64x3x3", "--padding", "1"


@pytest.fixture(autouse=True)
def tuned(cache):
    cache.record(ENV, conv(8), [timed(28, 1e-3, 1024), Measurement(name="[red]fft", seconds=2e-3)])


def test_it_prints_the_guesses_and_what_is_behind_them(cli):
    lines = [" ".join(line.split()) for line in cli("suggest", *SHAPES).stdout.splitlines()]
    assert lines[1] == "guess confidence workspace (estimate) neighbours from"
    assert lines[3:5] == [
        "28 85% 2 KiB 1 this environment",
        "[red]fft 0% unknown 1 this environment",
    ]
    assert lines[-1] == f"{conv(8)} 1.2 1 ms 1.00x"


def test_a_version_that_has_no_entries_can_be_asked_about(cli):
    where = "--version", "10"
    assert "version '9.23.0'" in cli("suggest", *SHAPES, *where).stdout
    [report] = json.loads(cli("suggest", *SHAPES, *where, "--json").stdout)
    [guess] = report["suggestions"]
    assert (report["environment"]["version"], guess["environment"]["version"]) == ("10", "9.23.0")
    assert guess["neighbours"][0]["fingerprint"] == conv(8).fingerprint.hex()
    assert "10" not in cli("environments").stdout.split()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((*SHAPES, "--dtype", "f16"), "on a similar problem"),
        ((*SHAPES, "--max-workspace", "1KiB"), "over the limit"),
        ((*SHAPES, "--device", "typo", "--library", "cudnn", "--version", "1"), "in any version"),
        (("--variant", "key"), "opaque"),
    ],
)
def test_no_guess_is_a_miss_with_a_cause(cli, arguments, cause):
    assert cause in cli("suggest", *arguments, status=1).stdout.partition("no guess")[2]
    assert json.loads(cli("suggest", *arguments, "--json", status=1).stdout)[0]["suggestions"] == []
