"""Works out the layouts in MIOpen's key from those of the tensors.

A tensor with sizes of 1 has the same bytes in several layouts. MIOpen's log prints whichever its
strides suggest, such as NHCW. Its key has one layout for all three tensors, if any fits them all.
"""

from collections.abc import Sequence

from convcache._core.checks import InvalidInputError

_FLAGS = "--in_layout", "--fil_layout", "--out_layout"


def key_layouts(given: Sequence[str], shapes: Sequence[Sequence[int]]) -> list[tuple[str, ...]]:
    """Returns the layouts that the key may have, by their 2-D names, the likeliest first.

    The arguments and each result have the input, the filter and the output.
    """
    fitting = list(map(_fitting, given, shapes))
    for flag, layout, fits in zip(_FLAGS, given, fitting, strict=True):
        if not fits:
            raise InvalidInputError(f"{flag} {layout} is not supported; give the MIOpen key")
    named = [layout.replace("D", "") for layout in given]
    as_named = tuple(
        name if name in fits else fits[0] for name, fits in zip(named, fitting, strict=True)
    )
    preferred = ("NCHW", "NHWC") if set(named) == {"NCHW"} else ("NHWC", "NCHW")
    shared = [(layout,) * 3 for layout in preferred if all(layout in fits for fits in fitting)]
    # Releases differ in which they prefer, and some unify no 3-D tensors.
    return list(dict.fromkeys([*shared, as_named]))


def _fitting(layout: str, shape: Sequence[int]) -> list[str]:
    """Returns which of NHWC and NCHW put a tensor's bytes in the same order as `layout` does."""
    axes = "NCHW" if len(shape) == 4 else "NCDHW"
    long = {axis for axis, size in zip(axes, shape, strict=True) if size > 1}

    def order(name: str) -> list[str]:
        return [axis for axis in name if axis in long]

    return [name for name in ("NHWC", "NCHW") if order(name.replace("H", "DH")) == order(layout)]
