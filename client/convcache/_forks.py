"""Keeps the client safe in a process that forks, as a trainer does for its data loaders."""

import os
import weakref


class ForkAware:
    """The base class of whatever holds a lock, a thread or a connection across a fork."""

    def __init__(self) -> None:
        self.reset_for_process()
        _watched.add(self)

    def before_fork(self) -> None:
        """Runs in the parent, to end calls that should not be under way at a fork."""

    def reset_for_process(self) -> None:
        """Makes the state that belongs to one process: at first, and again in each forked child.

        Locks belong here, since no other thread survives in the child to release one.
        """


_watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()

# Channels that must never be closed or collected.
_kept: list[object] = []
_grpc_is_inherited = False


def keep_forever(channel: object) -> None:
    """Keeps a channel from being garbage-collected, which would close it."""
    _kept.append(channel)


def grpc_has_started() -> bool:
    return bool(_kept)


def grpc_is_inherited() -> bool:
    """Returns whether this process was forked after gRPC started. A call could then crash it."""
    return _grpc_is_inherited


def _before_fork() -> None:
    for instance in list(_watched):
        instance.before_fork()


def _in_child() -> None:
    global _grpc_is_inherited
    _grpc_is_inherited = grpc_has_started()
    for instance in list(_watched):
        instance.reset_for_process()


if hasattr(os, "register_at_fork"):  # Not on Windows.
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
