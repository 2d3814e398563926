"""Checks on single values. Each error message starts with the name of the invalid field."""

import ipaddress
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from google.protobuf.message import Message

from convcache._core import limits

T = TypeVar("T")
M = TypeVar("M", bound=Message)

INT64_MAX = 2**63 - 1


class InvalidInputError(ValueError):
    """Invalid input. The message is safe to show to whoever sent it."""


class within:  # noqa: N801 - reads as a function, but is a class because it is on a hot path.
    """Prefixes the field that an error names with its parent: `with within("problem"): ...`."""

    def __init__(self, parent: str) -> None:
        self._parent = parent

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, InvalidInputError):
            raise InvalidInputError(f"{self._parent}.{error}") from None


def each(field: str, items: Iterable[T], check: Callable[[T], None]) -> None:
    """Checks each item, and prefixes an error's field with `field[index]`."""
    for index, item in enumerate(items):
        try:
            check(item)
        except InvalidInputError as error:
            raise InvalidInputError(f"{field}[{index}].{error}") from None


def instance(field: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise InvalidInputError(f"{field} must be {kind.__name__}, not {type(value).__name__}")
    return value


def text(field: str, value: object, limit: int = limits.STRING_BYTES) -> str:
    value = instance(field, value, str)
    if "\0" in value:
        raise InvalidInputError(f"{field} holds a NUL character")
    try:
        at_most(field, len(value.encode()), limit, "bytes")
    except UnicodeEncodeError:
        raise InvalidInputError(f"{field} is not valid Unicode") from None
    return value


def required_text(field: str, value: object, limit: int = limits.STRING_BYTES) -> str:
    if checked := text(field, value, limit):
        return checked
    raise InvalidInputError(f"{field} cannot be empty")


def at_most(field: str, count: int, limit: int, unit: str = "items") -> None:
    if count > limit:
        raise InvalidInputError(f"{field} has {count:,} {unit}; the limit is {limit:,}")


def integer(field: str, value: Any, minimum: int = 0, maximum: int = INT64_MAX) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidInputError(f"{field} must be an integer, not {type(value).__name__}") from None
    if number < minimum:
        raise InvalidInputError(f"{field} must be at least {minimum}")
    if number > maximum:
        raise InvalidInputError(f"{field} must be at most {maximum}")
    return number


def finite(field: str, value: Any) -> float:
    try:
        if math.isfinite(value):
            return float(value) + 0.0  # Turns -0.0 into 0.0.
    except (TypeError, OverflowError):
        pass
    raise InvalidInputError(f"{field} must be a finite number")


def duration(field: str, value: object) -> float:
    seconds = finite(field, value)
    if seconds < 0:
        raise InvalidInputError(f"{field} cannot be negative")
    return seconds


def copy_of(field: str, value: object, ours: type[M]) -> M:
    """Returns a copy of a message as type `ours`. TensorFlow's twin of the type is accepted."""
    if not isinstance(value, Message) or value.DESCRIPTOR.name != ours.DESCRIPTOR.name:
        raise InvalidInputError(f"{field} must be {ours.__name__}, not {type(value).__name__}")
    return ours.FromString(value.SerializeToString())


def is_loopback(host: str) -> bool:
    """Returns whether `host` is localhost or a loopback IP.

    It resolves no name, as DNS can change.
    """
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False
