"""Keeps the client safe in a process that forks, as a trainer does for its data loaders."""

import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Resets locks and threads in the child, where no other thread survives to release one."""


_watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()

# Channels that must never be closed or collected.
_kept: list[object] = []
_grpc_is_inherited = False


def watch(instance: ForkAware) -> None:
    """Registers `instance` to have its `after_fork` called in every forked child."""
    _watched.add(instance)


def keep_forever(channel: object) -> None:
    """Keeps a channel from being garbage-collected, which would close it."""
    _kept.append(channel)


def grpc_has_started() -> bool:
    return bool(_kept)


def grpc_is_inherited() -> bool:
    """Returns whether this process was forked after gRPC started. A call could then crash it."""
    return _grpc_is_inherited


def _in_child() -> None:
    global _grpc_is_inherited
    _grpc_is_inherited = grpc_has_started()
    for instance in list(_watched):
        instance.after_fork()


if hasattr(os, "register_at_fork"):  # Not on Windows.
    os.register_at_fork(after_in_child=_in_child)
