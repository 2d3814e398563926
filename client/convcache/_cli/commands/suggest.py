"""`convcache suggest`."""

from dataclasses import replace
from typing import Any

from convcache import Client
from convcache._cli import output
from convcache._cli.connection import open_cache
from convcache._cli.options.environment import EnvironmentFilter, environment_options
from convcache._cli.options.problem import ProblemArgument, problem_command, problem_options
from convcache._cli.options.units import max_workspace_option
from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache._core.suggestion import Neighbour, Suggestion
from convcache._core.summary import OPAQUE, describe_algorithm
from convcache._display.units import format_seconds, format_size
from convcache._formats.native import to_json

_NEIGHBOURS_SHOWN = 5


@problem_command()
@problem_options
@environment_options
@max_workspace_option
@output.json_option
def suggest(
    named: ProblemArgument,
    where: EnvironmentFilter,
    max_workspace: int | None,
    as_json: bool,
) -> None:
    """Guess algorithms for a problem from similar ones. Take the first that applies.

    --version may name one that has no entries yet. With no guess, it exits with 1.
    """
    cache = open_cache()
    environment = where.one_or_unknown(cache)
    problems = named.problems or named.all(cache, environment)
    found = {p: cache.suggest(environment, p, max_workspace=max_workspace) for p in problems}
    if as_json:
        output.print_json([_as_json(environment, *pair) for pair in found.items()])
    else:
        for problem, suggestions in found.items():
            output.say(str(problem), "bold")
            if suggestions:
                _print(environment, suggestions)
            else:
                cause = _why_none(cache, environment, problem, max_workspace)
                output.say(f"  no guess: {cause}", "yellow")
    if not all(found.values()):
        raise SystemExit(1)


def _why_none(cache: Client, environment: Environment, problem: Problem, limit: int | None) -> str:
    if problem.kind == OPAQUE:
        return "an opaque problem has no shapes to compare"
    if limit is not None and cache.suggest(environment, problem):
        return "each candidate's workspace is unknown, or estimated to be over the limit"
    known = (replace(each, version=environment.version) for each in cache.environments())
    if environment not in known:
        return f"nothing is recorded for {environment}, in any version"
    return f"no version of {environment} has a usable candidate on a similar problem"


def _print(environment: Environment, suggestions: list[Suggestion]) -> None:
    numbers = map(output.number_column, ("confidence", "workspace (estimate)", "neighbours"))
    output.print_table(
        ["guess", *numbers, "from"],
        (
            [
                _label(each),
                f"{each.confidence:.0%}",
                format_size(each.estimated_workspace),
                len(each.neighbours),
                "this environment"
                if each.environment == environment
                else f"version {each.environment.version!r}",
            ]
            for each in suggestions
        ),
    )
    output.say(f"{_label(suggestions[0])} on its nearest neighbours:", "dim")
    output.print_table(
        ["problem", *map(output.number_column, ("distance", "time", "vs fastest"))],
        map(_neighbour_row, suggestions[0].neighbours[:_NEIGHBOURS_SHOWN]),
    )


def _label(suggestion: Suggestion) -> str:
    return suggestion.name or describe_algorithm(suggestion.config.algorithm)


def _neighbour_row(near: Neighbour) -> list[output.Cell]:
    slowdown = f"{near.slowdown:,.2f}x" if near.slowdown else ""
    return [str(near.problem), f"{near.distance:.1f}", format_seconds(near.seconds), slowdown]


def _as_json(
    environment: Environment, problem: Problem, suggestions: list[Suggestion]
) -> dict[str, Any]:
    return {
        "environment": output.environment_json(environment),
        "problem": str(problem),
        "fingerprint": problem.fingerprint.hex(),
        "suggestions": [
            {
                "name": each.name or None,
                "config": to_json(each.config),
                "confidence": each.confidence,
                "estimated_workspace": each.estimated_workspace,
                "environment": output.environment_json(each.environment),
                "neighbours": [
                    {
                        "problem": str(near.problem),
                        "fingerprint": near.problem.fingerprint.hex(),
                        "distance": near.distance,
                        "seconds": near.seconds,
                        "slowdown": near.slowdown,
                    }
                    for near in each.neighbours
                ],
            }
            for each in suggestions
        ],
    }
