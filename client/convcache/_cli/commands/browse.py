"""`convcache list`, `environments`, `namespaces` and `stats`: the listings."""

import itertools
from typing import Any

import click

from convcache._cli import output
from convcache._cli.connecting import open_cache
from convcache._cli.options import (
    EnvironmentFilter,
    describe_empty,
    environment_options,
    job_option,
)
from convcache._cli.output import fixed_column, number_column
from convcache._core import checks
from convcache._core.answer import served_candidate, workspace_of
from convcache._core.counts import as_dict, look_ups, total
from convcache._core.environment import environment_from_proto
from convcache._core.fingerprint import ID_DIGITS, fingerprint
from convcache._core.position import KEY_OF_XLA
from convcache._core.sources import is_from, sole_source
from convcache._core.summary import (
    DTYPES,
    KINDS,
    OPAQUE,
    describe_candidate,
    describe_problem,
    describe_selector,
    summarize,
)
from convcache._core.withholding import covering
from convcache._display.explanation import describe_block, status_of
from convcache._display.jobs import duration_or_nothing, hit_rate, outcomes_in
from convcache._display.units import format_seconds, format_size
from convcache._formats.native import to_json
from convcache._session import Session
from convcache.v1 import cache_pb2 as pb

_TITLE_WIDTH = 70


@click.command("list")
@environment_options
@click.option("--kind", type=click.Choice([*KINDS.names, OPAQUE]))
@click.option("--dtype", help="The input's type: f32, f16, bf16, s8, ...")
@click.option("--algorithm", default="", help="The one that is served. It matches as a block does.")
@click.option("--pinned", is_flag=True, help="Only those that have a pin.")
@click.option("--source", default="", help="Only those that have a sample from this source.")
@click.option("--sole", is_flag=True, help="With --source: only the answers that rest on it alone.")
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
    sole: bool,
    job: str | None,
    limit: int,
) -> None:
    """List an environment's entries, with what each serves."""
    cache = open_cache()
    # Checked here too, so that an error names the option.
    dtype = DTYPES.name(DTYPES.parse("--dtype", dtype)) if dtype else ""
    checks.text("--algorithm", algorithm)
    environment = where.one(cache, job)
    entries = cache.entries(
        environment,
        kind=kind or "",
        dtype=dtype,
        algorithm=algorithm,
        pinned=pinned,
        source=source,
        job=job or "",
    )
    if sole and not source:
        raise click.UsageError("--sole needs --source")
    entries = (each for each in entries if not sole or is_from(source, [sole_source(each)]))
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
        blocks = [*bulk.blocks(environment), *covering(bulk.blocked_everywhere, environment)]
        describe = describe_selector if output.wants_json() else describe_block
        facts = {"entries": row.entries, "blocks": list(map(describe, blocks))}
        if output.wants_json():
            facts["block_details"] = list(map(to_json, blocks))
        found.append(output.environment_json(environment) | facts)
    if output.wants_json():
        output.print_json(found)
    elif not found:
        text = describe_empty(cache)
        output.say(text[0].upper() + text[1:] + "." * (not text.endswith("?")))
    else:
        for each in found:
            each["tags"] = " ".join(f"{key}={value}" for key, value in each["tags"].items())
            each["blocks"] = ", ".join(each["blocks"])
        headers = "device", "library", "version", "tags", number_column("entries"), "blocks"
        output.print_table(headers, (list(each.values()) for each in found))
    for block in () if output.wants_json() else bulk.blocked_everywhere:
        output.say(f"Blocked: {describe_block(block)}", "yellow")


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
        "pin": next((status_of(x, best, None) for x in entry.candidates if x.pinned), None),
        "candidates": len(entry.candidates),
    }


def _entry_row(entry: dict[str, Any]) -> list[output.Cell]:
    # XLA's key repeats the shapes, or is a fusion's whole text. `show` prints it.
    title = entry["problem"]
    if KEY_OF_XLA.search(entry["variant"]):
        title = title.partition(" variant=")[0]
    row = [
        entry["fingerprint"][:ID_DIGITS],
        title
        if len(title) <= _TITLE_WIDTH or entry["input_shape"]
        else f"{title[:_TITLE_WIDTH]}...",
    ]
    pin = entry["pin"] or ""
    note = f" ({pin.removeprefix('served: ') if entry['pinned'] else f'another is {pin}'})" * bool(
        pin
    )
    if entry["algorithm"] is None:
        return [*row, f"(nothing is served){note}"]
    time, workspace = format_seconds(entry["seconds"]), format_size(entry["workspace"])
    return [*row, entry["algorithm"] + note, time, workspace]
