"""Look-ups in a native export, with no server."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from convcache._arguments import check_env_and_limit, problem_list
from convcache._core.answer import Answer, answer_in
from convcache._core.checks import InvalidInputError
from convcache._core.entry import merge
from convcache._core.entry_set import EntrySet
from convcache._core.environment import Environment
from convcache._core.fingerprint import fingerprint
from convcache._core.problem import Problem
from convcache._core.sources import remove_sources
from convcache.v1 import cache_pb2 as pb


def load(path: str | os.PathLike[str]) -> "Snapshot":
    """Reads a native export into memory, for look-ups with no server.

    Args:
        path: A file written by `convcache export`, plain or compressed.

    Raises:
        ValueError: The file cannot be read or is damaged. The message names the line.
    """
    return Snapshot(path)


class Snapshot:
    """Answers look-ups as a server would after importing the file. Make one with `load`.

    It is read-only, thread-safe and picklable. `len` returns the number of entries.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InvalidInputError(f"path must be a file's path, not {type(path).__name__}")
        self._entries = read_export(Path(path))

    def lookup(
        self, env: Environment, problem: Problem, *, max_workspace: int | None = None
    ) -> Answer | None:
        """Returns the best algorithm for a problem, or None.

        The arguments are those of `Client.lookup`.
        """
        return self.lookup_many(env, [problem], max_workspace=max_workspace)[0]

    def lookup_many(
        self, env: Environment, problems: Iterable[Problem], *, max_workspace: int | None = None
    ) -> list[Answer | None]:
        """Returns one answer or None for each of `problems`, in order.

        The other arguments are those of `lookup`.
        """
        limit = check_env_and_limit(env, max_workspace)
        keys = ((env, problem.fingerprint) for problem in problem_list(problems))
        return [answer_in(self._entries.look_up(key, limit)) for key in keys]

    def __len__(self) -> int:
        return len(self._entries)

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        """Does nothing. It exists so that `load` can replace `connect` in a `with` statement."""


def read_export(path: Path) -> EntrySet:
    """Returns the entries and blocks that a server would have after importing a native export."""
    try:
        _read(path, entries := EntrySet())
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None
    return entries


def _read(path: Path, entries: EntrySet) -> None:
    # Imported here, since most jobs read no file and all of them import this module.
    from convcache._formats import files, native

    environments: dict[Environment, Environment] = {}
    blocks: defaultdict[Environment, list[pb.Selector]] = defaultdict(list)
    blocked: set[str] = set()
    for line in native.read(files.read_lines(path)):
        if isinstance(line, files.BadLine):
            raise InvalidInputError(f"line {line.number}: {line.cause}")
        if isinstance(line, native.BlockedSourceLine):
            blocked.add(line.source)
            continue
        if isinstance(line, pb.Selector):
            entries.blocked_everywhere.append(line)
            continue
        environment = environments.setdefault(line.environment, line.environment)
        if isinstance(line, native.BlockLine):
            blocks[environment].append(line.block)
            continue
        with entries.editing((environment, fingerprint(line.entry.problem))) as entry:
            entry.problem.CopyFrom(line.entry.problem)
            merge(entry, line.entry)
    entries.blocks.update(blocks)
    for key in list(entries) if blocked else ():
        with entries.editing(key) as entry:
            remove_sources(entry, blocked)
