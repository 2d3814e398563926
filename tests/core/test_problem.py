import copy
import dataclasses
import json
import math
import pickle

import numpy as np
import pytest
from hypothesis import given

from convcache import Environment, Problem
from convcache._core import summary
from convcache.v1 import dnn_pb2 as dnn
from support import strategies
from support.samples import conv


@pytest.mark.parametrize(
    ("input", "filter", "options", "output"),
    [
        ((8, 3, 224, 224), (64, 3, 7, 7), {"stride": 2, "padding": 3}, [8, 64, 112, 112]),
        ((1, 4, 100), (6, 2, 5), {"groups": 2, "dilation": 3}, [1, 6, 88]),
        ((2, 8, 9, 10, 11), (8, 1, 1, 3, 5), {"groups": 8, "stride": (1, 2, 3)}, [2, 8, 9, 4, 3]),
        ((1, 1, 1, 1), (1, 1, 3, 3), {"padding": 1}, [1, 1, 1, 1]),
    ],
)
@pytest.mark.parametrize("kind", summary.KINDS.names)
def test_output_is_derived_from_the_forward_pass(input, filter, options, output, kind):
    problem = Problem.convolution(input, filter, kind=kind, **options)
    assert problem.output.dimensions == output
    assert problem.kind == kind


@pytest.mark.parametrize(
    ("layout", "data", "filter"),
    [
        ("NCHW", dnn.kBatchDepthYX, dnn.kOutputInputYX),
        ("nhwc", dnn.kBatchYXDepth, dnn.kOutputYXInput),
    ],
)
def test_constructor_writes_the_documented_values(layout, data, filter):
    problem = conv(layout=layout, dtype="f64")
    assert problem.input.dimensions == [32, 64, 56, 56]
    assert problem.input.data_layout == problem.output.data_layout == data
    assert problem.filter.HasField("filter_layout")
    assert problem.filter.filter_layout == filter
    assert problem.conv.compute_mode == dnn.kFloat


@pytest.mark.parametrize(
    ("names", "enum"),
    [
        (summary.DTYPES, dnn.DataType),
        (summary.LAYOUTS, dnn.DataLayout),
        (summary.FILTER_LAYOUTS, dnn.FilterLayout),
        (summary.ACTIVATIONS, dnn.ActivationMode),
    ],
)
def test_every_enum_value_has_a_name(names, enum):
    assert {names.parse("field", name) for name in names.names} == set(enum.values())


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"input": (8, 4)}, "input"),
        ({"input": (1, 4, 8, 8, 8, 8)}, "input"),
        ({"input": (0, 4, 8, 8)}, "input"),
        ({"input": (1, 4, 8.5, 8)}, "input"),
        ({"input": (1, 4, 2**63, 8)}, "input"),
        ({"input": "1x4x8x8"}, "input"),
        ({"input": None}, "input"),
        ({"filter": (4, 3, 3, 3)}, "filter"),
        ({"filter": (4, 4, 3)}, "filter"),
        ({"filter": (4, 4, 9, 3)}, "filter"),
        ({"filter": (3, 2, 3, 3), "groups": 2}, "filter"),
        ({"dilation": 4}, "filter"),
        ({"stride": 0}, "stride"),
        ({"stride": (1, 1, 1)}, "stride"),
        ({"padding": -1}, "padding"),
        ({"padding": "same"}, "padding"),
        ({"padding": 2**62}, "output"),
        ({"groups": 0}, "groups"),
        ({"groups": 2**31}, "groups"),
        ({"kind": "sideways"}, "kind"),
        ({"kind": 0}, "kind"),
        ({"dtype": "float16"}, "dtype"),
        ({"dtype": None}, "dtype"),
        ({"layout": "CHWN"}, "layout"),
        ({"layout": 77}, "filter_layout"),
        ({"variant": "a\0b"}, "variant"),
        ({"variant": "\ud800"}, "variant"),
        ({"variant": "x" * (2 * 2**20 + 1)}, "variant"),
        ({"activation": "relu"}, "activation"),
        ({"conv_scale": 0}, "conv_scale"),
        ({"kind": "forward_bias_activation", "conv_scale": math.nan}, "conv_scale"),
    ],
)
def test_an_impossible_problem_names_the_field(change, field):
    with pytest.raises(ValueError, match=f"^{field} "):
        Problem.convolution(**{"input": (1, 4, 8, 8), "filter": (4, 4, 3, 3)} | change)


def test_descriptors_must_agree():
    good = conv()
    with pytest.raises(ValueError, match=r"^output must have the dimensions \[32, 64, 56, 56\]"):
        Problem.from_descriptors("forward", good.input, good.filter, conv(1).output, good.conv)
    with pytest.raises(ValueError, match=r"^filter\.data_layout"):
        Problem.from_descriptors("forward", good.input, good.input, good.output, good.conv)
    with pytest.raises(ValueError, match=r"^conv must be ConvolutionDescriptorProto"):
        Problem.from_descriptors("forward", good.input, good.filter, good.output, good.output)


def test_numpy_integers_serve_as_sizes():
    shapes = np.array([32, 64, 56, 56]), np.array([64, 64, 3, 3])
    assert Problem.convolution(*shapes, padding=np.int64(1)) == conv()


@given(strategies.convolutions())
def test_a_problem_is_a_value(problem):
    for twin in (pickle.loads(pickle.dumps(problem)), copy.deepcopy(problem)):
        assert twin == problem
        assert hash(twin) == hash(problem)
        assert twin.to_proto() == problem.to_proto()


def test_a_problem_cannot_be_changed():
    problem = conv()
    problem.input.dimensions[0] = 1
    assert problem.input.dimensions[0] == 32
    with pytest.raises(dataclasses.FrozenInstanceError):
        problem.fingerprint = b""


def test_an_opaque_problem_has_only_its_key():
    problem = Problem.opaque("dot(f32[8,8])")
    assert (problem.kind, problem.variant) == ("opaque", "dot(f32[8,8])")
    with pytest.raises(ValueError, match=r"^key cannot be empty"):
        Problem.opaque("")


def test_a_problem_reads_as_one_line():
    problem = conv(
        kind="forward_bias_activation", dtype="s8", output_dtype="f32", activation="relu"
    )
    assert str(problem) == (
        "forward_bias_activation s8 NCHW 32x64x56x56 * 64x64x3x3"
        " padding=1x1 output_dtype=f32 activation=relu"
    )


def test_an_environment_is_a_value():
    tags = {"b": "2", "a": "1"}
    env = Environment("cpu", "numpy", "2", tags)
    tags["a"] = "changed"
    twin = Environment("cpu", "numpy", "2", {"a": "1", "b": "2"})
    assert {env, twin, pickle.loads(pickle.dumps(env)), copy.deepcopy(env)} == {twin}
    assert json.loads(json.dumps(dataclasses.asdict(env)))["tags"] == {"a": "1", "b": "2"}
    assert env != Environment("cpu", "numpy", "2")
    with pytest.raises(TypeError):
        env.tags["a"] = "changed"


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"device": ""}, "device"),
        ({"library": "a\0"}, "library"),
        ({"version": 9.1}, "version"),
        ({"tags": {"threads": 4}}, "tags"),
        ({"tags": {"": "x"}}, "tags"),
        ({"tags": {str(n): "" for n in range(65)}}, "tags"),
    ],
)
def test_a_bad_environment_names_the_field(change, field):
    with pytest.raises(ValueError, match=f"^{field}"):
        Environment(**{"device": "cpu", "library": "numpy"} | change)
