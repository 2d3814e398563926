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
    parse_numbered,
)
from convcache._cli.output import fixed_column, number_column
from convcache._core import checks, limits
from convcache._core.answer import served_candidate, workspace_of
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
from convcache._display.units import format_age, format_seconds, format_size, plural
from convcache._formats.miopen.driver_lines import format_line
from convcache._session import Session
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import Wanted

_COUNTS = ("entries", "hits", "misses", "seconds_saved")

_WANTED_ROWS = 50


@click.command("list")
@environment_options
@click.option("--kind", type=click.Choice([*KINDS.names, OPAQUE]))
@click.option("--dtype", help="The input's type: f32, f16, bf16, s8, ...")
@click.option("--algorithm", default="", help="The one that is served, as this command prints it.")
@click.option("--pinned", is_flag=True, help="Only those that have a pin.")
@click.option("--source", default="", help="Only those that have a sample from this source.")
@output.limit_option(table_rows=50)
@output.json_option
def list_(
    where: EnvironmentFilter,
    kind: str | None,
    dtype: str | None,
    algorithm: str,
    pinned: bool,
    source: str,
    limit: int,
) -> None:
    """List an environment's entries, with what each serves."""
    cache = open_cache()
    # Checked here too, so that an error names the option.
    dtype = DTYPES.name(DTYPES.parse("--dtype", dtype)) if dtype else ""
    checks.text("--algorithm", algorithm)
    environment = where.one(cache)
    numbered = parse_numbered(algorithm)
    if numbered and not next(cache.entries(environment, algorithm=algorithm), None):
        algorithm = describe_algorithm(numbered)
    entries = cache.entries(
        environment, kind=kind or "", dtype=dtype, algorithm=algorithm, pinned=pinned, source=source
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
    """Count the namespace's entries, hits and misses, and the tuning time that it saved."""
    cache = open_cache()
    reply = cache.namespace_stats()
    counts = {
        environment_from_proto(row.environment): {field: getattr(row, field) for field in _COUNTS}
        for row in reply.environments
    }
    total = {field: sum(row[field] for row in counts.values()) for field in _COUNTS}
    total["misses"] += (unknown := reply.unknown_environment_misses)
    if output.wants_json():
        facts = {"namespace": cache.namespace, **total, "unknown_environment_misses": unknown}
        listing = [output.environment_json(each) | row for each, row in counts.items()]
        output.print_json(facts | {"environments": listing})
        return

    rows = [(str(environment), row) for environment, row in counts.items()]
    if unknown:
        rows.append(("(unknown environments)", dict.fromkeys(_COUNTS, 0) | {"misses": unknown}))
    rows.append(("total", total))
    numbers = map(number_column, ("entries", "hits", "misses", "hit rate", "time saved"))
    output.print_table(["environment", *numbers], (_stats_row(label, **row) for label, row in rows))
    output.say(
        "What XLA reads from a pulled file counts as neither hits nor misses."
        " Time saved counts only tunings that a process skipped without waiting.",
        "dim",
        stderr=True,
    )


def _stats_row(
    label: str, entries: int, hits: int, misses: int, seconds_saved: float
) -> list[output.Cell]:
    if not hits + misses:
        return [label, entries, "-", "-", "-", "-"]
    saved = format_age(seconds_saved) if seconds_saved else "-"
    return [label, entries, hits, misses, f"{hits / (hits + misses):.1%}", saved]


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
    driver_lines: bool,
    limit: int | None,
) -> None:
    """List what jobs asked for and missed, and then what wants a second opinion.

    It covers every matching environment, even one that has no entry yet.
    """
    if queue and like_version is None:
        raise click.UsageError("--queue needs --like-version")
    if like_version is not None and where.version is None:
        raise click.UsageError("--like-version needs --version, the new one")
    if driver_lines and (output.wants_json() or queue):
        raise click.UsageError("--driver-lines goes with neither --json nor --queue")
    cache = open_cache()
    is_table = not (output.wants_json() or queue or driver_lines)
    limit = limit or (_WANTED_ROWS if is_table else limits.WANTED_PROBLEMS)
    matching = _environments_wanting(cache, where, like_version)
    more = min(limit + 1, limits.WANTED_PROBLEMS)
    rows = [
        (e, w) for e in matching for w in cache.wanted(e, like_version=like_version, limit=more)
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


def _wanted_json(environment: Environment, each: Wanted) -> dict[str, Any]:
    problem = Problem(each.problem)
    return output.problem_json(environment, problem) | {
        "reason": REASONS[each.reason],
        "asks": each.asks,
        "sources": each.sources,
        "driver_line": format_line(problem),
    }
