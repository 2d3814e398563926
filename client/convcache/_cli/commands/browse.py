"""`convcache list`, `environments`, `namespaces`, `stats` and `wanted`: the listings."""

import itertools
from dataclasses import replace
from typing import Any

import click

from convcache import Client, Environment, Problem
from convcache._cli import output
from convcache._cli.connecting import open_cache
from convcache._cli.options import (
    EnvironmentFilter,
    describe_empty,
    environment_options,
    job_option,
    parse_numbered,
)
from convcache._cli.output import fixed_column, number_column
from convcache._core import checks, limits
from convcache._core.answer import served_candidate, workspace_of
from convcache._core.counts import as_dict, look_ups, total
from convcache._core.environment import environment_from_proto, environment_order
from convcache._core.fingerprint import ID_DIGITS, fingerprint
from convcache._core.summary import (
    DTYPES,
    KINDS,
    OPAQUE,
    describe_algorithm,
    describe_candidate,
    describe_problem,
    describe_selector,
    summarize,
)
from convcache._display.explanation import REASONS, describe_want
from convcache._display.jobs import duration_or_nothing, hit_rate, outcomes_in
from convcache._display.units import format_seconds, format_size, plural
from convcache._formats.miopen.driver_lines import format_line
from convcache._session import Session
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import Wanted

_WANTED_ROWS = 50


@click.command("list")
@environment_options
@click.option("--kind", type=click.Choice([*KINDS.names, OPAQUE]))
@click.option("--dtype", help="The input's type: f32, f16, bf16, s8, ...")
@click.option("--algorithm", default="", help="The one that is served, as this command prints it.")
@click.option("--pinned", is_flag=True, help="Only those that have a pin.")
@click.option("--source", default="", help="Only those that have a sample from this source.")
@job_option
@output.limit_option(table_rows=50)
@output.json_option
def list_(
    where: EnvironmentFilter,
    kind: str | None,
    dtype: str | None,
    algorithm: str,
    pinned: bool,
    source: str,
    job: str | None,
    limit: int,
) -> None:
    """List an environment's entries, with what each serves."""
    cache = open_cache()
    # Checked here too, so that an error names the option.
    dtype = DTYPES.name(DTYPES.parse("--dtype", dtype)) if dtype else ""
    checks.text("--algorithm", algorithm)
    environment = where.one(cache, job)
    numbered = parse_numbered(algorithm)
    if numbered and not next(cache.entries(environment, algorithm=algorithm), None):
        algorithm = describe_algorithm(numbered)
    entries = cache.entries(
        environment,
        kind=kind or "",
        dtype=dtype,
        algorithm=algorithm,
        pinned=pinned,
        source=source,
        job=job or "",
    )
    rows = map(_entry_json, itertools.islice(entries, limit or None))
    if output.wants_json():
        output.print_json_rows(rows)
        return

    numbers = map(number_column, ("time", "workspace"))
    headers: list[output.Header] = [fixed_column("id"), "problem", "algorithm", *numbers]
    if first := next(rows, None):
        output.print_table(headers, map(_entry_row, itertools.chain([first], rows)))
    else:
        output.say("No entry matches.")
    if next(entries, None):
        output.warn(f"These are the first {limit:,}. --limit 0 lists all.")


@click.command()
@output.json_option
def environments() -> None:
    """List the namespace's environments, with their blocks."""
    cache = open_cache()
    found: list[dict[str, Any]] = []
    bulk = Session.of(cache).bulk()
    for row in cache.namespace_stats().environments:
        environment = environment_from_proto(row.environment)
        blocks = list(map(describe_selector, bulk.blocks(environment)))
        found.append(
            output.environment_json(environment) | {"entries": row.entries, "blocks": blocks}
        )
    if output.wants_json():
        output.print_json(found)
    elif not found:
        text = describe_empty(cache)
        output.say(text[0].upper() + text[1:] + "." * (not text.endswith("?")))
    else:
        for facts in found:
            facts["tags"] = " ".join(f"{key}={value}" for key, value in facts["tags"].items())
            facts["blocks"] = " ".join(facts["blocks"])
        headers = "device", "library", "version", "tags", number_column("entries"), "blocks"
        output.print_table(headers, (list(facts.values()) for facts in found))


@click.command()
@output.json_option
def namespaces() -> None:
    """List the server's namespaces."""
    cache = open_cache()
    found = cache.namespaces()
    if output.wants_json():
        output.print_json(
            [{"name": n.name, "entries": n.entries, "frozen": n.frozen} for n in found]
        )
    else:
        rows = ([n.name, n.entries, "frozen" if n.frozen else ""] for n in found)
        output.print_table(["namespace", number_column("entries"), ""], rows)


@click.command()
@output.json_option
def stats() -> None:
    """Count the namespace's entries, hits, searches and misses, and the time that hits saved."""
    cache = open_cache()
    reply = cache.namespace_stats()
    found = {environment_from_proto(row.environment): row for row in reply.environments}
    entries, sums = (
        sum(row.entries for row in found.values()),
        total([*found.values(), reply.elsewhere]),
    )
    if output.wants_json():
        facts = {"namespace": cache.namespace, "entries": entries, **as_dict(sums)}
        listing = [
            output.environment_json(each) | {"entries": row.entries} | as_dict(row)
            for each, row in found.items()
        ]
        unknown = reply.unknown_environment_misses
        output.print_json(facts | {"unknown_environment_misses": unknown, "environments": listing})
        return
    rows = [(str(each), row.entries, total([row])) for each, row in found.items()]
    if look_ups(reply.elsewhere):
        rows.append(("(unknown environments)", 0, reply.elsewhere))
    rows.append(("total", entries, sums))
    outcomes = outcomes_in([sums, pb.Counts(misses=1)])
    numbers = map(number_column, ("entries", *outcomes, "hit rate", "time saved"))
    output.print_table(["environment", *numbers], (_stats_row(*row, outcomes) for row in rows))
    output.say(
        "What a library finds in a pulled file is not counted. Time saved counts only the searches"
        " that a job would have made without the cache.",
        "dim",
        stderr=True,
    )


def _stats_row(
    label: str, entries: int, counts: pb.Counts, outcomes: list[str]
) -> list[output.Cell]:
    numbers = (getattr(counts, each) if look_ups(counts) else "-" for each in outcomes)
    return [label, entries, *numbers, hit_rate(counts), duration_or_nothing(counts.seconds_saved)]


def _entry_json(entry: pb.Entry) -> dict[str, Any]:
    best = served_candidate(entry)
    return {
        "fingerprint": fingerprint(entry.problem).hex(),
        "problem": describe_problem(entry.problem),
        **summarize(entry.problem)._asdict(),
        "variant": entry.problem.variant,
        "algorithm": describe_candidate(best) if best else None,
        "seconds": (best.seconds or None) if best else None,
        "workspace": workspace_of(best) if best else None,
        "pinned": bool(best and best.pinned),
        "candidates": len(entry.candidates),
    }


def _entry_row(entry: dict[str, Any]) -> list[output.Cell]:
    row = [entry["fingerprint"][:ID_DIGITS], entry["problem"]]
    if entry["algorithm"] is None:
        return [*row, "(nothing is served)"]
    time, workspace = format_seconds(entry["seconds"]), format_size(entry["workspace"])
    return [*row, entry["algorithm"] + " (pinned)" * entry["pinned"], time, workspace]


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
    job: str | None,
    driver_lines: bool,
    limit: int | None,
) -> None:
    """List what jobs asked for and missed, and then what wants a second opinion.

    It covers every matching environment, even one that has no entry yet.
    """
    if (queue or job is not None) and like_version is None:
        raise click.UsageError(f"{'--queue' if queue else '--job'} needs --like-version")
    if like_version is not None and where.version is None:
        raise click.UsageError("--like-version needs --version, the new one")
    if driver_lines and (output.wants_json() or queue):
        raise click.UsageError("--driver-lines goes with neither --json nor --queue")
    cache = open_cache()
    is_table = not (output.wants_json() or queue or driver_lines)
    limit = limit or (_WANTED_ROWS if is_table else limits.WANTED_PROBLEMS)
    matching = _environments_wanting(cache, where, like_version, job)
    more = min(limit + 1, limits.WANTED_PROBLEMS)
    rows = [
        (e, w)
        for e in matching
        for w in cache.wanted(e, like_version=like_version, job=job or "", limit=more)
    ]
    rows.sort(key=lambda row: (row[1].reason, -row[1].asks))
    rows, is_cut = rows[:limit], len(rows) > limit or len(rows) == limits.WANTED_PROBLEMS

    if queue:
        [environment] = matching
        cache.want(environment, {Problem(each.problem): max(each.asks, 1) for _, each in rows})
        text = f"Queued {plural(len(rows), 'problem')} for {environment}."
        output.report(text, {"queued": len(rows)})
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
    if is_cut:
        output.warn(f"These are the first {limit:,}. There may be more.")


def _environments_wanting(
    cache: Client, where: EnvironmentFilter, like_version: str | None, job: str | None
) -> list[Environment]:
    if like_version is not None:
        # A --tag that the old version never had describes only the new one.
        older = replace(where, version=like_version, tags={})
        had = {tag for each in older.all(cache) for tag in each.tags.items()}
        old = replace(older, tags=dict(where.tags.items() & had)).one(cache, job)
        return [replace(old, version=where.version or "", tags={**old.tags, **where.tags})]
    known = {*cache.environments(), *Session.of(cache).bulk().environments_with_misses()}
    return sorted(filter(where.matches, known), key=environment_order)


def _wanted_json(environment: Environment, each: Wanted) -> dict[str, Any]:
    problem = Problem(each.problem)
    return output.problem_json(environment, problem) | {
        "reason": REASONS[each.reason],
        "asks": each.asks,
        "sources": each.sources,
        "driver_line": format_line(problem),
    }
