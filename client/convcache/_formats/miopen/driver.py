"""Parses MIOpenDriver command lines, from MIOpen's logs or from lists of shapes."""

import re

from convcache._core import checks
from convcache._core.checks import InvalidInputError
from convcache._core.problem import Problem
from convcache._formats.miopen.keys import DATA_LAYOUTS, FILTER_LAYOUTS

# The driver's command, and the flags that follow it.
_COMMAND = re.compile(r"(?:MIOpenDriver\S*\s+|^)(?P<name>[A-Za-z]\w*)(?P<flags>(?:\s+-.*)?)$")

_COMMANDS = {"conv": "f32", "convfp16": "f16", "convbfp16": "bf16", "convint8": "s8"}

# The flags that shape a problem, each with its letter and its default.
_FLAGS = {
    "batchsize": ("n", "100"),
    "in_channels": ("c", "3"),
    "out_channels": ("k", "32"),
    "group_count": ("g", "1"),
    "spatial_dim": ("_", "2"),
    "forw": ("F", "0"),
    "mode": ("m", "conv"),
    "pad_mode": ("z", "default"),
    "tensor_vect": ("Z", "0"),
    "vector_length": ("L", "1"),
    "in_cast_type": ("U", "-1"),
    "wei_cast_type": ("R", "-1"),
    "out_cast_type": ("T", "-1"),
    "in_layout": ("I", ""),
    "fil_layout": ("f", ""),
    "out_layout": ("O", ""),
} | {
    f"{stem}_{axis}": (letter, default)
    for stem, letters, default in (
        ("in", "!HW", "32"),
        ("fil", "@yx", "3"),
        ("pad", "$pq", "0"),
        ("conv_stride", "#uv", "1"),
        ("dilation", "^lj", "1"),
        ("trans_output_pad", "%YX", "0"),
    )
    for axis, letter in zip("dhw", letters, strict=True)
}
# The flags that only control how the driver runs.
_OTHER_FLAGS = {
    "bias": "b",
    "dump_output": "o",
    "gpualloc": "G",
    "iter": "i",
    "pad_val": "r",
    "printconv": "P",
    "search": "s",
    "solution": "S",
    "time": "t",
    "verification_cache": "C",
    "verify": "V",
    "wall": "w",
}
SPELLINGS = {
    spelling: flag
    for flag, letter in ({f: letter for f, (letter, _) in _FLAGS.items()} | _OTHER_FLAGS).items()
    for spelling in (f"--{flag}", f"-{letter}")
}
# Descriptors cannot express other values of these.
_ONLY_AT_DEFAULT = (
    "pad_mode",
    "tensor_vect",
    "vector_length",
    "in_cast_type",
    "wei_cast_type",
    "out_cast_type",
)

# The kind for each bit of --forw. A transposed convolution swaps forward and data gradient.
_KINDS = {
    "conv": ("forward", "backward_data", "backward_filter"),
    "trans": ("backward_data", "forward", "backward_filter"),
}


class _Flags:
    def __init__(self, text: str) -> None:
        self._values = {flag: default for flag, (_, default) in _FLAGS.items()}
        words = text.split()
        if len(words) % 2:
            raise InvalidInputError("in a MIOpenDriver line, each flag takes one value")
        for spelling, value in zip(words[::2], words[1::2], strict=True):
            if spelling not in SPELLINGS:
                raise InvalidInputError(
                    f"{spelling[:40]!r} is no MIOpenDriver flag that convcache knows."
                    " If it does not change the convolution, leave it out"
                )
            self._values[SPELLINGS[spelling]] = value
        for flag in _ONLY_AT_DEFAULT:
            if self._values[flag] != _FLAGS[flag][1]:
                raise InvalidInputError(f"--{flag} is not supported; give the MIOpen key")

    def choice(self, flag: str, *choices: str) -> str:
        if self._values[flag] not in choices:
            raise InvalidInputError(f"--{flag} must be {' or '.join(filter(None, choices))}")
        return self._values[flag]

    def number(self, flag: str) -> int:
        if not re.fullmatch("[0-9]{1,18}", self._values[flag]):
            raise InvalidInputError(f"--{flag} must be a whole number")
        return int(self._values[flag])

    def spatial(self, stem: str) -> list[int]:
        axes = "hw" if self.choice("spatial_dim", "2", "3") == "2" else "dhw"
        return [self.number(f"{stem}_{axis}") for axis in axes]

    def layouts(self) -> list[str]:
        """Returns the layouts of the input, the filter and the output, by their 2-D names."""
        given = [
            self.choice(f"{tensor}_layout", "", "NCHW", "NHWC", "NCDHW", "NDHWC").replace("D", "")
            for tensor in ("in", "fil", "out")
        ]
        named = [layout for layout in given if layout]
        # Lists of shapes name one layout, and mean it for all three.
        default = named[0] if len(named) == 1 else "NCHW"
        return [layout or default for layout in given]


def is_other_operation(line: str) -> bool:
    """Returns whether a driver line runs something else, such as a batch norm or pooling."""
    return bool(re.search(r"MIOpenDriver\s+(?!conv)[A-Za-z]", line))


def parse_driver_line(line: str) -> list[Problem]:
    """Returns one problem for each direction that a driver line runs."""
    match = _COMMAND.search(line.strip())
    if match is None or match["name"] not in _COMMANDS:
        raise InvalidInputError(f"a MIOpenDriver line must run one of {', '.join(_COMMANDS)}")
    flags = _Flags(match["flags"])
    mode = flags.choice("mode", *_KINDS)
    directions = checks.integer("--forw", flags.number("forw"), maximum=7) or 7
    groups = checks.integer("--group_count", flags.number("group_count"), minimum=1)

    input_layout, filter_layout, output_layout = flags.layouts()
    if mode == "conv":
        input, filter = _shapes(flags, groups)
    else:
        input, filter = _transposed_shapes(flags, groups, from_a_log="LogCmd" in line)
        input_layout, output_layout = output_layout, input_layout

    problems = []
    for bit, kind in enumerate(_KINDS[mode]):
        if directions >> bit & 1:
            message = Problem.convolution(
                input,
                filter,
                kind=kind,
                stride=flags.spatial("conv_stride"),
                padding=flags.spatial("pad"),
                dilation=flags.spatial("dilation"),
                groups=groups,
                dtype=_COMMANDS[match["name"]],
                layout=input_layout,
                filter_layout=FILTER_LAYOUTS[filter_layout],
            ).to_proto()
            message.output.data_layout = DATA_LAYOUTS[output_layout]
            problems.append(Problem(message))
    return problems


def _shapes(flags: _Flags, groups: int) -> tuple[list[int], list[int]]:
    channels = flags.number("in_channels")
    return (
        [flags.number("batchsize"), channels, *flags.spatial("in")],
        [flags.number("out_channels"), channels // groups, *flags.spatial("fil")],
    )


def _transposed_shapes(flags: _Flags, groups: int, from_a_log: bool) -> tuple[list[int], list[int]]:
    """Returns the shapes of the convolution whose data gradient the transposed one computes."""
    per_group = flags.number("out_channels")
    if groups > 1 and per_group % groups == 0 and not from_a_log:
        raise InvalidInputError(
            "with -m trans and groups, MIOpen logs -k for one group but its driver reads it as the"
            " total. Give the whole line of the log, or the MIOpen key"
        )
    stems = ("in", "fil", "pad", "conv_stride", "dilation", "trans_output_pad")
    sizes = [
        (size - 1) * stride - 2 * padding + dilation * (taps - 1) + 1 + extra
        for size, taps, padding, stride, dilation, extra in zip(
            *map(flags.spatial, stems), strict=True
        )
    ]
    return (
        [flags.number("batchsize"), per_group * groups, *sizes],
        [flags.number("in_channels"), per_group, *flags.spatial("fil")],
    )
