"""Makes the events of the history, and knows whose call is being served."""

from contextvars import ContextVar
from typing import NamedTuple

from convcache._core.answer import look_up, served_candidate
from convcache._core.measurement import Identity, identity
from convcache._core.summary import describe_problem
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import Event
from convcache_server.store import Grant, Role


class Caller(NamedTuple):
    grant: Grant
    address: str = ""


_NOBODY = Caller(Grant("", Role.READ, namespaces=("",)))  # No namespace has an empty name.
caller = ContextVar("caller", default=_NOBODY)
"""Whose call this thread serves. It is nobody's while the server finishes an interrupted one."""

RECORDINGS = "tune", "record", "import"
"""The actions that are no control."""
_SWEEPS = "block", "unblock", "forget source", "block source"
_ELSEWHERE = "another namespace"


def cause(action: str, argument: str = "", source: str = "", reason: str = "") -> Event:
    """Returns what all the events of this call have in common."""
    grant, address = caller.get()
    event = Event(action=action, argument=argument, source=source, reason=reason)
    event.token, event.address = grant.name, address
    return event


def hide_other_namespaces(event: Event, namespace: str) -> None:
    """Takes out of an event of `namespace` any name that the caller's token does not cover."""
    if event.action != "freeze":
        return
    # A name can hold " as " too, so both readings of the argument are checked.
    text, covers = event.argument, caller.get().grant.covers
    name, source = text.removeprefix(f"{namespace} as "), text.removesuffix(f" as {namespace}")
    if name != text and not covers(name):
        event.argument = f"{namespace} as {_ELSEWHERE}"
    elif source != text and not covers(source):
        event.argument = f"{_ELSEWHERE} as {namespace}"


def is_from_a_sweep(event: Event) -> bool:
    """Returns whether it is one of the many changes of answers that one control can cause."""
    return bool(event.fingerprint) and event.action in _SWEEPS


def of_many(cause: Event, entries: int = 0) -> Event:
    """Returns the event of a call as a whole."""
    event = Event(entries=entries)
    event.MergeFrom(cause)
    return event


def of_problem(cause: Event, key: bytes, before: pb.Entry | None, after: pb.Entry | None) -> Event:
    event = Event(fingerprint=key)
    event.MergeFrom(cause)
    for side, entry in ((event.before, before), (event.after, after)):
        if entry is not None:
            event.problem = describe_problem(entry.problem)
            if (result := look_up(entry)).HasField("answer"):
                side.CopyFrom(result.answer)
                side.ClearField("native")
    return event


def answer_of(entry: pb.Entry) -> tuple[Identity | None, list[Identity]]:
    """Returns a value that changes with what an entry serves, its pin, or its wrong results."""
    served = served_candidate(entry)
    marked = [
        identity(each) for each in entry.candidates[:] if each.pinned or each.wrong_result_from
    ]
    return None if served is None else identity(served), marked
