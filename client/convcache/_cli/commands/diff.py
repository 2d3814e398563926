"""`convcache diff`."""

from dataclasses import replace
from typing import Any, NamedTuple

import click

from convcache import Client
from convcache._cli import output
from convcache._cli.connecting import open_cache
from convcache._cli.options import (
    EnvironmentFilter,
    Pairs,
    environment_options,
    pair_type,
)
from convcache._core.answer import scratch_size_of
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment, environment_from_proto
from convcache._core.fingerprint import ID_DIGITS, fingerprint
from convcache._core.ranking import TOLERANCE
from convcache._core.summary import describe_answer, describe_problem
from convcache._display.explanation import (
    BlockChange,
    block_changes,
    describe_block,
    other_changes,
    source_changes,
)
from convcache._display.units import format_ratio, format_seconds, plural
from convcache._session import Session
from convcache.v1 import service_pb2 as rpc

_COUNTS = ("in_both", "changed_winners", "slower", "faster", "only_before", "only_after")
_FLAGS = ("changed_winner", "changed_workspace", "changed_pin", "only_before", "only_after")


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
@click.option("--to-tag", "to_tags", metavar="KEY=VALUE", type=pair_type, multiple=True)
@click.option("--winners", is_flag=True, help="List only the problems whose winner changed.")
@output.limit_option(table_rows=20)
@output.json_option
def diff(
    where: EnvironmentFilter,
    to_namespace: str | None,
    to_tags: Pairs,
    winners: bool,
    limit: int,
    **to: str | None,
) -> None:
    """Compare two environments or namespaces, largest slowdowns first.

    It lists changed winners, times, workspaces, pins and blocks, and entries on one side only.
    The first is named as in any command. The --to options say how the second differs from it:

        convcache diff --version 9.22.0 --to-version 9.23.0
    """
    changes = {name.removeprefix("to_"): value for name, value in to.items() if value is not None}
    if not (changes or to_tags or to_namespace):
        raise click.UsageError("say what to compare with, as by --to-version or --to-namespace")
    cache = open_cache()
    other = open_cache(namespace=to_namespace) if to_namespace else cache
    before, after = _Side(cache), _Side(other)
    if changes or to_tags or not where.is_empty:
        first = where.one(cache)
        before = _Side(cache, first)
        after = _Side(other, _second_side(other, first, changes, dict(to_tags)))
    elif empty := next((each for each in (cache, other) if not each.environments()), None):
        raise InvalidInputError(Session.of(empty).bulk().describe_empty())

    result = cache.diff(
        before.environment,
        after.environment,
        to_namespace=other.namespace,
        only_changed_winners=winners,
        limit=limit or None,
    )
    blocks = _block_changes(before, after)
    if output.wants_json():
        output.print_json(_as_json(before, after, result, blocks))
    else:
        _print(before, after, result, blocks)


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


def _block_changes(before: _Side, after: _Side) -> list[BlockChange]:
    old, new = Session.of(before.cache).bulk(), Session.of(after.cache).bulk()
    pairs = [(each, each) for each in old.environments if each in new.environments]
    if before.environment and after.environment:
        pairs = [(before.environment, after.environment)]
    return [change for a, b in pairs for change in block_changes(b, old.blocks(a), new.blocks(b))]


def _source_changes(before: _Side, after: _Side) -> dict[str, str]:
    return source_changes(*(Session.of(x.cache).bulk().blocked_sources for x in (before, after)))


def _print(
    before: _Side, after: _Side, result: rpc.DiffResponse, changed: list[BlockChange]
) -> None:
    for label, (cache, environment) in (("before", before), ("after", after)):
        named = f", {environment}" if environment else ""
        output.say(f"{label:7}namespace {cache.namespace}{named}", "dim")
        if blocks := environment and cache.blocks(environment):
            output.say(f"{'':7}blocked there: {', '.join(map(describe_block, blocks))}", "yellow")
    output.say(
        f"{plural(result.in_both, 'problem')} in both: {result.changed_winners:,} changed"
        f" winner, {result.slower:,} slower and {result.faster:,} faster by over 3%."
        f" {result.only_before:,} only before, {result.only_after:,} only after.",
        "bold",
    )
    for block in changed:
        output.say(f"{block}, in {block.environment}", "yellow")
    for name, side in _source_changes(before, after).items():
        output.say(f"the source {name!r} is blocked only {side}", "yellow")
    number = output.number_column
    headers: list[output.Header] = [output.fixed_column("id"), "problem", "before", number("time")]
    headers += "after", number("time"), number("slowdown"), "also"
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
            is_same = side == "after" and not (row.changed_winner or row.only_after)
            name = "(the same)" if is_same else describe_answer(answer)
            cells += name + " (pinned)" * answer.pinned, format_seconds(answer.seconds)
        else:
            is_absent = row.only_after if side == "before" else row.only_before
            cells += "(no entry)" if is_absent else "(nothing is served)", ""
    slowdown = f"{format_ratio(row.slowdown)}x" if row.slowdown else ""
    environment = environment_from_proto(row.environment)
    return [*cells, slowdown, "; ".join(other_changes(row)), str(environment)]


def _as_json(
    before: _Side, after: _Side, result: rpc.DiffResponse, blocks: list[BlockChange]
) -> dict[str, Any]:
    def side(given: _Side) -> dict[str, Any]:
        environment = given.environment and output.environment_json(given.environment)
        return {"namespace": given.cache.namespace, "environment": environment}

    def served(row: rpc.Difference, side: Any) -> dict[str, Any] | None:
        answer = getattr(row, side)
        facts = {"seconds": answer.seconds or None, "workspace": scratch_size_of(answer)}
        facts = {"algorithm": describe_answer(answer), **facts, "pinned": answer.pinned}
        return facts if row.HasField(side) else None

    def described(row: rpc.Difference) -> dict[str, Any]:
        return {
            "environment": output.environment_json(environment_from_proto(row.environment)),
            "fingerprint": fingerprint(row.problem).hex(),
            "problem": describe_problem(row.problem),
            "before": served(row, "before"),
            "after": served(row, "after"),
            **{name: getattr(row, name) for name in _FLAGS},
            "slowdown": row.slowdown or None,
        }

    return {
        "before": side(before),
        "after": side(after),
        **{name: getattr(result, name) for name in _COUNTS},
        "differences": [described(row) for row in result.differences if _is_in_speed(row)],
        "other_differences": [
            described(row) for row in result.differences if not _is_in_speed(row)
        ],
        "blocked_sources": _source_changes(before, after),
        "blocks": [
            block._asdict() | {"environment": output.environment_json(block.environment)}
            for block in blocks
        ],
    }


def _is_in_speed(row: rpc.Difference) -> bool:
    """Returns whether a problem's winner or time changed, which is what `differences` lists."""
    is_timed = row.before.seconds and row.after.seconds
    return row.changed_winner or bool(is_timed and not 1 / TOLERANCE <= row.slowdown <= TOLERANCE)
