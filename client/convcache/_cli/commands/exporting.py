"""`convcache export`."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import IO

import click

from convcache import Client
from convcache._cli import output
from convcache._cli.connecting import open_cache
from convcache._cli.options import (
    EnvironmentFilter,
    count_entries,
    environment_options,
    environments_of,
    job_option,
)
from convcache._core.checks import InvalidInputError
from convcache._core.environment import RESTRICTED, Environment, blocked_by, environment_order
from convcache._core.summary import OPAQUE
from convcache._formats import files, native
from convcache._formats.miopen import names, records
from convcache._formats.xla import text, writing
from convcache._formats.xla.conversion import blocks_in_new_format, is_converted
from convcache._formats.xla.selection import Selection, select
from convcache._session import Session
from convcache.v1 import cache_pb2 as pb

EntriesOf = Callable[[Environment], Iterator[pb.Entry]]

_STDOUT = Path("-")
_WHY_LEFT_OUT = {
    "miopen": "MIOpen has no key for the problem, or what is served is not a named solver with a"
    " known workspace",
    "xla": "nothing is served, this format cannot hold it, or another version has the same key",
}

_XLA_FORMATS = ("legacy", "new", "directory")


@click.command()
@click.option(
    "--format",
    "format_",
    type=click.Choice(["native", "miopen", "xla"]),
    default="native",
    show_default=True,
)
@click.option(
    "--output",
    "given_path",
    metavar="PATH",
    required=True,
    help="native: a file, compressed if it ends in .gz or .bz2, or - for standard output."
    " miopen: a folder. xla: a file, which is text if XLA would take its name for that.",
)
@click.option(
    "--xla-format",
    type=click.Choice(_XLA_FORMATS),
    help="By default a binary file holds both formats, and a text file the one that was imported.",
)
@click.option("--force", is_flag=True, help="Replace MIOpen files that are already in the folder.")
@job_option
@environment_options
@output.json_option
def export(
    where: EnvironmentFilter,
    format_: str,
    given_path: str,
    xla_format: str | None,
    force: bool,
    job: str | None,
) -> None:
    """Export every environment that matches.

    The native format keeps everything. The others keep what a job needs to pick the served
    algorithm.
    """
    cache = open_cache()
    path = Path(given_path)
    if path == _STDOUT and (output.wants_json() or format_ != "native"):
        raise click.UsageError("--output - goes with --format native alone, and not with --json")
    if xla_format and format_ != "xla":
        raise click.UsageError("--xla-format needs --format xla")
    if given_path.endswith("/") or path.is_dir():
        xla_format = xla_format or "directory"
    if format_ != "native" and where.library is None:
        where = replace(where, library=format_)
    has_only_blocks = (
        where.is_empty
        and ((bulk := Session.of(cache).bulk()).blocked_sources or bulk.blocked_everywhere)
        and not bulk.environments
    )
    environments = [] if has_only_blocks else where.all(cache)
    used = None if job is None else environments_of(cache, job)
    if used:
        libraries = {each.library for each in used}
        environments = [each for each in environments if each.library in libraries]
        # With --version, the job's problems can be taken from a version that it has yet to run on.
        used = used if used.intersection(environments) else set(environments)
    if format_ == "miopen" and RESTRICTED not in where.tags:
        # MIOpen's files cannot say that a search was restricted.
        for each in (each for each in environments if RESTRICTED in each.tags):
            output.warn(f"Left out {each}. To export it, give that --tag.")
        environments = [each for each in environments if RESTRICTED not in each.tags]

    with output.progress() as progress:
        total = None if progress.disable or job else count_entries(cache, environments)
        task = progress.add_task("export", total=total)

        def entries_of(environment: Environment) -> Iterator[pb.Entry]:
            needed = _needed_by(cache, job, used, environment) if job and used else None
            for entry in cache.entries(environment) if needed is None else needed:
                progress.advance(task)
                yield entry

        try:
            if format_ == "native":
                written, skipped = _export_native(cache, environments, entries_of, path), 0
            elif format_ == "miopen":
                written, skipped = _export_miopen(environments, entries_of, path, force)
            else:
                bulk = Session.of(cache).bulk()
                entries = progress.track(bulk.entries(environments), total=total, task_id=task)
                if job:
                    entries = ((each, entry) for each in environments for entry in entries_of(each))
                selection = select(
                    entries, blocks_in_new_format(bulk.environments, bulk.obeyed_blocks)
                )
                written, skipped = _export_xla(selection, path, xla_format)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise InvalidInputError(f"cannot write {path}: {error.strerror}") from None

    if output.wants_json():
        listing = [{"file": str(file), "entries": count} for file, count in written.items()]
        output.print_json({"files": listing, "skipped": skipped})
    elif path != _STDOUT:
        for file, count in written.items():
            output.say(f"{file}: {output.entries(count)}")
    if skipped:
        output.warn(f"Left out {output.entries(skipped)}: {_WHY_LEFT_OUT[format_]}.")


def _needed_by(
    cache: Client, job: str, used: set[Environment], environment: Environment
) -> Iterator[pb.Entry]:
    """Yields what a job needs of an environment. Of one that it has not used, that is nothing."""
    twins = {twin for each in used for twin in blocked_by(each)}
    is_miopen = environment.library == names.LIBRARY
    # A pin in MIOpen's system database reaches every version on that GPU.
    is_system = is_miopen and environment in {replace(each, version="") for each in twins}
    if environment in twins or is_system:
        # Nothing tells which of the solvers' tuned parameters a job has read.
        for entry in cache.entries(environment, job=job):
            if entry.problem.kind or not is_miopen:
                yield entry
        if is_miopen and environment in twins:
            yield from cache.entries(environment, kind=OPAQUE)


def _export_native(
    cache: Client, environments: list[Environment], entries_of: EntriesOf, path: Path
) -> Counter[Path]:
    bulk = Session.of(cache).bulk()

    # Blocks go first, so that an import never serves a blocked algorithm, even briefly, and does
    # not have to rewrite the entries that it has just stored.
    def contents() -> Iterator[tuple[Environment, pb.Selector | pb.Entry]]:
        for environment in environments:
            for twin in sorted(blocked_by(environment), key=environment_order):
                if twin == environment or twin not in environments:
                    yield from ((twin, block) for block in bulk.blocks(twin))
            yield from ((environment, entry) for entry in entries_of(environment))

    with nullcontext(sys.stdout) if path == _STDOUT else files.replacing(path) as file:
        return Counter(
            {path: native.write(file, bulk.blocked_sources, bulk.blocked_everywhere, contents())}
        )


def _export_miopen(
    environments: list[Environment], entries_of: EntriesOf, folder: Path, force: bool
) -> tuple[Counter[Path], int]:
    """Writes all the MIOpen files or none.

    Returns the entries per file, and the number left out.
    """
    folder.mkdir(parents=True, exist_ok=True)
    written: Counter[Path] = Counter()
    skipped = 0
    owners: dict[Path, Environment] = {}
    with ExitStack() as drafts:
        opened: dict[Path, IO[str]] = {}
        for environment in environments:
            find_db, perf_db = (folder / name for name in names.file_names(environment))
            for entry in entries_of(environment):
                path, line = records.format_line(entry, find_db, perf_db)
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


def _export_xla(selection: Selection, path: Path, format_: str | None) -> tuple[Counter[Path], int]:
    """Writes an XLA file or directory. Returns the entries written, and the number left out."""
    total = len(selection) + selection.left_out
    format_ = format_ or _default_format(selection, path)
    if selection.unconverted and format_ != "legacy":
        output.warn(selection.unconverted_warning())
    if format_ != "directory" and writing.is_text_name(path):
        _drop_unknown_to_text(selection)

    if format_ == "directory":
        count = _write_directory(selection, path)
    else:
        legacy = None if format_ == "new" else selection.legacy
        new = None if format_ == "legacy" else selection.new
        writing.write_file(path, legacy, new)
        count = len(selection) if format_ == "both" else len(legacy or new or ())
    return Counter({path: count}), total - count


def _default_format(selection: Selection, path: Path) -> str:
    if not writing.is_text_name(path):
        return "both"
    has_new = not all(map(is_converted, selection.new))
    if has_new and selection.legacy:
        raise InvalidInputError(
            "the entries are in both of XLA's formats, and a text file holds one."
            " Export to a .pb, which holds both, or choose with --xla-format"
        )
    if selection.legacy:
        output.warn(
            "This is the legacy format, which JAX ignores from 0.11.2."
            " Export to a .pb for both formats, or give --xla-format new."
        )
    return "new" if has_new else "legacy"


def _drop_unknown_to_text(selection: Selection) -> None:
    before = len(selection)
    selection.legacy = list(filter(text.fits_text_format, selection.legacy))
    selection.new = list(filter(text.fits_text_format, selection.new))
    if dropped := before - len(selection):
        output.warn(
            f"Text cannot hold {output.entries(dropped)} with fields that this release does not"
            " know. Export to a .pb to keep them."
        )


def _write_directory(selection: Selection, folder: Path) -> int:
    written = writing.write_directory(folder, selection.new, selection.unserved)
    kept = {entry.key.target.SerializeToString(): entry.value for entry in written}
    contests = {
        (winner, entry.value.optimal_backend_version)
        for entry in selection.new
        if (winner := kept[entry.key.target.SerializeToString()].optimal_backend_version)
        != entry.value.optimal_backend_version
    }
    for winner, loser in sorted(contests):
        output.warn(
            f"A directory holds one version of each key, so {winner} displaced {loser}."
            " Choose with --version, or export a file, which holds them all."
        )
    return len(written)
