"""Reads an algorithm in any of the ways that we and the vendors print one."""

import re
from functools import lru_cache

from convcache.v1 import cache_pb2 as pb
from convcache.v1.dnn_pb2 import AlgorithmProto

_NUMBER = "[0-9]{1,18}"
_OURS = re.compile(
    rf"(?:eng)?(?P<id>{_NUMBER})(?P<tc>#TC)?(?P<knobs>\{{(?: *k?-?\d+=-?\d+,?)* *\}})?"
)
_PLAN_TAG = re.compile(rf"(?:Conv\w+_)?eng(?P<id>{_NUMBER})(?P<knobs>(?:_k\d+=-?\d+)*)")
# cudnn-frontend's JSON, and XLA's AlgorithmProto as JSON or as text.
_RECORD = re.compile(rf'\b(?:engineId|algo_id)"? *: *"?(?P<id>{_NUMBER})\b')
_RECORDS_KNOBS = re.compile(r'(?:knobChoices|tuning_knobs)"?[ :]*[{\[]([^}]*)')
_KNOB = re.compile(
    rf'(?:CUDNN_KNOB_TYPE_([A-Z_]+)|(-?{_NUMBER}))(?:=|"?[ ,:]+|\s+value: *)"?(-?{_NUMBER})'
)
# What our own messages and MIOpenDriver put around a name.
_DECORATED = re.compile(
    r"(?:algorithm |engine |\d+/(?=[A-Za-z]))?(.+?)(?: \(algo_id .*\))?(?: \(pinned\)|, pinned)?"
)

# cudnnBackendKnobType_t, in order.
_KNOB_NAMES = """
    SPLIT_K SWIZZLE TILE_SIZE USE_TEX EDGE KBLOCK LDGA LDGB CHUNK_K SPLIT_H WINO_TILE MULTIPLY
    SPLIT_K_BUF TILEK STAGES REDUCTION_MODE CTA_SPLIT_K_MODE SPLIT_K_SLC IDX_MODE SLICED SPLIT_RS
    SINGLEBUFFER LDGC SPECFILT KERNEL_CFG WORKSPACE TILE_CGA TILE_CGA_M TILE_CGA_N BLOCK_SIZE
    OCCUPANCY ARRAY_SIZE_PER_THREAD NUM_C_PER_BLOCK SPLIT_COLS TILE_ROWS TILE_COLS LOAD_SIZE
    CTA_COUNT STREAM_K SPLIT_P_SLC TILE_M TILE_N WARP_SPEC_CFG SWAP_AB INPUT_TMA_ENABLE
    OUTPUT_TMA_ENABLE
"""
_KNOBS = {name: number for number, name in enumerate(_KNOB_NAMES.split())}


def read_selector(text: str) -> pb.Selector:
    """Returns the number and knobs that a text spells out, or else the name in it."""
    if (numbered := number_in(text)) is not None:
        return pb.Selector(algorithm=numbered)
    return pb.Selector(name=bare_name(text))


@lru_cache(4096)
def number_in(text: str) -> AlgorithmProto | None:
    """Returns the algorithm that a text such as `eng28{k2=4}` spells out. Do not change it."""
    text = bare_name(text)
    if found := _OURS.fullmatch(text) or _PLAN_TAG.fullmatch(text):
        listed = found["knobs"] or ""
    elif found := _RECORD.search(text):
        listed = " ".join(_RECORDS_KNOBS.findall(text))
    else:
        return None
    algorithm = AlgorithmProto(algo_id=int(found["id"]))
    if "#TC" in text or "TENSOR_OP_MATH" in text:
        algorithm.math_type = AlgorithmProto.TENSOR_OP_MATH
    for name, number, value in _KNOB.findall(listed):
        if name and name not in _KNOBS:
            return None
        algorithm.tuning_knobs[_KNOBS[name] if name else int(number)] = int(value)
    return algorithm


@lru_cache(4096)
def bare_name(text: str) -> str:
    """Returns a name without what our messages, or MIOpenDriver, put around it."""
    found = _DECORATED.fullmatch(text.strip())
    return found[1] if found else text
