"""Runs a job on the cache's results. No failure of ours stops the job."""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn, Protocol

from convcache._core.environment import Environment
from convcache._local.folders import make, own_folder
from convcache._run import folder, origin
from convcache._run.child import Child
from convcache._run.claims import Claims
from convcache._run.host_copy.mirror import Mirror
from convcache._run.last_line import last_line
from convcache._run.ledger import unserved
from convcache._run.libraries import LIBRARIES, hooks_for
from convcache._run.library import Job, Library, Options
from convcache._run.preload import build
from convcache._run.preload.channel import Channel, Connection, Event
from convcache._run.processes import Descendants, Process
from convcache._run.reporting import Reporter, write_report
from convcache._run.variables import MARK, Variables, assigned_in
from convcache._run.verdict import NOT_ALL_HITS, Verdict
from convcache._transport.rpc_client import RpcClient

log = logging.getLogger("convcache")

# The first polls come sooner, to see the processes of a short job.
_FIRST_POLL_SECONDS, _POLL_SECONDS = 0.05, 1.0
_WARNINGS_OF_A_KIND = 5
_REMOTE_LAUNCHERS = "srun", "mpirun", "mpiexec"
_GPU_LIBRARIES = "/libcuda.so", "/libamdhip64.so", "/libMIOpen.so"
# A shell's exit statuses for a command that cannot be started.
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126
_FILES_ALONE = "the job runs on files alone, so ranks may each search the same problem in MIOpen"
_NO_CUDNN = "--cudnn does nothing, so PyTorch searches as it would without convcache"


class EnvironmentMatcher(Protocol):
    """Selects the environments to serve. Its `repr` must be the same in every run."""

    def matches(self, environment: Environment) -> bool: ...


def wrap(
    child: Child,
    command: Sequence[str],
    connect: Callable[[], RpcClient],
    matcher: EnvironmentMatcher,
    options: Options,
    say: Callable[[str], None],
) -> NoReturn:
    log.addHandler(_Warnings(say))
    log.propagate = False
    verdict = Verdict(say) if options.require_hits else None
    with ExitStack() as cleanup:
        serving, variables = None, dict(os.environ)
        with _warn_on_error("there is no cache" if verdict else "the job runs without the cache"):
            root = make(options.folder) if options.folder else own_folder()
            if options.snapshot:
                mirror = origin.open_snapshot(options.snapshot)
            else:
                mirror = origin.open_server(connect(), root, child.began, say)
            cleanup.callback(mirror.close)
            serving = _Serving(command, child.began, root, mirror, matcher, options, cleanup)
            variables = serving.job.variables.for_the_job()
        if verdict and verdict.fails("the job was not started"):
            raise SystemExit(NOT_ALL_HITS)
        try:
            child.start(command, variables)
        except OSError as error:
            say(f"cannot run {command[0]}: {error.strerror}")
            missing = isinstance(error, FileNotFoundError)
            raise SystemExit(_NOT_FOUND if missing else _NOT_EXECUTABLE) from None

        if serving is None:
            child.wait()
        else:
            with _repeating(serving.poll):
                child.wait()
            with _warn_on_error("results are not stored"):
                say(serving.finish(child.status))
            if verdict and not (verdict.reasons or serving.has_served()):
                unserved.info("no library was seen to use a result from the cache")
    if verdict and verdict.fails("the job did not run on hits alone") and not child.status:
        raise SystemExit(NOT_ALL_HITS)
    child.exit_with_same_status()


class _Serving:
    """Takes every library through one job: it prepares, polls, handles events, and finishes."""

    def __init__(
        self,
        command: Sequence[str],
        began: float,
        root: Path,
        mirror: Mirror,
        matcher: EnvironmentMatcher,
        options: Options,
        cleanup: ExitStack,
    ) -> None:
        server, public = mirror.session.server, folder.reachable_by_the_job(root)
        settings = root.absolute(), server.address, server.namespace, matcher, _secrets(server)
        slot = folder.Slot(public, settings)
        variables = Variables(os.environ, slot.job_id)
        suggests = bool(options.suggest) and not options.require_hits
        claims = Claims(mirror, options.max_wait, suggests=suggests)
        assigned, is_preloaded = list(assigned_in(command)), False
        # cuDNN has no files to fall back on.
        with _warn_on_error(*(_NO_CUDNN, unserved) if options.cudnn else (_FILES_ALONE, log)):
            if options.preload:
                build.preload(build.library(public, hooks_for(options)), variables)
                # A script that replaces the variable leaves the job with the files alone.
                is_preloaded = not any(variables.is_replaced("LD_PRELOAD", x) for x in assigned)
        self.job = Job(
            assigned,
            command,
            options,
            slot,
            variables,
            mirror,
            claims,
            matcher.matches,
            is_preloaded,
        )
        self._descendants, self._libraries = Descendants(), list[Library]()
        self._channel = Channel(self._handle, claims.longest_reply, self._descendants.find)
        variables.set(*self._channel.variable)

        self._check_the_namespace()
        self._reporter = Reporter(self.job, began)
        for kind in LIBRARIES:
            with _warn_on_error(f"{kind.name} runs without the cache"):
                library = kind(self.job)
                library.check(variables.users)
                library.prepare()
                self._libraries.append(library)
        for each in assigned:
            self._check(each)
        if (launcher := Path(command[0]).name) in _REMOTE_LAUNCHERS:
            log.warning(
                "the job's files are on this host alone, and XLA fails where they are missing."
                f" Put the launcher first: {launcher} convcache run -- ..."
            )
        if not self.job.environments:
            unserved.info("the cache has nothing to serve to this job")
        # The job does not wait for this server. It is kept running, since the SDK may need it.
        self._local = None if mirror.is_offline else server.local
        if self._local:
            with _warn_on_error("the SDK does not find the local cache"):
                cleanup.enter_context(self._local.kept())
                self.job.tell_the_sdk()
                self._local.start()

    def poll(self, stop: threading.Event) -> None:
        with suppress(OSError):  # The next call reports that.
            if self._local:
                self._local.start()
        variables = self.job.variables
        found = [each for each in self._descendants if each.read_variables()]
        if self.job.options.require_hits:
            self._note_strays(found)
        processes = [each for each in found if not variables.is_under_another_run(each.variables)]
        for process in processes:
            if MARK in process.variables:
                self._check(process.variables)
        for library in self._libraries:
            with _warn_on_error(f"{library.name}'s results are not stored"):
                library.poll(processes)
        with _warn_on_error("the job is not reported", log):
            self._reporter.poll()
        self.job.mirror.poll(stop)

    def finish(self, exit_status: int) -> str:
        """Stores the last results, and returns the last line."""
        mirror = self.job.mirror
        mirror.feed.is_closed.set()
        self._channel.close()
        for library in self._libraries:
            with _warn_on_error(f"{library.name}'s results are not stored"):
                library.finish()
        with _warn_on_error("the job is not reported", log):
            self._reporter.finish(exit_status)
        mirror.finish()
        for process in self.job.slot.release():
            if any(map(process.has_mapped, _GPU_LIBRARIES)):
                unserved.warning(
                    "process %d outlives the job. What it tunes is not stored", process.pid
                )
        ledger, report = self.job.ledger, self.job.options.report
        if mirror.environments and not (self.job.environments or ledger.totals or mirror.stored):
            log.warning("no environment matches; `convcache environments` lists them")
        if report:
            with _warn_on_error(f"cannot write {report}", log):
                write_report(report, self._reporter.launcher, ledger, mirror.stored)
        return last_line(self.job, self._libraries)

    def has_served(self) -> bool:
        return bool(self.job.ledger.counts_of().hits or any(self.job.ledger.pulled.values()))

    def _check(self, variables: Mapping[str, str]) -> None:
        self.job.variables.warn_of_replaced(variables)
        theirs = self.job.variables.without_ours(variables)
        for library in self._libraries:
            library.check(theirs)

    def _note_strays(self, processes: Sequence[Process]) -> None:
        """Notes the processes that may convolve, and whose hooks cannot reach us."""
        name, ours = self._channel.variable
        libraries = _GPU_LIBRARIES + (("/libtorch_cpu.so",) if self.job.options.tune_torch else ())
        for each in processes:
            # A process that changes its title with setproctitle blanks what /proc shows.
            is_stray = any(each.variables.values()) and each.variables.get(name) != ours
            if is_stray and any(map(each.has_mapped, libraries)):
                unserved.info(f"a process ran without this job's {name}, or under another `run`")

    def _check_the_namespace(self) -> None:
        mirror = self.job.mirror
        is_empty = not mirror.environments and mirror.is_up_to_date and not mirror.is_offline
        if is_empty and (bulk := mirror.session.bulk()).similar_namespace:
            log.warning(bulk.describe_empty())

    def _handle(self, connection: Connection, first: Event) -> None:
        for library in self._libraries:
            if library.name.lower() == first["library"]:
                library.handle(connection, first)


class _Warnings(logging.Handler):
    """Prints each warning once, and only a few of each kind, so that no kind hides another."""

    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._say, self._said, self._kinds = say, set[str](), Counter[object]()

    def emit(self, record: logging.LogRecord) -> None:
        message, kind = (
            record.getMessage(),
            getattr(record, "kind", (record.pathname, record.lineno)),
        )
        if message not in self._said and self._kinds[kind] < _WARNINGS_OF_A_KIND:
            self._said.add(message)
            self._kinds[kind] += 1
            self._say(f"warning: {message}")


def _secrets(server: RpcClient) -> object:
    """Returns what keeps other users from working out the paths of root's job."""
    if os.geteuid() != 0:
        return None
    if local := server.local:
        return local.folder.secret if local.is_ours else None
    return server.credentials.token, server.credentials.pems()


@contextmanager
def _warn_on_error(consequence: str, logger: logging.Logger = unserved) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("%s: %s", consequence, error, extra={"kind": consequence})


@contextmanager
def _repeating(action: Callable[[threading.Event], None]) -> Iterator[None]:
    stop, began = threading.Event(), time.monotonic()

    def repeat() -> None:
        while not stop.wait(
            min(_FIRST_POLL_SECONDS + (time.monotonic() - began) / 4, _POLL_SECONDS)
        ):
            with _warn_on_error("results are not stored"):
                action(stop)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
