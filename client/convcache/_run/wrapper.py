"""Runs a job while syncing it with the cache. No failure of the sync stops the job."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, NoReturn, Protocol

from convcache import Client
from convcache._client import default_source
from convcache._core.environment import Environment
from convcache._run import folder, settings
from convcache._run.child import Job
from convcache._run.cudnn.library import Cudnn
from convcache._run.fleet import Fleet
from convcache._run.hint import Hint
from convcache._run.miopen.finding import Finding
from convcache._run.miopen.library import Miopen
from convcache._run.outbox import Outbox
from convcache._run.preload import build
from convcache._run.preload.hooks import Hook, Hooks
from convcache._run.processes import Descendants, variables_of
from convcache._run.pytorch.library import Loader
from convcache._run.sync import Sync
from convcache._run.xla.installed import installed_xla
from convcache._run.xla.library import Xla

_POLL_SECONDS = 1.0
_MAX_WARNINGS = 20
_NOT_PUSHED = "results not pushed"
# A shell's exit statuses for a command that cannot be started.
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


class EnvironmentMatcher(Protocol):
    """Selects the environments to pull. Its `repr` must be the same in every run."""

    def matches(self, environment: Environment) -> bool: ...


class Options(NamedTuple):
    """The options of `convcache run`. None means that a flag was not given."""

    folder: Path | None
    shared_dump: bool | None
    preload: bool
    cudnn: bool | None
    tune_torch: bool | None
    tune_budget: float
    max_wait: float


def wrap(
    command: Sequence[str],
    open_cache: Callable[[], Client],
    matcher: EnvironmentMatcher,
    options: Options,
    say: Callable[[str], None],
) -> NoReturn:
    said: set[str] = set()

    def warn(message: str) -> None:
        if message not in said and len(said) < _MAX_WARNINGS:
            said.add(message)
            say(f"warning: {message}")

    @contextmanager
    def warn_on_error(consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            warn(f"{consequence}: {error}")

    with ExitStack() as cleanup:
        sync, variables, watched = None, dict(os.environ), settings.Settings(warn)
        hooks, loader, hint = None, None, Hint(options.cudnn, options.tune_torch)
        with warn_on_error("the job runs without the cache"):
            assigned = list(settings.assigned_in(command))
            for each in (variables, *assigned):
                watched.observe(each)
            if warning := settings.launcher_warning(command):
                warn(warning)
            is_jax, entry_versions = installed_xla(command[0])
            if (shared_dump := options.shared_dump) is None:
                # JAX hashes the dump's path into the key of a cache that only rank 0 writes.
                shared_dump = settings.is_a_rank_of_jax(variables, is_jax)
            cache = open_cache()
            identity = cache.address, cache.namespace, matcher, entry_versions
            root = options.folder or folder.default_root()
            claimed = cleanup.enter_context(folder.claim(root, identity))
            library = None
            with warn_on_error("the job runs on files alone, without the preloaded library"):
                if options.preload:
                    library = build.library(root, with_cudnn=bool(options.cudnn))
            fleet = Fleet(cache, options.max_wait, warn)
            xla = Xla(claimed, warn, watched, entry_versions, shared_dump)
            miopen = Miopen(claimed, fleet, watched, matcher.matches, is_hooked=bool(library))
            outbox = Outbox(claimed.shared / "outbox", cache, default_source(), warn)
            starting = Sync(cache, [fleet, xla, miopen], outbox, warn)
            sync, variables = starting, starting.begin(matcher.matches, variables)
            if library:
                served: list[Hook] = [
                    Finding(miopen, fleet, sync.poll),
                    Cudnn(fleet, matcher.matches),
                ]
                hooks = Hooks(library, served, fleet.longest_reply, warn)
                hooks.prepare(variables)
            if options.tune_torch:
                with warn_on_error("the job runs without --tune-torch"):
                    loading = Loader(claimed.slot, cache, options.tune_budget, warn)
                    loading.prepare(variables)
                    loader = loading
            for each in assigned:
                watched.observe_inside(each)

        try:
            job = Job(command, variables)
        except OSError as error:
            say(f"cannot run {command[0]}: {error.strerror}")
            missing = isinstance(error, FileNotFoundError)
            raise SystemExit(_NOT_FOUND if missing else _NOT_EXECUTABLE) from None

        if sync is None:
            job.wait()
        else:
            descendants = Descendants()

            @warn_on_error(_NOT_PUSHED)
            def poll() -> None:
                pids = list(descendants.pids())
                for found in variables_of(pids):
                    watched.observe_inside(found)
                hint.observe(pids)
                miopen.observe(pids)
                sync.poll()

            with _repeating(poll):
                job.wait()
            with warn_on_error(_NOT_PUSHED):
                fleet.is_closed.set()
                if hooks:
                    hooks.close()
                miopen.mark_unseen_use()
                vendors = hooks.summary() if hooks else ""
                live = filter(None, (loader.summary() if loader else "", vendors or str(hint)))
                say(sync.end("; ".join(live)))
    job.exit_with_same_status()


@contextmanager
def _repeating(action: Callable[[], None]) -> Iterator[None]:
    stop = threading.Event()

    def repeat() -> None:
        # The first polls come sooner, to see the variables of a short job.
        waits = itertools.chain((0.05, 0.2), itertools.repeat(_POLL_SECONDS))
        while not stop.wait(next(waits)):
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
