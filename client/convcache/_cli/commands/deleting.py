"""`convcache forget`, `prune` and `delete-namespace`. Each asks for confirmation."""

from datetime import timedelta

import click

from convcache import Client
from convcache._cli import output
from convcache._cli.commands import sources
from convcache._cli.connection import open_cache
from convcache._cli.options import units
from convcache._cli.options.environment import EnvironmentFilter, count_entries, environment_options
from convcache._cli.options.problem import (
    ProblemArgument,
    find_entry,
    optional_problem_options,
    problem_command,
)
from convcache._core.checks import InvalidInputError
from convcache._display.explanation import describe_removal
from convcache._display.units import printable

# Older than any entry, and still within what a timedelta holds.
_MAX_AGE = timedelta(days=10**8)

# It has no short form, since a driver line has a -y of its own.
yes_option = click.option("--yes", is_flag=True, help="Do not ask.")


@problem_command()
@click.option("--all", "everything", is_flag=True, help="In place of a PROBLEM.")
@click.option(
    "--source", help="In place of a PROBLEM: only this source's samples, wherever they are."
)
@click.option("--dry-run", is_flag=True, help="Only count.")
@optional_problem_options
@environment_options
@yes_option
@output.json_option
def forget(
    named: ProblemArgument | None,
    everything: bool,
    source: str | None,
    dry_run: bool,
    where: EnvironmentFilter,
    yes: bool,
    as_json: bool,
) -> None:
    """Delete one entry, or all of an environment's, so that they are tuned again. Blocks stay.

    With --source it removes that source's samples from every matching environment, and ranks again.
    """
    cache = open_cache()
    # An unset shell variable must not turn one entry into all.
    if everything + (named is not None) + (source is not None) != 1:
        raise click.UsageError("give either a PROBLEM or --all or --source")
    if source is not None:
        _forget_source(cache, where, source, dry_run, yes, as_json)
        return
    environment = where.one(cache)
    if named:
        problems = named.all(cache, environment)
        stored = [p for p in problems if find_entry(cache, environment, p)]
        count = len(stored)
    else:
        stored, count = None, count_entries(cache, [environment])
    if dry_run:
        output.report(f"Would delete {output.entries(count)}.", {"entries": count}, as_json)
        return
    if count:
        _confirm(f"Delete {'' if named else 'all '}{output.entries(count)} of {environment}?", yes)
    count = cache.forget(environment, stored) if count or not named else 0
    output.report(f"Deleted {output.entries(count)}.", {"entries": count}, as_json)


@click.command()
@click.option(
    "--unused-for",
    "seconds",
    metavar="AGE",
    type=units.age,
    required=True,
    help="For example 90d or 12h.",
)
@click.option("--dry-run", is_flag=True, help="Only count.")
@environment_options
@yes_option
@output.json_option
def prune(
    where: EnvironmentFilter,
    seconds: float,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Delete the entries that were not looked up or changed recently. Pinned ones stay.

    It covers every matching environment of this namespace.
    """
    cache = open_cache()
    environments = cache.environments() if where.is_empty else where.all(cache)
    if not environments:  # It is no error, since a scheduled prune may come before the first job.
        output.warn(f"The namespace {cache.namespace!r} is empty.")
    age = timedelta(seconds=min(seconds, _MAX_AGE.total_seconds()))
    count = sum(cache.prune(age, env=each, dry_run=True) for each in environments)
    if count and not dry_run:
        _confirm(f"Delete {output.entries(count)} of {cache.namespace!r}?", yes)
        count = sum(cache.prune(age, env=each) for each in environments)
    text = f"{'Would delete' if dry_run else 'Deleted'} {output.entries(count)}."
    output.report(text, {"entries": count, "dry_run": dry_run}, as_json)


@click.command("delete-namespace")
@click.argument("name")
@yes_option
@output.json_option
def delete_namespace(name: str, yes: bool, as_json: bool) -> None:
    """Delete the namespace NAME with all that it holds, even if it is frozen."""
    cache = open_cache()
    found = next((info for info in cache.namespaces() if info.name == name), None)
    if found is None:
        raise InvalidInputError(
            f"there is no namespace {name!r}; `convcache namespaces` lists them"
        )
    kind = "frozen namespace" if found.frozen else "namespace"
    _confirm(f"Delete the {kind} {name!r} and its {output.entries(found.entries)}?", yes)
    count = cache.delete_namespace(name)
    output.report(f"Deleted {name!r} and {output.entries(count)}.", {"entries": count}, as_json)


def _forget_source(
    cache: Client, where: EnvironmentFilter, name: str, dry_run: bool, yes: bool, as_json: bool
) -> None:
    environments = None if where.is_empty else where.all(cache)
    removal = sources.forget_source(cache, environments, name, dry_run=True)
    if not removal.samples:
        output.warn(f"{name!r} has no samples; `convcache sources` lists those that do.")
    elif not dry_run:
        _confirm(f"Remove {describe_removal(removal)}?", yes)
        removal = sources.forget_source(cache, environments, name, dry_run=False)
    sources.report_removal(
        "Would remove" if dry_run else "Removed", removal, as_json, dry_run=dry_run
    )


def _confirm(question: str, yes: bool) -> None:
    try:
        if yes or click.confirm(printable(question), err=True):
            return
    except click.Abort:
        click.echo(err=True)
    raise click.ClickException("nothing was deleted. To delete without being asked, add --yes")
