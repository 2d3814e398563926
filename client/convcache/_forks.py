"""Keeps the client safe in a process that forks, as a trainer does for its data loaders."""

import os
import weakref
from typing import Protocol

import grpc


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, where no other thread exists, and so none will release its lock."""


_watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()

# Channels that must never be closed or collected.
_kept: list[grpc.Channel] = []
_grpc_is_inherited = False


def watch(instance: ForkAware) -> None:
    _watched.add(instance)


def keep_forever(channel: grpc.Channel) -> None:
    _kept.append(channel)


def start_grpc() -> None:
    """Call before opening a channel.

    gRPC shuts down as its last channel goes, and starts again with the next. From then on a fork
    can deadlock the parent, in gRPC's own handler. An idle channel keeps it from shutting down.
    """
    if not _kept:
        keep_forever(grpc.insecure_channel("unix:never-connected"))


def grpc_is_inherited() -> bool:
    """Whether gRPC was running when this process was forked. Any call could then crash it."""
    return _grpc_is_inherited


def _in_child() -> None:
    global _grpc_is_inherited
    _grpc_is_inherited = bool(_kept)
    for instance in list(_watched):
        instance.after_fork()


if hasattr(os, "register_at_fork"):  # Not on Windows.
    os.register_at_fork(after_in_child=_in_child)
