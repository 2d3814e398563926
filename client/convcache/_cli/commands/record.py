"""`convcache record`."""

import click

from convcache._arguments import record_item
from convcache._cli import output
from convcache._cli.connection import open_cache
from convcache._cli.options import units
from convcache._cli.options.algorithm import AlgorithmArgument, algorithm_options
from convcache._cli.options.environment import EnvironmentFilter
from convcache._cli.options.problem import (
    ProblemArgument,
    find_entry,
    problem_command,
    problem_options,
)
from convcache._client import default_source
from convcache._core.answer import served_candidate
from convcache._core.measurement import Measurement
from convcache._core.summary import describe_candidate
from convcache._errors import refusals
from convcache._formats.miopen.names import LIBRARY as MIOPEN
from convcache._session import Session


@problem_command()
@algorithm_options
@click.option("--time", "seconds", metavar="TIME", type=units.seconds, help="For example 41us.")
@click.option("--workspace", metavar="SIZE", type=units.size, help="For example 25MiB, or 0.")
@click.option("--failed", is_flag=True, help="It gave a wrong result, or crashed.")
@click.option(
    "--max-workspace", metavar="SIZE", type=units.size, help="The limit that it was tuned under."
)
@click.option(
    "--source",
    default=default_source,
    help="Who measured. Defaults to $CONVCACHE_SOURCE, then the host name.",
)
@problem_options
def record(
    named: ProblemArgument,
    where: EnvironmentFilter,
    algorithm: AlgorithmArgument,
    seconds: float | None,
    workspace: int | None,
    failed: bool,
    max_workspace: int | None,
    source: str,
    as_json: bool,
) -> None:
    """Record one run of one algorithm or, with --failed, report that it failed."""
    cache = open_cache()
    environment = where.one_or_new(cache)
    algorithm = algorithm.within(cache, environment)
    run = Measurement(
        algorithm.numbered, name=algorithm.name, seconds=seconds, workspace=workspace, failed=failed
    )
    problem = named.one(cache, environment)
    results = Session.of(cache).record_batch(
        environment, [record_item(problem, [run])], source, max_workspace
    )
    for refusal in refusals(results):
        raise refusal

    changed, entry = results[0].changed, find_entry(cache, environment, problem)
    best = served_candidate(entry) if entry else None
    served = describe_candidate(best) if best else None
    verb = "Recorded" if changed else "Nothing new for"
    facts = {
        "environment": output.environment_json(environment),
        "fingerprint": problem.fingerprint.hex(),
        "changed": changed,
        "served": served,
    }
    text = f"{verb} {problem} in {environment}. It is served {served or 'nothing'}."
    if best and environment.library == MIOPEN and not best.HasField("workspace"):
        output.warn(f"MIOpen cannot be given {served} until you record it with its --workspace.")
    output.report(text, facts, as_json)
