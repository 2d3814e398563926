import json
import os
import re
import uuid

import pytest

import convcache
from convcache import Environment, Measurement, Problem
from convcache._formats import files
from convcache.v1.dnn_pb2 import AlgorithmProto
from support.samples import ENV, ROOT, conv, timed

ODD = Environment("d\N{SNOWMAN}\n\u2028", 'l"', "", {"b": "", "a": "\\"})


@pytest.fixture
def filled(connect):
    first, second = connect(source="first"), connect(source="second")
    # An order that times alone would not give.
    first.record(ENV, conv(), [timed(1, 1.02, 2**63 - 1)], max_workspace=0)
    second.record(
        ENV, conv(), [timed(2, 1.0, None), timed(1, 1.02), Measurement(name="x", failed=True)]
    )
    fused = conv(kind="forward_bias_activation", dtype=99, activation="elu", conv_scale=0.1 + 0.2)
    knobs = AlgorithmProto(algo_id=-1, tuning_knobs={9: -1, 2: 2**62}, math_type="TENSOR_OP_MATH")
    first.record(ENV, fused, [Measurement(knobs, seconds=1e-310)], max_workspace=5)
    first.record(ODD, Problem.opaque("key\n" * 50_000), [Measurement(native=bytes(range(256)))])
    first.record(ODD, conv(), [])


@pytest.fixture
def contents(server):
    def contents(namespace):
        with convcache.connect(server.address, namespace=namespace, timeout=60) as connection:
            return {env: list(connection.entries(env)) for env in connection.environments()}

    return contents


@pytest.fixture
def elsewhere():
    return uuid.uuid4().hex


@pytest.mark.parametrize("name", ["cache.jsonl", "cache.jsonl.gz", "cache.bz2"])
def test_an_export_is_lossless(filled, cli, contents, namespace, elsewhere, name):
    assert cli("export", "--format", "native", "--output", name).stdout == f"{name}: 4 entries\n"
    assert "4 new or changed" in cli("import", name, namespace=elsewhere).stdout
    assert contents(elsewhere) == contents(namespace)
    assert "0 new or changed" in cli("import", name, namespace=elsewhere).stdout


def test_an_export_saved_on_windows_or_joined_to_another_reads_alike(
    filled, cli, contents, namespace, elsewhere, tmp_path
):
    parts = [cli("export", "--output", "-", "--device", e.device).stdout for e in (ENV, ODD)]
    joined = b"".join(part.replace("\n", "\r\n\r\n").encode("utf-8-sig") for part in parts)
    (tmp_path / "joined").write_bytes(joined.rstrip())
    cli("import", "joined", namespace=elsewhere)
    assert contents(elsewhere) == contents(namespace)


@pytest.mark.parametrize(
    ("spoil", "imported", "message"),
    [
        (lambda lines: lines[:-1], 4, "x:5: the export was cut short"),
        (lambda lines: lines[:-1] + lines, 8, "x:6: the export before this line was cut short"),
        (lambda lines: [*lines[:2], lines[2][:50], *lines[3:]], 3, "x:3: not JSON"),
        (lambda lines: [x.replace("conv_scale", "\udcff") for x in lines], 3, "not UTF-8"),
        (lambda lines: [x.replace("kElu", "\\ud800") for x in lines], 3, "not UTF-8"),
        (lambda lines: lines[1:], 0, "must start with the line"),
        (lambda lines: [x.replace('"version":1', '"version":"1"') for x in lines], 0, "must start"),
        (lambda lines: [lines[0], "[]", *lines[1:]], 4, "x:2: not a JSON object"),
        (lambda lines: [lines[0], "[" * 100_000, *lines[1:]], 4, "x:2: not JSON"),
        (lambda lines: [x.replace('"seconds":1.0', '"seconds":-1.0') for x in lines], 3, "seconds"),
        (lambda lines: [x.replace("conv_scale", "scale") for x in lines], 3, 'named "scale"'),
        (lambda lines: [x.replace('"version":1', '"version":2') for x in lines], 0, "Upgrade"),
    ],
)
def test_damage_is_reported_and_the_rest_imported(
    filled, cli, elsewhere, tmp_path, spoil, imported, message
):
    lines = cli("export", "--output", "-").stdout.splitlines()
    (tmp_path / "x").write_text("\n".join(spoil(lines)), errors="surrogateescape")
    result = cli("import", "x", "--json", namespace=elsewhere, status=1)
    assert message in result.stderr
    assert json.loads(result.stdout)[0]["entries"] == imported


def test_the_documented_example_imports_and_exports_as_it_stands(cli, tmp_path):
    example = re.search(r"```jsonl\n(.*?)```", (ROOT / "docs/formats.md").read_text(), re.S)[1]
    (tmp_path / "example").write_text(example)
    cli("import", "example")
    assert cli("export", "--output", "-").stdout == example


def test_an_empty_namespace_does_not_replace_a_backup(cli, tmp_path):
    (tmp_path / "backup").write_text("precious")
    assert "is empty" in cli("export", "--output", "backup", status=1).stderr
    assert (tmp_path / "backup").read_text() == "precious"


def test_an_export_that_fails_midway_leaves_the_old_file(tmp_path):
    def fail_midway():
        with files.replacing(tmp_path / "backup") as file:
            file.write("half")
            raise KeyError

    (tmp_path / "backup").write_text("precious")
    with pytest.raises(KeyError):
        fail_midway()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_a_pipe_is_written_to_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    with files.replacing(tmp_path / "pipe") as file:
        file.write("through")
    assert os.read(reader, 100) == b"through"
    os.close(reader)


def test_a_folder_that_does_not_exist_is_named(filled, cli):
    assert "cannot write missing/x" in cli("export", "--output", "missing/x", status=1).stderr
