"""The names that users type for the enums of dnn.proto."""

import re
from typing import Generic, TypeVar, cast

from convcache._core import checks
from convcache._core.checks import InvalidInputError
from convcache.v1 import dnn_pb2 as dnn

E = TypeVar("E", bound=int)

INT32_MAX = 2**31 - 1


class Spelling(Generic[E]):
    """Converts one enum to and from names. A value with no name is spelled like "#42"."""

    def __init__(self, **values: E) -> None:
        self.names = list(values)
        self._by_name = {name.lower(): value for name, value in values.items()}
        self._by_value = {value: name for name, value in reversed(values.items())}

    def parse(self, field: str, given: str | int) -> E:
        if isinstance(given, str):
            if given.lower() in self._by_name:
                return self._by_name[given.lower()]
            if not re.fullmatch("#[0-9]{1,10}", given):
                choices = ", ".join(self.names)
                raise InvalidInputError(f"{field} must be one of {choices}; got {given[:40]!r}")
            given = int(given[1:])
        return cast(E, checks.integer(field, given, maximum=INT32_MAX))

    def name(self, value: E) -> str:
        return self._by_value.get(value) or f"#{value}"


KINDS = Spelling(
    forward=dnn.FORWARD,
    backward_data=dnn.BACKWARD_DATA,
    backward_filter=dnn.BACKWARD_FILTER,
    forward_bias_activation=dnn.FORWARD_BIAS_ACTIVATION,
    forward_graph=dnn.FORWARD_GRAPH,
)

DTYPES = Spelling(
    f16=dnn.kHalf,
    bf16=dnn.kBF16,
    f32=dnn.kFloat,
    f64=dnn.kDouble,
    s8=dnn.kInt8,
    s32=dnn.kInt32,
    s64=dnn.kInt64,
    c64=dnn.kComplexFloat,
    c128=dnn.kComplexDouble,
    f8e5m2=dnn.kF8E5M2,
    f8e5m2fnuz=dnn.kF8E5M2FNUZ,
    f8e4m3=dnn.kF8E4M3,
    f8e4m3fn=dnn.kF8E4M3FN,
    f8e4m3fnuz=dnn.kF8E4M3FNUZ,
    f8e3m4=dnn.kF8E3M4,
    f8e8m0fnu=dnn.kF8E8M0FNU,
    f4e2m1fn=dnn.kF4E2M1FN,
)

LAYOUTS = Spelling(
    NCHW=dnn.kBatchDepthYX,
    NHWC=dnn.kBatchYXDepth,
    NCDHW=dnn.kBatchDepthYX,
    NDHWC=dnn.kBatchYXDepth,
    NCHW4=dnn.kBatchDepthYX4,
    NCHW32=dnn.kBatchDepthYX32,
    HWCN=dnn.kYXDepthBatch,
    HWNC=dnn.kYXBatchDepth,
)

FILTER_LAYOUTS = Spelling(
    OIHW=dnn.kOutputInputYX,
    OHWI=dnn.kOutputYXInput,
    OIHW4=dnn.kOutputInputYX4,
    OIHW32=dnn.kOutputInputYX32,
    OIHW32_reordered=dnn.kOutputInputYX32_CudnnReordered,
    IHWO=dnn.kInputYXOutput,
    HWIO=dnn.kYXInputOutput,
)

USUAL_FILTER_LAYOUT = {
    dnn.kBatchDepthYX: dnn.kOutputInputYX,
    dnn.kBatchYXDepth: dnn.kOutputYXInput,
    dnn.kBatchDepthYX4: dnn.kOutputInputYX4,
    dnn.kBatchDepthYX32: dnn.kOutputInputYX32,
    dnn.kYXDepthBatch: dnn.kYXInputOutput,
    dnn.kYXBatchDepth: dnn.kYXInputOutput,
}

ACTIVATIONS = Spelling(
    none=dnn.kNone,
    sigmoid=dnn.kSigmoid,
    relu=dnn.kRelu,
    relu6=dnn.kRelu6,
    relu_x=dnn.kReluX,
    tanh=dnn.kTanh,
    band_pass=dnn.kBandPass,
    elu=dnn.kElu,
    leaky_relu=dnn.kLeakyRelu,
    gelu_exact=dnn.kGeluExact,
)
