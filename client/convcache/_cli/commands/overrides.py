"""`convcache pin`, `unpin`, `block`, `unblock` and `freeze`."""

import click

from convcache._cli import output
from convcache._cli.options import units
from convcache._cli.options.algorithm import AlgorithmArgument, algorithm_options
from convcache._cli.options.environment import EnvironmentFilter, environment_options
from convcache._cli.options.problem import (
    PROBLEM_HELP,
    PROBLEM_SETTINGS,
    ProblemArgument,
    problem_options,
)
from convcache._core.checks import InvalidInputError
from convcache._core.summary import describe_answer, describe_selector
from convcache._transport.rpc_client import RpcClient
from convcache.v1 import service_pb2 as rpc


@click.command(context_settings=PROBLEM_SETTINGS, epilog=PROBLEM_HELP)
@algorithm_options
@click.option(
    "--workspace", metavar="SIZE", type=units.size, help="To pin an --algo-id that the entry lacks."
)
@problem_options
@environment_options
@output.json_option
@click.pass_obj
def pin(
    connection: RpcClient,
    named: ProblemArgument,
    where: EnvironmentFilter,
    algorithm: AlgorithmArgument,
    workspace: int | None,
    as_json: bool,
) -> None:
    """Serve one candidate first, wherever it fits and is not withheld."""
    selector = algorithm.selector()
    if workspace is not None:
        if selector.name:
            raise click.UsageError("--workspace needs --algo-id; to add a name, record it first")
        selector.algorithm.workspace_size.value = workspace
    environment = where.one_or_new(connection)
    problem = named.one(connection, environment)
    response = connection.call(
        rpc.PinRequest, environment, problem=problem.to_proto(), selector=selector
    )
    answer = response.result.answer
    served = describe_answer(answer) if response.result.HasField("answer") else None
    text = f"Pinned {describe_selector(selector)} for {problem}."
    if not answer.pinned:
        text += f" It is withheld, so {served or 'nothing'} is served."
    output.report(text, {"served": served, "pin_is_served": answer.pinned}, as_json)


@click.command(context_settings=PROBLEM_SETTINGS, epilog=PROBLEM_HELP)
@problem_options
@environment_options
@output.json_option
@click.pass_obj
def unpin(
    connection: RpcClient, named: ProblemArgument, where: EnvironmentFilter, as_json: bool
) -> None:
    """Remove an entry's pin."""
    environment = where.one(connection)
    problem = named.one(connection, environment)
    was = connection.call(rpc.UnpinRequest, environment, problem=problem.to_proto()).was_pinned
    text = f"Unpinned {problem}." if was else f"{problem} had no pin."
    output.report(text, {"was_pinned": was}, as_json)


@click.command()
@algorithm_options
@environment_options
@output.json_option
@click.pass_obj
def block(
    connection: RpcClient, where: EnvironmentFilter, algorithm: AlgorithmArgument, as_json: bool
) -> None:
    """Withhold an algorithm in a whole environment, now and in later entries.

    It matches by name, or by number together with any knobs that you give.
    """
    selector, environment = algorithm.selector(), where.one_or_new(connection)
    response = connection.block(environment, selector)
    matching, stranded = response.matching_entries, response.entries_with_no_alternative
    output.report(
        f"Blocked {describe_selector(selector)} in {environment}. It is a candidate in"
        f" {output.entries(matching)}, and leaves {stranded:,} with no alternative.",
        {"matching_entries": matching, "entries_with_no_alternative": stranded},
        as_json,
    )


@click.command()
@algorithm_options
@environment_options
@output.json_option
@click.pass_obj
def unblock(
    connection: RpcClient, where: EnvironmentFilter, algorithm: AlgorithmArgument, as_json: bool
) -> None:
    """Remove a block, given as it was made. `environments` lists them."""
    selector, environment = algorithm.selector(), where.one(connection)
    if not connection.unblock(environment, selector):
        blocks = ", ".join(map(describe_selector, connection.blocks(environment))) or "none"
        raise InvalidInputError(
            f"{environment} has no block on {describe_selector(selector)}. Its blocks: {blocks}"
        )
    text = f"Unblocked {describe_selector(selector)} in {environment}."
    output.report(text, {"was_blocked": True}, as_json)


@click.command()
@click.argument("name")
@output.json_option
@click.pass_obj
def freeze(connection: RpcClient, name: str, as_json: bool) -> None:
    """Copy the namespace into a new one, NAME, that never changes."""
    count = connection.freeze(name)
    output.report(
        f"Froze {output.entries(count)} of {connection.namespace!r} as {name!r}.",
        {"namespace": name, "entries": count},
        as_json,
    )
