"""Converts legacy convolution entries to the new format, so that upgrading JAX keeps them."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from convcache._core.environment import Environment
from convcache._core.withholding import is_blocked
from convcache._formats.xla import environments, hashes, keys, records
from convcache._formats.xla.records import NewEntry, XlaEntry
from convcache._xla import autotuning_pb2 as xla
from convcache.v1 import cache_pb2 as pb

_MARK = "converted-"


def is_convertible(environment: Environment, entry: pb.Entry) -> bool:
    """Returns whether an entry is a convolution with a known DNN version.

    The new format matches on that version, and prints only custom calls as the legacy one did.
    """
    return bool(environment.version) and keys.is_convolution(entry.problem.variant)


def blocks_in_new_format(
    known: Iterable[Environment], blocks_of: Callable[[Environment], Iterable[pb.Selector]]
) -> Callable[[Environment], list[pb.Selector]]:
    """Returns a function for the blocks that apply to an environment's entries in the new format.

    Conversion serves one engine under a legacy environment and its new twin, so a block on either
    must apply.
    """
    twins: defaultdict[Environment, list[Environment]] = defaultdict(list)
    for environment in known:
        new = environments.successor(environment) or environment
        if environments.is_new(new):
            twins[new].append(environment)

    @functools.cache
    def blocks(environment: Environment) -> list[pb.Selector]:
        new = environments.successor(environment) or environment
        return [block for twin in twins[new] for block in blocks_of(twin)]

    return blocks


def with_blocks(entry: pb.Entry, blocks: Sequence[pb.Selector]) -> pb.Entry:
    copy = pb.Entry(problem=entry.problem, candidates=entry.candidates)
    for candidate in copy.candidates:
        if any(is_blocked(candidate, block) for block in blocks):
            candidate.withheld = pb.WITHHELD_BLOCKED
    return copy


def convert(environment: Environment, entry: pb.Entry) -> NewEntry | None:
    """Returns the new-format entry for what a convertible entry serves, if there is one."""
    legacy, successor = records.to_legacy(environment, entry), environments.successor(environment)
    if legacy is None or successor is None or (algorithm := records.algorithm_in(legacy)) is None:
        return None

    backend = xla.MIOPEN if environment.device.startswith("ROCM") else xla.CUDNN
    converted = records.new_entry(backend, algorithm)
    records.set_new_key(converted, successor, hashes.of_key(legacy.hlo))
    # No XLA build has this codegen version, so XLA falls back to matching the backend's version. It
    # is part of the key, so each DNN version gets its own entry.
    converted.key.environment.codegen_version = _MARK + environment.version
    return converted


def is_converted(entry: XlaEntry) -> bool:
    return isinstance(entry, NewEntry) and entry.key.environment.codegen_version.startswith(_MARK)
