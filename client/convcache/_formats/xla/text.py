"""Parses XLA's text files one top-level field at a time, so that a bad entry affects no other."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf import any_pb2, duration_pb2, text_format, wrappers_pb2
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import Message

from convcache._core.checks import InvalidInputError
from convcache._xla import autotuning_pb2
from convcache.v1 import dnn_pb2

_TOKEN = re.compile(
    r"""
      " [^"\\\n]* (?: \\. [^"\\\n]* )* "  |  ' [^'\\\n]* (?: \\. [^'\\\n]* )* '  |  \# .*
    | (?P<unclosed> ["'] ) | (?P<open> [{<\[] ) | (?P<close> [}>\]] ) | (?P<word> \w+ )
    """,
    re.VERBOSE,
)
_UNKNOWN_NAME = re.compile("has no (field|value) named|not found in descriptor pool")

# XLA's packages that an expanded `Any` can name, and the file of ours that has their messages.
_ALIASES = {
    "stream_executor.dnn": dnn_pb2.DESCRIPTOR,
    **dict.fromkeys(("xla", "xla.gpu", "xla.xtile", "xla.autotuner"), autotuning_pb2.DESCRIPTOR),
}


class Field(NamedTuple):
    line: int
    name: str
    text: str


def split(text: str) -> Iterator[Field]:
    """Yields the top-level fields of a file. Raises if brackets or quotes do not pair up."""
    depth, line, start, name = 0, 1, 0, ""
    for token in _TOKEN.finditer(text):
        if token["unclosed"] or (token["close"] and not depth):
            number = line + text.count("\n", start, token.start())
            raise InvalidInputError(f"is cut short or damaged: line {number} has a lone {token[0]}")
        depth += bool(token["open"]) - bool(token["close"])
        if not depth and token["word"] and not token[0][0].isdigit():
            if name:
                yield Field(line, name, text[start : token.start()])
            line += text.count("\n", start, token.start())
            start, name = token.start(), token[0]
    if depth:
        raise InvalidInputError(f"is cut short: the entry at line {line} has no end")
    if name:
        yield Field(line, name, text[start:])


def parse(field: Field, into: Message) -> None:
    """Parses one top-level field into a message. Raises ValueError with a short cause."""
    try:
        text_format.Parse(field.text, into, descriptor_pool=_pool_with_xla_names())
    except (text_format.ParseError, ValueError, RecursionError) as error:
        # Protobuf's message starts with a position in the field, and may quote the whole line.
        cause = re.sub(r"^\d+:\d+ : ('.*?': )?", "", str(error))
        cause = re.sub(r"convcache\.(xla|v1)\.", "", cause)[:200]
        if _UNKNOWN_NAME.search(cause):
            cause = f"{cause.rstrip('.')}. Dump to a name that ends in .pb, which keeps any field"
        raise InvalidInputError(f"skipped: {cause}") from None


def fits_text_format(message: Message) -> bool:
    """Returns whether a message has no unknown fields, which text format cannot hold."""
    known = type(message).FromString(message.SerializeToString())
    known.DiscardUnknownFields()
    return known.ByteSize() == message.ByteSize()


@functools.cache
def _pool_with_xla_names() -> DescriptorPool:
    """Returns a private descriptor pool, since TensorFlow may own XLA's names in the default."""
    pool = DescriptorPool()
    for module in (any_pb2, duration_pb2, wrappers_pb2, dnn_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    for package, ours in _ALIASES.items():
        pool.AddSerializedFile(_moved(ours, package).SerializeToString())
    return pool


def _moved(ours: FileDescriptor, package: str) -> FileDescriptorProto:
    def rename_types(message: DescriptorProto) -> None:
        for field in message.field:
            if field.type_name:
                field.type_name = field.type_name.replace(f".{ours.package}.", f".{package}.")
        for nested in message.nested_type:
            rename_types(nested)

    file = FileDescriptorProto.FromString(ours.serialized_pb)
    file.name, file.package = f"{package}.proto", package
    for message in file.message_type:
        rename_types(message)
    return file
