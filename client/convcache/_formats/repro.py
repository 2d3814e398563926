"""Parses the code that PyTorch prints after "You can try to repro this exception"."""

import re

from convcache._core.checks import InvalidInputError
from convcache._core.problem import Problem

_DATA = re.compile(r"torch\.randn\( ?\[(?P<shape>[\d, ]+)\] ?, ?dtype ?= ?torch\.(?P<dtype>\w+)")
_LAYER = re.compile(
    r"nn\.Conv[123]d\( ?\d+ ?, ?(?P<filters>\d{1,18}) ?,(?P<options>(?:[^()]|\([^()]*\))*)\)"
)
_OPTION = re.compile(r"(\w+) ?= ?([\[(][^\])]*.|[^,]*)")
_DTYPES = {
    **dict.fromkeys(("half", "float16"), "f16"),
    **dict.fromkeys(("float", "float32"), "f32"),
    **dict.fromkeys(("double", "float64"), "f64"),
    "bfloat16": "bf16",
}
_DETERMINISTIC = re.compile(r"cudnn\.deterministic ?= ?True|use_deterministic_algorithms\( ?True")
_NO_TF32 = re.compile(r"cudnn\.allow_tf32 ?= ?False|conv\.fp32_precision ?= ?.ieee")


def is_in(text: str) -> bool:
    return "nn.Conv" in text


def parse(text: str, *, with_settings: bool) -> list[Problem]:
    """Returns the forward pass, and both gradients if the code runs them.

    `with_settings` gives them the variant that `run --cudnn` gives such a job.
    """
    text = " ".join(text.split())
    if len(set(_DATA.findall(text))) > 1 or len(set(_LAYER.findall(text))) > 1:
        raise InvalidInputError("that holds the repros of several problems; give one at a time")
    data, layer = _DATA.search(text), _LAYER.search(text)
    options = dict(_OPTION.findall(layer["options"])) if layer else {}
    if not (data and layer and "kernel_size" in options):
        raise InvalidInputError(
            "PyTorch's repro needs its lines `data = torch.randn(...)` and `net = torch.nn.Conv...`"
        )
    if data["dtype"] not in _DTYPES:
        raise InvalidInputError(
            f"the repro's type is torch.{data['dtype'][:40]}. Replace it with the real one, such as"
            " torch.bfloat16"
        )
    input = _numbers(data["shape"])
    if len(input) < 3:
        raise InvalidInputError("the repro's data needs a batch, channels and a spatial size")

    def option(name: str, default: str) -> list[int]:
        value = options.get(name, default)
        if not re.fullmatch(r"[\[( ]*\d[\d, ]*[\])]?", value):
            raise InvalidInputError(f"the repro's {name} must be in numbers, not {value[:40]}")
        return _numbers(value)

    def spatial(name: str, default: str) -> list[int]:
        # Older releases print three numbers, whatever the rank.
        numbers, rank = option(name, default), len(input) - 2
        return numbers * rank if len(numbers) == 1 else numbers[:rank]

    lacks_tf32 = _DTYPES[data["dtype"]] == "f32" and _NO_TF32.search(text)
    settings = {"tf32=off": lacks_tf32, "deterministic": _DETERMINISTIC.search(text)}
    [groups, *_] = option("groups", "1")
    kinds = ["forward", "backward_data", "backward_filter"] if ".backward(" in text else ["forward"]
    return [
        Problem.convolution(
            input,
            [int(layer["filters"]), input[1] // max(groups, 1), *spatial("kernel_size", "")],
            kind=kind,
            padding=spatial("padding", "0"),
            stride=spatial("stride", "1"),
            dilation=spatial("dilation", "1"),
            groups=groups,
            dtype=_DTYPES[data["dtype"]],
            layout="NHWC" if "torch.channels_last" in text else "NCHW",
            variant=" ".join(word for word, is_on in settings.items() if is_on and with_settings),
        )
        for kind in kinds
    ]


def _numbers(text: str) -> list[int]:
    return [int(number[:30]) for number in re.findall(r"\d+", text)]
