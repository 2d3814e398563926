"""A set of entries and blocks in memory, which answers look-ups by the server's rules."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from convcache._core.answer import look_up_serialized
from convcache._core.environment import Environment, blocked_by
from convcache._core.withholding import covering
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc

Key = tuple[Environment, bytes]
"""An environment and a problem's fingerprint."""


class EntrySet:
    """Holds entries, and drops the oldest beyond `capacity`. Its owner locks it, if need be."""

    def __init__(self, capacity: int | None = None) -> None:
        self.blocks: dict[Environment, Sequence[pb.Selector]] = {}
        self.blocked_everywhere: list[pb.Selector] = []
        # Kept serialized, which takes a fraction of the memory.
        self._entries: OrderedDict[Key, bytes] = OrderedDict()
        self._capacity = capacity

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Key]:
        return iter(self._entries)

    def __getitem__(self, key: Key) -> pb.Entry:
        return pb.Entry.FromString(self._entries[key])

    def look_up(self, key: Key, max_workspace: int | None) -> rpc.LookupResult:
        """Returns what a server with these entries and blocks would serve."""
        blocks = [b for each in blocked_by(key[0]) for b in self.blocks.get(each, ())]
        blocks += covering(self.blocked_everywhere, key[0])
        return look_up_serialized(self._entries.get(key, b""), blocks, max_workspace)

    @contextmanager
    def editing(self, key: Key) -> Iterator[pb.Entry]:
        """Yields an entry, which is empty if it is new, and stores it afterwards."""
        yield (entry := pb.Entry.FromString(self._entries.get(key, b"")))
        self._entries[key] = entry.SerializeToString()
        if self._capacity is not None and len(self._entries) > self._capacity:
            self._entries.popitem(last=False)
