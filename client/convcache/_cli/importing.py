"""`convcache import`."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import click
from google.protobuf.message import Message
from rich.progress import Progress

from convcache._cli import output
from convcache._connection import WRITE_BATCH, Connection
from convcache._core import limits
from convcache._core.checks import InvalidInputError
from convcache._core.entry import FILE_SOURCE
from convcache._core.environment import Environment
from convcache._formats import files, native
from convcache._formats.files import BadLine
from convcache._formats.miopen import names, records
from convcache.v1 import dnn_pb2 as dnn
from convcache.v1 import service_pb2 as rpc

Line = TypeVar("Line", records.MiopenLine, native.EntryLine)
Lines = Iterable[tuple[int, str]]

_MOST_REPORTED = 100


@dataclass
class _Report:
    """How the import of one file went."""

    path: Path
    progress: Progress
    environments: dict[Environment, None] = field(default_factory=dict)
    entries: int = 0
    changed: int = 0
    opaque: int = 0
    repeated: int = 0
    bad_lines: int = 0
    errors: list[dict[str, Any]] = field(default_factory=list)

    def bad_line(self, number: int, cause: str) -> None:
        self.bad_lines += 1
        if self.bad_lines <= _MOST_REPORTED:
            self.error(cause, number)

    def error(self, cause: str, number: int | None = None) -> None:
        self.errors.append({"line": number, "cause": cause})
        place = f"{self.path}:{number}" if number else self.path
        message = output.printable(f"{place}: {cause}")
        self.progress.console.print(message, style="red", soft_wrap=True)


@click.command("import")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True, type=Path)
@click.option("--device", help="For a MIOpen file whose name does not say it.")
@click.option("--version", help="Likewise, MIOpen's version, such as 3_5_2_9d056e8e328.")
@output.json_option
@click.pass_obj
def import_(
    connection: Connection,
    paths: tuple[Path, ...],
    device: str | None,
    version: str | None,
    as_json: bool,
) -> None:
    """Import MIOpen find-dbs and perf-dbs, and native exports; plain, .bz2 or .gz.

    Bad lines are reported, the good ones are imported, and the exit status is then 1. Importing a
    file again changes nothing, so an import that was interrupted can simply be repeated.
    """
    reports = []
    for path in paths:
        with output.progress() as progress:
            report = _Report(path, progress)
            try:
                _import_file(connection, report, device, version)
            except InvalidInputError as error:
                report.error(str(error))
        reports.append(report)
        if not as_json and (report.entries or report.bad_lines or not report.errors):
            output.say(_summary(report))
    if as_json:
        output.print_json([_as_json(report) for report in reports])
    if any(report.errors for report in reports):
        raise SystemExit(1)


def _import_file(
    connection: Connection, report: _Report, device: str | None, version: str | None
) -> None:
    path, progress = report.path, report.progress
    task = progress.add_task(output.printable(path.name), total=None)
    survey = files.survey(path)
    lines = progress.track(files.read_lines(path), total=survey.lines, task_id=task)

    if native.is_native(survey.first_line):
        if device is not None or version is not None:
            raise InvalidInputError("names its own environments; leave out --device and --version")
        _import_native(connection, report, lines)
        return

    environment = names.environment_of(files.plain_name(path), device, version)
    if environment:
        _import_miopen(connection, report, lines, environment, FILE_SOURCE + survey.digest[:16])
    elif records.is_record(survey.first_line):
        raise InvalidInputError(
            "its name does not say where it was measured, as gfx942130.HIP.fdb.txt would."
            " Give --device and, for a user database, --version"
        )
    else:
        raise InvalidInputError(
            "does not start as a native export or a MIOpen database does: both are UTF-8 text."
            " If it is MIOpen's all the same, give --device"
        )


def _import_miopen(
    connection: Connection, report: _Report, lines: Lines, environment: Environment, source: str
) -> None:
    def good_lines() -> Iterator[records.MiopenLine]:
        for line in records.read(lines):
            if isinstance(line, BadLine):
                report.bad_line(*line)
            elif isinstance(line, records.RepeatedKey):
                report.repeated += 1
            else:
                report.opaque += line.item.problem.kind == dnn.INVALID
                yield line

    report.environments[environment] = None
    _send(
        connection,
        limits.batches(good_lines(), lambda line: line.item.ByteSize(), WRITE_BATCH),
        lambda batch: connection.request(
            rpc.RecordRequest, environment, source=source, items=(line.item for line in batch)
        ),
        report,
    )


def _import_native(connection: Connection, report: _Report, lines: Lines) -> None:
    def good_lines() -> Iterator[native.EntryLine]:
        for line in native.read(lines):
            if isinstance(line, BadLine):
                report.bad_line(*line)
                continue
            report.environments[line.environment] = None
            if isinstance(line, native.BlockLine):
                connection.block(line.environment, line.block)
            else:
                report.opaque += line.entry.problem.kind == dnn.INVALID
                yield line

    _send(
        connection,
        (
            batch
            for _, run in itertools.groupby(good_lines(), key=lambda line: line.environment)
            for batch in limits.batches(run, lambda line: line.entry.ByteSize(), WRITE_BATCH)
        ),
        lambda batch: connection.request(
            rpc.MergeEntriesRequest, batch[0].environment, entries=(line.entry for line in batch)
        ),
        report,
    )


def _send(
    connection: Connection,
    batches: Iterable[list[Line]],
    request_for: Callable[[list[Line]], Message],
    report: _Report,
) -> None:
    """Writes batches in order, and reads the next one while the server works."""

    def tally(batch: list[Line], reply: Future[Any]) -> None:
        for line, result in zip(batch, reply.result().results, strict=True):
            if result.HasField("error"):
                report.bad_line(line.number, result.error.message)
            else:
                report.entries += 1
                report.changed += result.changed

    with ThreadPoolExecutor(1) as sender:
        under_way = None
        for batch in batches:
            if under_way:
                tally(*under_way)
            under_way = batch, sender.submit(connection.send, request_for(batch))
        if under_way:
            tally(*under_way)


def _summary(report: _Report) -> str:
    environments = list(report.environments)
    where = environments[0] if len(environments) == 1 else f"{len(environments)} environments"
    notes = [f"{report.changed:,} new or changed"]
    if report.opaque:
        notes.append(f"{report.opaque:,} opaque")
    if report.repeated:
        notes.append(f"{output.plural(report.repeated, 'repeated key')} skipped, as MIOpen does")
    if report.bad_lines:
        notes.append(output.plural(report.bad_lines, "bad line"))
    if report.bad_lines > _MOST_REPORTED:
        notes.append(f"the first {_MOST_REPORTED} shown")
    return f"{report.path}: {output.entries(report.entries)} into {where} ({', '.join(notes)})"


def _as_json(report: _Report) -> dict[str, Any]:
    counts = ("entries", "changed", "opaque", "repeated", "bad_lines", "errors")
    return {
        "file": str(report.path),
        "environments": list(map(output.environment_json, report.environments)),
        **{name: getattr(report, name) for name in counts},
    }
