"""The `blocks_everywhere` table: for each library, the blocks that hold in every namespace."""

import sqlalchemy as sa

from convcache.v1 import cache_pb2 as pb
from convcache_server.store.rows import Rows, upsert
from convcache_server.store.schema import blocks_everywhere

OF_LIBRARY = sa.select(blocks_everywhere.c.blocks).where(
    blocks_everywhere.c.library == sa.bindparam("library")
)


class BlocksEverywhere(Rows):
    def lock(self, *, shared: bool) -> None:
        """Keeps the blocks from changing while an environment is made, which no sweep sees."""
        # No namespace's name holds a NUL.
        self.database.lock_namespace(self.connection, "\0", shared=shared)

    def of(self, library: str) -> list[pb.Selector]:
        return parse_blocks(self.connection.scalar(OF_LIBRARY, {"library": library}))

    def all(self) -> list[pb.Selector]:
        query = sa.select(blocks_everywhere.c.blocks).order_by(blocks_everywhere.c.library)
        return parse_blocks(b"".join(self.connection.scalars(query)))

    def set(self, library: str, blocks: list[pb.Selector], *, is_announced: bool) -> None:
        """Saves a library's blocks. They are announced once each environment awaits its sweep."""
        row: dict[str, object] = {
            "library": library,
            "blocks": pb.Blocks(selectors=blocks).SerializeToString(),
            "blocking_at": None if is_announced else self.now,
        }
        statement = upsert(type(self.database), blocks_everywhere)
        self.database.execute_many(self.connection, statement, [row])

    def unannounced(self, idle_seconds: float = -1) -> list[str]:
        """Returns the libraries whose blocks changed so long ago, and are not announced yet."""
        is_idle = blocks_everywhere.c.blocking_at < self.now - idle_seconds
        return list(self.connection.scalars(sa.select(blocks_everywhere.c.library).where(is_idle)))


def parse_blocks(stored: bytes | None) -> list[pb.Selector]:
    return pb.Blocks.FromString(stored).selectors[:] if stored else []
