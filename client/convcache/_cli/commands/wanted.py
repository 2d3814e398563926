"""`convcache wanted`, which also queues the tuning for a library's upgrade."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import click

from convcache import Client, Environment, ForbiddenError, Problem
from convcache._cli import output
from convcache._cli.connecting import open_cache
from convcache._cli.options import EnvironmentFilter, environment_options, job_option
from convcache._core import limits
from convcache._core.checks import InvalidInputError
from convcache._core.environment import environment_order
from convcache._core.summary import describe_candidate, describe_problem
from convcache._core.withholding import holds_everywhere
from convcache._display.explanation import REASONS, describe_block, describe_pin, describe_want
from convcache._display.units import plural
from convcache._formats.miopen.driver_lines import format_line
from convcache._session import Session
from convcache.v1.service_pb2 import EntryFilter, Wanted

_WANTED_ROWS = 50


@click.command()
@environment_options
@click.option(
    "--like-version",
    metavar="OLD",
    help="List instead what this version has and --version lacks, the most used first.",
)
@click.option(
    "--queue",
    is_flag=True,
    help="Add those to the list, for `tune --wanted` to work off, and carry the blocks over.",
)
@click.option("--clear", is_flag=True, help="Remove the misses of the matching environments.")
@job_option
@click.option("--driver-lines", is_flag=True, help="Print a MIOpenDriver line for each.")
@click.option(
    "--limit",
    type=click.IntRange(1, limits.WANTED_PROBLEMS),
    help=f"The default is {_WANTED_ROWS} in a table, and otherwise the most.",
)
@output.json_option
def wanted(
    where: EnvironmentFilter,
    like_version: str | None,
    queue: bool,
    clear: bool,
    job: str | None,
    driver_lines: bool,
    limit: int | None,
) -> None:
    """List what jobs asked for and missed, and then what wants a second opinion.

    It covers every matching environment, even one that has no entry yet.
    """
    if (queue or job is not None) and like_version is None:
        raise click.UsageError(f"{'--queue' if queue else '--job'} needs --like-version")
    if like_version is not None and not where.version:
        raise click.UsageError("--like-version needs --version, the new one")
    if driver_lines and (output.wants_json() or queue):
        raise click.UsageError("--driver-lines goes with neither --json nor --queue")
    if clear and (like_version is not None or driver_lines or where.is_empty):
        raise click.UsageError("--clear needs an environment, and takes no other option")
    cache = open_cache()
    is_table = not (output.wants_json() or queue or driver_lines)
    limit = limit or (_WANTED_ROWS if is_table else limits.WANTED_PROBLEMS)
    if like_version is None:
        known = {*cache.environments(), *Session.of(cache).bulk().environments_with_misses()}
        matching = sorted(filter(where.matches, known), key=environment_order)
    else:
        old = _older(cache, where, like_version, job)
        matching = [replace(old, version=where.version or "", tags={**old.tags, **where.tags})]
    if clear:
        count = sum(map(Session.of(cache).forget_wanted, matching))
        output.report(f"Removed {plural(count, 'problem')} from the list.", {"removed": count})
        return
    more = min(limit + 1, limits.WANTED_PROBLEMS)
    rows = [
        (e, w)
        for e in matching
        for w in cache.wanted(e, like_version=like_version, job=job or "", limit=more)
    ]
    rows.sort(key=lambda row: (row[1].reason, -row[1].asks))
    rows, is_cut = rows[:limit], len(rows) > limit or len(rows) == limits.WANTED_PROBLEMS

    if queue:
        _queue(cache, old, matching[0], [each for _, each in rows])
    elif output.wants_json():
        output.print_json_rows(_wanted_json(*row) for row in rows)
    elif driver_lines:
        lines = [line for _, each in rows if (line := format_line(Problem(each.problem)))]
        click.echo("".join(f"{line}\n" for line in dict.fromkeys(lines)), nl=False)
        if left_out := len(rows) - len(lines):
            output.warn(f"Left out {plural(left_out, 'problem')} that MIOpenDriver cannot run.")
    elif rows:
        cells = ((str(Problem(w.problem)), describe_want(w), w.asks, str(e)) for e, w in rows)
        output.print_table(["problem", "why", output.number_column("asks"), "environment"], cells)
    else:
        output.say("Nothing is wanted." if matching else "No environment matches.")
    if is_table and any(each.reason != Wanted.REASON_MISSED for _, each in rows):
        note = "Those that are not missed already hit. Another host should check their timings."
        output.say(note, "dim", stderr=True)
    if is_cut:
        output.warn(f"These are the first {limit:,}. There may be more.")


def _older(cache: Client, where: EnvironmentFilter, version: str, job: str | None) -> Environment:
    # A --tag that the old version never had describes only the new one.
    older = replace(where, version=version, tags={})
    had = {tag for each in older.all(cache) for tag in each.tags.items()}
    return replace(older, tags=dict(where.tags.items() & had)).one(cache, job)


def _queue(cache: Client, old: Environment, new: Environment, wanted: list[Wanted]) -> None:
    """Queues problems for a new version. The blocks go first, so that no worker picks one."""
    bulk = Session.of(cache).bulk()
    blocks, obeyed = bulk.obeyed_blocks(old), bulk.obeyed_blocks(new)
    for block in (carried := [each for each in blocks if each not in obeyed]):
        if holds_everywhere(block):  # It was made for the old version alone.
            block.ClearField("everywhere")
        try:
            cache.block(new, block)
        except ForbiddenError as error:
            raise InvalidInputError(
                f"nothing was queued, since the blocks of {old} must be carried over first: {error}"
            ) from None
    cache.want(new, {Problem(each.problem): max(each.asks, 1) for each in wanted})
    names, left = list(map(describe_block, carried)), list(_left_behind(cache, old))
    text = f"Queued {plural(len(wanted), 'problem')} for {new}."
    text += f" Carried over the blocks on {', '.join(names)}." * bool(names)
    output.report(text, {"queued": len(wanted), "blocks": names, "not_carried_over": left})
    for each in left:
        output.warn(f"Not carried over: {each}")


def _left_behind(cache: Client, old: Environment) -> Iterator[str]:
    """Yields the pins and the reports of wrong results, which hold for one version's timings."""
    bulk, filters = (
        Session.of(cache).bulk(),
        (EntryFilter(pinned=True), EntryFilter(overridden=True)),
    )
    entries = (entry for where in filters for _, entry in bulk.entries([old], where))
    for entry in {Problem(each.problem): each for each in entries}.values():
        for each in entry.candidates:
            if each.pinned or each.wrong_result_from:
                how = describe_pin(each) if each.pinned else "reported wrong"
                yield f"{describe_candidate(each)} is {how} for {describe_problem(entry.problem)}"


def _wanted_json(environment: Environment, each: Wanted) -> dict[str, Any]:
    problem = Problem(each.problem)
    return output.problem_json(environment, problem) | {
        "reason": REASONS[each.reason],
        "asks": each.asks,
        "sources": each.sources,
        "driver_line": format_line(problem),
    }
