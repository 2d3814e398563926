"""Works out MIOpen's key from the preloaded library's description of a call."""

from convcache import Problem
from convcache._core.checks import InvalidInputError
from convcache._formats.miopen.keys import format_key
from convcache._run.preload.channel import Event
from convcache._run.preload.tensors import KINDS, is_dense

_DTYPES = {0: "f16", 1: "f32", 2: "s32", 3: "s8", 5: "bf16", 6: "f64"}
_GPUS_WITH_TF32 = "gfx94", "gfx95"


def problems_of(call: Event, database: str) -> dict[str, Problem]:
    """Returns the keys that MIOpen may use, the likeliest first. There are none for an odd call.

    Tensors with sizes of 1 fit both layouts, and MIOpen's releases differ in which they name. A
    float32 problem that may use TF32 has a key of its own, if the GPU of the `database` has TF32.
    """
    x, w, y, direction = call["x"], call["w"], call["y"], call["direction"]
    if call["transposed"]:
        x, y, direction = y, x, {0: 1, 1: 0}.get(direction, direction)
    if not len(x["sizes"]) == len(w["sizes"]) == len(y["sizes"]) == len(call["stride"]) + 2:
        return {}
    layouts = [
        each
        for each in ("NHWC", "NCHW")
        if all(is_dense(t, each, strictly=False) for t in (x, w, y))
    ]
    if all(is_dense(tensor, "NCHW") for tensor in (x, w, y)):
        layouts.reverse()
    variants = [""]
    if call["allows_tf32"] and _DTYPES.get(x["type"]) == "f32":
        variants.insert(0 if database.startswith(_GPUS_WITH_TF32) else 1, "_cxTF32")
    try:
        problems = [
            Problem.convolution(
                x["sizes"],
                w["sizes"],
                kind=KINDS[direction],
                **{name: call[name] for name in ("stride", "padding", "dilation", "groups")},
                dtype=_DTYPES[x["type"]],
                output_dtype=_DTYPES[y["type"]],
                layout=layout,
                variant=variant,
            )
            for variant in variants
            for layout in layouts
        ]
    except (InvalidInputError, LookupError):
        return {}
    whole = (p for p in problems if p.output.dimensions == y["sizes"] and x["type"] == w["type"])
    return {key: problem for problem in whole if (key := format_key(problem.to_proto()))}


def variables_of(call: Event) -> dict[str, str]:
    """Returns the process's MIOPEN_ variables, as they are now."""
    found = (text for name, text in call.items() if name.startswith("variable "))
    return dict(text.encode("latin-1").decode().partition("=")[::2] for text in found)
