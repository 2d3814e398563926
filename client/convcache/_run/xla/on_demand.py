"""Serves XLA through the preloaded library, which asks about each key as XLA meets it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from convcache._core.environment import Environment
from convcache._formats.xla import environments
from convcache._local.folders import make
from convcache._run.ledger import unserved
from convcache._run.library import Library
from convcache._run.preload.channel import Connection, Event
from convcache._run.processes import Process, is_alive
from convcache._run.xla import flags
from convcache._run.xla.compiler import Compiler
from convcache._run.xla.context import Context
from convcache._run.xla.index import Index
from convcache.v1 import cache_pb2 as pb

_MISS, _HIT, _DESCRIBE, _ASK_AGAIN = range(4)


class OnDemand:
    """All jobs with the same settings and controls get the same flags, as JAX's cache needs."""

    def __init__(self, library: Library, controls: str) -> None:
        self._library, self._job, self._index = library, library.job, Index(library.job)
        # hook.c knows the folder by this name.
        self._folder = library.job.slot.shared_in_memory() / f"convcache-xla-{controls}"
        self._compilers: dict[int, Compiler] = {}

    def prepare(self) -> list[str]:
        """Makes the files, and returns the flags that name them."""
        job, keys = self._job, self._folder / "keys"
        job.slot.clear_beside(make(self._folder), "convcache-xla-*")
        make(keys)
        for name in ("log.txt", "results.pb"):  # A process without the hook must be able to write.
            with suppress(FileExistsError):
                (self._folder / name).symlink_to(os.devnull)
        return [
            flags.path_flag(flags.DIRECTORY[0], keys),
            flags.READ_ONLY,
            flags.path_flag(flags.LOG[0], self._folder / "log.txt"),
            flags.path_flag(flags.DUMP[0], self._folder / "results.pb"),
        ]

    def handle(self, connection: Connection, first: Event) -> None:
        def ask(reply: int) -> Event | None:
            connection.reply([reply])
            return next(iter(connection), None)

        compiler = self._compilers.get(pid := connection.pid)
        match first["event"]:
            case "key":
                compiler = compiler or self._meet(pid, ask(_DESCRIBE))
                is_hit = compiler and compiler.look_up(first["name"], lambda: ask(_ASK_AGAIN))
                connection.reply([_HIT if is_hit else _MISS])
            case "wrote" if compiler:
                output = Path(f"/proc/{pid}/fd/{first['file']}")
                if first["is_log"]:
                    compiler.add_log(output.read_bytes())
                elif compiler.has_news(output.stat().st_size):
                    results = output.read_bytes()
                    connection.hang_up()  # The job need not wait while they are recorded.
                    compiler.add_results(results)

    def poll(self, processes: Sequence[Process]) -> None:
        for pid, compiler in self._compilers.copy().items():
            compiler.poll()
            if not is_alive(pid):
                self._compilers.pop(pid).close()
        for each in processes:
            if each.uses_without_the_hook("/xla_cuda_plugin.so"):
                unserved.warning(
                    "a process uses XLA without the preloaded library, and so without the cache."
                    " Keep LD_PRELOAD as `convcache run` sets it, or give --no-preload"
                )

    def finish(self) -> None:
        for pid in list(self._compilers):
            self._compilers.pop(pid).close()
        self._job.slot.clear([*self._folder.glob("keys/*")])

    def _meet(self, pid: int, described: Event | None) -> Compiler | None:
        if not described:
            return None
        variables = self._job.variables.without_ours({"XLA_FLAGS": described["flags"]})
        self._library.check(variables)
        facts = pid, Context.of(described, pid), flags.read_if_possible(variables)
        compiler = Compiler(self._library, self._index, self._folder / "keys", *facts)
        return self._compilers.setdefault(pid, compiler)

    def blocks_for(self, pid: int) -> list[pb.Selector]:
        """Returns the blocks for a process that reads the errata, if it is XLA that does."""
        if not ((compiler := self._compilers.get(pid)) and compiler.is_tuning):
            return []
        context = compiler.context
        legacy = (x for x in self._job.environments if environments.is_legacy(x))
        ours = *filter(context.may_be_on, legacy), *map(context.environment_for, compiler.targets)
        # A block that holds everywhere also covers an environment that has no entry yet.
        ours += tuple(Environment(x, environments.LIBRARY, context.cudnn) for x in context.devices)
        return [block for each in ours for block in self._index.blocks(each)]
