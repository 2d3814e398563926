"""Sizes, times, shapes and text, as people type and read them."""

import re
from collections.abc import Mapping
from fractions import Fraction

from convcache._core.checks import INT64_MAX, InvalidInputError

_BINARY = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_DECIMAL = {"": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_TIMES = {
    "ns": Fraction(1, 10**9),
    "us": Fraction(1, 10**6),
    "ms": Fraction(1, 10**3),
    "s": Fraction(1),
}
_AGES = {"s": 1, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_QUANTITY = re.compile(r"((?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:e[-+]?\d{1,2})?) *(\w*)")


def size(text: str) -> int:
    plain = re.sub(r"^\s*\d{1,3}(,\d{3})+(?![\d,])", lambda found: found[0].replace(",", ""), text)
    # As in Kubernetes, a unit may go without its B.
    units = {unit[:end]: n for unit, n in (_BINARY | _DECIMAL).items() for end in (None, -1)}
    amount = _quantity(plain, units | {"bytes": 1}, "a size, such as 512MiB, 1.5GB or 4096")
    if amount > INT64_MAX:
        raise InvalidInputError(f"{text!r} is past the limit of 2^63 - 1 bytes")
    return int(amount)


def seconds(text: str) -> float:
    micro = text.replace("\N{MICRO SIGN}", "u").replace("\N{GREEK SMALL LETTER MU}", "u")
    return float(_quantity(micro, _TIMES, "a time with its unit, such as 41us, 1.5ms or 2s"))


def age(text: str) -> float:
    return float(_quantity(text, _AGES, "an age with its unit: s, min, h, d or w, as in 90d"))


def shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[x,\N{MULTIPLICATION SIGN}]\s*|\s+", text.strip("()[], ").lower())
    if not all(re.fullmatch("[0-9]{1,18}", size) for size in sizes):
        raise InvalidInputError(f"{text!r} is not whole numbers, as in 32x64x56x56 or 3,3")
    return tuple(map(int, sizes))


def plural(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def format_ratio(ratio: float) -> str:
    if 100 <= ratio < 1e9:
        return f"{ratio:,.0f}"
    return f"{ratio:.2f}" if 0.1 <= ratio < 100 else f"{ratio:.3g}"


def format_size(amount: int | None) -> str:
    return "unknown" if amount is None else _format(amount, _BINARY)


def format_exact_size(amount: int | None) -> str:
    """Returns the rounded size, followed by the count of bytes where rounding may hide some."""
    rounded = format_size(amount)
    return f"{rounded} ({amount:,} bytes)" if amount and amount >= 1024 else rounded


def format_seconds(amount: float | None) -> str:
    return _format(amount, _TIMES) if amount else "untimed"


def format_age(amount: float) -> str:
    return _format(round(amount, 2), {unit: _AGES[unit] for unit in ("s", "min", "h")})


def format_duration(amount: float) -> str:
    """Returns a time that was saved or spent, to two or three digits."""
    unit = "h" if amount >= 3600 else "min" if amount >= 120 else "s"
    number = amount / _AGES[unit]
    return f"{number:,.0f} {unit}" if number >= 10 else f"{max(round(number, 3), 0.001):.2g} {unit}"


def _quantity(text: str, units: Mapping[str, Fraction | int], wanted: str) -> Fraction:
    factors = {unit.lower(): factor for unit, factor in units.items()}
    match = _QUANTITY.fullmatch(text.strip().lower())
    if match is None or match[2] not in factors:
        raise InvalidInputError(f"{text!r} is not {wanted}")
    return Fraction(match[1]) * factors[match[2]]


def _format(amount: float, units: Mapping[str, Fraction | int]) -> str:
    reached = [unit for unit, factor in units.items() if amount >= float(factor)]
    unit = reached[-1] if reached else next(iter(units))
    number = amount / float(units[unit])
    return f"{number:,.0f} {unit}" if 9999 <= number < 1e12 else f"{number:.4g} {unit}"


def printable(text: str, keep: str = "") -> str:
    """Returns `text` with its control characters escaped, except those in `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
