"""Writes the MIOpenDriver command that runs a problem."""

from convcache._core.checks import InvalidInputError
from convcache._core.problem import Problem
from convcache._core.summary import layout_of, summarize
from convcache._formats.miopen.driver import LAYOUT_FLAGS, parse_line

_COMMANDS = {"f32": "conv", "f16": "convfp16", "bf16": "convbfp16", "s8": "convint8"}
_DIRECTIONS = {"forward": 1, "backward_data": 2, "backward_filter": 4}
_LAYOUTS = {"NCHW": "NCHW", "OIHW": "NCHW", "NHWC": "NHWC", "OHWI": "NHWC"}
# Each is the flag of the depth, the height and the width.
_SPATIAL_FLAGS = (
    ("--in_d", "-H", "-W"),
    ("--fil_d", "-y", "-x"),
    ("--pad_d", "-p", "-q"),
    ("--conv_stride_d", "-u", "-v"),
    ("--dilation_d", "-l", "-j"),
)


def format_line(problem: Problem) -> str | None:
    """Returns the command, or None if the driver cannot run just this problem."""
    message = problem.to_proto()
    summary, conv, rank = summarize(message), message.conv, len(message.conv.strides)
    tensors = message.input, message.filter, message.output
    layouts = [_LAYOUTS.get(layout_of(tensor) or "") for tensor in tensors]
    is_known = summary.kind in _DIRECTIONS and summary.dtype in _COMMANDS and all(layouts)
    if not is_known or rank < 2:
        return None
    batch, channels, *sizes = message.input.dimensions
    filters, _, *taps = message.filter.dimensions
    flags: dict[str, object] = {"-n": batch, "-c": channels, "-k": filters}
    window = sizes, taps, conv.paddings, conv.strides, conv.dilations
    for names, values in zip(_SPATIAL_FLAGS, window, strict=True):
        flags |= zip(names[-rank:], values, strict=True)
    flags |= {"-m": "conv", "-g": conv.group_count, "-F": _DIRECTIONS[summary.kind]}
    if rank == 3:
        flags["--spatial_dim"] = 3
    if "NHWC" in layouts:
        for name, layout in zip(LAYOUT_FLAGS, layouts, strict=True):
            flags[f"--{name}"] = str(layout).replace("H", "DH") if rank == 3 else layout
    if message.variant == "_cxTF32":
        flags["--math_type"] = 0
    words = (f"{name} {value}" for name, value in flags.items())
    line = " ".join(["MIOpenDriver", _COMMANDS[summary.dtype or ""], *words])
    try:
        return line if problem in parse_line(line)[0] else None
    except InvalidInputError:
        return None
