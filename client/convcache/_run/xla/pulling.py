"""Serves XLA through files: it gives the job a pull to load, and records what the job dumps."""

import logging
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from convcache._core import limits
from convcache._core.answer import served_candidate
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._formats.xla import environments, reading, records, writing
from convcache._formats.xla.conversion import blocks_in_new_format
from convcache._formats.xla.records import LegacyEntry, XlaEntry
from convcache._formats.xla.selection import select
from convcache._local.folders import make
from convcache._run import folder
from convcache._run.ledger import unserved
from convcache._run.library import Library, warn_of_blocked_picks
from convcache._run.processes import Process
from convcache._run.xla import flags
from convcache._run.xla.installed import InstalledXla
from convcache.v1 import cache_pb2 as pb

log = logging.getLogger("convcache")

# A file in each slot: the digests of every entry pulled on this host since the slot's job began.
_SERVED = "xla-served"
# XLA fails a compile if it cannot dump. So the dump goes into memory, and only if there is this
# much room beyond what it will repeat.
_DUMP_ROOM = 16 * limits.MiB
# Another rank, or a child that outlives the job, may be in the middle of a dump.
_LAST_TRIES, _LAST_TRY_SECONDS = 10, 0.2


class Pulling:
    def __init__(
        self, library: Library, controls: Callable[[], str], installed: InstalledXla
    ) -> None:
        self._library, self.job, self._installed = library, library.job, installed
        self._controls, self._load = controls, Path()
        self._dump: Path | None = None
        self._stamp: tuple[int, ...] | None = None
        self._seen: set[str] = set()
        self._is_unchecked = self._removes_dump = False
        self._pulled: defaultdict[Environment, list[pb.Candidate]] = defaultdict(list)
        self._unreadable = ""

    def prepare(self) -> list[str]:
        """Makes the files, and returns the flags that name them."""
        job = self.job
        users, ours = flags.read(job.variables.users), []
        (job.slot.path / _SERVED).write_bytes(b"")
        self._is_unchecked = bool(flags.against_checking(users))
        # The cache would override a job's wish to be reproducible, which its script may make too.
        possible = [users, *(each.get("XLA_FLAGS", "") for each in job.assigned)]
        if own_load := flags.value_of(users, flags.LOAD):
            with suppress(InvalidInputError):
                self._seen.update(map(reading.digest, reading.read_dump(Path(own_load))))
        elif not any(map(flags.against_tuning, possible)):
            self._pull()
            ours.append(flags.path_flag(flags.LOAD[0], self._load))

        if own_dump := flags.value_of(users, flags.DUMP):
            self._dump = Path(own_dump)
        elif not self._is_unchecked and (dump := self._place_dump()):
            self._dump = dump
            ours.append(flags.path_flag(flags.DUMP[0], dump))
        self._stamp = folder.stamp(self._dump) if self._dump else None
        return ours

    def poll(self, processes: Sequence[Process]) -> None:
        for process in processes:
            self._is_unchecked |= bool(
                flags.against_checking(process.variables.get("XLA_FLAGS", ""))
            )
        if self._dump and not self._is_unchecked:
            self._record(self._dump)

    def finish(self) -> None:
        for _ in range(_LAST_TRIES):
            self.poll([])
            if not self._unreadable:
                break
            time.sleep(_LAST_TRY_SECONDS)
        else:
            unserved.warning("results are not stored: %s", self._unreadable)
        if self._dump and self._removes_dump:
            self._dump.unlink(missing_ok=True)

    def _pull(self) -> None:
        mirror = self.job.mirror
        wanted = filter(self._can_load, self.job.environments)
        entries = [(each, entry) for each in wanted for entry in mirror.pull(each)]
        for environment, entry in entries:
            if candidate := served_candidate(entry):
                self._pulled[environment].append(candidate)
        selection = select(entries, blocks_in_new_format(mirror.environments, mirror.blocks))
        if selection.unconverted:
            log.warning(selection.unconverted_warning())

        # A running job that has not compiled yet will load this pull instead of its own. Tell it
        # what the pull holds, so that it does not push these entries as newly tuned.
        served: list[XlaEntry] = [*selection.legacy, *selection.new]
        digests = set(map(reading.digest, served))
        for path in self.job.slot.shared.glob(f"*/{_SERVED}"):
            unnoted = digests.difference(path.read_text().split())
            with path.open("ab", buffering=0) as file:  # A single write, so none interleave.
                file.write("".join(f"\n{digest}" for digest in unnoted).encode())
        name = "xla-load" if self._installed.knows_entry_versions else "xla-unversioned"
        self._load = self.job.slot.shared / f"{name}-{self._controls()}.pb"
        self.job.slot.clear_beside(self._load, f"{name}-*.pb")
        with folder.readable_by_the_job():
            writing.write_file(self._load, selection.legacy, selection.new)

    def _place_dump(self) -> Path | None:
        """Returns a path for the dump that is the same in every run, if there is room for one."""
        slot, is_shared = self.job.slot, self.job.options.shared_dump
        if is_shared is None:
            # JAX hashes the dump's path into the key of a cache that only rank 0 writes.
            is_shared = _is_a_rank_of_jax(self.job.variables.users, self._installed.is_jax)
        parent = make(slot.shared_in_memory() / "xla-dumps")
        parent.chmod(0o733 if os.geteuid() == 0 else 0o700)  # The job may change user.
        repeated = self._load.stat().st_size if self._pulled else 0
        if shutil.disk_usage(parent).free < repeated + _DUMP_ROOM:
            unserved.warning("%s has no room for XLA's results, so they are not stored", parent)
            return None
        dump = parent / f"{'shared' if is_shared else slot.path.name}-xla-dump.pb"
        self._removes_dump = not is_shared
        if self._removes_dump:
            dump.unlink(missing_ok=True)
        return dump

    def _record(self, dump: Path) -> None:
        if (before := folder.stamp(dump)) in (None, self._stamp):
            return
        try:
            # XLA rewrites its dump in place, so what we read may mix the old dump and the new.
            entries = reading.read_dump(dump)
            if folder.stamp(dump) != before:
                raise InvalidInputError("is still being written")
        except InvalidInputError as error:
            self._unreadable = f"{dump} {error}"
            return
        self._stamp, self._unreadable = before, ""
        for environment, served in self._pulled.items():  # XLA has now shown that it runs.
            self.job.ledger.add_pull((self._library.name, environment), len(served), served)

        # A dump repeats all that was loaded.
        self._seen.update((self.job.slot.path / _SERVED).read_text().split())
        items, mirror = defaultdict(list), self.job.mirror
        for entry in filter(self._is_new, entries):
            self._seen.add(reading.digest(entry))
            try:
                environment, item = records.to_item(entry)
                items[environment].append(item)
            except InvalidInputError as error:
                unserved.warning("skipped an entry of %s: %s", dump, error)
        in_new_format = blocks_in_new_format(mirror.environments, mirror.blocks)
        for environment, tuned in items.items():
            blocks = [*mirror.blocks(environment), *in_new_format(environment)]
            warn_of_blocked_picks(environment, tuned, blocks)
            self._library.note_searches(environment, tuned)
            mirror.record(environment, tuned)

    def _can_load(self, environment: Environment) -> bool:
        if environments.is_legacy(environment):
            return self._installed.knows_entry_versions or not environments.entry_version(
                environment
            )
        return environments.is_new(environment)

    def _is_new(self, entry: XlaEntry) -> bool:
        if reading.digest(entry) in self._seen:
            return False
        if not isinstance(entry, LegacyEntry):
            return True
        # XLA adds its own version to an entry that it loaded without one.
        unversioned = LegacyEntry(device=entry.device, hlo=entry.hlo, result=entry.result)
        return reading.digest(unversioned) not in self._seen


def _is_a_rank_of_jax(variables: Mapping[str, str], has_jax: bool) -> bool:
    counts = (variables.get(name, "") for name in ("SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"))
    is_one_of_several = any(count not in ("", "1") for count in counts)
    return "JAX_COORDINATOR_ADDRESS" in variables or (has_jax and is_one_of_several)
