"""Prints tables, progress bars and JSON. Users' text is never interpreted as markup."""

import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import click
from rich import box
from rich.console import Console, RenderableType
from rich.progress import Progress
from rich.table import Column, Table
from rich.text import Text

from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache._display.explanation import describe_removal
from convcache._display.units import plural, printable
from convcache._progress import new_progress
from convcache.v1.service_pb2 import Removal

_JSON = "convcache.json"
# rich lays out about 700 rows a second, and prints nothing until it has them all.
_MAX_RICH_ROWS = 100

REMOVED = [field.name for field in Removal.DESCRIPTOR.fields]

Command = Callable[..., None]
Header = str | Column
Cell = str | int | RenderableType | None


def json_option(command: Command) -> Command:
    """Adds --json to a command. `wants_json` then tells whether it was given."""
    return click.option(
        "--json",
        is_flag=True,
        help="Print JSON.",
        expose_value=False,
        is_eager=True,  # The default of --limit depends on it.
        callback=lambda context, _, is_given: context.meta.update({_JSON: is_given}),
    )(command)


def wants_json() -> bool:
    return bool(click.get_current_context().meta[_JSON])


def limit_option(*, table_rows: int) -> Callable[[Command], Command]:
    """Adds --limit to a command that has `json_option`. The command gets 0 for no limit."""

    def or_default(_context: click.Context, _option: click.Parameter, limit: int | None) -> int:
        return (0 if wants_json() else table_rows) if limit is None else limit

    usage = f"0 for all. The default is {table_rows} in a table, and all in JSON."
    return click.option("--limit", type=click.IntRange(0, 2**31), callback=or_default, help=usage)


def console(*, stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    # In a pipe, a row stays on one line, for grep.
    width = None if is_terminal else 10_000
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def say(text: str, style: str = "", *, stderr: bool = False) -> None:
    console(stderr=stderr).print(Text(printable(text), style=style), soft_wrap=True)


def warn(text: str) -> None:
    say(text, "yellow", stderr=True)


def number_column(header: str) -> Column:
    return Column(header, justify="right", no_wrap=True)


def fixed_column(header: str) -> Column:
    return Column(header, no_wrap=True)


def print_table(headers: Sequence[Header], rows: Iterable[Sequence[Cell]]) -> None:
    """Prints a table. A long one of plain cells is streamed, with one line for each row."""
    columns = [Column(h, overflow="fold") if isinstance(h, str) else h.copy() for h in headers]
    rows = iter(rows)
    first = list(itertools.islice(rows, _MAX_RICH_ROWS + 1))
    is_plain = all(isinstance(cell, str | int | None) for row in first for cell in row)
    rows = itertools.chain(first, rows)
    if is_plain and len(first) > _MAX_RICH_ROWS:
        _stream_table(columns, rows)
        return
    table = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for row in rows:
        table.add_row(*map(_render, row))
    console().print(table)


def _stream_table(columns: list[Column], rows: Iterator[Sequence[Cell]]) -> None:
    header = [str(column.header) for column in columns]
    widths, is_first = list(map(len, header)), True

    def line(cells: list[str]) -> str:
        padded = (
            cell.rjust(width) if column.justify == "right" else cell.ljust(width)
            for cell, width, column in zip(cells, widths, columns, strict=False)
        )
        return "  ".join(padded).rstrip()

    while page := [list(map(_text, row)) for row in itertools.islice(rows, _MAX_RICH_ROWS)]:
        for cells in page:
            widths[: len(cells)] = map(max, widths, map(len, cells))
        if is_first:
            click.echo(f"{line(header)}\n{'-' * (sum(widths) + 2 * len(widths) - 2)}")
        click.echo("\n".join(map(line, page)))
        is_first = False


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def report(text: str, facts: object) -> None:
    """Prints `facts` as JSON under --json, and otherwise `text`."""
    if wants_json():
        print_json(facts)
    else:
        say(text)


def report_removal(lead: str, removal: Removal, **more: object) -> None:
    facts = {count: getattr(removal, count) for count in REMOVED}
    report(f"{lead} {describe_removal(removal)}.", facts | more)


def print_json_rows(rows: Iterable[object]) -> None:
    """Streams a JSON array, one element per line."""
    separator = "[\n"
    for row in rows:
        sys.stdout.write(separator + json.dumps(row))
        separator = ",\n"
    click.echo("[]" if separator == "[\n" else "\n]")


def progress() -> Progress:
    """Returns a display of bars that shows only in a terminal, and leaves no trace there."""
    return new_progress(transient=True, disable=not sys.stderr.isatty())


def entries(count: int) -> str:
    return plural(count, "entry", "entries")


def environment_json(environment: Environment) -> dict[str, Any]:
    return {
        "device": environment.device,
        "library": environment.library,
        "version": environment.version,
        "tags": dict(environment.tags),
    }


def problem_json(environment: Environment | None, problem: Problem) -> dict[str, Any]:
    return {
        "environment": environment and environment_json(environment),
        "problem": str(problem),
        "fingerprint": problem.fingerprint.hex(),
    }


def _render(cell: Cell) -> RenderableType:
    return Text(_text(cell)) if isinstance(cell, str | int | None) else cell


def _text(cell: Cell) -> str:
    return f"{cell:,}" if isinstance(cell, int) else printable(str(cell or ""))
