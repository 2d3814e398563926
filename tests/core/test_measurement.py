import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from convcache import Measurement
from convcache._core.answer import look_up
from convcache.v1.dnn_pb2 import AlgorithmConfigProto, AlgorithmProto
from support.entries import entry_of, served, write


def sized(algo_id, size):
    return AlgorithmProto(algo_id=algo_id, workspace_size={"value": size})


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"name": ""}, "algorithm, name or native"),
        ({"name": "a\0"}, "name"),
        ({"name": "x" * 1025}, "name"),
        ({"seconds": math.nan}, "seconds"),
        ({"seconds": math.inf}, "seconds"),
        ({"seconds": -1e-9}, "seconds"),
        ({"seconds": "1ms"}, "seconds"),
        ({"workspace": -1}, "workspace"),
        ({"workspace": 2**63}, "workspace"),
        ({"workspace": 2**64}, "workspace"),
        ({"workspace": 1.5}, "workspace"),
        ({"native": "text"}, "native"),
        ({"native": bytes(2**20 + 1)}, "native"),
        ({"algorithm": 28}, "algorithm"),
        ({"algorithm": sized(1, 2**63)}, "algorithm.workspace_size"),
        ({"algorithm": sized(1, 5), "workspace": 6}, "algorithm.workspace_size"),
        ({"algorithm": AlgorithmProto(tuning_knobs=dict.fromkeys(range(257), 1))}, "algorithm"),
    ],
)
def test_a_bad_measurement_names_the_field(change, field):
    with pytest.raises(ValueError, match=f"^{field}"):
        Measurement(**{"name": "fft"} | change)


def test_a_measurement_keeps_its_own_copy_of_the_algorithm():
    algorithm = AlgorithmProto(algo_id=1)
    measurement = Measurement(algorithm)
    algorithm.algo_id = 2
    assert measurement.algorithm.algo_id == 1


def test_algorithm_zero_is_an_algorithm():
    assert served(entry_of([Measurement(AlgorithmProto())])) == 0


@given(
    st.integers(1, 2**63 - 1),
    st.booleans(),
    st.dictionaries(st.integers(0, 30), st.integers(-1, 9)),
)
def test_a_bare_config_comes_back_completed(size, inside, knobs):
    complete = AlgorithmConfigProto(
        algorithm=AlgorithmProto(algo_id=7, tuning_knobs=knobs, workspace_size={"value": size}),
        algorithm_no_scratch=sized(0, 0),
        scratch_size=size,
    )
    given_config = AlgorithmConfigProto.FromString(complete.SerializeToString())
    given_config.algorithm_no_scratch.ClearField("workspace_size")
    if inside:
        given_config.ClearField("scratch_size")
    else:
        given_config.algorithm.ClearField("workspace_size")
    assert look_up(entry_of(given_config)).answer.config == complete


@pytest.mark.parametrize(
    "config",
    [
        AlgorithmConfigProto(algorithm={"algo_id": 3}, scratch_size=0),
        AlgorithmConfigProto(algorithm_no_scratch={"algo_id": 3}),
        AlgorithmConfigProto(algorithm={"algo_id": 3}, algorithm_no_scratch={"algo_id": 3}),
    ],
)
def test_an_algorithm_that_needs_no_workspace_is_its_own_fallback(config):
    assert look_up(entry_of(config)).answer.config == AlgorithmConfigProto(
        algorithm=sized(3, 0), algorithm_no_scratch=sized(3, 0), scratch_size=0
    )


def test_a_config_with_no_size_stays_so():
    config = AlgorithmConfigProto(algorithm={"algo_id": 3})
    assert look_up(entry_of(config)).answer.config == config


def test_the_first_config_wins():
    entry = entry_of(AlgorithmConfigProto(algorithm={"algo_id": 1}), source="a")
    assert served(write(entry, AlgorithmConfigProto(algorithm={"algo_id": 2}), source="b")) == 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "algorithm is required"),
        ({"algorithm_no_scratch": {}, "scratch_size": 5}, "algorithm is required"),
        ({"algorithm": {}, "scratch_size": -1}, "scratch_size must be at least 0"),
        ({"algorithm": sized(1, 5), "scratch_size": 6}, "algorithm.workspace_size is 5"),
        ({"algorithm": {}, "algorithm_no_scratch": sized(1, 5)}, "algorithm_no_scratch.workspace"),
        (
            {"algorithm": sized(1, 5), "algorithm_no_scratch": {"algo_id": 1}},
            "algorithm_no_scratch",
        ),
    ],
)
def test_a_bad_config_names_the_field(fields, message):
    with pytest.raises(ValueError, match=f"^config.{message}"):
        entry_of(AlgorithmConfigProto(**fields))
