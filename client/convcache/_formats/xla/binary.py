"""Parses XLA's binary files one entry at a time, so that memory does not grow with their number."""

from collections.abc import Iterator

from google.protobuf.message import DecodeError

_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def split(data: bytes) -> Iterator[slice]:
    """Yields where each top-level field lies. Raises DecodeError if the data is not a message."""
    end = 0
    while (start := end) < len(data):
        tag, end = _varint(data, end)
        if tag < 8:
            raise DecodeError("no field has the number 0")
        if tag % 8 in _FIXED_SIZES:
            end += _FIXED_SIZES[tag % 8]
        elif tag % 8 in (_VARINT, _BYTES):
            value, end = _varint(data, end)
            end += value if tag % 8 == _BYTES else 0
        else:
            raise DecodeError("unknown wire type")
        if end > len(data):
            raise DecodeError("cut short")
        yield slice(start, end)


def _varint(data: bytes, start: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise DecodeError("cut short")
