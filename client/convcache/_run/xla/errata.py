"""Turns blocks into cuDNN's errata, the only way to keep XLA from trying an engine."""

import json
from collections.abc import Iterable

from convcache.v1 import cache_pb2 as pb

VARIABLE = "CUDNN_ERRATA_JSON_FILE"

# A rule names a graph by its operations. With a bias, XLA also adds a side input, and may activate.
_FUSED = (f"ConvFwd_Add_Add{each}" for each in ("", "_ReluFwd", "_EluFwd", "_Identity"))
_OPERATIONS = "ConvFwd", "ConvBwdData", "ConvBwdFilter", *_FUSED


def rules_for(blocks: Iterable[pb.Selector]) -> bytes:
    """Returns the file. A knob is matched as text, so a block on k2=1 also rules out k2=14."""
    rules = [
        {
            "rule_id": "convcache",
            "operation": operation,
            "engine": block.algorithm.algo_id,
            "knob": [f"_k{knob}={value}" for knob, value in block.algorithm.tuning_knobs.items()],
            "cudnn_version_start": 0,
            "cudnn_version_end": -1,
        }
        for block in blocks
        if not block.name
        for operation in _OPERATIONS
    ]
    return json.dumps({"version": 1, "rules": rules}).encode()
