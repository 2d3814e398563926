"""The RPCs for an operator's overrides: pins and frozen namespaces."""

from functools import partial

from convcache._core import checks
from convcache._core.answer import look_up
from convcache._core.pins import is_pinned, pin, unpin
from convcache._core.summary import describe_selector
from convcache._core.withholding import check_selector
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

    def freeze(self, request: rpc.FreezeRequest) -> rpc.FreezeResponse:
        name = checks.required_text("name", request.name)
        request_id = checks.text("request_id", request.request_id)
        source = namespace_of(request)
        event = events.of_freeze(source, name)
        while (count := self._store.freeze(source, name, request_id, event)) is None:
            sweeping.resume(self._store, source)
        return rpc.FreezeResponse(entries=count)
