"""Selects the entries for an XLA file, which may hold each key only once."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from convcache._core.answer import served_candidate
from convcache._core.environment import Environment
from convcache._formats.xla import conversion, environments, hashes, records
from convcache._formats.xla.records import E, LegacyEntry, NewEntry
from convcache.v1 import cache_pb2 as pb

Priority = tuple[object, ...]


@dataclass
class Selection:
    legacy: list[LegacyEntry] = field(default_factory=list)
    new: list[NewEntry] = field(default_factory=list)
    """Imported and converted entries, highest priority first: XLA takes the first match."""
    unserved: list[tuple[Environment, pb.Problem]] = field(default_factory=list)
    """The problems that serve nothing in the new format, for which no older file may stay."""
    left_out: int = 0
    """How many entries serve nothing that XLA can express, or lost their key to another."""
    unconverted: int = 0
    """How many convolutions `new` lacks because pyfarmhash is not installed."""

    def __len__(self) -> int:
        return len(self.legacy) + sum(not conversion.is_converted(entry) for entry in self.new)

    def unconverted_warning(self) -> str:
        return (
            f"JAX ignores the legacy format from 0.11.2, and {self.unconverted:,} convolutions are"
            " in no other. To convert them, install convcache with its extra 'xla'."
        )


def select(
    entries: Iterable[tuple[Environment, pb.Entry]],
    new_blocks: Callable[[Environment], Sequence[pb.Selector]],
) -> Selection:
    """Returns XLA's entries for ours. `new_blocks` comes from `blocks_in_new_format`."""
    selection = Selection()
    legacy: list[tuple[LegacyEntry, Priority]] = []
    new: list[tuple[NewEntry, Priority]] = []
    total = 0
    for environment, run in itertools.groupby(entries, key=lambda pair: pair[0]):
        is_legacy, is_new = environments.is_legacy(environment), environments.is_new(environment)
        blocks = new_blocks(environment)
        for _, entry in run:
            total += 1
            allowed = conversion.with_blocks(entry, blocks) if blocks else entry
            if (is_new or is_legacy) and not served_candidate(allowed):
                selection.unserved.append((environment, entry.problem))
            if is_new and (imported := records.to_new(environment, allowed)) is not None:
                new.append((imported, _priority(environment, allowed)))
            if is_legacy and (result := records.to_legacy(environment, entry)) is not None:
                legacy.append((result, _priority(environment, entry)))
                if not conversion.is_convertible(environment, entry):
                    continue
                selection.unconverted += not hashes.AVAILABLE
                if (converted := conversion.convert(environment, allowed)) is not None:
                    new.append((converted, _priority(environment, allowed)))

    selection.legacy = list(_legacy_winners(_by_priority(legacy)))
    selection.new = list(_new_winners(_by_priority(new)))
    selection.left_out = total - len(selection)
    return selection


def _priority(environment: Environment, entry: pb.Entry) -> Priority:
    """Returns a sort key: pinned first, then imported before converted, then newer versions."""
    served, is_new = served_candidate(entry), environments.is_new(environment)
    version = [int(number) for number in re.findall("[0-9]+", environment.version)]
    entry_version = 0 if is_new else environments.entry_version(environment)
    return served is not None and served.pinned, is_new, version, entry_version


def _by_priority(contenders: list[tuple[E, Priority]]) -> list[E]:
    return [entry for entry, _ in sorted(contenders, key=lambda pair: pair[1], reverse=True)]


def _legacy_winners(entries: list[LegacyEntry]) -> Iterator[LegacyEntry]:
    """Yields the first entry for each key and version.

    XLA reads version 0 as its own version, whichever that is, so 0 clashes with every other.
    """
    taken: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
    for entry in entries:
        versions = taken[entry.device, entry.hlo]
        if not versions or (entry.version and versions.isdisjoint((0, entry.version))):
            versions.add(entry.version)
            yield entry


def _new_winners(entries: list[NewEntry]) -> Iterator[NewEntry]:
    """Yields the first entry for each target and backend version, each under a distinct key."""
    matches, keys = set(), set()
    for entry in entries:
        version = entry.value.optimal_backend_version
        target = entry.key.target
        match = target.device, target.explicit_version, target.hlo_fingerprint, version
        if entry.key.SerializeToString() in keys and not entry.key.environment.codegen_version:
            entry.key.environment.codegen_version = version
        key = entry.key.SerializeToString()
        if match not in matches and key not in keys:
            matches.add(match)
            keys.add(key)
            yield entry
