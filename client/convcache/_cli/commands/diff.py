"""`convcache diff`."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import click

from convcache._cli import output
from convcache._cli.options import units
from convcache._cli.options.environment import EnvironmentFilter, environment_options
from convcache._cli.options.problem import ID_DIGITS
from convcache._core import limits
from convcache._core.answer import scratch_size_of
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment, environment_from_proto, environment_to_proto
from convcache._core.fingerprint import fingerprint
from convcache._core.summary import describe_answer, describe_problem, describe_selector
from convcache._display.units import format_ratio, format_seconds, plural
from convcache._transport.rpc_client import RpcClient
from convcache.v1 import service_pb2 as rpc

_TABLE_ROWS = 20
_COUNTS = ("in_both", "changed_winners", "slower", "faster", "only_before", "only_after")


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
@click.pass_obj
def diff(
    connection: RpcClient,
    /,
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
    other = connection.in_namespace(to_namespace or connection.namespace)
    request = rpc.DiffRequest(only_changed_winners=winners)
    request.before.namespace, request.after.namespace = connection.namespace, other.namespace
    blocks: dict[str, list[str]] = {}
    if changes or to_tags or where != EnvironmentFilter(None, None, None, {}):
        before = where.one(connection)
        after = _second_side(other, before, changes, dict(to_tags))
        request.before.environment.CopyFrom(environment_to_proto(before))
        request.after.environment.CopyFrom(environment_to_proto(after))
        for side, asked, place in (("before", connection, before), ("after", other, after)):
            blocks[side] = list(map(describe_selector, asked.blocks(place)))
    elif empty := next((each for each in (connection, other) if not each.environments()), None):
        raise InvalidInputError(f"the namespace {empty.namespace!r} is empty")
    if request.before == request.after:
        raise InvalidInputError("both sides are the same")

    if limit is None:
        limit = 0 if as_json else _TABLE_ROWS
    request.page_size = limit or limits.PAGE_ITEMS
    pages = _pages(connection, request)
    first = next(pages)
    every = (each for page in itertools.chain([first], pages) for each in page.differences)
    differences = list(itertools.islice(every, limit or None))
    if as_json:
        output.print_json(_as_json(request, first, differences))
    else:
        _print(request, blocks, first, differences)


def _second_side(
    connection: RpcClient, before: Environment, changes: dict[str, Any], tags: dict[str, str]
) -> Environment:
    """The one that differs in nothing else or, failing that, also in what may follow from it."""
    exact = replace(before, **changes, tags={**before.tags, **tags})
    if exact in connection.environments():
        return exact
    version = None if changes.keys() & {"device", "library"} else before.version
    loose = EnvironmentFilter(exact.device, exact.library, changes.get("version", version), tags)
    try:
        found = loose.one(connection)
    except InvalidInputError as error:
        raise InvalidInputError(
            f"for the second side, which takes --to- options, {error}"
        ) from None
    output.warn(f"There is no {exact}, so the second side is {found}")
    return found


def _pages(connection: RpcClient, request: rpc.DiffRequest) -> Iterator[rpc.DiffResponse]:
    while True:
        page: rpc.DiffResponse = connection.send_long(request)
        yield page
        if not page.next_page_token:
            return
        request.page_token = page.next_page_token


def _print(
    request: rpc.DiffRequest,
    blocks: dict[str, list[str]],
    counts: rpc.DiffResponse,
    rows: list[rpc.Difference],
) -> None:
    for label, side in (("before", request.before), ("after", request.after)):
        named = side.HasField("environment")
        place = f", {environment_from_proto(side.environment)}" if named else ""
        output.say(f"{label:7}namespace {side.namespace}{place}", "dim")
        if blocked := blocks.get(label):
            output.say(f"{'':7}blocked there: {', '.join(blocked)}", "yellow")
    output.say(
        f"{plural(counts.in_both, 'problem')} in both: {counts.changed_winners:,} changed"
        f" winner, {counts.slower:,} slower and {counts.faster:,} faster by over 3%."
        f" {counts.only_before:,} only before, {counts.only_after:,} only after.",
        "bold",
    )
    number = output.number_column
    headers: list[output.Header] = [output.fixed_column("id"), "problem", "before", number("time")]
    headers += "after", number("time"), number("slowdown")
    if not request.before.HasField("environment"):
        headers.append("environment")
    if rows:
        output.print_table(headers, (_row(row)[: len(headers)] for row in rows))
    if len(rows) < counts.total:
        output.warn(f"These are the first {len(rows):,} of {counts.total:,}. --limit 0 lists all.")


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


def _as_json(
    request: rpc.DiffRequest, counts: rpc.DiffResponse, rows: list[rpc.Difference]
) -> dict[str, Any]:
    def side(given: rpc.DiffRequest.Side) -> dict[str, Any]:
        named = given.HasField("environment") and environment_from_proto(given.environment)
        environment = output.environment_json(named) if named else None
        return {"namespace": given.namespace, "environment": environment}

    def served(row: rpc.Difference, side: Any) -> dict[str, Any] | None:
        answer = getattr(row, side)
        facts = {"seconds": answer.seconds or None, "workspace": scratch_size_of(answer)}
        facts = {"algorithm": describe_answer(answer), **facts, "pinned": answer.pinned}
        return facts if row.HasField(side) else None

    return {
        "before": side(request.before),
        "after": side(request.after),
        **{name: getattr(counts, name) for name in _COUNTS},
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
            for row in rows
        ],
    }
