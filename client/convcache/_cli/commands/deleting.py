"""`convcache forget`, `prune` and `delete-namespace`. Each asks first."""

import click

from convcache._cli import output
from convcache._cli.options import units
from convcache._cli.options.environment import EnvironmentFilter, environment_options
from convcache._cli.options.problem import (
    PROBLEM_HELP,
    PROBLEM_SETTINGS,
    ProblemArgument,
    find_entry,
    optional_problem_options,
)
from convcache._core.checks import InvalidInputError
from convcache._display.text import printable
from convcache._transport.rpc_client import RpcClient

# It has no short form, since a driver line has a -y of its own.
yes_option = click.option("--yes", is_flag=True, help="Do not ask.")


@click.command(context_settings=PROBLEM_SETTINGS, epilog=PROBLEM_HELP)
@click.option("--all", "everything", is_flag=True, help="In place of a PROBLEM.")
@optional_problem_options
@environment_options
@yes_option
@output.json_option
@click.pass_obj
def forget(
    connection: RpcClient,
    named: ProblemArgument | None,
    everything: bool,
    where: EnvironmentFilter,
    yes: bool,
    as_json: bool,
) -> None:
    """Delete an entry, or all of an environment's, so that they are tuned afresh. Blocks stay."""
    # An unset shell variable must not turn one entry into all.
    if everything == (named is not None):
        raise click.UsageError("give either a PROBLEM or --all")
    environment = where.one(connection)
    if named:
        problems = named.all(connection, environment)
        stored = [p.to_proto() for p in problems if find_entry(connection, environment, p)]
        count = len(stored)
    else:
        stored, count = None, connection.count_entries([environment])
    if count:
        _confirm(f"Delete {'' if named else 'all '}{output.entries(count)} of {environment}?", yes)
    count = connection.forget(environment, stored) if count or not named else 0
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
@click.pass_obj
def prune(
    connection: RpcClient,
    where: EnvironmentFilter,
    seconds: float,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Delete the entries that nobody has looked up or changed of late. Pinned ones stay.

    It covers every environment that matches, in this namespace alone.
    """
    environments = where.all(connection)
    count = sum(
        connection.prune(environment, seconds, dry_run=True) for environment in environments
    )
    if count and not dry_run:
        _confirm(f"Delete {output.entries(count)} of {connection.namespace!r}?", yes)
        count = sum(connection.prune(each, seconds, dry_run=False) for each in environments)
    text = f"{'Would delete' if dry_run else 'Deleted'} {output.entries(count)}."
    output.report(text, {"entries": count, "dry_run": dry_run}, as_json)


@click.command("delete-namespace")
@click.argument("name")
@yes_option
@output.json_option
@click.pass_obj
def delete_namespace(connection: RpcClient, name: str, yes: bool, as_json: bool) -> None:
    """Delete the namespace NAME with all that it holds, even if it is frozen."""
    found = next((info for info in connection.namespaces() if info.name == name), None)
    if found is None:
        raise InvalidInputError(
            f"there is no namespace {name!r}; `convcache namespaces` lists them"
        )
    kind = "frozen namespace" if found.frozen else "namespace"
    _confirm(f"Delete the {kind} {name!r} and its {output.entries(found.entries)}?", yes)
    count = connection.delete_namespace(name)
    output.report(f"Deleted {name!r} and {output.entries(count)}.", {"entries": count}, as_json)


def _confirm(question: str, yes: bool) -> None:
    try:
        if yes or click.confirm(printable(question), err=True):
            return
    except click.Abort:
        click.echo(err=True)
    raise click.ClickException("nothing was deleted. To delete without being asked, add --yes")
