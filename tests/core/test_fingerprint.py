import re

import pytest
from hypothesis import given

from convcache import Problem
from convcache._core.fingerprint import fingerprint
from convcache.v1 import cache_pb2 as pb
from support import strategies
from support.samples import ROOT, conv

DOC = (ROOT / "docs/api.md").read_text().partition("\n## Fingerprints")[2]


def neighbours(message, path=()):
    """Changes each field that the schema has, in turn, so that a new one cannot be overlooked."""
    for field in message.DESCRIPTOR.fields:
        value, name = getattr(message, field.name), (*path, field.name)
        oneof = field.containing_oneof
        if field.message_type:
            yield from neighbours(value, name)
        elif oneof and oneof.name == "layout_oneof" and not message.HasField(field.name):
            continue
        elif isinstance(value, str | int | float):
            yield name, value + ("x" if isinstance(value, str) else 7)
        else:
            for index in range(len(value)):
                yield name, [size + (at == index) for at, size in enumerate(value)]


def with_field(problem, path, value):
    message = parent = problem.to_proto()
    for name in path[:-1]:
        parent = getattr(parent, name)
    if isinstance(value, list):
        getattr(parent, path[-1])[:] = value
    else:
        setattr(parent, path[-1], value)
    return message


@given(strategies.convolutions())
def test_every_field_counts_but_the_name(problem):
    seen = {problem.fingerprint}
    for path, value in neighbours(problem.to_proto()):
        # Hashed unchecked: one size alone can seldom change and leave a possible geometry.
        changed = fingerprint(with_field(problem, path, value))
        assert (changed in seen) == (path == ("conv", "name")), path
        seen.add(changed)


@given(strategies.convolutions(), strategies.texts)
def test_the_name_is_dropped(problem, name):
    named = Problem(with_field(problem, ("conv", "name"), name))
    assert named.to_proto() == problem.to_proto()


@given(strategies.convolutions())
def test_defaults_read_as_what_they_stand_for(problem):
    message = problem.to_proto()
    for field, default in (("paddings", 0), ("strides", 1), ("dilations", 1)):
        if set(getattr(message.conv, field)) == {default}:
            message.conv.ClearField(field)
    if message.conv.group_count == 1:
        message.conv.group_count = 0
    if not message.HasField("conv_scale"):
        message.conv_scale = 1
    message.side_input_scale = message.side_input_scale or -0.0
    assert Problem(message).fingerprint == problem.fingerprint


@pytest.mark.parametrize("tensor", ["input", "filter", "output"])
def test_an_unset_layout_differs_from_layout_zero(tensor):
    zero = conv(layout=0, filter_layout=0)
    message = zero.to_proto()
    getattr(message, tensor).ClearField("layout_oneof")
    assert Problem(message) != zero


def test_newer_enum_values_are_kept_and_count():
    assert conv(dtype=99).input.data_type == 99
    assert conv(kind=42).kind == "#42"
    assert len({conv(dtype=99), conv(dtype=98), conv(kind=42), conv(kind=43), conv()}) == 5


def test_rank_is_kept_as_given():
    assert Problem.convolution((1, 1, 9), (1, 1, 3)) != Problem.convolution(
        (1, 1, 9, 1), (1, 1, 3, 1)
    )


def test_an_opaque_problem_cannot_carry_descriptors():
    with pytest.raises(ValueError, match=r"^kind is required"):
        Problem(pb.Problem(variant="key", input=conv().input))


def test_the_documented_vectors_hold():
    vectors = re.findall(r"^\| `(Problem\..*)` \| `([0-9a-f]{32})` \|$", DOC, re.MULTILINE)
    assert len(vectors) >= 5
    for call, expected in vectors:
        assert eval(call).fingerprint.hex() == expected, call


def test_the_documented_example_computes_the_first_vector(capsys):
    exec(re.search(r"```python\n(.*?)```", DOC, re.DOTALL)[1], {})
    assert capsys.readouterr().out.strip() == conv(dtype="f16", layout="NHWC").fingerprint.hex()
