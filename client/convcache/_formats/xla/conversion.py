"""A legacy convolution in the new format, so that an upgrade of JAX keeps the tuning."""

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
    """The new format matches on the DNN version, and prints only custom calls as before."""
    return bool(environment.version) and keys.is_convolution(entry.problem.variant)


def blocks_in_new_format(
    known: Iterable[Environment], blocks_of: Callable[[Environment], Iterable[pb.Selector]]
) -> defaultdict[Environment, list[pb.Selector]]:
    """Conversion serves one engine under two environments, so a block on either holds for it."""
    blocks: defaultdict[Environment, list[pb.Selector]] = defaultdict(list)
    for environment in known:
        new = environments.successor(environment) or environment
        if environments.is_new(new):
            blocks[new] += blocks_of(environment)
    return blocks


def with_blocks(entry: pb.Entry, blocks: Sequence[pb.Selector]) -> pb.Entry:
    copy = pb.Entry(problem=entry.problem, candidates=entry.candidates)
    for candidate in copy.candidates:
        if any(is_blocked(candidate, block) for block in blocks):
            candidate.withheld = pb.WITHHELD_BLOCKED
    return copy


def convert(environment: Environment, entry: pb.Entry) -> NewEntry | None:
    """What a convertible entry serves."""
    legacy, successor = records.to_legacy(environment, entry), environments.successor(environment)
    if legacy is None or successor is None or (algorithm := records.algorithm_in(legacy)) is None:
        return None

    backend = xla.MIOPEN if environment.device.startswith("ROCM") else xla.CUDNN
    converted = records.new_entry(backend, algorithm)
    records.set_new_key(converted, successor, hashes.of_key(legacy.hlo))
    # No build has this codegen version, so XLA goes by the backend's. And as it is a part of the
    # key, each DNN version gets a slot of its own.
    converted.key.environment.codegen_version = _MARK + environment.version
    return converted


def is_converted(entry: XlaEntry) -> bool:
    return isinstance(entry, NewEntry) and entry.key.environment.codegen_version.startswith(_MARK)
