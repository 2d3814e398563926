"""`convcache lookup`."""

from typing import Any

import click

from convcache._cli import output
from convcache._cli.options import units
from convcache._cli.options.environment import (
    EnvironmentFilter,
    NoEnvironmentError,
    environment_options,
)
from convcache._cli.options.problem import (
    PROBLEM_HELP,
    PROBLEM_SETTINGS,
    ProblemArgument,
    find_entry,
    problem_options,
)
from convcache._core.answer import scratch_size_of, served_candidate, workspace_of
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache._core.summary import NO_ALGO_ID, describe_algorithm, describe_candidate
from convcache._display.units import format_seconds, format_size
from convcache._formats.native import to_json
from convcache._transport.rpc_client import RpcClient
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc

max_workspace_option = click.option(
    "--max-workspace", metavar="SIZE", type=units.size, help="For example 512MiB, or 0."
)


@click.command(context_settings=PROBLEM_SETTINGS, epilog=PROBLEM_HELP)
@problem_options
@environment_options
@max_workspace_option
@output.json_option
@click.pass_obj
def lookup(
    connection: RpcClient,
    named: ProblemArgument,
    where: EnvironmentFilter,
    max_workspace: int | None,
    as_json: bool,
) -> None:
    """Print the algorithm to run, or why there is none. A miss exits with 1."""
    try:
        environment = where.one(connection)
    except NoEnvironmentError as error:
        if not as_json or not named.problems:
            raise InvalidInputError(f"unknown environment: {error}") from None
        miss = rpc.LookupResult(miss=rpc.MISS_UNKNOWN_ENVIRONMENT, wants_tuning=True)
        output.print_json([_as_json(None, p, miss, str(error)) for p in named.problems])
        raise SystemExit(1) from None

    problems = named.all(connection, environment)
    results = connection.lookup(environment, [p.fingerprint for p in problems], max_workspace)
    reports = []
    for problem, result in zip(problems, results, strict=True):
        entry = find_entry(connection, environment, problem) or pb.Entry()
        reason = explain_miss(result.miss, environment, entry, max_workspace)
        reports.append(_as_json(environment, problem, result, reason))
        if not as_json:
            _print(problem, result, entry, reason)
    if as_json:
        output.print_json(reports)
    if not all(result.HasField("answer") for result in results):
        raise SystemExit(1)


def explain_miss(
    miss: rpc.Miss.ValueType, environment: Environment, entry: pb.Entry, limit: int | None
) -> str | None:
    match miss:
        case rpc.MISS_UNKNOWN_ENVIRONMENT:
            return f"unknown environment: nothing is recorded for {environment}"
        case rpc.MISS_NOT_TUNED:
            return f"not tuned in {environment}"
        case rpc.MISS_ALL_WITHHELD:
            return "all withheld: `convcache show` says why"
        case rpc.MISS_NOTHING_FITS if not entry.candidates:
            return "nothing fits: it was tuned, but no algorithm could run"
        case rpc.MISS_NOTHING_FITS:
            sizes = [workspace_of(c) for c in entry.candidates if not c.withheld]
            least = min((size for size in sizes if size is not None), default=None)
            return (
                f"nothing fits in {format_size(limit)}:"
                f" the smallest workspace is {_exact_size(least)}"
            )
    return None


def _print(problem: Problem, result: rpc.LookupResult, entry: pb.Entry, reason: str | None) -> None:
    output.say(str(problem), "bold")
    if not result.HasField("answer"):
        output.say(f"  miss        {reason}", "yellow")
        return
    answer, config = result.answer, result.answer.config
    algorithm = describe_algorithm(config.algorithm)
    if answer.name:
        numbered = config.algorithm.algo_id != NO_ALGO_ID
        algorithm = f"{answer.name} (algo_id {algorithm})" if numbered else answer.name
    if answer.pinned:
        algorithm += ", pinned"
    fallback = served_candidate(entry, max_workspace=0)
    output.say(f"  algorithm   {algorithm}", "green")
    output.say(f"  time        {format_seconds(answer.seconds)}")
    output.say(f"  workspace   {_exact_size(scratch_size_of(answer))}")
    output.say(f"  no scratch  {describe_candidate(fallback) if fallback else 'none'}")
    if result.wants_tuning:
        output.say("  note        tuned only under a narrower limit, or not at all", "yellow")


def _as_json(
    environment: Environment | None, problem: Problem, result: rpc.LookupResult, reason: str | None
) -> dict[str, Any]:
    hit, answer = result.HasField("answer"), result.answer
    return {
        "environment": environment and output.environment_json(environment),
        "problem": str(problem),
        "fingerprint": problem.fingerprint.hex(),
        "hit": hit,
        "name": answer.name or None,
        "algo_id": answer.config.algorithm.algo_id if hit else None,
        "seconds": answer.seconds or None,
        "workspace": scratch_size_of(answer),
        "pinned": answer.pinned,
        "config": to_json(answer.config) if hit else None,
        "miss": None if hit else rpc.Miss.Name(result.miss).removeprefix("MISS_").lower(),
        "reason": reason,
        "wants_tuning": result.wants_tuning,
    }


def _exact_size(size: int | None) -> str:
    rounded = format_size(size)
    return f"{rounded} ({size:,} bytes)" if size and size >= 1024 else rounded
