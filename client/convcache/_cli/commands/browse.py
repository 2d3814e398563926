"""`convcache list`, `environments`, `namespaces` and `stats`."""

import itertools
from typing import Any

import click

from convcache._cli import output
from convcache._cli.connection import open_cache
from convcache._cli.options.algorithm import parse_numbered
from convcache._cli.options.environment import (
    EnvironmentFilter,
    describe_empty,
    environment_options,
)
from convcache._cli.output import fixed_column, number_column
from convcache._core import checks
from convcache._core.answer import served_candidate, workspace_of
from convcache._core.environment import environment_from_proto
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
from convcache._display.units import format_age, format_seconds, format_size
from convcache._session import Session
from convcache.v1 import cache_pb2 as pb

_COUNTS = ("entries", "hits", "misses", "seconds_saved")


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
    as_json: bool,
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
    if as_json:
        output.print_json_rows(rows)
        return

    headers: list[output.Header] = [
        fixed_column("id"),
        "problem",
        "algorithm",
        *map(number_column, ("time", "workspace")),
    ]
    if first := next(rows, None):
        output.print_table(headers, map(_entry_row, itertools.chain([first], rows)))
    else:
        output.say("No entry matches.")
    if next(entries, None):
        output.warn(f"These are the first {limit:,}. --limit 0 lists all.")


@click.command()
@output.json_option
def environments(as_json: bool) -> None:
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
    if as_json:
        output.print_json(found)
    elif not found:
        text = describe_empty(cache)
        output.say(text[0].upper() + text[1:] + "." * (not text.endswith("?")))
    else:
        for facts in found:
            facts["tags"] = " ".join(f"{key}={value}" for key, value in facts["tags"].items())
            facts["blocks"] = " ".join(facts["blocks"])
        headers: list[output.Header] = [
            "device",
            "library",
            "version",
            "tags",
            number_column("entries"),
            "blocks",
        ]
        output.print_table(headers, (list(facts.values()) for facts in found))


@click.command()
@output.json_option
def namespaces(as_json: bool) -> None:
    """List the server's namespaces."""
    cache = open_cache()
    found = cache.namespaces()
    if as_json:
        output.print_json(
            [{"name": n.name, "entries": n.entries, "frozen": n.frozen} for n in found]
        )
    else:
        rows = ([n.name, n.entries, "frozen" if n.frozen else ""] for n in found)
        output.print_table(["namespace", number_column("entries"), ""], rows)


@click.command()
@output.json_option
def stats(as_json: bool) -> None:
    """Count the namespace's entries, hits and misses, and the tuning time that it saved."""
    cache = open_cache()
    reply = cache.namespace_stats()
    counts = {
        environment_from_proto(row.environment): {field: getattr(row, field) for field in _COUNTS}
        for row in reply.environments
    }
    total = {field: sum(row[field] for row in counts.values()) for field in _COUNTS}
    total["misses"] += reply.unknown_environment_misses
    if as_json:
        output.print_json(
            {
                "namespace": cache.namespace,
                **total,
                "unknown_environment_misses": reply.unknown_environment_misses,
                "environments": [output.environment_json(e) | row for e, row in counts.items()],
            }
        )
        return

    rows = [(str(environment), row) for environment, row in counts.items()]
    if unknown := reply.unknown_environment_misses:
        rows.append(("(unknown environments)", dict.fromkeys(_COUNTS, 0) | {"misses": unknown}))
    output.print_table(
        [
            "environment",
            *map(number_column, ("entries", "hits", "misses", "hit rate", "time saved")),
        ],
        (_stats_row(label, **row) for label, row in [*rows, ("total", total)]),
    )
    output.say(
        "What XLA reads under `convcache run` counts as neither hits nor misses."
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
