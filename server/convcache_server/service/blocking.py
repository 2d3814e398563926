"""Block and Unblock, in one environment or everywhere."""

from collections.abc import Callable

from convcache._core import checks, limits
from convcache._core.summary import describe_selector
from convcache._core.withholding import as_block, covering, holds_everywhere, is_same_block
from convcache._display.explanation import describe_scope
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.errors import ForbiddenError
from convcache_server.service import events
from convcache_server.service.impact import Impact
from convcache_server.service.requests import env_key_of, namespace_of
from convcache_server.service.sweeping import Sweep, announce_everywhere, entries_in, resume
from convcache_server.service.usage import UsageCounter
from convcache_server.store import Store

_Request = rpc.BlockRequest | rpc.UnblockRequest
_Change = Callable[[list[pb.Selector]], list[pb.Selector]]

# All of them share a response with a page of environments.
_MAX_BYTES_EVERYWHERE = limits.MiB // 4


class Blocking:
    def __init__(self, store: Store, usage: UsageCounter) -> None:
        self._store, self._usage = store, usage

    def block(self, request: rpc.BlockRequest) -> rpc.BlockResponse:
        block = _checked(request)

        def add(blocks: list[pb.Selector]) -> list[pb.Selector]:
            # An earlier release may have stored it in a spelling that matches nothing.
            if known := next((each for each in blocks if is_same_block(each, block)), None):
                block.reason = block.reason or known.reason
                return [block if each is known else each for each in blocks]
            checks.at_most("the environment", len(blocks) + 1, limits.BLOCKS, "blocks")
            return [*blocks, block]

        if not request.dry_run:
            self._change(request, "block", block, add)
        impact = Impact(
            self._store, block, None if holds_everywhere(block) else env_key_of(request)
        )
        for env_key in impact.covered:
            observe = impact.observer(env_key)
            if request.dry_run:
                for _, entry in entries_in(self._store, [env_key], rpc.EntryFilter()):
                    observe(entry)
            else:
                sweep = Sweep(env_key, _cause("block", block), observe=observe)
                sweep.finish(self._store, even_frozen=holds_everywhere(block))
        self._usage.reports.save()
        return impact.response()

    def unblock(self, request: rpc.UnblockRequest) -> rpc.UnblockResponse:
        block = _checked(request)

        def remove(blocks: list[pb.Selector]) -> list[pb.Selector]:
            return [each for each in blocks if not is_same_block(each, block)]

        was_blocked = self._change(request, "unblock", block, remove)
        # With no such block, this may be the retry of an interrupted call.
        namespace = None if holds_everywhere(block) else namespace_of(request)
        resume(self._store, namespace, cause=_cause("unblock", block) if was_blocked else None)
        return rpc.UnblockResponse(was_blocked=was_blocked)

    def _change(self, request: _Request, action: str, block: pb.Selector, change: _Change) -> bool:
        """Changes the blocks, and marks what needs a sweep. Returns whether they changed."""
        event = events.of_many(_cause(action, block))
        if holds_everywhere(block):
            return self._change_everywhere(namespace_of(request), block, change, event)
        env_key, creates = env_key_of(request), action == "block"
        with self._store.writing(env_key, create=creates, shared=False) as contents:
            if is_changed := (blocks := change(contents.blocks)) != contents.blocks:
                contents.set_blocks(blocks)
                contents.events.append(event)
                contents.drop_if_empty()
        return is_changed

    def _change_everywhere(
        self, namespace: str, block: pb.Selector, change: _Change, event: rpc.Event
    ) -> bool:
        library = block.everywhere.library
        with self._store.write(namespace) as tables:
            tables.everywhere.lock(shared=False)
            before, was_due = (
                tables.everywhere.of(library),
                library in tables.everywhere.unannounced(),
            )
            if is_changed := (blocks := change(before)) != before:
                tables.everywhere.set(library, blocks, is_announced=False)
                size = pb.Blocks(selectors=tables.everywhere.all()).ByteSize()
                checks.at_most("the server", size, _MAX_BYTES_EVERYWHERE, "bytes of such blocks")
        with self._store.read() as tables:
            env_keys = list(tables.environments.using(library))
        covered = [key for key in env_keys if covering([block], key.environment)]
        if is_changed and not covered:
            with self._store.write(namespace) as tables:
                tables.history(namespace).add([event])
        if is_changed or was_due:  # Another call's change may cover any environment.
            due = dict.fromkeys(env_keys if was_due else ()) | dict.fromkeys(covered, event)
            announce_everywhere(self._store, library, blocks, due)
        return is_changed


def _checked(request: _Request) -> pb.Selector:
    with checks.within("selector"):
        block = as_block(request.selector)
    grant = events.caller.get().grant
    if holds_everywhere(block) and grant.namespaces and "*" not in grant.namespaces:
        raise ForbiddenError(
            f"a block that holds everywhere needs an admin of all namespaces, and the token"
            f" {grant.name!r} is limited to some"
        )
    return block


def _cause(action: str, block: pb.Selector) -> rpc.Event:
    scope = f" {describe_scope(block)}" if holds_everywhere(block) else ""
    return events.cause(action, describe_selector(block) + scope, reason=block.reason)
