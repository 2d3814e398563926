"""`convcache diff`."""

from dataclasses import replace
from typing import Any, NamedTuple

import click

from convcache import Client
from convcache._cli import output
from convcache._cli.connection import open_cache
from convcache._cli.options import units
from convcache._cli.options.environment import EnvironmentFilter, environment_options
from convcache._cli.options.problem import ID_DIGITS
from convcache._core.answer import scratch_size_of
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment, environment_from_proto
from convcache._core.fingerprint import fingerprint
from convcache._core.summary import describe_answer, describe_problem, describe_selector
from convcache._display.units import format_ratio, format_seconds, plural
from convcache.v1 import service_pb2 as rpc

_TABLE_ROWS = 20
_COUNTS = ("in_both", "changed_winners", "slower", "faster", "only_before", "only_after")


class _Side(NamedTuple):
    """One side of a comparison. With no environment, it is the client's whole namespace."""

    cache: Client
    environment: Environment | None = None


@click.command()
@environment_options
@click.option("--to-namespace", help="Alone, it compares whole namespaces.")
@click.option("--to-device")
@click.option("--to-library")
@click.option("--to-version")
@click.option("--to-tag", "to_tags", metavar="KEY=VALUE", type=units.pair, multiple=True)
@click.option("--winners", is_flag=True, help="List only the problems whose winner changed.")
@click.option(
    "--limit",
    type=click.IntRange(0, 2**31),
    help=f"0 for all. The default is {_TABLE_ROWS} in a table, and all in JSON.",
)
@output.json_option
def diff(
    where: EnvironmentFilter,
    to_namespace: str | None,
    to_tags: tuple[tuple[str, str], ...],
    winners: bool,
    limit: int | None,
    as_json: bool,
    **to: str | None,
) -> None:
    """Compare two environments or namespaces, largest slowdowns first.

    The first is named as in any command. The --to options say how the second differs from it:

        convcache diff --version 9.22.0 --to-version 9.23.0
    """
    changes = {name.removeprefix("to_"): value for name, value in to.items() if value is not None}
    if not (changes or to_tags or to_namespace):
        raise click.UsageError("say what to compare with, as by --to-version or --to-namespace")
    cache = open_cache()
    other = open_cache(namespace=to_namespace) if to_namespace else cache
    before, after = _Side(cache), _Side(other)
    if changes or to_tags or where != EnvironmentFilter(None, None, None, {}):
        first = where.one(cache)
        before = _Side(cache, first)
        after = _Side(other, _second_side(other, first, changes, dict(to_tags)))
    elif empty := next((each for each in (cache, other) if not each.environments()), None):
        raise InvalidInputError(f"the namespace {empty.namespace!r} is empty")

    if limit is None:
        limit = 0 if as_json else _TABLE_ROWS
    result = cache.diff(
        before.environment,
        after.environment,
        to_namespace=other.namespace,
        only_changed_winners=winners,
        limit=limit or None,
    )
    if as_json:
        output.print_json(_as_json(before, after, result))
    else:
        _print(before, after, result)


def _second_side(
    cache: Client, before: Environment, changes: dict[str, Any], tags: dict[str, str]
) -> Environment:
    """Returns `before` with the --to options applied, or else the one close match to that.

    A close match may differ in its other tags and, on another device or library, in its version.
    """
    exact = replace(before, **changes, tags={**before.tags, **tags})
    if exact in cache.environments():
        return exact
    version = None if changes.keys() & {"device", "library"} else before.version
    loose = EnvironmentFilter(exact.device, exact.library, changes.get("version", version), tags)
    try:
        found = loose.one(cache)
    except InvalidInputError as error:
        raise InvalidInputError(
            f"for the second side, which takes --to- options, {error}"
        ) from None
    output.warn(f"There is no {exact}, so the second side is {found}")
    return found


def _print(before: _Side, after: _Side, result: rpc.DiffResponse) -> None:
    for label, (cache, environment) in (("before", before), ("after", after)):
        named = f", {environment}" if environment else ""
        output.say(f"{label:7}namespace {cache.namespace}{named}", "dim")
        if blocks := environment and cache.blocks(environment):
            output.say(
                f"{'':7}blocked there: {', '.join(map(describe_selector, blocks))}", "yellow"
            )
    output.say(
        f"{plural(result.in_both, 'problem')} in both: {result.changed_winners:,} changed"
        f" winner, {result.slower:,} slower and {result.faster:,} faster by over 3%."
        f" {result.only_before:,} only before, {result.only_after:,} only after.",
        "bold",
    )
    number = output.number_column
    headers: list[output.Header] = [output.fixed_column("id"), "problem", "before", number("time")]
    headers += "after", number("time"), number("slowdown")
    if before.environment is None:
        headers.append("environment")
    if rows := result.differences:
        output.print_table(headers, (_row(row)[: len(headers)] for row in rows))
    if len(rows) < result.total:
        output.warn(f"These are the first {len(rows):,} of {result.total:,}. --limit 0 lists all.")


def _row(row: rpc.Difference) -> list[output.Cell]:
    cells: list[output.Cell] = [fingerprint(row.problem).hex()[:ID_DIGITS]]
    cells.append(describe_problem(row.problem))
    for side, answer in (("before", row.before), ("after", row.after)):
        if row.HasField(side):  # type: ignore[arg-type]
            is_same = side == "after" and not row.changed_winner
            name = "(the same)" if is_same else describe_answer(answer)
            cells += name + " (pinned)" * answer.pinned, format_seconds(answer.seconds)
        else:
            cells += "(nothing is served)", ""
    slowdown = f"{format_ratio(row.slowdown)}x" if row.slowdown else ""
    return [*cells, slowdown, str(environment_from_proto(row.environment))]


def _as_json(before: _Side, after: _Side, result: rpc.DiffResponse) -> dict[str, Any]:
    def side(given: _Side) -> dict[str, Any]:
        environment = given.environment and output.environment_json(given.environment)
        return {"namespace": given.cache.namespace, "environment": environment}

    def served(row: rpc.Difference, side: Any) -> dict[str, Any] | None:
        answer = getattr(row, side)
        facts = {"seconds": answer.seconds or None, "workspace": scratch_size_of(answer)}
        facts = {"algorithm": describe_answer(answer), **facts, "pinned": answer.pinned}
        return facts if row.HasField(side) else None

    return {
        "before": side(before),
        "after": side(after),
        **{name: getattr(result, name) for name in _COUNTS},
        "differences": [
            {
                "environment": output.environment_json(environment_from_proto(row.environment)),
                "fingerprint": fingerprint(row.problem).hex(),
                "problem": describe_problem(row.problem),
                "before": served(row, "before"),
                "after": served(row, "after"),
                "changed_winner": row.changed_winner,
                "slowdown": row.slowdown or None,
            }
            for row in result.differences
        ],
    }
