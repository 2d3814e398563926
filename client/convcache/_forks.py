"""Keeps the client safe in a process that forks, as a trainer does for its data loaders."""

import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, where no other thread exists, and so none will release its lock."""


_watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()

# Channels that must never be closed or collected.
_kept: list[object] = []
_grpc_is_inherited = False


def watch(instance: ForkAware) -> None:
    _watched.add(instance)


def keep_forever(channel: object) -> None:
    _kept.append(channel)


def grpc_has_started() -> bool:
    return bool(_kept)


def grpc_is_inherited() -> bool:
    """Whether gRPC was running when this process was forked. Any call could then crash it."""
    return _grpc_is_inherited


def _in_child() -> None:
    global _grpc_is_inherited
    _grpc_is_inherited = grpc_has_started()
    for instance in list(_watched):
        instance.after_fork()


if hasattr(os, "register_at_fork"):  # Not on Windows.
    os.register_at_fork(after_in_child=_in_child)
