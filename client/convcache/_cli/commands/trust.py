"""`convcache history` and `sources`, which tell who changed what."""

import heapq
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from itertools import groupby, islice
from typing import Any

import click

from convcache import Client, Environment
from convcache._cli import output
from convcache._cli.connecting import open_cache
from convcache._cli.options import (
    EnvironmentFilter,
    NoEnvironmentError,
    ProblemArgument,
    environment_options,
    optional_problem_options,
    problem_command,
)
from convcache._core.environment import environment_from_proto
from convcache._core.summary import describe_answer
from convcache._display import explanation
from convcache._display.units import format_seconds
from convcache._session import Session
from convcache.v1.service_pb2 import Event


@problem_command()
@click.option("--controls", is_flag=True, help="Only pins, blocks, deletions and other controls.")
@click.option("--contains", metavar="TEXT", default="", help="Only the events that have this text.")
@output.limit_option(table_rows=50)
@optional_problem_options
def history(
    named: ProblemArgument | None,
    where: EnvironmentFilter,
    controls: bool,
    contains: str,
    limit: int,
) -> None:
    """List who changed an answer or used a control, newest first.

    With a PROBLEM, it lists that problem's changes, and the controls used on its whole environment.
    """
    cache = open_cache()
    listed = partial(Session.of(cache).bulk().history, only_controls=controls, contains=contains)
    environment, prefixes = _place_of(cache, named, where) if named else (None, [""])
    each = (listed(environment, prefix) for prefix in prefixes)
    merged = heapq.merge(*each, key=lambda event: -event.time.ToMilliseconds())
    # Each problem's events include the controls that were used on its whole environment.
    events = _matching(merged if len(prefixes) == 1 else (x for x, _ in groupby(merged)), where)
    shown = islice(events, limit or None)
    if output.wants_json():
        output.print_json_rows(map(_event_json, shown))
    elif rows := list(map(_event_row, shown)):
        headers = "who", "action", "what", "change", "environment"
        output.print_table([output.fixed_column("time (UTC)"), *headers], rows)
        if next(events, None):
            output.warn(f"These are the newest {limit:,}. --limit 0 lists all.")
    else:
        more = " An import of new entries is listed only without a PROBLEM." if named else ""
        output.say(f"Nothing has changed.{more}")


def _place_of(
    cache: Client, named: ProblemArgument, where: EnvironmentFilter
) -> tuple[Environment | None, list[str]]:
    """Returns the environment of some problems, if it still exists, and their ids."""
    try:
        environment = where.one(cache)
    except NoEnvironmentError:
        if not (named.entry_id or named.problems):
            raise
        environment = None
    if named.entry_id:
        return environment, [named.entry_id]
    problems = named.all(cache, environment) if environment else named.problems
    return environment, [problem.fingerprint.hex() for problem in problems]


def _matching(events: Iterator[Event], where: EnvironmentFilter) -> Iterator[Event]:
    return (
        event
        for event in events
        if not event.HasField("environment")
        or where.matches(environment_from_proto(event.environment))
    )


def _event_row(event: Event) -> list[output.Cell]:
    return [
        f"{event.time.ToDatetime():%Y-%m-%d %H:%M:%S}",
        explanation.describe_caller(event),
        explanation.describe_action(event),
        explanation.describe_subject(event),
        explanation.describe_change(event),
        explanation.describe_place(event),
    ]


def _event_json(event: Event) -> dict[str, Any]:
    facts: dict[str, Any] = {"time": event.time.ToJsonString()}
    for name in (
        "action",
        "argument",
        "reason",
        "token",
        "address",
        "source",
        "problem",
        "entries",
    ):
        facts[name] = getattr(event, name)
    facts["fingerprint"], facts["environment"] = event.fingerprint.hex(), None
    if event.HasField("environment"):
        facts["environment"] = output.environment_json(environment_from_proto(event.environment))
    for name, answer in (("before", event.before), ("after", event.after)):
        side = {"algorithm": describe_answer(answer), "seconds": answer.seconds or None}
        facts[name] = side | {"pinned": answer.pinned} if answer.HasField("config") else None
    return facts


@click.command()
@environment_options
@output.json_option
def sources(where: EnvironmentFilter) -> None:
    """List who has recorded, and how far their times lie from the others'. Suspects come first.

    It reads every entry of every matching environment.
    """
    cache = open_cache()
    found = Session.of(cache).bulk().sources(None if where.is_empty else where.all(cache))
    if output.wants_json():
        output.print_json_rows(map(asdict, found))
    elif not found:
        output.say("No source has recorded anything.")
    else:
        numbers = "samples", "failures", "sole answers", "compared", "off by", "fastest"
        rows = (
            (
                each.name + " (blocked)" * each.blocked,
                each.samples,
                each.failures,
                each.sole_answers,
                each.compared,
                explanation.describe_deviation(each.deviation),
                format_seconds(each.fastest) if each.fastest else "-",
            )
            for each in found
        )
        output.print_table(["source", *map(output.number_column, numbers)], rows)
