"""dnn.proto against XLA's own schema."""

from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, wrappers_pb2

from convcache import Measurement, Problem
from convcache.v1 import dnn_pb2
from support.samples import ENV, conv

Field = descriptor_pb2.FieldDescriptorProto


def our_file():
    return descriptor_pb2.FileDescriptorProto.FromString(dnn_pb2.DESCRIPTOR.serialized_pb)


def facts(scope):
    """Yields every name and number, in the format of xla_dnn_schema.txt."""
    for enum in scope.enum_type:
        yield f"enum {enum.name} " + ", ".join(f"{v.name}={v.number}" for v in enum.value)
    for message in getattr(scope, "message_type", None) or getattr(scope, "nested_type", ()):
        yield f"msg {message.name}"
        for field in message.field:
            kind = field.type_name or Field.Type.Name(field.type).removeprefix("TYPE_").lower()
            words = [str(field.number), field.name]
            words += ["rep"] * (field.label == Field.LABEL_REPEATED)
            words.append(kind.replace("convcache.v1", "stream_executor.dnn"))
            if field.HasField("oneof_index"):
                words.append(f"oneof:{message.oneof_decl[field.oneof_index].name}")
            yield " ".join(words + ["DEPR"] * field.options.deprecated)
        yield from facts(message)


def test_every_name_and_number_is_xlas():
    listing = Path(__file__).with_name("xla_dnn_schema.txt").read_text().splitlines()
    theirs = [line.strip() for line in listing if not line.startswith("#")]
    assert sorted(facts(our_file())) == sorted(theirs)


@pytest.fixture
def foreign():
    """Turns one of our messages into its twin in the package `stream_executor.dnn`."""
    file = our_file()
    file.name, file.package = "xla/tsl/protobuf/dnn.proto", "stream_executor.dnn"
    for message in file.message_type:
        for field in message.field:
            if field.type_name:
                field.type_name = field.type_name.replace("convcache.v1", file.package)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(wrappers_pb2.DESCRIPTOR.serialized_pb)
    pool.Add(file)

    def foreign(message):
        twin = pool.FindMessageTypeByName(f"{file.package}.{message.DESCRIPTOR.name}")
        return message_factory.GetMessageClass(twin).FromString(message.SerializeToString())

    return foreign


def test_the_sdk_takes_messages_of_the_other_package(cache, foreign):
    ours = conv(dtype="bf16")
    parts = map(foreign, (ours.input, ours.filter, ours.output, ours.conv))
    assert Problem.from_descriptors(dnn_pb2.FORWARD, *parts) == ours

    config = dnn_pb2.AlgorithmConfigProto(algorithm={"algo_id": 3})
    cache.record(ENV, ours, foreign(config))
    assert cache.lookup(ENV, ours).config == config
    assert Measurement(foreign(config.algorithm)).algorithm == config.algorithm
