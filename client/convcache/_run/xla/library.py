"""Gives a job an XLA results file to load, and collects the file that it dumps."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from convcache._bulk import Bulk
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._formats.xla import environments, reading, records, writing
from convcache._formats.xla.conversion import blocks_in_new_format, is_converted
from convcache._formats.xla.records import LegacyEntry, XlaEntry
from convcache._formats.xla.selection import select
from convcache._run.folder import Folder
from convcache._run.framework import Result, stamp
from convcache._run.settings import (
    DUMP_FLAGS,
    LOAD_FLAGS,
    Settings,
    flag_value,
    path_flag,
    xla_flags,
)

# A file in each slot: the digests of every entry pulled on this host since the slot's job began.
_SERVED = "xla-served"


class Xla:
    name = "XLA"

    def __init__(
        self,
        folder: Folder,
        warn: Callable[[str], None],
        settings: Settings,
        entry_versions: bool,
        shared_dump: bool,
    ) -> None:
        self._folder, self._warn, self._entry_versions = folder, warn, entry_versions
        self._settings = settings
        self._load = folder.shared / "xla.pb"
        self._dump = (folder.shared if shared_dump else folder.slot) / "xla-dump.pb"
        self._stamp: tuple[int, ...] | None = None
        self._seen: set[str] = set()
        self.unreadable: str | None = None
        (folder.slot / _SERVED).write_bytes(b"")

    def pull(self, cache: Bulk, found: list[Environment]) -> None:
        entries = cache.entries(filter(self._can_load, found), mark_used=True)
        selection = select(entries, blocks_in_new_format(cache.environments, cache.blocks))
        if selection.unconverted:
            self._warn(selection.unconverted_warning())
        writing.write_file(self._load, selection.legacy, selection.new)

        # A running job that has not compiled yet will load this pull instead of its own. Tell it
        # what the pull holds, so that it does not push these entries as newly tuned.
        served: list[XlaEntry] = [*selection.legacy, *selection.new]
        digests = set(map(reading.digest, served))
        for path in self._folder.shared.glob(f"*/{_SERVED}"):
            unnoted = digests.difference(path.read_text().split())
            with path.open("ab", buffering=0) as file:  # A single write, so none interleave.
                file.write("".join(f"\n{digest}" for digest in unnoted).encode())

    def prepare(self, variables: dict[str, str], _unsent: Iterable[Result]) -> int:
        flags, loaded = xla_flags(variables), []
        if own_load := flag_value(flags, LOAD_FLAGS):
            with suppress(InvalidInputError):
                self._seen.update(map(reading.digest, reading.read_dump(Path(own_load))))
        else:
            loaded = self._last_pull()
            self._seen.update(map(reading.digest, loaded))
            flags += " " + path_flag(LOAD_FLAGS[0], self._load)
            self._settings.ours["XLA_FLAGS"] = path_flag(LOAD_FLAGS[0], self._load)

        if own_dump := flag_value(flags, DUMP_FLAGS):
            self._dump = Path(own_dump)
        else:
            flags += " " + path_flag(DUMP_FLAGS[0], self._dump)
        self._stamp = stamp(self._dump)

        variables["XLA_FLAGS"] = flags.strip()
        # Otherwise JAX keeps a second cache of picks, where a blocked one would live on.
        variables.setdefault("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", "none")
        return sum(not is_converted(entry) for entry in loaded)

    def collect(self) -> Iterator[Result]:
        before = stamp(self._dump)
        if before in (None, self._stamp):
            return
        try:
            # XLA rewrites its dump in place, so what we read may mix the old dump and the new.
            entries = reading.read_dump(self._dump)
            if stamp(self._dump) != before:
                raise InvalidInputError("is still being written")
        except InvalidInputError as error:
            self.unreadable = f"{self._dump} {error}"
            return
        self._stamp, self.unreadable = before, None

        # A dump repeats all that was loaded.
        self._seen.update((self._folder.slot / _SERVED).read_text().split())
        for entry in filter(self._is_new, entries):
            self._seen.add(reading.digest(entry))
            try:
                yield Result(*records.to_item(entry))
            except InvalidInputError as error:
                self._warn(f"skipped an entry of {self._dump}: {error}")

    def _can_load(self, environment: Environment) -> bool:
        if environments.is_legacy(environment):
            return self._entry_versions or not environments.entry_version(environment)
        return environments.is_new(environment)

    def _is_new(self, entry: XlaEntry) -> bool:
        if reading.digest(entry) in self._seen:
            return False
        if not isinstance(entry, LegacyEntry):
            return True
        # XLA adds its own version to an entry that it loaded without one.
        unversioned = LegacyEntry(device=entry.device, hlo=entry.hlo, result=entry.result)
        return reading.digest(unversioned) not in self._seen

    def _last_pull(self) -> list[XlaEntry]:
        with suppress(InvalidInputError, FileNotFoundError):
            if self._load.stat().st_size:
                return reading.read_dump(self._load)
        # A file that is missing, empty or damaged would fail the compile.
        writing.write_file(self._load, [], [])
        return []
