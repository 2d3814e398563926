"""`convcache wanted`."""

from dataclasses import replace
from typing import Any

import click

from convcache import Client, Environment, Problem
from convcache._cli import output
from convcache._cli.connection import open_cache
from convcache._cli.options.environment import EnvironmentFilter, environment_options
from convcache._core import limits
from convcache._core.environment import environment_order
from convcache._display.explanation import REASONS, describe_want
from convcache._display.units import plural
from convcache._formats.miopen.driver_lines import format_line
from convcache._session import Session
from convcache.v1.service_pb2 import Wanted

_TABLE_ROWS = 50


@click.command()
@environment_options
@click.option(
    "--like-version",
    metavar="OLD",
    help="List instead what this version has and --version lacks, the most used first.",
)
@click.option(
    "--queue", is_flag=True, help="Add those to the list, for `tune --wanted` to work off."
)
@click.option("--driver-lines", is_flag=True, help="Print a MIOpenDriver line for each.")
@click.option(
    "--limit",
    type=click.IntRange(1, limits.WANTED_PROBLEMS),
    help=f"The default is {_TABLE_ROWS} in a table, and otherwise the most.",
)
@output.json_option
def wanted(
    where: EnvironmentFilter,
    like_version: str | None,
    queue: bool,
    driver_lines: bool,
    limit: int | None,
    as_json: bool,
) -> None:
    """List what jobs asked for and missed, and then what wants a second opinion.

    It covers every matching environment, even one that has no entry yet.
    """
    if queue and like_version is None:
        raise click.UsageError("--queue needs --like-version")
    if like_version is not None and where.version is None:
        raise click.UsageError("--like-version needs --version, the new one")
    if driver_lines and (as_json or queue):
        raise click.UsageError("--driver-lines goes with neither --json nor --queue")
    cache = open_cache()
    limit = limit or (limits.WANTED_PROBLEMS if as_json or queue or driver_lines else _TABLE_ROWS)
    environments = _environments(cache, where, like_version)
    more = min(limit + 1, limits.WANTED_PROBLEMS)
    rows = [
        (e, w) for e in environments for w in cache.wanted(e, like_version=like_version, limit=more)
    ]
    rows.sort(key=lambda row: (row[1].reason, -row[1].asks))
    rows, is_cut = rows[:limit], len(rows) > limit or len(rows) == limits.WANTED_PROBLEMS

    if queue:
        [environment] = environments
        cache.want(environment, {Problem(each.problem): max(each.asks, 1) for _, each in rows})
        text = f"Queued {plural(len(rows), 'problem')} for {environment}."
        output.report(text, {"queued": len(rows)}, as_json)
    elif as_json:
        output.print_json_rows(_as_json(*row) for row in rows)
    elif driver_lines:
        lines = [line for _, each in rows if (line := format_line(Problem(each.problem)))]
        click.echo("".join(f"{line}\n" for line in dict.fromkeys(lines)), nl=False)
        if left_out := len(rows) - len(lines):
            output.warn(f"Left out {plural(left_out, 'problem')} that MIOpenDriver cannot run.")
    elif rows:
        cells = ((str(Problem(w.problem)), describe_want(w), w.asks, str(e)) for e, w in rows)
        output.print_table(["problem", "why", output.number_column("asks"), "environment"], cells)
    else:
        output.say("Nothing is wanted." if environments else "No environment matches.")
    if is_cut:
        output.warn(f"These are the first {limit:,}. There may be more.")


def _environments(
    cache: Client, where: EnvironmentFilter, like_version: str | None
) -> list[Environment]:
    if like_version is not None:
        # A --tag that the old version never had describes only the new one.
        older = replace(where, version=like_version, tags={})
        had = {tag for each in older.all(cache) for tag in each.tags.items()}
        old = replace(older, tags=dict(where.tags.items() & had)).one(cache)
        return [replace(old, version=where.version or "", tags={**old.tags, **where.tags})]
    known = {*cache.environments(), *Session.of(cache).bulk().environments_with_misses()}
    return sorted(filter(where.matches, known), key=environment_order)


def _as_json(environment: Environment, each: Wanted) -> dict[str, Any]:
    problem = Problem(each.problem)
    return {
        "environment": output.environment_json(environment),
        "fingerprint": problem.fingerprint.hex(),
        "problem": str(problem),
        "reason": REASONS[each.reason],
        "asks": each.asks,
        "sources": each.sources,
        "driver_line": format_line(problem),
    }
