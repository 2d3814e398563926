"""What an export gives XLA, once people have steered it."""

import json

import pytest

from convcache import Environment, Measurement, Problem
from convcache._formats.xla import hashes
from convcache.v1.dnn_pb2 import AlgorithmProto
from support.xla import (
    FUSION,
    H100,
    H100_HASH,
    KEY,
    KEY_HASH,
    engine,
    engine_of,
    ids,
    key,
    legacy,
    load,
    new,
    write,
)

SHAPES = ["--input", "8x16x28x30", "--filter", "32x16x3x3", "--padding", 1, "--layout", "NHWC"]
OLD, YOUNG = ["--tag", "format=legacy"], ["--tag", "format=new"]


@pytest.fixture
def given(cli, tmp_path):
    """Imports each entry as a file of its own."""

    def given(*entries):
        for entry in entries:
            cli("import", write(tmp_path / "given.pb", entry))

    return given


@pytest.fixture
def exported(cli, tmp_path):
    def exported(*options):
        cli("export", "--format", "xla", "--output", "out.pb", *options)
        return load(tmp_path / "out.pb")

    return exported


def timed(algo_id, nanos):
    return {**engine(algo_id), "run_time": {"nanos": nanos}}


def test_a_legacy_convolution_is_given_in_the_new_format_too(given, exported):
    given(legacy(engine(28, tuning_knobs={2: 4})), legacy({"gemm": {}}, FUSION))
    results, [converted] = exported()
    assert len(results) == 2
    assert converted == new(engine(28, tuning_knobs={2: 4}), codegen="converted-9.23.0")


def test_on_rocm_the_algorithm_stands_in_an_any(cli, given, exported):
    url = "type.googleapis.com/stream_executor.dnn.AlgorithmProto"
    entry = legacy({"other": {"name": "MIOPEN", "config": {"type_url": url, "value": b"\x08\x55"}}})
    entry.device = "ROCM: gfx942, Cores: 304, DNN version: 3.5.0"
    given(entry)
    assert ids(exported()[1]) == [85]
    cli("pin", *SHAPES, "--algo-id", 7, "--workspace", 16)
    [result], [converted] = exported()
    assert AlgorithmProto.FromString(result.result.other.config.value) == engine_of(converted)
    assert (ids([converted]), converted.value.optimal_config.backend) == ([7], 7)


def test_an_imported_entry_beats_a_converted_one_unless_that_is_pinned(cli, given, exported):
    given(legacy(engine(1)), new(engine(2)))
    assert list(map(ids, exported())) == [[1], [2]]
    cli("pin", *OLD, *SHAPES, "--algo-id", 1)
    assert list(map(ids, exported())) == [[1], [1]]


def test_of_two_entry_versions_the_newer_is_converted(given, exported):
    given(legacy(engine(1), version=9), legacy(engine(2), version=45))
    assert list(map(ids, exported())) == [[2, 1], [2]]


@pytest.mark.parametrize(
    "make", [lambda e, v: legacy(e, cudnn=v), lambda e, v: new(e, version=v, codegen="")]
)
def test_a_file_holds_every_dnn_version_and_a_directory_the_newest(
    cli, given, exported, tmp_path, make
):
    given(make(engine(9), "9.9.0"), make(engine(23), "9.23.0"))
    cache = exported()[1]
    assert ids(cache) == [23, 9]
    assert cache[0].key != cache[1].key

    command = ["export", "--format", "xla", "--output", "dir/"]
    only_file = tmp_path / "dir" / H100_HASH / f"{KEY_HASH}.pb"
    assert "9.23.0 displaced 9.9.0" in cli(*command).stderr
    assert b"9.23.0" in only_file.read_bytes()
    assert cli(*command, "--version", "9.9.0").stderr == ""
    assert b"9.9.0" in only_file.read_bytes()


def test_no_key_stands_twice(cli, given, exported):
    given(
        legacy(engine(1), version=0), legacy(engine(2), version=45), legacy(engine(3), version=45)
    )
    # One build, on two hosts where different backends won.
    given(new(engine(4), "a" * 32), new({"triton": {}}, "a" * 32, "f8cddb", backend="TRITON"))
    results, cache = exported()
    assert ids(results) == [2]
    assert [entry.key.target.hlo_fingerprint for entry in cache] == ["a" * 32, KEY_HASH]
    cli("pin", "--tag", "entry_version=0", *SHAPES, "--algo-id", 1)
    assert ids(exported()[0]) == [1]


def test_scratch_bytes_never_stand_without_a_workspace_size(given, exported):
    given(legacy({**engine(1, workspace=None), "scratch_bytes": 512}))
    [result], [converted] = exported()
    assert (
        engine_of(result).workspace_size.value == engine_of(converted).workspace_size.value == 512
    )


def test_a_withheld_candidate_is_never_exported(cli, given, exported):
    given(legacy({**timed(1, 10), "failure": {"kind": "WRONG_RESULT"}}))
    assert exported() == ([], [])
    given(legacy(timed(2, 20)), legacy(timed(3, 30)))
    cli("block", "--algo-id", 2)
    assert list(map(ids, exported())) == [[3], [3]]
    cli("block", "--algo-id", 3)
    assert "Left out 1 entry" in cli("export", "--format", "xla", "--output", "out.pb").stderr
    assert exported() == ([], [])


def test_conversion_brings_back_nothing_that_the_new_format_blocks(cli, given, exported):
    given(legacy(timed(1, 10)), legacy(timed(2, 20)), new(engine(1)))
    cli("block", *YOUNG, "--algo-id", 1)
    assert list(map(ids, exported())) == [[1], [2]]


def test_a_legacy_block_holds_in_the_new_format_for_the_same_cudnn(cli, given, exported):
    given(legacy(engine(1)), new(engine(1)), new(engine(1), version="9.24.0", codegen="other"))
    cli("block", *OLD, "--algo-id", 1)
    assert [entry.value.optimal_backend_version for entry in exported(*YOUNG)[1]] == ["9.24.0"]


def test_a_block_on_an_engine_spares_a_fusions_plan_of_that_number(cli, given, exported):
    given(legacy(engine(1), FUSION))
    cli("block", "--algo-id", 1)
    assert ids(exported()[0]) == [1]


def test_a_job_can_report_that_a_fusions_pick_failed(given, exported, cache):
    given(legacy({"triton": {"block_m": 1}}, FUSION), legacy({"triton": {"block_m": 2}}, FUSION))
    env = Environment(H100, "xla", "9.23.0", {"format": "legacy", "entry_version": "45"})
    answer = cache.lookup(env, Problem.opaque(FUSION))
    failure = Measurement(answer.config.algorithm, native=answer.native, failed=True)
    cache.record(env, Problem.opaque(FUSION), [failure])
    assert exported()[0][0].result.triton.block_m == 2


@pytest.mark.parametrize("problem", [SHAPES, ["--variant", KEY]], ids=["shapes", "key"])
def test_a_pin_can_name_an_engine_that_xla_never_dumped(cli, given, exported, problem):
    given(legacy(engine(1, is_cudnn_frontend=True)))
    cli("pin", *problem, "--algo-id", 7, "--knob", "2=1", "--workspace", "1KiB")
    pinned = engine(7, 1024, tuning_knobs={2: 1}, is_cudnn_frontend=True)
    assert exported()[0] == [legacy(pinned)]
    assert "served: pinned" in cli("show", *problem).stdout
    assert KEY in cli("show", *problem).stdout


def test_a_new_format_entry_is_pinned_by_id_and_found_by_the_devices_name(cli, given, exported):
    given(new(engine(1)))
    [row] = json.loads(cli("list", "--device", H100, "--json").stdout)
    cli("pin", row["fingerprint"], "--algo-id", 7, "--workspace", 0)
    assert exported()[1] == [new(engine(7, 0))]


def test_shapes_that_name_no_one_key_are_refused(cli, given):
    given(legacy(engine(1)))
    assert "forward f32 NHWC 8x16x28x30 * 32x16x3x3" in cli("list").stdout
    assert "has no entry" in cli("pin", *SHAPES, "--dtype", "f16", "--algo-id", 1, status=1).stderr
    window = "window={size=3x3 pad=1_1x1_1}, dim_labels=b01f_o01i->b01f"
    given(legacy(engine(1), key(attributes=window + ", operand_precision={highest,highest}")))
    assert "choose an id" in cli("pin", *SHAPES, "--algo-id", 1, status=1).stderr


def test_what_would_fail_a_compile_is_left_out(cli, given, exported, cache):
    given(legacy({"gemm": {}}, "a matmul"))
    cli("pin", "--variant", "a matmul", "--algo-id", 7, "--workspace", 0)
    cli("record", "--variant", KEY, "--algo-id", 7)  # With no workspace.
    env = Environment(H100, "xla", "9.23.0", {"format": "legacy", "entry_version": "45"})
    cache.record(env, Problem.opaque(FUSION), [Measurement(native=b"\xff")])
    cache.record(Environment("mine", "xla"), Problem.opaque("x"), [Measurement(name="y")])
    assert exported() == ([], [])


def test_text_holds_one_format(cli, given, tmp_path):
    command = ["export", "--format", "xla", "--output", "out.txtpb"]
    given(legacy(engine(1)))
    assert "JAX ignores from 0.11.2" in cli(*command).stderr
    cli(*command, "--xla-format", "new")
    assert list(map(ids, load(tmp_path / "out.txtpb"))) == [[], [1]]
    given(new(engine(2)))
    assert "--xla-format" in cli(*command, status=1).stderr


def test_without_pyfarmhash_the_export_names_the_extra(cli, given, tmp_path, monkeypatch):
    given(legacy(engine(1)))
    monkeypatch.setattr(hashes, "AVAILABLE", False)
    assert "extra 'xla'" in cli("export", "--format", "xla", "--output", "out.pb").stderr
    assert list(map(ids, load(tmp_path / "out.pb"))) == [[1], []]


def test_a_key_cannot_lead_out_of_the_directory(cli, given, tmp_path):
    given(new(engine(1), "../../escaped"))
    options = ["--format", "xla", "--xla-format", "directory", "--output", "dir"]
    assert "cannot be a name" in cli("export", *options, status=1).stderr
    assert not (tmp_path / "escaped.pb").exists()


def test_a_directory_loses_the_files_of_keys_that_serve_nothing(cli, given, tmp_path):
    given(new(engine(28)), new(engine(1), "a" * 32))
    cli("export", "--format", "xla", "--output", "folder/")
    cli("block", "--algo-id", 28)
    cli("export", "--format", "xla", "--output", "folder/")
    assert [path.stem for path in tmp_path.glob("folder/**/*.pb")] == ["a" * 32]
