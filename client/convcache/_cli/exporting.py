"""`convcache export`."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import IO

import click

from convcache._cli import output
from convcache._cli.environment_options import EnvironmentFilter, environment_options
from convcache._connection import Connection
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._formats import files, native
from convcache._formats.miopen import names, records
from convcache.v1 import cache_pb2 as pb

EntriesOf = Callable[[Environment], Iterator[pb.Entry]]

_STDOUT = Path("-")


@click.command()
@click.option(
    "--format",
    "format_",
    type=click.Choice(["native", "miopen"]),
    default="native",
    show_default=True,
)
@click.option(
    "--output",
    "path",
    metavar="PATH",
    type=Path,
    required=True,
    help="native: a file, compressed if it ends in .gz or .bz2, or - for standard output."
    " miopen: a folder.",
)
@click.option("--force", is_flag=True, help="Replace MIOpen files that are already in the folder.")
@environment_options
@output.json_option
@click.pass_obj
def export(
    connection: Connection,
    where: EnvironmentFilter,
    format_: str,
    path: Path,
    force: bool,
    as_json: bool,
) -> None:
    """Export every environment that matches.

    The native format keeps everything. MIOpen's keeps what makes MIOpen pick what we serve.
    """
    if path == _STDOUT and (as_json or format_ == "miopen"):
        raise click.UsageError("--output - goes with neither --json nor --format miopen")
    if format_ == "miopen" and where.library is None:
        where = replace(where, library=names.LIBRARY)
    environments = where.all(connection)

    with output.progress() as progress:
        total = None if progress.disable else connection.count_entries(environments)
        task = progress.add_task("export", total=total)

        def entries_of(environment: Environment) -> Iterator[pb.Entry]:
            for entry in connection.entries(environment):
                progress.advance(task)
                yield entry

        try:
            if format_ == "native":
                written, skipped = _export_native(connection, environments, entries_of, path), 0
            else:
                written, skipped = _export_miopen(environments, entries_of, path, force)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise InvalidInputError(f"cannot write {path}: {error.strerror}") from None

    if as_json:
        listing = [{"file": str(file), "entries": count} for file, count in written.items()]
        output.print_json({"files": listing, "skipped": skipped})
    elif path != _STDOUT:
        for file, count in written.items():
            output.say(f"{file}: {output.entries(count)}")
    if skipped:
        output.warn(
            f"Left out {output.entries(skipped)}: MIOpen has no key for the"
            " problem, or no solver with a name is served."
        )


def _export_native(
    connection: Connection, environments: list[Environment], entries_of: EntriesOf, path: Path
) -> Counter[Path]:
    # Blocks go first: then an import never serves what they withhold, and has no entries to redo.
    def contents() -> Iterator[tuple[Environment, pb.Selector | pb.Entry]]:
        for environment in environments:
            yield from ((environment, block) for block in connection.blocks(environment))
            yield from ((environment, entry) for entry in entries_of(environment))

    with nullcontext(sys.stdout) if path == _STDOUT else files.replacing(path) as file:
        return Counter({path: native.write(file, contents())})


def _export_miopen(
    environments: list[Environment], entries_of: EntriesOf, folder: Path, force: bool
) -> tuple[Counter[Path], int]:
    """The entries in each file, and how many went into none. Writes all the files, or none."""
    folder.mkdir(parents=True, exist_ok=True)
    written: Counter[Path] = Counter()
    skipped = 0
    owners: dict[Path, Environment] = {}
    with ExitStack() as drafts:
        opened: dict[Path, IO[str]] = {}
        for environment in environments:
            find_db, perf_db = (folder / name for name in names.file_names(environment))
            for entry in entries_of(environment):
                if records.is_perf_entry(entry):
                    path, line = perf_db, records.format_perf_line(entry)
                else:
                    path, line = find_db, records.format_find_line(entry)
                if line is None:
                    skipped += 1
                    continue
                if owners.setdefault(path, environment) != environment:
                    raise InvalidInputError(
                        f"{owners[path]} and {environment} both belong in {path};"
                        " choose one with --library, --device, --version and --tag"
                    )
                if path not in opened:
                    # The folder may be MIOpen's own, with results that were never imported.
                    if path.exists() and not force:
                        raise InvalidInputError(
                            f"{path} exists; --force replaces it, and all that it holds"
                        )
                    opened[path] = drafts.enter_context(files.replacing(path))
                opened[path].write(line + "\n")
                written[path] += 1
    return written, skipped
