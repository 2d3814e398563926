"""The RPCs for an operator's overrides: pins, blocks and frozen namespaces."""

from functools import partial

from convcache._core import checks, limits
from convcache._core.answer import look_up, served_candidate
from convcache._core.pins import is_pinned, pin, unpin
from convcache._core.withholding import as_block, check_selector, is_blocked, withhold
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.service.editing import Editor
from convcache_server.service.requests import env_key_of, key_of, namespace_of, now
from convcache_server.store import Contents, Store


class Controls:
    def __init__(self, store: Store) -> None:
        self._store = store

    def pin(self, request: rpc.PinRequest) -> rpc.PinResponse:
        key = key_of(request.problem)
        with checks.within("selector"):
            check_selector(request.selector)
        with self._store.writing(env_key_of(request)) as contents:
            editor = Editor(contents, [key])
            editor.edit(key, request.problem, partial(pin, selector=request.selector, now=now()))
            editor.save()
        return rpc.PinResponse(result=look_up(editor.entries[key]))

    def unpin(self, request: rpc.UnpinRequest) -> rpc.UnpinResponse:
        key, response = key_of(request.problem), rpc.UnpinResponse()
        with self._store.writing_if_known(env_key_of(request)) as contents:
            if contents and (editor := Editor(contents, [key])).entries:
                response.was_pinned = is_pinned(editor.entries[key])
                editor.edit(key, request.problem, unpin)
                editor.save()
        return response

    def block(self, request: rpc.BlockRequest) -> rpc.BlockResponse:
        with checks.within("selector"):
            block = as_block(request.selector)
        with self._store.writing(env_key_of(request)) as contents:
            if block not in contents.blocks:
                checks.at_most("the environment", len(contents.blocks) + 1, limits.BLOCKS, "blocks")
                contents.set_blocks([*contents.blocks, block])
            return _apply_blocks(contents, block)

    def unblock(self, request: rpc.UnblockRequest) -> rpc.UnblockResponse:
        with checks.within("selector"):
            block = as_block(request.selector)
        with self._store.writing_if_known(env_key_of(request)) as contents:
            if contents is None or block not in contents.blocks:
                return rpc.UnblockResponse(was_blocked=False)
            contents.set_blocks([other for other in contents.blocks if other != block])
            _apply_blocks(contents, block)
            contents.drop_if_empty()
        return rpc.UnblockResponse(was_blocked=True)

    def freeze(self, request: rpc.FreezeRequest) -> rpc.FreezeResponse:
        name = checks.required_text("name", request.name)
        request_id = checks.text("request_id", request.request_id)
        return rpc.FreezeResponse(
            entries=self._store.freeze(namespace_of(request), name, request_id)
        )


def _apply_blocks(contents: Contents, changed: pb.Selector) -> rpc.BlockResponse:
    """Updates the entries that a new or removed block matches, and counts them.

    Blocks are rare, so the work is done here and not on each look-up. This also keeps the derived
    columns correct for people who query them in SQL.
    """
    counts = rpc.BlockResponse()
    for page in contents.entries.scan():
        matching = {
            key: entry
            for key, entry in page.items()
            if any(is_blocked(candidate, changed) for candidate in entry.candidates)
        }
        stale = {key: entry for key, entry in matching.items() if withhold(entry, contents.blocks)}
        contents.entries.save(stale, as_use=False)
        counts.matching_entries += len(matching)
        counts.entries_with_no_alternative += sum(
            served_candidate(entry) is None for entry in matching.values()
        )
    return counts
