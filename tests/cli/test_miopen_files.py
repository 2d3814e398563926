import bz2
import gzip
import json

import pytest

from convcache import Environment, Measurement, Problem
from convcache._core import limits
from support.miopen import FIND_DB, FIND_LINES, KEY, PERF_DB, PERF_LINES, WINNER, write_database
from support.samples import conv

TEXT = "".join(line + "\n" for line in FIND_LINES)
MIOPEN = Environment("gfx90a68", "miopen", "3_2_0_abc")


def test_an_import_answers_descriptors(cli, cache, tmp_path):
    assert (
        "3 entries into gfx90a68 / miopen / 3_2_0_abc"
        in cli("import", write_database(tmp_path)).stdout
    )
    answer = cache.lookup(MIOPEN, conv(dtype="f16"))
    assert (answer.name, answer.seconds, answer.workspace) == (WINNER, 125e-6, 25 << 20)
    assert (answer.config.algorithm.algo_id, answer.config.algorithm_no_scratch.algo_id) == (
        107,
        37,
    )


def test_both_databases_come_back_letter_for_letter(cli, tmp_path):
    cli("import", write_database(tmp_path), write_database(tmp_path, PERF_DB, PERF_LINES))
    cli("export", "--format", "miopen", "--output", "out")
    exported = {p.name: sorted(p.read_text().splitlines()) for p in (tmp_path / "out").iterdir()}
    assert exported == {FIND_DB: sorted(FIND_LINES), PERF_DB: PERF_LINES}


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("", TEXT.encode()),
        ("", TEXT.replace("\n", "\r\n").encode()),
        ("", TEXT.encode("utf-8-sig")),
        ("", ("\n \n" + TEXT.replace("\n", " \n\n")).encode()),
        ("", TEXT.rstrip().encode()),
        (".bz2", bz2.compress(TEXT.encode("utf-8-sig"))),
        (".gz", gzip.compress(TEXT.encode())),
    ],
    ids=["same", "crlf", "bom", "blank-lines", "no-last-newline", "bz2", "gz"],
)
def test_the_same_file_saved_another_way_changes_nothing(cli, tmp_path, suffix, content):
    cli("import", write_database(tmp_path))
    before = cli("export", "--output", "-").stdout
    (tmp_path / (FIND_DB + suffix)).write_bytes(content)
    [report] = json.loads(cli("import", "--json", FIND_DB + suffix).stdout)
    assert (report["entries"], report["changed"], report["opaque"]) == (3, 0, 1)
    assert cli("export", "--output", "-").stdout == before


def test_bad_lines_are_reported_and_good_ones_imported(cli, tmp_path):
    bad = [b"", b"garbage", KEY.encode() + b"=A:1e999,0,miopenConvolutionFwdAlgoFFT", b"\xff\xfe"]
    (tmp_path / FIND_DB).write_bytes(b"\n".join([*bad, *map(str.encode, FIND_LINES[1:])]))
    result = cli("import", FIND_DB, status=1)
    assert sorted(result.stderr.splitlines()) == [
        f"{FIND_DB}:2: the line is not KEY=ITEM;ITEM;...",
        f"{FIND_DB}:3: measurements[0].seconds must be a finite number",
        f"{FIND_DB}:4: not ASCII text. Is the file UTF-16, or compressed and renamed?",
    ]
    assert len(json.loads(cli("list", "--json").stdout)) == 2


def test_a_flood_of_bad_lines_is_counted_not_printed(cli, tmp_path):
    result = cli("import", write_database(tmp_path, lines=["junk"] * 500), status=1)
    assert len(result.stderr.splitlines()) == 100
    assert "500 bad lines" in result.stdout


def test_a_renamed_file_asks_for_its_device(cli, cache, tmp_path):
    write_database(tmp_path, "tuning.txt")
    assert "Give --device" in cli("import", "tuning.txt", status=1).stderr
    cli("import", "tuning.txt", "--device", "gfx90a68", "--version", "3_2_0_abc")
    assert cache.lookup(MIOPEN, conv(dtype="f16")).name == WINNER


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("missing.txt", None, "No such file"),
        (".", None, "is a folder"),
        ("photo.png", b"\x89PNG\r\n\0\0", "does not start as a native export, a MIOpen database"),
        (FIND_DB + ".bz2", bz2.compress(TEXT.encode())[:-20], "damaged or cut short"),
        (FIND_DB + ".gz", TEXT.encode(), "damaged or cut short"),
        (FIND_DB + ".gz", gzip.compress(TEXT.encode() + b"x" * limits.LINE_LENGTH + b"x"), "limit"),
    ],
    ids=["missing", "folder", "foreign", "cut-short", "not-compressed", "endless-line"],
)
def test_a_file_that_cannot_be_read_is_refused_whole_and_alone(cli, tmp_path, name, content, cause):
    if content:
        (tmp_path / name).write_bytes(content)
    result = cli("import", name, write_database(tmp_path, PERF_DB, PERF_LINES), status=1)
    assert result.stderr.startswith(f"{name}: ")
    assert cause in result.stderr
    assert len(json.loads(cli("list", "--json").stdout)) == len(PERF_LINES)


def test_an_export_does_not_replace_a_database_unasked(cli, tmp_path):
    cli("import", write_database(tmp_path))
    write_database(tmp_path, lines=["never imported"])
    assert "--force" in cli("export", "--format", "miopen", "--output", ".", status=1).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["never imported\n"]
    cli("export", "--format", "miopen", "--output", ".", "--force")
    assert KEY in (tmp_path / FIND_DB).read_text()


def test_an_export_says_what_it_left_out(cli, cache, tmp_path):
    for problem in (conv(), Problem.opaque("fusion")):
        cache.record(MIOPEN, problem, [Measurement(name="fft", seconds=1, workspace=0)])
    assert "Left out 1 entry" in cli("export", "--format", "miopen", "--output", "out").stderr
    assert len((tmp_path / "out" / FIND_DB).read_text().splitlines()) == 1


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (Environment("gfx90a68", "miopen", "3_2_0_abc", {"rack": "7"}), "both belong in"),
        (Environment("z/../../escape", "miopen"), "cannot be spelled"),
    ],
)
def test_an_export_that_cannot_be_named_writes_nothing(cli, cache, tmp_path, other, cause):
    for environment in (MIOPEN, other):
        cache.record(environment, conv(), [Measurement(name="fft", seconds=1, workspace=0)])
    assert cause in cli("export", "--format", "miopen", "--output", "out", status=1).stderr
    assert list(tmp_path.rglob("*")) == [tmp_path / "out"]
