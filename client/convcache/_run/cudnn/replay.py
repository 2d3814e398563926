"""A PyTorch job that runs the convolutions that it reads as JSON lines, with `cudnn.benchmark` on.

It prints a line for each: empty, or an error. It runs in a Python that may lack convcache.
"""

import json
import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

DTYPES = {"f32": torch.float32, "f64": torch.float64, "f16": torch.float16, "bf16": torch.bfloat16}
USUAL_ALIGNMENT = 32


def tensor(shape: list[int], alignment: int, call: dict[str, Any]) -> torch.Tensor:
    dtype = DTYPES[call["dtype"]]
    offset = alignment % USUAL_ALIGNMENT // dtype.itemsize
    values = torch.randn(math.prod(shape) + offset, dtype=dtype, device="cuda")[offset:]
    if call["layout"] == "NHWC":
        return values.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    return values.view(shape)


def replay(call: dict[str, Any]) -> None:
    variant, cudnn = call["variant"], torch.backends.cudnn
    cudnn.benchmark, cudnn.benchmark_limit = True, int(variant.get("benchmark_limit", 10))
    cudnn.deterministic, cudnn.allow_tf32 = "deterministic" in variant, "tf32" not in variant
    alignments = map(int, variant.get("alignment", "0,0,0").split(","))
    x, w, y = (tensor(*each, call) for each in zip(call["shapes"], alignments, strict=True))
    window = *call["window"], False, [0] * (x.dim() - 2), call["groups"]
    if call["kind"] == "forward":
        torch.ops.aten.convolution(x, w, None, *window)
    else:
        wanted = call["kind"] == "backward_data", call["kind"] == "backward_filter", False
        torch.ops.aten.convolution_backward(y, x, w, None, *window, wanted)
    torch.cuda.synchronize()


if __name__ == "__main__":
    # Libraries print too, so the replies get the real standard output to themselves.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for line in sys.stdin:
        # PyTorch keeps its choices by thread, so a new one searches again.
        with ThreadPoolExecutor(1) as thread:
            error = thread.submit(replay, json.loads(line)).exception()
        print(str(error or "").partition("\n")[0] or (repr(error) if error else ""), file=replies)
        if error:  # After a fault on the GPU, every later call would fail.
            break
