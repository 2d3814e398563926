"""Finds what the cache serves for the name of a file in XLA's cache directory."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache._formats.xla import conversion, environments, names
from convcache._formats.xla.records import NewEntry, XlaEntry
from convcache._formats.xla.selection import select
from convcache._run.library import Job
from convcache._run.xla.context import Context
from convcache._xla import autotuning_pb2 as xla
from convcache.v1 import cache_pb2 as pb

# How long a first look-up waits for a large environment. The rest follows live.
_PULL_SECONDS = 10


class Served(NamedTuple):
    environment: Environment
    problem: Problem
    entry: XlaEntry


class Index:
    """Finds the entry for the name of one of XLA's files. It is thread-safe.

    A name is a hash, so it reads each environment that the name can belong to.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._mirror = job, job.mirror
        self._problems: defaultdict[str, dict[Environment, Problem]] = defaultdict(dict)
        self._marks: dict[Environment, int] = {}
        self._lock = threading.RLock()

    def find(self, name: str, context: Context, *, doubts: bool = False) -> Served | None:
        """Returns what is served. A caller that `doubts` the host copy has it catch up first."""
        with self._lock:
            if doubts:
                self._mirror.list_again()
            for environment in self._environments_for(name, context):
                self._read(environment, doubts)
            stored = self._problems.get(name, {}).copy()
        found = [(where, self._mirror.find(where, stored[where]).entry) for where in stored]
        offers = (x for pair in found for x in self._offers(name, context, *pair))
        return max(offers, key=lambda offer: offer[0], default=(None, None))[1]

    def add(self, environment: Environment, problem: pb.Problem) -> None:
        with self._lock:
            for name in names.of_problem(environment, problem):
                self._problems[name][environment] = Problem(problem)

    def blocks(self, environment: Environment) -> list[pb.Selector]:
        """Returns the blocks of all environments with this one's device and version of cuDNN."""
        twins = conversion.blocks_in_new_format(self._mirror.environments, self._mirror.blocks)
        return [*self._mirror.blocks(environment), *twins(environment)]

    def _environments_for(self, name: str, context: Context) -> Iterator[Environment]:
        for each in self._job.environments:
            if environments.is_legacy(each):
                if context.may_be_on(each):
                    yield each
            elif environments.is_new(each) and name.startswith(f"{environments.target(each)}/"):
                yield each

    def _read(self, environment: Environment, doubts: bool) -> None:
        mirror = self._mirror
        mirror.feed.follow(environment)
        if doubts:
            mirror.feed.catch_up(environment)
        if environment in self._marks:
            entries, self._marks[environment] = mirror.changed(
                environment, self._marks[environment]
            )
        else:
            entries = list(mirror.pull(environment, _PULL_SECONDS, marks_used=False))
            self._marks[environment] = 0
        for entry in entries:
            self.add(environment, entry.problem)

    def _offers(
        self, name: str, context: Context, environment: Environment, entry: pb.Entry
    ) -> Iterator[tuple[tuple[object, ...], Served]]:
        """Yields what an entry serves to this process, if anything, after its priority."""
        entry = conversion.with_blocks(entry, self.blocks(environment))
        selection, is_new = select([(environment, entry)], lambda _: ()), names.is_new(name)
        build = environment.tags.get(environments.BUILD)
        for theirs in selection.new if is_new else selection.legacy:
            # XLA ignores what another version of the winning backend chose.
            if isinstance(theirs, NewEntry):
                if theirs.value.optimal_config.backend in (xla.CUDNN, xla.CUDNN_FISSION):
                    if context.cudnn not in ("", theirs.value.optimal_backend_version):
                        continue
                elif build not in (None, context.build):
                    continue
            is_pinned = any(each.pinned and not each.withheld for each in entry.candidates)
            is_own = (build, environment.version) == (context.build, context.cudnn)
            priority = (
                is_pinned,
                is_own,
                environments.is_new(environment),
                sorted(environment.tags.items()),
            )
            yield (
                (*priority, environment.version),
                Served(environment, Problem(entry.problem), theirs),
            )
