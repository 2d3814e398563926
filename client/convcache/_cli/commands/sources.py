"""`convcache sources`, and the work of `--source` in `forget`, `block` and `unblock`."""

from dataclasses import asdict

import click

from convcache import Client, Environment
from convcache._cli import output
from convcache._cli.connection import open_cache
from convcache._cli.options.environment import EnvironmentFilter, environment_options
from convcache._core.checks import InvalidInputError
from convcache._display.explanation import describe_deviation, describe_removal
from convcache._display.units import format_seconds
from convcache._session import Session
from convcache.v1.service_pb2 import Removal


@click.command()
@environment_options
@output.json_option
def sources(where: EnvironmentFilter, as_json: bool) -> None:
    """List who has recorded, and how far their times lie from the others'. Suspects come first.

    It reads every entry of every matching environment.
    """
    cache = open_cache()
    found = Session.of(cache).bulk().sources(None if where.is_empty else where.all(cache))
    if as_json:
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
                describe_deviation(each.deviation),
                format_seconds(each.fastest) if each.fastest else "-",
            )
            for each in found
        )
        output.print_table(["source", *map(output.number_column, numbers)], rows)


def forget_source(
    cache: Client, environments: list[Environment] | None, name: str, dry_run: bool
) -> Removal:
    """Forgets a source in some environments, or with None in all."""
    total = Removal()
    for environment in [None] if environments is None else environments:
        removal = cache.forget_source(name, env=environment, dry_run=dry_run)
        for field, count in removal.ListFields():
            setattr(total, field.name, getattr(total, field.name) + count)
    return total


def report_removal(lead: str, removal: Removal, as_json: bool, **more: object) -> None:
    facts = {field.name: getattr(removal, field.name) for field in removal.DESCRIPTOR.fields}
    output.report(f"{lead} {describe_removal(removal)}.", facts | more, as_json)


def block_source(where: EnvironmentFilter, name: str, as_json: bool) -> None:
    _refuse_environment(where)
    removal = open_cache().block_source(name)
    if not removal.samples:
        output.warn(f"{name!r} had no samples; `convcache sources` lists those that do.")
    report_removal(f"Blocked the source {name!r}, and removed", removal, as_json)


def unblock_source(where: EnvironmentFilter, name: str, as_json: bool) -> None:
    _refuse_environment(where)
    cache = open_cache()
    if not cache.unblock_source(name):
        blocked = ", ".join(Session.of(cache).bulk().blocked_sources) or "none"
        raise InvalidInputError(f"the source {name!r} is not blocked. Those that are: {blocked}")
    output.report(f"Unblocked the source {name!r}.", {"was_blocked": True}, as_json)


def _refuse_environment(where: EnvironmentFilter) -> None:
    if not where.is_empty:
        raise click.UsageError("--source covers the whole namespace, so it takes no environment")
