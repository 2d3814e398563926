"""Parses MIOpenDriver command lines, from MIOpen's logs or from lists of shapes."""

import re
from collections.abc import Sequence

from convcache._core import checks
from convcache._core.checks import InvalidInputError
from convcache._core.problem import Problem
from convcache._formats.miopen.keys import DATA_LAYOUTS, FILTER_LAYOUTS, format_key
from convcache.v1 import dnn_pb2 as dnn

# The driver's command, and the flags that follow it.
_COMMAND = re.compile(
    r"(?:MIOpenDriver\S* |^(?!.*MIOpenDriver\S* conv)(?:\w+=\S* )*)(?P<name>[A-Za-z]\w*)"
    r"(?P<flags>(?: (?:[-'\"|;&#<>]|\d>).*)?)$"
)
# What a shell keeps from the driver. Some flags are punctuation too, as in `-&` and `-#`.
_REDIRECTION = re.compile(r"(?:(?<= )[\d&])?(?<!-)(?:>>?|<)(?:&[\d-]| ?[^\s|;&]+)")
# One word to a shell, whatever it holds: a quoted path, or a command's output.
_ONE_WORD = re.compile(r"""(?<= )(?:"[^"-][^"]*"|'[^'-][^']*')(?!\S)|\$?\([^()]*\)|`[^`]*`""")
_END_OF_COMMAND = re.compile(r"(?<![-\\])(?:[|;&)]|(?<= )#)")

_COMMANDS = {
    "conv": "f32",
    "convfp32": "f32",
    "convfp16": "f16",
    "convbfp16": "bf16",
    "convint8": "s8",
}
_TF32_OVERRIDE = re.compile(r"""\bMIOPEN_TF32_OVERRIDE=['"]?(\w*)""")
_ON = ("1", "true", "on", "yes", "enable", "enabled")

# The flags that shape a problem, each with its letter and its default.
_FLAGS = {
    "batchsize": ("n", "100"),
    "in_channels": ("c", "3"),
    "out_channels": ("k", "32"),
    "group_count": ("g", "1"),
    "spatial_dim": ("_", "2"),
    "forw": ("F", "0"),
    "mode": ("m", "conv"),
    "math_type": ("M", "-1"),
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
    "dout_data": "D",
    "dump_output": "o",
    "gpualloc": "G",
    "gpubuffer_check": "~",
    "in_bias": "a",
    "in_data": "d",
    "init_output_nan": "N",
    "iter": "i",
    "pad_val": "r",
    "printconv": "P",
    "search": "s",
    "solution": "S",
    "time": "t",
    "tuning_policy": "&",
    "use_hip_graph": "J",
    "verification_cache": "C",
    "verify": "V",
    "wall": "w",
    "weights": "e",
}
SPELLINGS = {
    spelling: flag
    for flag, letter in ({f: letter for f, (letter, _) in _FLAGS.items()} | _OTHER_FLAGS).items()
    for spelling in (f"--{flag}", f"-{letter}")
} | {"-Q": "use_hip_graph"}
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

LAYOUT_FLAGS = "in_layout", "fil_layout", "out_layout"


class _Flags:
    def __init__(self, text: str) -> None:
        self._values = {flag: default for flag, (_, default) in _FLAGS.items()}
        text = _ONE_WORD.sub(lambda word: re.sub(r"""[^\w'"]""", "_", word[0]), text)
        text = _END_OF_COMMAND.split(_REDIRECTION.sub(" ", text))[0]
        words = re.sub(r"""['"\\]""", "", text).split()
        if len(words) % 2:
            raise InvalidInputError(
                "in a MIOpenDriver line, each flag takes one value. Give one command, without its"
                " output"
            )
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

    def layouts(self, from_a_log: bool) -> list[str]:
        """Returns the layouts of the input, the filter and the output, as in NHWC or NCDHW."""
        usual = "NCHW" if self.choice("spatial_dim", "2", "3") == "2" else "NCDHW"
        given = []
        for flag in LAYOUT_FLAGS:
            layout = self._values[flag].upper()
            if layout and sorted(layout.replace("D", "", 1)) != sorted("NCHW"):
                raise InvalidInputError(f"--{flag} must be NCHW or NHWC, or NCDHW or NDHWC")
            if ("D" in layout) != ("D" in usual):
                layout = layout.replace("D", "") if "D" in layout else layout.replace("H", "DH")
            given.append(layout)
        named = [layout for layout in given if layout]
        # A list of shapes names one layout, and means it for all three. A log omits the usual one.
        default = named[0] if len(named) == 1 and not from_a_log else usual
        return [layout or default for layout in given]


def is_other_operation(line: str) -> bool:
    """Returns whether a driver line runs something else, such as a batch norm or pooling."""
    return bool(re.search(r"MIOpenDriver\s+(?!conv)[A-Za-z]", line))


def parse_line(line: str) -> list[Sequence[Problem]]:
    """Returns the readings of each direction that a driver line runs. See `pasted.Readings`."""
    match = _COMMAND.search(line)
    if match is None or match["name"] not in _COMMANDS:
        raise InvalidInputError(f"a MIOpenDriver line must run one of {', '.join(_COMMANDS)}")
    flags, dtype = _Flags(match["flags"]), _COMMANDS[match["name"]]
    mode = flags.choice("mode", *_KINDS)
    directions = checks.integer("--forw", flags.number("forw"), maximum=7) or 7
    groups = checks.integer("--group_count", flags.number("group_count"), minimum=1)
    math_type, before = flags.choice("math_type", "-1", "0", "1"), line[: match.start("name")]
    *_, override = "", *_TF32_OVERRIDE.findall(before)
    allows_tf32 = math_type == "0" or (math_type == "-1" and override.lower() in _ON)

    from_a_log = "LogCmd" in before or "MIOpen(" in before
    layouts = flags.layouts(from_a_log)
    if mode == "conv":
        input, filter = _shapes(flags, groups)
    else:
        input, filter = _transposed_shapes(flags, groups, from_a_log)
        layouts.reverse()

    def readings(kind: str) -> list[Problem]:
        message = Problem.convolution(
            input,
            filter,
            kind=kind,
            stride=flags.spatial("conv_stride"),
            padding=flags.spatial("pad"),
            dilation=flags.spatial("dilation"),
            groups=groups,
            dtype=dtype,
            variant="_cxTF32" if allows_tf32 and dtype == "f32" else "",
        ).to_proto()
        shapes = [
            tensor.dimensions[:] for tensor in (message.input, message.filter, message.output)
        ]
        # The driver's int8 gives int32, but AMD's databases are 8-bit throughout.
        output_types = [dnn.kInt32, dnn.kInt8] if dtype == "s8" else [message.output.data_type]
        found = []
        for message.output.data_type in output_types:
            for of_input, of_filter, of_output in _key_layouts(layouts, shapes):
                message.input.data_layout = DATA_LAYOUTS[of_input]
                message.filter.filter_layout = FILTER_LAYOUTS[of_filter]
                message.output.data_layout = DATA_LAYOUTS[of_output]
                found.append(Problem(message))
        if not {*layouts} <= {"NCHW", "NHWC", "NCDHW", "NDHWC"}:
            # MIOpen 3.4 leaves a layout such as NDHCW in a 3-D key, which makes the key opaque.
            in_key = "-".join(layouts if kind == "forward" else reversed(layouts))
            key = re.sub("(-N[A-Z]+)+", f"-{in_key}", format_key(message) or "", count=1)
            found.append(Problem.opaque(key))
        return found + found[:1]

    return [readings(kind) for bit, kind in enumerate(_KINDS[mode]) if directions >> bit & 1]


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


def _key_layouts(given: Sequence[str], shapes: Sequence[Sequence[int]]) -> list[tuple[str, ...]]:
    """Returns the layouts that the key may have, by their 2-D names, the likeliest first.

    The arguments and each result have the input, the filter and the output.

    A tensor with sizes of 1 has the same bytes in several layouts. MIOpen's log prints whichever
    its strides suggest, such as NHCW. Its key has one layout for all three, if any fits them all.
    """
    fitting = list(map(_fitting, given, shapes))
    for flag, layout, fits in zip(LAYOUT_FLAGS, given, fitting, strict=True):
        if not fits:
            raise InvalidInputError(f"--{flag} {layout} is not supported; give the MIOpen key")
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
