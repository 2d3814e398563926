"""`convcache record`."""

import re

import click

from convcache._arguments import record_item
from convcache._cli import output, units
from convcache._cli.environment_options import Selection, environment_options
from convcache._cli.problem_options import (
    PROBLEM_HELP,
    PROBLEM_SETTINGS,
    Named,
    find_entry,
    problem_options,
)
from convcache._client import default_source
from convcache._connection import Connection, raise_refusal
from convcache._core import checks
from convcache._core.answer import served_candidate
from convcache._core.measurement import Measurement
from convcache._core.summary import describe_candidate
from convcache.v1.dnn_pb2 import AlgorithmProto


def _knob(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"k?(-?[0-9]{1,18})=(-?[0-9]{1,18})", text):
        return int(match[1]), int(match[2])
    raise click.BadParameter(f"{text!r} is not two whole numbers, as in 2=4")


@click.command(context_settings=PROBLEM_SETTINGS, epilog=PROBLEM_HELP)
@click.option("--name", default="", help="The algorithm's name. Give this, --algo-id or both.")
@click.option("--algo-id", type=int, help="The algorithm's number.")
@click.option("--knob", "knobs", metavar="N=VALUE", type=_knob, multiple=True)
@click.option("--tensor-ops", is_flag=True, help="Its math type is TENSOR_OP_MATH.")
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
@environment_options
@output.json_option
@click.pass_obj
def record(
    connection: Connection,
    named: Named,
    selection: Selection,
    name: str,
    algo_id: int | None,
    knobs: tuple[tuple[int, int], ...],
    tensor_ops: bool,
    seconds: float | None,
    workspace: int | None,
    failed: bool,
    max_workspace: int | None,
    source: str,
    as_json: bool,
) -> None:
    """Record one run of one algorithm."""
    algorithm = None
    if algo_id is not None:
        algorithm = AlgorithmProto(
            algo_id=checks.integer("--algo-id", algo_id, least=-1),
            tuning_knobs=dict(knobs),
            math_type=AlgorithmProto.TENSOR_OP_MATH if tensor_ops else AlgorithmProto.DEFAULT_MATH,
        )
    elif knobs or tensor_ops or not name:
        raise click.UsageError("give --name or --algo-id; --knob and --tensor-ops need --algo-id")
    run = Measurement(algorithm, name=name, seconds=seconds, workspace=workspace, failed=failed)

    environment = selection.one_or_new(connection)
    problem = named.one(connection, environment)
    items = [record_item(problem, [run])]
    [result] = connection.record(environment, items, checks.text("source", source), max_workspace)
    raise_refusal([result])

    entry = find_entry(connection, environment, problem)
    best = served_candidate(entry) if entry else None
    served = describe_candidate(best) if best else None
    if as_json:
        output.print_json(
            {
                "environment": output.environment_json(environment),
                "fingerprint": problem.fingerprint.hex(),
                "changed": result.changed,
                "served": served,
            }
        )
    else:
        verb = "Recorded" if result.changed else "Nothing new for"
        output.say(f"{verb} {problem} in {environment}. It is served {served or 'nothing'}.")
