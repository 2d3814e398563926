"""`convcache lookup`."""

from typing import Any

from convcache import Explanation
from convcache._cli import output
from convcache._cli.connection import open_cache
from convcache._cli.options.environment import (
    EnvironmentFilter,
    NoEnvironmentError,
    environment_options,
)
from convcache._cli.options.problem import ProblemArgument, problem_command, problem_options
from convcache._cli.options.units import max_workspace_option
from convcache._core.answer import served_candidate
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache._core.summary import NO_ALGO_ID, describe_algorithm, describe_candidate
from convcache._display.units import format_exact_size, format_seconds
from convcache._formats.native import to_json


@problem_command()
@problem_options
@environment_options
@max_workspace_option
@output.json_option
def lookup(
    named: ProblemArgument,
    where: EnvironmentFilter,
    max_workspace: int | None,
    as_json: bool,
) -> None:
    """Print the algorithm to run, or why there is none. A miss exits with 1."""
    cache = open_cache()
    try:
        environment = where.one(cache)
    except NoEnvironmentError as error:
        if not as_json or not named.problems:
            raise InvalidInputError(f"unknown environment: {error}") from None
        miss = Explanation(None, "unknown_environment", str(error), wants_tuning=True, entry=None)
        output.print_json([_as_json(None, problem, miss) for problem in named.problems])
        raise SystemExit(1) from None

    results = [
        (problem, cache.explain(environment, problem, max_workspace=max_workspace))
        for problem in named.all(cache, environment)
    ]
    if as_json:
        output.print_json([_as_json(environment, *result) for result in results])
    else:
        for result in results:
            _print(*result)
    if any(explanation.miss for _, explanation in results):
        raise SystemExit(1)


def _print(problem: Problem, explanation: Explanation) -> None:
    output.say(str(problem), "bold")
    if (answer := explanation.answer) is None:
        output.say(f"  miss        {explanation.reason}", "yellow")
        return
    algorithm = describe_algorithm(answer.config.algorithm)
    if answer.name:
        numbered = answer.config.algorithm.algo_id != NO_ALGO_ID
        algorithm = f"{answer.name} (algo_id {algorithm})" if numbered else answer.name
    if answer.pinned:
        algorithm += ", pinned"
    fallback = explanation.entry and served_candidate(explanation.entry, max_workspace=0)
    output.say(f"  algorithm   {algorithm}", "green")
    output.say(f"  time        {format_seconds(answer.seconds)}")
    output.say(f"  workspace   {format_exact_size(answer.workspace)}")
    output.say(f"  no scratch  {describe_candidate(fallback) if fallback else 'none'}")
    if explanation.wants_tuning:
        output.say("  note        tuned only under a narrower limit, or not at all", "yellow")


def _as_json(
    environment: Environment | None, problem: Problem, explanation: Explanation
) -> dict[str, Any]:
    answer = explanation.answer
    return {
        "environment": environment and output.environment_json(environment),
        "problem": str(problem),
        "fingerprint": problem.fingerprint.hex(),
        "hit": answer is not None,
        "name": (answer and answer.name) or None,
        "algo_id": answer and answer.config.algorithm.algo_id,
        "seconds": answer and answer.seconds,
        "workspace": answer and answer.workspace,
        "pinned": bool(answer and answer.pinned),
        "config": answer and to_json(answer.config),
        "miss": explanation.miss,
        "reason": explanation.reason,
        "wants_tuning": explanation.wants_tuning,
    }
