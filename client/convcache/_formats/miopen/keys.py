"""Converts MIOpen's find-db keys to problems and back.

    C-H-W-FhxFw-K-Ho-Wo-N-PhxPw-ShxSw-DhxDw-BIAS-LAYOUT-TYPE-DIRECTION[suffixes]

A 3-D key has a depth before each height. The first tensor is the one that the pass reads, so in
both backward directions the key gives dy first and x last.
"""

import re

from convcache._core.checks import InvalidInputError
from convcache._core.fingerprint import normalize_problem
from convcache._core.summary import format_shape
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn

KINDS = {"F": dnn.FORWARD, "B": dnn.BACKWARD_DATA, "W": dnn.BACKWARD_FILTER}
TYPES = {
    "FP32": dnn.kFloat,
    "FP16": dnn.kHalf,
    "BF16": dnn.kBF16,
    "FP64": dnn.kDouble,
    "INT8": dnn.kInt8,
    "INT32": dnn.kInt32,
    "INT64": dnn.kInt64,
    "FP8": dnn.kF8E4M3FNUZ,
    "BF8": dnn.kF8E5M2FNUZ,
}
# Layouts by their 2-D names, for data and for a filter.
DATA_LAYOUTS = {"NCHW": dnn.kBatchDepthYX, "NHWC": dnn.kBatchYXDepth}
FILTER_LAYOUTS = {"NCHW": dnn.kOutputInputYX, "NHWC": dnn.kOutputYXInput}

_DIRECTION_NAMES = {kind: name for name, kind in KINDS.items()}
_TYPE_NAMES = {value: name for name, value in TYPES.items()}
_DATA_LAYOUT_NAMES = {value: name for name, value in DATA_LAYOUTS.items()}
_FILTER_LAYOUT_NAMES = {value: name for name, value in FILTER_LAYOUTS.items()}

_WINDOW = r"\d+x\d+(?:x\d+)?"
FIND_KEY = re.compile(
    rf"""
    (?P<first>  \d+(?:-\d+){{2,3}} ) - (?P<filter>{_WINDOW}) -
    (?P<second> \d+(?:-\d+){{2,3}} ) - (?P<batch>\d+) -
    (?P<padding>{_WINDOW}) - (?P<stride>{_WINDOW}) - (?P<dilation>{_WINDOW}) - \d+ -
    (?P<layouts> [A-Za-z]+ (?:-[A-Za-z]+-[A-Za-z]+)? ) - (?P<types>\w+) - (?P<direction>[FBW])
    (?:_g(?P<groups>\d+))? (?P<suffix>[\w.+-]*)
    """,
    re.VERBOSE | re.ASCII,
)
PERF_KEY = re.compile(r"(?:\d+x){4}[\w.+-]+", re.ASCII)

# How MIOpen's logs name a problem when they look for its kernels. It has the fields of a key.
_NETWORK_CONFIG = re.compile(
    r"""
    (?P<sizes> (?:\d+x){9} | (?:\d+x){12} ) (?P<layouts> (?:[NC][A-Za-z]{3,4}x){1,3} )
    (?P<types> [A-Z\d]+ ) x (?: (?P<casts> (?:c[a-z][A-Z\d]+)+ ) x )?
    (?P<window> (?:\d+x){6} | (?:\d+x){9} ) (?P<groups> \d+ ) x (?P<direction> [FBW] )
    (?P<rest> (?:x\w+)? )
    """,
    re.VERBOSE | re.ASCII,
)
_TYPE = re.compile("|".join(TYPES))
_SUFFIX = re.compile(r"(?!_g\d)(_[\w.+-]*)?", re.ASCII)


def parse_key(key: str) -> pb.Problem:
    """Returns a find-db key's normalized problem. It is opaque if descriptors cannot express it."""
    match = FIND_KEY.fullmatch(key)
    if match is None:
        raise InvalidInputError(f"{key[:100]!r} is not a MIOpen key")
    try:
        problem = _decode(match)
        normalize_problem(problem)
    except (KeyError, ValueError, ZeroDivisionError):
        return pb.Problem(variant=key)
    # A key that does not round-trip exactly, such as one with a bias, stays opaque.
    return problem if format_key(problem) == key else pb.Problem(variant=key)


def format_key(problem: pb.Problem) -> str | None:
    """Returns a normalized problem's find-db key, or None if MIOpen has no key for it."""
    if problem.kind == dnn.INVALID:
        return problem.variant if FIND_KEY.fullmatch(problem.variant) else None
    filter, conv = problem.filter, problem.conv
    rank = len(conv.strides)
    if rank == 1 or conv.convolution_mode or conv.compute_mode:
        return None
    if not (filter.HasField("filter_layout") and _SUFFIX.fullmatch(problem.variant)):
        return None

    first, second = problem.input, problem.output
    if problem.kind != dnn.FORWARD:
        first, second = second, first
    try:
        direction = _DIRECTION_NAMES[problem.kind]
        types = [_TYPE_NAMES[tensor.data_type] for tensor in (first, filter, second)]
        layouts = [
            _DATA_LAYOUT_NAMES[first.data_layout],
            _FILTER_LAYOUT_NAMES[filter.filter_layout],
            _DATA_LAYOUT_NAMES[second.data_layout],
        ]
    except KeyError:
        return None
    layout = "NCHW" if "NHWC" not in layouts else "-".join(layouts)

    batch, *first_sizes = first.dimensions[:]
    fields = (
        *first_sizes,
        format_shape(filter.dimensions[2:]),
        *second.dimensions[1:],
        batch,
        format_shape(conv.paddings[:]),
        format_shape(conv.strides[:]),
        format_shape(conv.dilations[:]),
        0,
        layout.replace("H", "DH") if rank == 3 else layout,
        types[0] if len(set(types)) == 1 else "".join(types),
        direction,
    )
    groups = f"_g{conv.group_count}" if conv.group_count > 1 else ""
    return "-".join(map(str, fields)) + groups + problem.variant


def from_network_config(text: str) -> str | None:
    """Returns the find-db key of a network config, or None if `text` is not one."""
    if not (config := _NETWORK_CONFIG.fullmatch(text)):
        return None
    sizes, window, layouts = (
        config[name].split("x")[:-1] for name in ("sizes", "window", "layouts")
    )
    rank = len(window) // 3
    sizes[rank + 1 : 2 * rank + 1] = ["x".join(sizes[rank + 1 : 2 * rank + 1])]
    windows = ("x".join(window[start : start + rank]) for start in range(0, len(window), rank))
    suffixes = [] if config["groups"] == "1" else [f"g{config['groups']}"]
    suffixes += re.findall(r"c[a-z][A-Z\d]+", (config["casts"] or "") + config["rest"])
    key = "-".join([*sizes, *windows, "0", *layouts, config["types"], config["direction"]])
    return "_".join([key, *suffixes])


def direction_of(key: str) -> str:
    """Returns F, B or W for a key that `format_key` returned."""
    match = FIND_KEY.fullmatch(key)
    assert match
    return match["direction"]


def _decode(key: re.Match[str]) -> pb.Problem:
    kind, batch, groups = KINDS[key["direction"]], int(key["batch"]), int(key["groups"] or 1)
    first_type, filter_type, second_type = _three(_TYPE.findall(key["types"]))
    first_layout, filter_layout, second_layout = _three(key["layouts"].replace("D", "").split("-"))

    problem = pb.Problem(kind=kind, variant=key["suffix"])
    input, filter, output, conv = problem.input, problem.filter, problem.output, problem.conv
    first, second = (input, output) if kind == dnn.FORWARD else (output, input)
    for tensor, sizes, data_type, layout in (
        (first, key["first"], first_type, first_layout),
        (second, key["second"], second_type, second_layout),
    ):
        tensor.dimensions.extend([batch, *map(int, sizes.split("-"))])
        tensor.data_type, tensor.data_layout = TYPES[data_type], DATA_LAYOUTS[layout]

    channels = [output.dimensions[1], input.dimensions[1] // groups]
    filter.dimensions.extend(channels + _sizes(key["filter"]))
    filter.data_type, filter.filter_layout = TYPES[filter_type], FILTER_LAYOUTS[filter_layout]
    conv.paddings.extend(_sizes(key["padding"]))
    conv.strides.extend(_sizes(key["stride"]))
    conv.dilations.extend(_sizes(key["dilation"]))
    conv.group_count = groups
    return problem


def _three(names: list[str]) -> list[str]:
    """Returns one name per tensor. A key names a type or layout once if all three share it."""
    return names * 3 if len(names) == 1 else names


def _sizes(window: str) -> list[int]:
    return [int(size) for size in window.split("x")]
