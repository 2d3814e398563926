"""`convcache pin`, `unpin`, `block`, `unblock` and `freeze`."""

import click

from convcache._cli import output
from convcache._cli.commands import sources
from convcache._cli.connection import open_cache
from convcache._cli.options import units
from convcache._cli.options.algorithm import (
    AlgorithmArgument,
    algorithm_options,
    algorithm_or_source_options,
    parse_numbered,
)
from convcache._cli.options.environment import EnvironmentFilter, environment_options
from convcache._cli.options.problem import (
    PROBLEM_HELP,
    PROBLEM_SETTINGS,
    ProblemArgument,
    problem_options,
)
from convcache._core.checks import InvalidInputError
from convcache._core.summary import describe_algorithm, describe_selector
from convcache._core.withholding import as_block, check_numbered
from convcache._session import Session


@click.command(context_settings=PROBLEM_SETTINGS, epilog=PROBLEM_HELP)
@algorithm_options
@click.option(
    "--workspace", metavar="SIZE", type=units.size, help="To pin an --algo-id that the entry lacks."
)
@problem_options
@environment_options
@output.json_option
def pin(
    named: ProblemArgument,
    where: EnvironmentFilter,
    algorithm: AlgorithmArgument,
    workspace: int | None,
    as_json: bool,
) -> None:
    """Serve one candidate ahead of the others, wherever it fits and is not withheld."""
    cache = open_cache()
    environment = where.one_or_new(cache)
    selector = algorithm.within(cache, environment).selector()
    if workspace is not None:
        if selector.name:
            raise click.UsageError("--workspace needs --algo-id; to add a name, record it first")
        selector.algorithm.workspace_size.value = workspace
    problem = named.one(cache, environment)
    answer = cache.pin(environment, problem, selector)
    served = answer and (answer.name or describe_algorithm(answer.config.algorithm))
    pin_is_served = bool(answer and answer.pinned)
    text = f"Pinned {describe_selector(selector)} for {problem}."
    if not pin_is_served:
        text += f" It is withheld, so {served or 'nothing'} is served."
    output.report(text, {"served": served, "pin_is_served": pin_is_served}, as_json)


@click.command(context_settings=PROBLEM_SETTINGS, epilog=PROBLEM_HELP)
@problem_options
@environment_options
@output.json_option
def unpin(named: ProblemArgument, where: EnvironmentFilter, as_json: bool) -> None:
    """Remove an entry's pin."""
    cache = open_cache()
    environment = where.one(cache)
    problem = named.one(cache, environment)
    was = cache.unpin(environment, problem)
    text = f"Unpinned {problem}." if was else f"{problem} had no pin."
    output.report(text, {"was_pinned": was}, as_json)


@click.command()
@algorithm_or_source_options
@environment_options
@output.json_option
def block(
    where: EnvironmentFilter, algorithm: AlgorithmArgument | None, source: str, as_json: bool
) -> None:
    """Withhold an algorithm in a whole environment, now and in later entries.

    It matches by name, or by number together with any knobs that you give. With --source, it
    removes that source's samples from the whole namespace, and keeps them out.
    """
    if algorithm is None:
        sources.block_source(where, source, as_json)
        return
    cache = open_cache()
    environment = where.one_or_new(cache)
    given = algorithm.within(cache, environment).selector()
    check_numbered(given)
    selector = as_block(given)
    if given.algorithm.math_type:
        output.warn(
            f"A block ignores the math type, so this blocks {describe_selector(selector)} both with"
            " and without tensor ops. To avoid only one of them, report it with `record --failed`."
        )
    response = Session.of(cache).block(environment, selector)
    matching, stranded = response.matching_entries, response.entries_with_no_alternative
    output.report(
        f"Blocked {describe_selector(selector)} in {environment}. It is a candidate in"
        f" {output.entries(matching)}, and leaves {stranded:,} with no alternative.",
        {"matching_entries": matching, "entries_with_no_alternative": stranded},
        as_json,
    )


@click.command()
@algorithm_or_source_options
@environment_options
@output.json_option
def unblock(
    where: EnvironmentFilter, algorithm: AlgorithmArgument | None, source: str, as_json: bool
) -> None:
    """Remove a block. Name the algorithm as it was blocked; `environments` lists the blocks."""
    if algorithm is None:
        sources.unblock_source(where, source, as_json)
        return
    cache = open_cache()
    environment = where.one(cache)
    selector = as_block(algorithm.selector())
    if selector not in cache.blocks(environment) and (numbered := parse_numbered(selector.name)):
        selector = as_block(AlgorithmArgument("", numbered).selector())
    if not cache.unblock(environment, selector):
        blocks = ", ".join(map(describe_selector, cache.blocks(environment))) or "none"
        raise InvalidInputError(
            f"{environment} has no block on {describe_selector(selector)}. Its blocks: {blocks}"
        )
    text = f"Unblocked {describe_selector(selector)} in {environment}."
    output.report(text, {"was_blocked": True}, as_json)


@click.command()
@click.argument("name")
@output.json_option
def freeze(name: str, as_json: bool) -> None:
    """Copy the namespace into a new one, NAME, that never changes."""
    cache = open_cache()
    count = cache.freeze(name)
    output.report(
        f"Froze {output.entries(count)} of {cache.namespace!r} as {name!r}.",
        {"namespace": name, "entries": count},
        as_json,
    )
