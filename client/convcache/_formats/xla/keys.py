"""Parses the keys of XLA's legacy format, which are HLO text, into problems.

    (RESULT, SCRATCH) custom-call(OPERAND, ...), window={...}, dim_labels=b01f_o01i->b01f,
    custom_call_target="__cudnn$convForward", backend_config={...}

XLA matches a key byte for byte, so the text stays in the problem, as its variant.
"""

import json
import re
from typing import Any

from convcache._core.fingerprint import normalize_problem
from convcache._core.summary import DTYPES
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn

# For each target: its kind, and the positions of the input, filter and output in the list of the
# result followed by the operands.
TARGETS = {
    "Forward": (dnn.FORWARD, (1, 2, 0)),
    "BiasActivationForward": (dnn.FORWARD_BIAS_ACTIVATION, (1, 2, 0)),
    "ForwardGraph": (dnn.FORWARD_GRAPH, (1, 2, 0)),
    "BackwardInput": (dnn.BACKWARD_DATA, (0, 2, 1)),
    "BackwardFilter": (dnn.BACKWARD_FILTER, (1, 0, 2)),
}
# Labels in the order of memory. * stands for the spatial ones, and a number for a vector's size.
_DATA_LAYOUTS = {
    "bf*": dnn.kBatchDepthYX,
    "b*f": dnn.kBatchYXDepth,
    "*fb": dnn.kYXDepthBatch,
    "*bf": dnn.kYXBatchDepth,
    "bf*4": dnn.kBatchDepthYX4,
    "bf*32": dnn.kBatchDepthYX32,
}
_FILTER_LAYOUTS = {
    "oi*": dnn.kOutputInputYX,
    "o*i": dnn.kOutputYXInput,
    "i*o": dnn.kInputYXOutput,
    "*io": dnn.kYXInputOutput,
    "oi*4": dnn.kOutputInputYX4,
    "oi*32": dnn.kOutputInputYX32,
}
_VECTOR = "?"

# A fusion's key is a computation, in braces.
_CONVOLUTION = re.compile(r'(?!\{).*?custom_call_target="__cudnn\$conv(\w+)"')
SHAPE = re.compile(r"\b([a-z]\w*)\[([\d,]*)\](?:\{([\d,]*))?")
ATTRIBUTE = re.compile(r", (\w+)=(\{[^{}]*\}|[^,]*)")


def is_convolution(key: str) -> bool:
    return bool(_CONVOLUTION.match(key))


def parse_key(key: str) -> pb.Problem:
    """Returns a key's problem. It is opaque unless descriptors can express it as a convolution."""
    if match := _CONVOLUTION.match(key):
        try:
            problem = _decode(key, target=match[1])
            normalize_problem(problem)
            return problem
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            pass
    return pb.Problem(variant=key)


def _decode(key: str, target: str) -> pb.Problem:
    instruction, _, backend_config = key.partition(", backend_config=")
    result, operands = instruction.split(" custom-call(", 1)
    attributes = dict(ATTRIBUTE.findall(operands))
    config = _conv_config(backend_config)

    kind, places = TARGETS[target]
    shapes = [SHAPE.findall(result)[0], *SHAPE.findall(operands)]
    labels = re.split("_|->", attributes["dim_labels"])
    input, filter, output = (_tensor(shapes[at], x) for at, x in zip(places, labels, strict=True))
    if config.get("reordered_int8_nchw_vect"):
        filter.filter_layout = dnn.kOutputInputYX32_CudnnReordered

    activation = str(config.get("activation_mode", 0))
    return pb.Problem(
        kind=kind,
        input=input,
        filter=filter,
        output=output,
        conv=_window(attributes),
        activation=dnn.ActivationMode.ValueType(int(activation))
        if activation.isdigit()
        else dnn.ActivationMode.Value(activation),
        conv_scale=config.get("conv_result_scale"),
        side_input_scale=config.get("side_input_scale"),
        leakyrelu_alpha=config.get("leakyrelu_alpha"),
        variant=key,
    )


def _conv_config(text: str) -> Any:
    """Parses a backend config, which XLA has written as quoted, bare and nested JSON."""
    config = json.JSONDecoder().raw_decode(text or "{}")[0]
    if isinstance(config, str):
        config = json.loads(config)
    return config.get("cudnn_conv_backend_config", config)


def _tensor(shape: tuple[str, str, str], labels: str) -> dnn.TensorDescriptorProto:
    dtype, sizes, minor_to_major = shape
    size_of = dict(zip(labels, numbers(sizes, ","), strict=True))
    spatial = "".join(sorted(filter(str.isdigit, labels)))
    # The labels name the dimensions as they are printed, which is not how they lie in memory.
    in_memory = "".join(labels[index] for index in reversed(numbers(minor_to_major, ",")))
    vector = size_of.get(_VECTOR, 1)
    layout = in_memory.replace(spatial, "*").replace(_VECTOR, str(vector))

    tensor = dnn.TensorDescriptorProto(data_type=DTYPES.parse("type", dtype))
    if "o" in labels:
        outer, channels, tensor.filter_layout = "o", "i", _FILTER_LAYOUTS[layout]
    else:
        outer, channels, tensor.data_layout = "b", "f", _DATA_LAYOUTS[layout]
    size_of[channels] *= vector
    tensor.dimensions.extend(size_of[label] for label in outer + channels + spatial)
    return tensor


def _window(attributes: dict[str, str]) -> dnn.ConvolutionDescriptorProto:
    window = dict(re.findall(r"(\w+)=([\w-]+)", attributes["window"]))
    low, high = (numbers(window.get("pad", ""), "[x_]")[side::2] for side in (0, 1))
    reversals = set(numbers(window.get("rhs_reversal", "0"), "x"))
    if low != high or len(reversals) > 1 or "lhs_dilate" in window:
        raise ValueError("a descriptor cannot express this window")
    if "batch_group_count" in attributes:
        raise ValueError("a descriptor has no batch groups")
    return dnn.ConvolutionDescriptorProto(
        paddings=low,
        strides=numbers(window.get("stride", ""), "x"),
        dilations=numbers(window.get("rhs_dilate", ""), "x"),
        group_count=int(attributes.get("feature_group_count", 1)),
        convolution_mode=dnn.CONVOLUTION if reversals == {1} else dnn.CROSS_CORRELATION,
    )


def numbers(text: str, separator: str) -> list[int]:
    return [int(number) for number in re.split(separator, text) if number]
