"""The arithmetic of a convolution's shapes."""

from collections.abc import Sequence

from convcache._core.checks import InvalidInputError

Sizes = Sequence[int]


def spatial_rank(input: Sizes) -> int:
    if not 3 <= len(input) <= 5:
        raise InvalidInputError(
            f"input needs 3 to 5 dimensions (N, C, spatial...), but has {len(input)}"
        )
    return len(input) - 2


def output_shape(
    input: Sizes, filter: Sizes, paddings: Sizes, strides: Sizes, dilations: Sizes, groups: int
) -> list[int]:
    """Returns the output shape of the forward pass. Raises if the convolution is impossible."""
    rank = spatial_rank(input)
    for field, sizes, length, minimum in (
        ("input", input, rank + 2, 1),
        ("filter", filter, rank + 2, 1),
        ("conv.paddings", paddings, rank, 0),
        ("conv.strides", strides, rank, 1),
        ("conv.dilations", dilations, rank, 1),
        ("conv.group_count", (groups,), 1, 1),
    ):
        if len(sizes) != length:
            raise InvalidInputError(
                f"{field} needs {length} sizes for a {rank}-D convolution, but has {len(sizes)}"
            )
        if min(sizes) < minimum:
            raise InvalidInputError(f"{field} cannot hold a size below {minimum}: {min(sizes)}")

    if filter[1] * groups != input[1]:
        raise InvalidInputError(
            f"filter takes {filter[1]} channels in each of {groups} groups,"
            f" but input has {input[1]}; sizes go (N, C, spatial...) in every layout"
        )
    if filter[0] % groups:
        raise InvalidInputError(
            f"filter has {filter[0]} output channels, which do not split into {groups} groups"
        )

    output = [input[0], filter[0]]
    for size, taps, padding, stride, dilation in zip(
        input[2:], filter[2:], paddings, strides, dilations, strict=True
    ):
        padded, span = size + 2 * padding, dilation * (taps - 1) + 1
        if span > padded:
            raise InvalidInputError(f"filter spans {span}, but the padded input only {padded}")
        output.append((padded - span) // stride + 1)
    return output


def format_shape(sizes: Sizes) -> str:
    return "x".join(map(str, sizes))
