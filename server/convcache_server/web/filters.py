"""The Jinja filters that format values for the pages."""

import math
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import urlencode

import flask
from markupsafe import Markup, escape

from convcache._core import summary
from convcache._core.answer import served_candidate, workspace_of
from convcache._core.counts import look_ups
from convcache._core.environment import environment_from_proto
from convcache._core.fingerprint import conv_scale, fingerprint
from convcache._core.sources import origin
from convcache._core.summary import ACTIVATIONS, DTYPES, KINDS
from convcache._display import explanation, jobs, units
from convcache._display.units import printable
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn
from convcache_server.store import EnvironmentInfo

_PASSES = {
    dnn.FORWARD: "The forward pass",
    dnn.BACKWARD_DATA: "The gradient for the input",
    dnn.BACKWARD_FILTER: "The gradient for the filter",
    dnn.FORWARD_BIAS_ACTIVATION: "The forward pass, fused with bias and activation,",
    dnn.FORWARD_GRAPH: "The forward pass, fused with other operations,",
}
_LAYOUTS = {"NCHW": "channels first", "NHWC": "channels last"}


def in_plain_words(problem: pb.Problem) -> Iterator[tuple[str, str]]:
    """Describes a problem as (heading, text) pairs."""
    if problem.kind == dnn.INVALID:
        yield "What", "Not described as a convolution: it is known only by its framework's key"
        yield "Key", problem.variant
        return
    conv, (filters, channels, *window) = problem.conv, problem.filter.dimensions
    sort = "" if conv.group_count == 1 else "depthwise " if channels == 1 else "grouped "
    what = _PASSES.get(problem.kind) or f"The kind {KINDS.name(problem.kind)}"
    yield "What", f"{what} of a {sort}{len(window)}-D convolution"
    yield "Input", _data(problem.input)
    each = f"of {_by(window)}, each over {units.plural(channels, 'channel')}"
    yield "Filter", f"{units.plural(filters, 'filter')} {each}; {_storage(problem.filter)}"
    yield "Output", _data(problem.output)
    padding = f"padding {_by(conv.paddings)} on each side"
    yield "Window", f"Stride {_by(conv.strides)}, {padding}, dilation {_by(conv.dilations)}"
    for heading, text, is_unusual in (
        ("Groups", f"{conv.group_count:,}", conv.group_count > 1),
        ("Accumulates in", DTYPES.name(conv.compute_mode), conv.compute_mode),
        ("Mode", "The filter is flipped, as in a true convolution", conv.convolution_mode),
        ("Activation", ACTIVATIONS.name(problem.activation), problem.activation),
        ("Slope below zero", f"{problem.leakyrelu_alpha:g}", problem.leakyrelu_alpha),
        ("Scale", f"{conv_scale(problem):g}", conv_scale(problem) != 1),
        ("Side input's scale", f"{problem.side_input_scale:g}", problem.side_input_scale),
        ("Variant", problem.variant, problem.variant),
    ):
        if is_unusual:
            yield heading, text


def why_nothing_is_served(entry: pb.Entry) -> str:
    usable = [candidate for candidate in entry.candidates if not candidate.withheld]
    if not usable:
        return "every candidate is withheld" if entry.candidates else "tuning found no candidate"
    if all(candidate.HasField("workspace") for candidate in usable):
        return "no usable candidate fits"
    return "no usable candidate is known to fit, and an unknown workspace fits no limit"


def spelled_out(label: str) -> str:
    """Puts "algorithm" before a bare number, which would look like a rank or a count."""
    return f"algorithm {label}" if re.match(r"\d+(#TC)?( |$)", label) else label


def exact_size(amount: int | None) -> str:
    """Formats a size, with its bytes if rounding changes it: 1048575 must not read as 1 MiB."""
    units_in_bytes = 2**10, 2**20, 2**30
    is_round = amount is None or any(amount in range(0, 1024 * n, n) for n in (1, *units_in_bytes))
    return units.format_size(amount) if is_round else units.format_exact_size(amount)


def visible(value: object) -> object:
    """Escapes control characters, which could reverse the text around them, in all output."""
    return value if hasattr(value, "__html__") else printable(str(value), keep="\n\t")


def shell(word: str) -> str:
    """Quotes a word for a shell, in characters that `visible` leaves as they are."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in word.encode()) + "'"


def command(words: str, namespace: str, env: EnvironmentInfo | None = None) -> str:
    """Returns a `convcache` command that acts on what the page shows, wherever it is pasted."""
    options = []
    if env:
        where = env.key.environment
        options = ["--device", where.device, "--library", where.library, "--version", where.version]
        options += (word for tag in where.tags.items() for word in ("--tag", "=".join(tag)))
    text = " ".join(["convcache --namespace", shell(namespace), words, *map(shell, options)])
    # A browser would break an option after its first dash.
    pieces = (escape(printable(each)) for each in re.split(r"(?<= )(--[a-z-]+)", text))
    return Markup().join(
        Markup("<nobr>{}</nobr>").format(x) if n % 2 else x for n, x in enumerate(pieces)
    )


def this_page(changes: dict[str, object]) -> str:
    """Returns a link to the current page, with some parameters changed."""
    given = {**flask.request.args, "page": "", **changes}
    return "?" + urlencode({name: value for name, value in given.items() if value})


def slowdown_bar(slowdown: float) -> float:
    """Returns a bar's length from 0 to 1, where 1 means 4 times slower or faster."""
    return min(abs(math.log2(slowdown)) / 2, 1)


def _data(tensor: dnn.TensorDescriptorProto) -> str:
    batch, channels, *extent = tensor.dimensions
    sizes = f"{units.plural(channels, 'channel')} of {_by(extent)}"
    return f"A batch of {batch:,}, with {sizes}; {_storage(tensor)}"


def _storage(tensor: dnn.TensorDescriptorProto) -> str:
    layout = summary.layout_of(tensor) or "no stated layout"
    gloss = f" ({_LAYOUTS[layout]})" if layout in _LAYOUTS else ""
    return f"{DTYPES.name(tensor.data_type)}, {layout}{gloss}"


def _by(sizes: Sequence[int]) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, sizes))


FILTERS: dict[str, Callable[..., Any]] = {
    "action": explanation.describe_action,
    "algorithm": summary.describe_algorithm,
    "answer": lambda answer: spelled_out(summary.describe_answer(answer)),
    "block": lambda block: spelled_out(explanation.describe_block(block)),
    "caller": explanation.describe_caller,
    "candidate": lambda candidate: spelled_out(summary.describe_candidate(candidate)),
    "change": explanation.describe_change,
    "command": command,
    "counted": units.plural,
    "deviation": explanation.describe_deviation,
    "duration": jobs.duration_or_nothing,
    "environment": environment_from_proto,
    "exact_size": exact_size,
    "exact_workspace": lambda owner: exact_size(workspace_of(owner)),
    "hit_rate": jobs.hit_rate,
    "hosts": jobs.describe_hosts,
    "id": lambda problem: fingerprint(problem).hex(),
    "in_plain_words": in_plain_words,
    "instant": lambda stamp: f"{stamp.ToDatetime():%Y-%m-%d %H:%M} UTC",
    "is_failure": lambda sample: sample.outcome == pb.OUTCOME_FAILED,
    "look_ups": look_ups,
    "number": "{:,}".format,
    "origin": origin,
    "other_changes": explanation.other_changes,
    "outcomes": jobs.outcomes_in,
    "pin": explanation.describe_pin,
    "place": explanation.describe_place,
    "problem": summary.describe_problem,
    "ratio": units.format_ratio,
    "served": served_candidate,
    "shell": shell,
    "size": units.format_size,
    "slowdown_bar": slowdown_bar,
    "spelled_out": spelled_out,
    "status": explanation.status_of,
    "state": jobs.describe_state,
    "subject": explanation.describe_subject,
    "this_page": this_page,
    "time": units.format_seconds,
    "want": explanation.describe_want,
    "why_nothing_is_served": why_nothing_is_served,
    "workspace": lambda owner: units.format_size(workspace_of(owner)),
}
