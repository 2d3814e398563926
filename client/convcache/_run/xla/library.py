"""Serves XLA: key by key where the preloaded library can, and otherwise through two files."""

import hashlib
import logging
from collections.abc import Mapping, Sequence

from convcache._core.answer import is_overridden, served_candidate
from convcache._core.fingerprint import fingerprint
from convcache._core.measurement import algorithm_identity, identity
from convcache._core.pins import is_pinned
from convcache._display.explanation import describe_scope
from convcache._formats.xla import environments
from convcache._run.ledger import unserved
from convcache._run.library import Job, Library, Options, warn_of_unenforced
from convcache._run.preload.channel import Connection, Event
from convcache._run.processes import Process
from convcache._run.xla import flags
from convcache._run.xla.errata import Errata
from convcache._run.xla.installed import installed_xla
from convcache._run.xla.on_demand import OnDemand
from convcache._run.xla.pulling import Pulling

log = logging.getLogger("convcache")


class Xla(Library):
    name = "XLA"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        installed, users = installed_xla(job.command), job.variables.users
        own_files = flags.value_of(flags.read(users), flags.LOAD + flags.DUMP + flags.DIRECTORY)
        can_ask = job.is_preloaded and installed.takes_a_directory
        self._errata = Errata(job)
        self._way: OnDemand | Pulling
        if can_ask and not (own_files or flags.has_jaxs_directory(users)):
            self._way = OnDemand(self, self._controls())
        else:
            self._way = Pulling(self, self._controls, installed)

    @classmethod
    def has_hook(cls, options: Options) -> bool:
        return True

    def prepare(self) -> None:
        self._errata.prepare()
        variables = self.job.variables
        users = flags.read(variables.users)
        has_own_log = flags.value_of(users, flags.LOG)
        ours = [
            x for x in self._way.prepare() if not (has_own_log and flags.value_of(x, flags.LOG))
        ]
        if ours:
            variables.set("XLA_FLAGS", " ".join([users, *ours]).strip(), is_needed=True)
        # Otherwise JAX keeps a second cache of picks, where a blocked one would live on.
        if flags.JAX_CACHES not in variables.users:
            variables.set(flags.JAX_CACHES, "none")

    def check(self, variables: Mapping[str, str]) -> None:
        for warning in flags.warnings(variables):
            unserved.warning(warning)
        is_untuned = flags.against_tuning(flags.read_if_possible(variables))
        if flags.evades_errata(variables) or (is_untuned and not self.job.is_preloaded):
            warn_of_unenforced(self.job.blocks_of(environments.LIBRARY), "see the warning on XLA")

    def handle(self, connection: Connection, first: Event) -> None:
        if first["event"] == "errata":
            its_flags = flags.read_if_possible({"XLA_FLAGS": first["flags"]})
            if isinstance(self._way, OnDemand) and not flags.against_tuning(its_flags):
                blocks = self._way.blocks_for(connection.pid)
            else:
                blocks = self._errata.blocks_for(connection.pid, first)
            if blocks:
                self._errata.reply(connection, blocks)
        elif isinstance(self._way, OnDemand):
            self._way.handle(connection, first)

    def poll(self, processes: Sequence[Process]) -> None:
        self._errata.poll(processes)
        self._way.poll(processes)

    def finish(self) -> None:
        self._errata.finish()
        self._way.finish()

    def _controls(self) -> str:
        """Returns a digest of the blocks, the pins and the picks that failures have replaced.

        It goes into XLA's paths, which JAX hashes into the key of its compilation cache. So a
        program that was compiled before a control changed is not used after it.
        """
        mirror = self.job.mirror
        everywhere = mirror.everywhere(environments.LIBRARY)
        facts: list[object] = [
            (describe_scope(x), x.name, algorithm_identity(x)) for x in everywhere
        ]
        for environment in (x for x in self.job.environments if x.library == environments.LIBRARY):
            blocks = mirror.blocks(environment)
            facts += [(environment, block.name, algorithm_identity(block)) for block in blocks]
            for entry in mirror.controlled(environment):
                if is_pinned(entry) or is_overridden(entry):
                    served = served_candidate(entry)
                    choice = served and (identity(served), served.pinned and served.workspace)
                    facts.append((environment, fingerprint(entry.problem), choice))
        return hashlib.sha256(ascii(sorted(set(map(ascii, facts)))).encode()).hexdigest()[:12]
