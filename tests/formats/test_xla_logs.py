"""What XLA's log leaves out is worked out, and then checked, or else it is not stored."""

import json
import re

import pytest
from google.protobuf import text_format

from convcache._core.entry import record
from convcache._formats.xla import hashes, keys, logs, names, operands
from convcache._run.xla.context import Context
from convcache._run.xla.results import result_of
from convcache._xla import autotuning_pb2 as xla
from convcache.v1 import cache_pb2 as pb
from support.samples import shared
from support.xla import H100, H100_HASH, KEY, KEY_HASH, engine, key, legacy, new

CONTEXT = Context((H100,), "9.23.0", "0b1d")


def as_logged(full):
    """Returns a key as current releases print its instruction."""
    before, shapes, after = re.fullmatch(r"(.*custom-call\()(.*?)(\), window.*)", full).groups()
    return f"%conv.1 = {before}{', '.join(['%x'] * shapes.count('['))}{after}"


def test_real_keys_have_their_names_and_are_found_without_their_operands():
    vectors = json.loads(shared("data/xla/key_vectors.json").read_text())
    forward = [keys.parse_key(each["hlo"]) for each in vectors if "convForward" in each["hlo"]]
    for each in vectors:
        entry = xla.AutotuneResults.Entry(device=each["device"], hlo=each["hlo"])
        entry.version = each["legacy_entry_version"]
        assert names.of_entry(entry) == each["legacy_file_name"]
        found = operands.key_with_hash(as_logged(each["hlo"]), each["new_hlo_fingerprint"], forward)
        assert found == each["hlo"], each["case"]


@pytest.mark.parametrize(
    "full",
    [
        key(
            "f16[4,14,14,768]{3,2,1,0}",
            "f16[4,239,230,4]{3,2,1,0}, f16[768,16,16,4]{3,2,1,0}",
            "window={size=16x16 stride=16x16}, dim_labels=b01f_o01i->b01f",
        ),
        key(
            "f32[64,3,3,16]{3,2,1,0}",
            "f32[24,57,57,16]{3,2,1,0}, f32[24,28,28,64]{3,2,1,0}",
            "window={size=3x3 stride=2x2}, dim_labels=b01f_o01i->b01f",
            "BackwardFilter",
        ),
    ],
)
def test_sizes_that_the_instruction_leaves_open_are_found(full):
    assert operands.key_with_hash(as_logged(full), hashes.of_key(full), []) == full


def log_of(*runs, fingerprint=KEY_HASH):
    profiles = [
        {
            "config": {"backend": "CUDNN", "backend_config": engine(number)},
            "run_time": {"nanos": ns},
        }
        for number, ns in runs
    ]
    logged = {
        "hlo_fingerprint": fingerprint,
        "config_profiles": profiles,
        "hlo_text": as_logged(KEY),
    }
    log = xla.AllRawConfigProfiles(instruction_profiles=[logged])
    log.per_backend_versions["CUDNN"] = "9.23.0"
    return text_format.MessageToBytes(log)


def result(log, pick, context=CONTEXT):
    return result_of(pick, *logs.searches(log, [pick]), context, [])


def test_descriptors_and_a_device_that_do_not_match_their_hashes_are_not_stored():
    right = result(log_of((5, 900)), new(engine(5)))
    assert (right.environment.device, right.problem.input.dimensions) == (H100, [8, 16, 28, 30])
    elsewhere = CONTEXT._replace(devices=(H100.replace("132", "114"),))
    wrong = result(log_of((5, 900), fingerprint="0" * 32), new(engine(5), "0" * 32), elsewhere)
    assert (wrong.environment.device, wrong.problem) == (H100_HASH, pb.Problem(variant="0" * 32))


def test_xlas_pick_stays_the_answer_though_it_passed_over_faster_candidates():
    found = result(log_of((1, 8000), (2, 9900), (5, 10_000), (7, 30_000)), new(engine(5)))
    entry = pb.Entry()
    for runs in ([found.pick], found.item().measurements):
        for each in runs:
            each.outcome = pb.OUTCOME_OK
        record(entry, runs, source="host", max_workspace=None, now=pb.Sample().recorded_at)
    ranked = [(each.algorithm.algo_id, round(each.seconds * 1e9)) for each in entry.candidates]
    assert ranked == [(5, 10_000), (2, 9900), (7, 30_000), (1, 0)]


def test_a_log_with_an_unknown_field_leaves_only_the_pick():
    log = log_of((5, 900), (7, 1000)).replace(b"algo_id: 7", b"algo_id: 7 novelty: 1")
    found = result(log, new(engine(5)))
    assert (found.pick.algorithm.algo_id, found.others) == (5, [])


def test_a_legacy_log_goes_only_to_the_one_key_that_it_can_belong_to():
    def logged(*numbers):
        instruction = xla.HloInstruction(
            shape={"tuple_shapes": [{"dimensions": [8, 28, 30, 32]}]},
            window={"dimensions": [{"size": 3, "stride": 1}] * 2},
            custom_call_target="__cudnn$convForward",
        )
        runs = [engine(n) | {"run_time": {"nanos": 10**5 * at}} for at, n in enumerate(numbers, 1)]
        return {
            "instr": {"type_url": "x/y", "value": instruction.SerializeToString()},
            "results": runs,
        }

    def candidates(log, *picks):
        wider = KEY.replace(",16]", ",64]")
        entries = [legacy(engine(n), hlo) for n, hlo in zip(picks, (KEY, wider), strict=True)]
        found = logs.searches(text_format.MessageToBytes(xla.AutotuningLogs(logs=log)), entries)
        return [[run.entry.result.algorithm.algo_id for run in each.runs] for each in found]

    assert candidates([logged(7, 5, 2), logged(5, 7, 1)], 5, 7) == [[5, 7, 1], [7, 5, 2]]
    assert candidates([logged(5, 2), logged(5, 1)], 5, 5) == [[], []]
