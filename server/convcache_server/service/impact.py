"""Works out what a block affects: entries, frozen copies and jobs."""

import difflib
from collections import Counter
from collections.abc import Callable
from functools import partial

from convcache._core import limits
from convcache._core.answer import without_blocks
from convcache._core.environment import Environment, blocked_by, environment_from_proto
from convcache._core.summary import describe_candidate, describe_selector
from convcache._core.withholding import covering, is_blocked
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.service import events
from convcache_server.service.sweeping import entries_in
from convcache_server.store import EnvironmentKey, Store

_LISTED, _NEAR = 100, 3
_MAX_NAMES, _MAX_RUNS = 2000, 20_000
_RECENT_SECONDS = 7 * limits.DAY
_RUNNING = pb.Run.STATE_RUNNING, pb.Run.STATE_NEEDS_RESTART


class Impact:
    """Counts what a block affects, as it is shown each entry of the `covered` environments."""

    def __init__(self, store: Store, block: pb.Selector, env_key: EnvironmentKey | None) -> None:
        """`env_key` is where the block is made, unless it holds everywhere."""
        self._store, self._block, self._env_key = store, block, env_key
        self._counts, self._frozen_entries = rpc.BlockResponse(), Counter[str]()
        self._names: set[str] = set()
        library = env_key.environment.library if env_key else block.everywhere.library
        with store.read() as tables:
            known = tables.environments.using(library)
        self._is_frozen = {key: known[key] for key in known if self._is_in_scope(key.environment)}
        self.covered = [
            x for x in self._is_frozen if not env_key or x.namespace == env_key.namespace
        ]
        """The environments that obey the block. Their copies in other namespaces may not."""

    def observer(self, env_key: EnvironmentKey) -> Callable[[pb.Entry], None]:
        return partial(self._count, env_key)

    def response(self) -> rpc.BlockResponse:
        response, label = self._counts, describe_selector(self._block)
        may_see = events.caller.get().grant.covers
        for key, is_frozen in self._is_frozen.items():
            if is_frozen and key not in self.covered and may_see(key.namespace):
                serving = entries_in(self._store, [key], rpc.EntryFilter(algorithm=label))
                self._frozen_entries[key.namespace] += sum(1 for _ in serving)
        for name, count in (+self._frozen_entries).most_common(_LISTED):
            response.frozen_copies.add(namespace=name, entries=count)
        response.jobs.extend(self._jobs()[:_LISTED])
        if not response.matching_entries:
            by_case = {name.lower(): name for name in self._names}
            near = difflib.get_close_matches(label.lower(), by_case, _NEAR, cutoff=0.5)
            response.near.extend(by_case[each] for each in near)
        return response

    def _is_in_scope(self, environment: Environment) -> bool:
        if self._env_key:
            return self._env_key.environment in blocked_by(environment)
        return bool(covering([self._block], environment))

    def _matches(self, candidate: pb.Candidate) -> bool:
        return is_blocked(candidate, self._block)

    def _count(self, env_key: EnvironmentKey, entry: pb.Entry) -> None:
        counts, candidates = self._counts, entry.candidates[:]
        if not any(map(self._matches, candidates)):
            if len(self._names) < _MAX_NAMES and not counts.matching_entries:
                # A number alone stands for all its knobs.
                has_knobs = bool(self._block.algorithm.tuning_knobs)
                for name in map(describe_candidate, candidates):
                    self._names.add(name if has_knobs else name.partition("{")[0])
            return
        first = without_blocks(entry, self._matches)
        serves_it = first is not None and self._matches(first)
        counts.matching_entries += 1
        counts.serving_entries += serves_it
        counts.entries_with_no_alternative += all(
            x.withheld or self._matches(x) for x in candidates
        )
        self._frozen_entries[env_key.namespace] += serves_it and self._is_frozen[env_key]

    def _jobs(self) -> list[pb.Job]:
        found: dict[tuple[str, str], pb.Job] = {}
        with self._store.read() as tables:
            names = tables.namespaces.names()
            if self._env_key:
                names = list({self._env_key.namespace, *+self._frozen_entries})
            for namespace in names:
                for name, run in tables.jobs(namespace).recent_runs(_RECENT_SECONDS, _MAX_RUNS):
                    known = found.get((namespace, name))
                    is_better = not known or (
                        run.state in _RUNNING and known.run.state not in _RUNNING
                    )
                    if is_better and any(map(self._is_run_in, run.environments)):
                        del run.environments[:]
                        found[namespace, name] = pb.Job(namespace=namespace, name=name, run=run)
        return sorted(
            found.values(), key=lambda x: (x.run.state not in _RUNNING, -x.run.heard.seconds)
        )

    def _is_run_in(self, use: pb.EnvironmentUse) -> bool:
        is_used = any(map(self._matches, use.algorithms))
        return is_used and self._is_in_scope(environment_from_proto(use.environment))
