"""The RPCs for an operator's overrides: pins, blocks and frozen namespaces."""

from functools import partial

from convcache._core import checks, limits
from convcache._core.answer import look_up, served_candidate
from convcache._core.pins import is_pinned, pin, unpin
from convcache._core.summary import describe_selector
from convcache._core.withholding import as_block, check_selector, is_blocked
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.service import events, sweeping
from convcache_server.service.editing import Editor
from convcache_server.service.requests import env_key_of, key_of, namespace_of, now
from convcache_server.store import Store


class Controls:
    def __init__(self, store: Store) -> None:
        self._store = store

    def pin(self, request: rpc.PinRequest) -> rpc.PinResponse:
        key = key_of(request.problem)
        with checks.within("selector"):
            check_selector(request.selector)
        with self._store.writing(env_key_of(request)) as contents:
            editor = Editor(
                contents, [key], events.cause("pin", describe_selector(request.selector))
            )
            editor.edit(key, request.problem, partial(pin, selector=request.selector, now=now()))
            editor.save()
        return rpc.PinResponse(result=look_up(editor.entries[key]))

    def unpin(self, request: rpc.UnpinRequest) -> rpc.UnpinResponse:
        key, response = key_of(request.problem), rpc.UnpinResponse()
        with self._store.writing_if_known(env_key_of(request)) as contents:
            if contents and (editor := Editor(contents, [key], events.cause("unpin"))).entries:
                response.was_pinned = is_pinned(editor.entries[key])
                editor.edit(key, request.problem, unpin)
                editor.save()
        return response

    def block(self, request: rpc.BlockRequest) -> rpc.BlockResponse:
        with checks.within("selector"):
            block = as_block(request.selector)
        cause, counts = events.cause("block", describe_selector(block)), rpc.BlockResponse()

        def count(entry: pb.Entry) -> None:
            if any(is_blocked(candidate, block) for candidate in entry.candidates):
                counts.matching_entries += 1
                counts.entries_with_no_alternative += served_candidate(entry) is None

        sweep = sweeping.Sweep(self._store, env_key_of(request), cause, observe=count)
        with self._store.writing(sweep.env_key, shared=False) as contents:
            added = [] if block in contents.blocks else [block]
            checks.at_most("the environment", len(contents.blocks + added), limits.BLOCKS, "blocks")
            twins = contents.set_blocks(contents.blocks + added)
            contents.events += [events.of_many(cause) for _ in added]
            sweep.step(contents)
        sweep.finish()
        for twin in twins:
            sweeping.Sweep(self._store, twin, cause, observe=count).finish()
        return counts

    def unblock(self, request: rpc.UnblockRequest) -> rpc.UnblockResponse:
        with checks.within("selector"):
            block = as_block(request.selector)
        cause = events.cause("unblock", describe_selector(block))
        sweep = sweeping.Sweep(self._store, env_key_of(request), cause)
        with self._store.writing_if_known(sweep.env_key, shared=False) as contents:
            was_blocked = contents is not None and block in contents.blocks
            if contents and was_blocked:
                twins = contents.set_blocks([other for other in contents.blocks if other != block])
                contents.events.append(events.of_many(cause))
                sweep.step(contents)
                contents.drop_if_empty()
        if was_blocked:
            sweep.finish()
            for twin in twins:
                sweeping.Sweep(self._store, twin, cause).finish()
        else:  # This may be the retry of an interrupted call.
            sweeping.resume(self._store, sweep.env_key.namespace)
        return rpc.UnblockResponse(was_blocked=was_blocked)

    def freeze(self, request: rpc.FreezeRequest) -> rpc.FreezeResponse:
        name = checks.required_text("name", request.name)
        request_id = checks.text("request_id", request.request_id)
        source = namespace_of(request)
        event = events.of_freeze(source, name)
        while (count := self._store.freeze(source, name, request_id, event)) is None:
            sweeping.resume(self._store, source)
        return rpc.FreezeResponse(entries=count)
