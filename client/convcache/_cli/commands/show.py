"""`convcache show`."""

import math
from typing import Any

from rich.text import Text

from convcache._cli import output
from convcache._cli.connection import open_cache
from convcache._cli.options.environment import EnvironmentFilter, environment_options
from convcache._cli.options.problem import (
    ProblemArgument,
    find_entry,
    problem_command,
    problem_options,
)
from convcache._cli.options.units import max_workspace_option
from convcache._core.answer import served_candidate, workspace_of
from convcache._core.environment import Environment
from convcache._core.fingerprint import ID_DIGITS
from convcache._core.problem import Problem
from convcache._core.summary import describe_candidate
from convcache._display.explanation import describe_nearest, describe_tuning, status_of
from convcache._display.units import format_seconds, format_size, printable
from convcache._formats.native import to_json
from convcache._session import Session
from convcache.v1 import cache_pb2 as pb

_BAR_WIDTH = 20
_OTHER_COLUMNS_WIDTH = 70
# Bars are cut at this multiple of the fastest time, so that one outlier does not flatten the rest.
_LONGEST_BAR = 5


@problem_command()
@problem_options
@environment_options
@max_workspace_option
@output.json_option
def show(
    named: ProblemArgument,
    where: EnvironmentFilter,
    max_workspace: int | None,
    as_json: bool,
) -> None:
    """Draw an entry's candidates, and say why each is served or not."""
    cache = open_cache()
    environment = where.one(cache)
    problems = named.all(cache, environment)
    entries = {problem: find_entry(cache, environment, problem) for problem in problems}
    found = {problem: entry for problem, entry in entries.items() if entry is not None}
    if as_json:
        output.print_json([_as_json(environment, *pair, max_workspace) for pair in found.items()])
    else:
        for problem, entry in found.items():
            _print(environment, problem, entry, max_workspace)
    for problem in problems:
        if problem not in found:
            message = problem.to_proto()
            nearest = describe_nearest(
                message, Session.of(cache).bulk().with_shapes(environment, message)
            )
            output.warn(f"{problem}: not tuned in {environment}{nearest}")
    if len(found) < len(problems):
        raise SystemExit(1)


def _print(environment: Environment, problem: Problem, entry: pb.Entry, limit: int | None) -> None:
    output.say(str(problem), "bold")
    output.say(f"{environment}, id {problem.fingerprint.hex()[:ID_DIGITS]}", "dim")
    if problem.variant not in str(problem):
        output.say(f"variant: {problem.variant}", "dim")
    output.say(describe_tuning(entry, environment.library), "dim")
    served = served_candidate(entry, limit)
    times = [candidate.seconds for candidate in entry.candidates if candidate.seconds]
    longest = min(max(times), min(times) * _LONGEST_BAR) if times else 0
    names = [describe_candidate(candidate) for candidate in entry.candidates]
    # MIOpen's names are long. In a narrow terminal, each stands above its bar.
    stacked = max(map(len, names), default=0) + _OTHER_COLUMNS_WIDTH > output.console().width

    rows: list[list[output.Cell]] = []
    for name, candidate in zip(names, entry.candidates, strict=True):
        bar = _bar(candidate.seconds, longest, "green" if candidate == served else "blue")
        time, status = format_seconds(candidate.seconds), status_of(candidate, served, limit)
        workspace, sources = format_size(workspace_of(candidate)), len(candidate.samples)
        if stacked:
            label = Text("\n").join([Text(printable(name)), bar, Text(status, "dim")])
            rows.append([label, time, workspace, sources])
        else:
            rows.append([name, time, bar, workspace, sources, status])

    time_column, *sizes = map(output.number_column, ("time", "workspace", "sources"))
    if stacked:
        output.print_table(["algorithm", time_column, *sizes], rows)
    else:
        output.print_table(
            ["algorithm", time_column, output.fixed_column(""), *sizes, "status"], rows
        )


def _bar(seconds: float, longest: float, style: str) -> Text:
    encoding = output.console().encoding
    block = "\N{BLACK SQUARE}" if encoding.startswith("utf") else "#"
    if seconds > longest:
        return Text(block * (_BAR_WIDTH - 1) + ">", style)
    return Text(block * math.ceil(seconds / longest * _BAR_WIDTH) if seconds else "", style)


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
                "pinned": candidate.pinned,
                "status": status_of(candidate, served, limit),
            }
            for candidate in entry.candidates
        ],
        "entry": to_json(entry),
    }
