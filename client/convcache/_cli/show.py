"""`convcache show`."""

import math
from typing import Any

import click
from rich.text import Text

from convcache._cli import output, units
from convcache._cli.environment_options import Selection, environment_options
from convcache._cli.lookup import max_workspace_option
from convcache._cli.problem_options import (
    PROBLEM_HELP,
    PROBLEM_SETTINGS,
    Named,
    find_entry,
    problem_options,
)
from convcache._connection import Connection
from convcache._core.answer import fits, served_candidate, workspace_of
from convcache._core.environment import Environment
from convcache._core.problem import Problem
from convcache._core.summary import describe_candidate
from convcache._core.tuning_limits import tuned_under
from convcache._formats.native import to_json
from convcache.v1 import cache_pb2 as pb

_BAR_WIDTH = 20
# Past this many times the fastest, a bar is cut, so that one slow candidate flattens no others.
_LONGEST_BAR = 5


@click.command(context_settings=PROBLEM_SETTINGS, epilog=PROBLEM_HELP)
@problem_options
@environment_options
@max_workspace_option
@output.json_option
@click.pass_obj
def show(
    connection: Connection,
    named: Named,
    selection: Selection,
    max_workspace: int | None,
    as_json: bool,
) -> None:
    """Draw an entry's candidates, and say why each is served or not."""
    environment = selection.one(connection)
    problems = named.all(connection, environment)
    entries = {problem: find_entry(connection, environment, problem) for problem in problems}
    found = {problem: entry for problem, entry in entries.items() if entry is not None}
    if as_json:
        output.print_json([_as_json(environment, *pair, max_workspace) for pair in found.items()])
    else:
        for problem, entry in found.items():
            _print(environment, problem, entry, max_workspace)
    for problem in problems:
        if problem not in found:
            output.warn(f"{problem}: not tuned in {environment}")
    if len(found) < len(problems):
        raise SystemExit(1)


def _print(environment: Environment, problem: Problem, entry: pb.Entry, limit: int | None) -> None:
    output.say(str(problem), "bold")
    output.say(f"{environment}, id {problem.fingerprint.hex()}, {_tuned_under(entry)}", "dim")
    served = served_candidate(entry, limit)
    times = [candidate.seconds for candidate in entry.candidates if candidate.seconds]
    longest = min(max(times), min(times) * _LONGEST_BAR) if times else 0
    output.print_table(
        ["algorithm", "time>", "!", "workspace>", "sources>", "status"],
        (
            [
                describe_candidate(candidate),
                units.format_seconds(candidate.seconds),
                _bar(candidate.seconds, longest, "green" if candidate == served else "blue"),
                units.format_size(workspace_of(candidate)),
                len(candidate.samples),
                _status(candidate, served, limit),
            ]
            for candidate in entry.candidates
        ),
    )


def _bar(seconds: float, longest: float, style: str) -> Text:
    encoding = output.console().encoding
    block = "\N{BLACK SQUARE}" if encoding.startswith("utf") else "#"
    if seconds > longest:
        return Text(block * (_BAR_WIDTH - 1) + ">", style)
    return Text(block * math.ceil(seconds / longest * _BAR_WIDTH) if seconds else "", style)


def _status(candidate: pb.Candidate, served: pb.Candidate | None, limit: int | None) -> str:
    if candidate == served:
        return "served"
    if candidate.withheld == pb.WITHHELD_FAILING:
        failed = sum(sample.outcome == pb.OUTCOME_FAILED for sample in candidate.samples)
        return f"withheld: failed for {failed} of {output.plural(len(candidate.samples), 'source')}"
    if served is None or not fits(candidate, limit):
        return "over the limit" if candidate.HasField("workspace") else "may not fit the limit"
    if not candidate.seconds:
        return "untimed" if served.seconds else "recorded later"
    if candidate.seconds <= served.seconds:
        return "within 3%, and came later"
    return f"{candidate.seconds / served.seconds:,.2f}x the time"


def _tuned_under(entry: pb.Entry) -> str:
    if not entry.HasField("tuned_under"):
        return "never tuned"
    limits = ["no limit" if x is None else units.format_size(x) for x in tuned_under(entry)]
    return "tuned under " + " and ".join(dict.fromkeys(limits))


def _as_json(
    environment: Environment, problem: Problem, entry: pb.Entry, limit: int | None
) -> dict[str, Any]:
    served = served_candidate(entry, limit)
    return {
        "environment": output.environment_json(environment),
        "problem": str(problem),
        "fingerprint": problem.fingerprint.hex(),
        "candidates": [
            {
                "algorithm": describe_candidate(candidate),
                "seconds": candidate.seconds or None,
                "workspace": workspace_of(candidate),
                "served": candidate == served,
                "status": _status(candidate, served, limit),
            }
            for candidate in entry.candidates
        ],
        "entry": to_json(entry),
    }
