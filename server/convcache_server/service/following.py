"""What ListChanges and Follow send: an environment's changes since a cursor."""

import hashlib
import re
from typing import NamedTuple

from convcache._core import limits
from convcache._core.checks import InvalidInputError
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.store import Contents, EnvironmentKey, EnvironmentRow, Store

_CURSOR = re.compile(r"([0-9a-f]{16})(?:-([0-9a-f]{16})-([0-9a-f]{32}))?")


class _Cursor(NamedTuple):
    revision: int
    """The follower has every change up to this one."""
    towards: int | None = None
    after: bytes = b""
    """It also has the changes up to `towards`, as far as this fingerprint."""

    @classmethod
    def parse(cls, text: str) -> "_Cursor":
        if not (match := _CURSOR.fullmatch(text)):
            raise InvalidInputError("cursor did not come from an earlier response")
        revision, towards, after = match.groups("")
        return cls(int(revision, 16), int(towards, 16) if towards else None, bytes.fromhex(after))

    def __str__(self) -> str:
        rest = f"-{self.towards:016x}-{self.after.hex()}" if self.after else ""
        return f"{self.revision:016x}{rest}"


def cursor_at(revision: int) -> str:
    """Returns the cursor of a follower that is up to date."""
    return str(_Cursor(revision))


def cursor_of(found: EnvironmentRow) -> str:
    """Likewise for a row from `find`. An unknown environment's changes only with its blocks."""
    if found or not found.blocks:
        return cursor_at(found.revision)
    return str(_Cursor(0, 0, hashlib.sha256(found.blocks).digest()[:16]))


class Following:
    def __init__(self, store: Store) -> None:
        self._store = store

    def find(self, env_key: EnvironmentKey) -> EnvironmentRow:
        """Returns the environment's row, with the blocks that hold everywhere among its own.

        Even an unknown one's has those, and tells whether it is frozen.
        """
        found = self._store.find(env_key)  # First, so that the blocks are no older than it.
        if everywhere := self._store.blocks_everywhere(env_key.environment):
            more = pb.Blocks(selectors=everywhere).SerializeToString(deterministic=True)
            found = found._replace(blocks=found.blocks + more)
        return found or found._replace(frozen=self._store.is_frozen(env_key.namespace))

    def recall(self, found: EnvironmentRow, text: str) -> rpc.FollowResponse | None:
        """Returns what `next` would, if that needs nothing but the environment's row."""
        # An unknown environment has revision 0. One may have come and gone since that was seen.
        if not (text and _Cursor.parse(text).revision and found.revision):
            return _response(found, start_over=True)
        return _response(found) if text == cursor_at(found.revision) else None

    def next(self, env_key: EnvironmentKey, found: EnvironmentRow, text: str) -> rpc.FollowResponse:
        """Returns as many changes as fit one message. An entry may be newer than the cursor."""
        if (response := self.recall(found, text)) is not None:
            return response
        cursor = _Cursor.parse(text)
        towards = found.revision if cursor.towards is None else cursor.towards
        changed = self._store.changes(found._replace(revision=towards), cursor.revision)
        if changed is None:
            return _response(found, start_over=True)

        response, keys = _response(found), sorted(key for key in changed if key > cursor.after)
        with self._store.reading(env_key) as contents:
            sent = _fill(response, contents, keys[: limits.PAGE_ITEMS])
        partway = _Cursor(cursor.revision, towards, keys[sent - 1]) if keys[sent:] else None
        response.cursor = str(partway or _Cursor(towards))
        response.has_more = response.cursor != cursor_at(found.revision)
        return response


def _response(found: EnvironmentRow, start_over: bool = False) -> rpc.FollowResponse:
    return rpc.FollowResponse(
        cursor=cursor_of(found),
        start_over=start_over,
        blocks=pb.Blocks.FromString(found.blocks),
        frozen=bool(found.frozen),
    )


def _fill(response: rpc.FollowResponse, contents: Contents, keys: list[bytes]) -> int:
    """Adds the first entries that fit, and always at least one. Returns how many."""
    size = response.ByteSize()
    entries = contents.entries.read("entry", keys)
    for count, (key, stored) in enumerate(zip(keys, entries, strict=True)):
        if (size := size + len(stored or b"")) > limits.BATCH_BYTES and count:
            return count
        if stored:
            response.entries.append(pb.Entry.FromString(stored))
        else:
            response.deleted.append(key)
    return len(keys)
