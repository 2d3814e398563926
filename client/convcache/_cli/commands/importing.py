"""`convcache import`."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import click
from rich.progress import Progress, TaskID
from rich.text import Text

from convcache import Client, ForbiddenError
from convcache._cli import output
from convcache._cli.connecting import open_cache
from convcache._core import limits
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._core.sources import file_source, has_source
from convcache._core.withholding import covering, is_same_block
from convcache._display.explanation import describe_block, describe_removal
from convcache._display.units import plural, printable
from convcache._formats import files, native
from convcache._formats.files import BadLine, RecordLine
from convcache._formats.miopen import names, records
from convcache._formats.xla import reading as xla
from convcache._formats.xla.records import to_item
from convcache._session import Session
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn
from convcache.v1.service_pb2 import RecordItem, WriteResult

_MAX_REPORTED = 100

Line = TypeVar("Line", RecordLine, native.EntryLine)
Lines = Iterable[tuple[int, str]]


@dataclass
class Report:
    path: Path
    progress: Progress
    environments: dict[Environment, None] = field(default_factory=dict)
    entries: int = 0
    changed: int = 0
    opaque: int = 0
    repeated: int = 0
    bad_lines: int = 0
    errors: list[dict[str, Any]] = field(default_factory=list)
    units: tuple[str, str] = ("bad line", "bad lines")

    def bad_line(self, number: int, cause: str) -> None:
        self.bad_lines += 1
        if self.bad_lines <= _MAX_REPORTED:
            self.error(cause, number)

    def error(self, cause: str, number: int | None = None) -> None:
        self.errors.append({"line": number, "cause": cause})
        place = f"{self.path}:{number}" if number else self.path
        message = printable(f"{place}: {cause}")
        self.progress.console.print(Text(message, style="red"), soft_wrap=True)

    def summary(self) -> str:
        count = len(self.environments)
        where = next(iter(self.environments)) if count == 1 else f"{count} environments"
        notes = [f"{self.changed:,} new or changed"]
        if self.opaque:
            notes.append(f"{self.opaque:,} opaque")
        if self.repeated:
            notes.append(f"{plural(self.repeated, 'repeated key')} skipped")
        if self.bad_lines:
            notes.append(plural(self.bad_lines, *self.units))
        if self.bad_lines > _MAX_REPORTED:
            notes.append(f"the first {_MAX_REPORTED} shown")
        return f"{self.path}: {output.entries(self.entries)} into {where} ({', '.join(notes)})"

    def as_json(self) -> dict[str, Any]:
        counts = ("entries", "changed", "opaque", "repeated", "bad_lines", "errors")
        return {
            "file": str(self.path),
            "environments": list(map(output.environment_json, self.environments)),
            **{name: getattr(self, name) for name in counts},
        }


@click.command("import")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True, type=Path)
@click.option("--device", help="For a MIOpen file whose name does not say it.")
@click.option("--version", help="MIOpen's version for such a file, as in 3_5_2_9d056e8e328.")
@output.json_option
def import_(paths: tuple[Path, ...], device: str | None, version: str | None) -> None:
    """Import XLA's dumps and cache directories, MIOpen's databases, and native exports.

    A file may be plain, .bz2 or .gz. Bad lines are reported, the good ones are imported, and the
    exit status is then 1. Importing a file again changes nothing, so an import that was
    interrupted can simply be repeated.
    """
    cache = open_cache()
    reports = []
    for path in paths:
        with output.progress() as progress:
            report = Report(path, progress)
            try:
                _import_file(cache, report, device, version)
            except InvalidInputError as error:
                report.error(str(error))
            except MemoryError:
                report.error("does not fit in this process's memory")
        reports.append(report)
        if not output.wants_json() and (report.entries or report.bad_lines or not report.errors):
            output.say(report.summary())
    if output.wants_json():
        output.print_json([report.as_json() for report in reports])
    if any(report.errors for report in reports):
        raise SystemExit(1)


def _import_file(cache: Client, report: Report, device: str | None, version: str | None) -> None:
    path, progress = report.path, report.progress
    task = progress.add_task(printable(path.name), total=None)
    if xla.is_xla(path):
        _refuse_environment(device, version)
        _import_xla(cache, report, task)
        return

    file_info = files.file_info(path)
    lines = progress.track(files.read_lines(path), total=file_info.lines, task_id=task)
    if native.is_native(file_info.first_line):
        _refuse_environment(device, version)
        _import_native(cache, report, lines)
        return

    if names.is_fusion_db(files.plain_name(path)):
        raise InvalidInputError("is MIOpen's database of fusions, which convcache does not store")
    environment = names.environment_of(files.plain_name(path), device, version)
    if environment:
        _import_miopen(cache, report, lines, environment, file_source(file_info.digest))
    elif not file_info.lines:
        raise InvalidInputError("is empty")
    elif records.is_record(file_info.first_line):
        raise InvalidInputError(
            "its name does not say where it was measured, as gfx942130.HIP.fdb.txt would."
            " Give --device and, for a user database, --version"
        )
    else:
        raise InvalidInputError(
            "does not start as a native export, a MIOpen database or XLA's results do. Text must be"
            " UTF-8. If it is MIOpen's all the same, give --device"
        )


def _refuse_environment(device: str | None, version: str | None) -> None:
    if device is not None or version is not None:
        raise InvalidInputError("names its own environments; leave out --device and --version")


def _import_xla(cache: Client, report: Report, task: TaskID) -> None:
    report.units = "bad entry", "bad entries"
    contents = xla.read(report.path, lambda skipped: report.bad_line(*skipped))
    report.repeated = contents.repeated

    items: defaultdict[Environment, list[tuple[int, bytes]]] = defaultdict(list)
    for number, entry in report.progress.track(contents, total=len(contents), task_id=task):
        try:
            environment, item = to_item(entry)
        except InvalidInputError as error:
            report.bad_line(number, str(error))
        else:
            items[environment].append((number, item.SerializeToString()))
    source = file_source(contents.digest())
    for environment, run in items.items():
        lines = (RecordLine(number, RecordItem.FromString(item)) for number, item in run)
        _record(cache, report, lines, environment, source)


def _import_miopen(
    cache: Client, report: Report, lines: Lines, environment: Environment, source: str
) -> None:
    def good_lines() -> Iterator[RecordLine]:
        for line in records.read(lines):
            if isinstance(line, BadLine):
                report.bad_line(*line)
            elif isinstance(line, records.RepeatedKey):
                report.repeated += 1
            else:
                yield line

    # No key comes twice, so the order of the batches cannot matter.
    _record(cache, report, good_lines(), environment, source, concurrency=2)


def _record(
    cache: Client,
    report: Report,
    lines: Iterable[RecordLine],
    environment: Environment,
    source: str,
    concurrency: int = 1,
) -> None:
    def write(batch: list[RecordLine]) -> list[WriteResult]:
        return Session.of(cache).record_batch(environment, (line.item for line in batch), source)

    def counted() -> Iterator[RecordLine]:
        for line in lines:
            report.opaque += line.item.problem.kind == dnn.INVALID
            yield line

    report.environments[environment] = None
    batches = limits.write_batches(counted(), lambda line: line.item.ByteSize())
    _send(batches, write, report, concurrency)


def _import_native(cache: Client, report: Report, lines: Lines) -> None:
    blocked, stripped = Session.of(cache).bulk().blocked_sources, Counter[str]()
    refused: list[pb.Selector] = []

    def good_lines() -> Iterator[native.EntryLine]:
        for line in native.read(lines):
            if isinstance(line, BadLine):
                report.bad_line(*line)
                continue
            if isinstance(line, native.BlockedSourceLine):
                removal = describe_removal(cache.block_source(line.source))
                output.warn(f"The file blocks the source {line.source!r}. That removed {removal}.")
                continue
            if isinstance(line, pb.Selector):
                refused.extend([] if _block_everywhere(cache, line) else [line])
                continue
            if line.environment not in report.environments:
                for block in covering(refused, line.environment):
                    cache.block(
                        line.environment, block.name or block.algorithm, reason=block.reason
                    )
            report.environments[line.environment] = None
            if isinstance(line, native.BlockLine):
                Session.of(cache).block(line.environment, line.block)
            else:
                report.opaque += line.entry.problem.kind == dnn.INVALID
                stripped.update(name for name in blocked if has_source(line.entry, name))
                yield line

    def write(batch: list[native.EntryLine]) -> list[WriteResult]:
        return Session.of(cache).merge_batch(batch[0].environment, (line.entry for line in batch))

    batches = (
        batch
        for _, run in itertools.groupby(good_lines(), key=lambda line: line.environment)
        for batch in limits.write_batches(run, lambda line: line.entry.ByteSize())
    )
    _send(batches, write, report)
    for name, count in stripped.items():
        where = output.entries(count)
        output.warn(f"The source {name!r} is blocked here. Its samples of {where} were left out.")


def _block_everywhere(cache: Client, block: pb.Selector) -> bool:
    """Applies a file's block to all namespaces. Returns False if the token may not do that."""
    session, text = Session.of(cache), f"The file blocks {describe_block(block)}."
    if any(is_same_block(block, each) for each in session.bulk().blocked_everywhere):
        return True
    try:
        session.block(None, block)
    except ForbiddenError:
        output.warn(f"{text} This token can block it only in the file's own environments.")
        return False
    output.warn(f"{text} That now holds in every namespace of this server.")
    return True


def _send(
    batches: Iterable[list[Line]],
    write: Callable[[list[Line]], list[WriteResult]],
    report: Report,
    concurrency: int = 1,
) -> None:
    """Writes each batch from a thread, so that the file is parsed while the server works.

    Batches keep their order only if `concurrency` is 1.
    """

    def count_results(batch: list[Line], results: Future[list[WriteResult]]) -> None:
        for line, result in zip(batch, results.result(), strict=True):
            if result.HasField("error"):
                report.bad_line(line.number, result.error.message)
            else:
                report.entries += 1
                report.changed += result.changed

    with ThreadPoolExecutor(concurrency) as senders:
        in_flight: deque[tuple[list[Line], Future[list[WriteResult]]]] = deque()
        for batch in batches:
            if len(in_flight) == concurrency:
                count_results(*in_flight.popleft())
            in_flight.append((batch, senders.submit(write, batch)))
        for sent in in_flight:
            count_results(*sent)
