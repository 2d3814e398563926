"""`convcache lookup`, `show` and `suggest`, which ask the cache about one problem."""

import math
from dataclasses import replace
from typing import Any

from rich.text import Text

from convcache import Client, Explanation
from convcache._cli import output
from convcache._cli.connecting import open_cache
from convcache._cli.options import (
    EnvironmentFilter,
    NoEnvironmentError,
    ProblemArgument,
    find_entry,
    max_workspace_option,
    problem_command,
    problem_options,
)
from convcache._core.answer import served_candidate, workspace_of
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._core.fingerprint import ID_DIGITS
from convcache._core.problem import Problem
from convcache._core.suggestion import Neighbour, Suggestion
from convcache._core.summary import NO_ALGO_ID, OPAQUE, describe_algorithm, describe_candidate
from convcache._display.explanation import describe_nearest, describe_tuning, status_of
from convcache._display.units import format_exact_size, format_seconds, format_size, printable
from convcache._formats.native import to_json
from convcache._session import Session
from convcache.v1 import cache_pb2 as pb

_BAR_WIDTH = 20
_OTHER_COLUMNS_WIDTH = 70
# Bars are cut at this multiple of the fastest time, so that one outlier does not flatten the rest.
_LONGEST_BAR = 5

_NEIGHBOURS_SHOWN = 5


@problem_command()
@max_workspace_option
@problem_options
def lookup(named: ProblemArgument, where: EnvironmentFilter, max_workspace: int | None) -> None:
    """Print the algorithm to run, or why there is none. A miss exits with 1."""
    cache = open_cache()
    try:
        environment = where.one(cache)
    except NoEnvironmentError as error:
        if not output.wants_json() or not named.problems:
            raise InvalidInputError(f"unknown environment: {error}") from None
        miss = Explanation(None, "unknown_environment", str(error), wants_tuning=True, entry=None)
        output.print_json([_answer_json(None, problem, miss) for problem in named.problems])
        raise SystemExit(1) from None

    results = [
        (problem, cache.explain(environment, problem, max_workspace=max_workspace))
        for problem in named.all(cache, environment)
    ]
    if output.wants_json():
        output.print_json([_answer_json(environment, *result) for result in results])
    else:
        for result in results:
            _print_answer(*result, max_workspace, environment.library)
    if any(explanation.miss for _, explanation in results):
        raise SystemExit(1)


def _print_answer(
    problem: Problem, explanation: Explanation, limit: int | None, library: str
) -> None:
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
    candidates = explanation.entry.candidates[:] if explanation.entry else []
    served = explanation.entry and served_candidate(explanation.entry, limit)
    fallback = explanation.entry and served_candidate(explanation.entry, max_workspace=0)
    output.say(f"  algorithm   {algorithm}", "green")
    output.say(f"  time        {format_seconds(answer.seconds)}")
    output.say(f"  workspace   {format_exact_size(answer.workspace)}")
    output.say(f"  no scratch  {describe_candidate(fallback) if fallback else 'none'}")
    for each in candidates:
        if each.pin_reason or (
            each != served and (each.pinned or (each.withheld and each is candidates[0]))
        ):
            note = f"{describe_candidate(each)} is {status_of(each, served, limit)}"
            output.say(f"  note        {note}", "yellow")
    if explanation.wants_tuning and explanation.entry:
        tuning = describe_tuning(explanation.entry, library)
        output.say(f"  note        {tuning}; a full search may find a faster algorithm", "dim")


def _answer_json(
    environment: Environment | None, problem: Problem, explanation: Explanation
) -> dict[str, Any]:
    answer = explanation.answer
    return output.problem_json(environment, problem) | {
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


@problem_command()
@max_workspace_option
@problem_options
def show(named: ProblemArgument, where: EnvironmentFilter, max_workspace: int | None) -> None:
    """Draw an entry's candidates, and say why each is served or not."""
    cache = open_cache()
    environment = where.one(cache)
    problems = named.all(cache, environment)
    entries = {problem: find_entry(cache, environment, problem) for problem in problems}
    found = {problem: entry for problem, entry in entries.items() if entry is not None}
    if output.wants_json():
        output.print_json(
            [_entry_json(environment, *pair, max_workspace) for pair in found.items()]
        )
    else:
        for problem, entry in found.items():
            _print_entry(environment, problem, entry, max_workspace)
    for problem in problems:
        if problem not in found:
            alike = Session.of(cache).bulk().with_shapes(environment, problem.to_proto())
            nearest = describe_nearest(problem.to_proto(), alike)
            output.warn(f"{problem}: not tuned in {environment}{nearest}")
    if len(found) < len(problems):
        raise SystemExit(1)


def _print_entry(
    environment: Environment, problem: Problem, entry: pb.Entry, limit: int | None
) -> None:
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


def _entry_json(
    environment: Environment, problem: Problem, entry: pb.Entry, limit: int | None
) -> dict[str, Any]:
    served = served_candidate(entry, limit)
    return output.problem_json(environment, problem) | {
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


@problem_command()
@max_workspace_option
@problem_options
def suggest(named: ProblemArgument, where: EnvironmentFilter, max_workspace: int | None) -> None:
    """Guess algorithms for a problem from similar ones. Take the first that applies.

    --version may name one that has no entries yet. With no guess, it exits with 1.
    """
    cache = open_cache()
    environment = where.one_or_unknown(cache)
    # XLA's own key for a problem that it has not compiled is unknown, and a guess needs none.
    problems = named.problems if environment.library == "xla" else []
    problems = problems or named.all(cache, environment)
    found = {p: cache.suggest(environment, p, max_workspace=max_workspace) for p in problems}
    if output.wants_json():
        output.print_json([_suggestions_json(environment, *pair) for pair in found.items()])
    else:
        for problem, suggestions in found.items():
            output.say(str(problem), "bold")
            if suggestions:
                _print_suggestions(environment, suggestions)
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


def _print_suggestions(environment: Environment, suggestions: list[Suggestion]) -> None:
    def row(guess: Suggestion) -> list[output.Cell]:
        is_here = guess.environment == environment
        origin = "this environment" if is_here else f"version {guess.environment.version!r}"
        confidence, workspace = f"{guess.confidence:.0%}", format_size(guess.estimated_workspace)
        return [_label(guess), confidence, workspace, len(guess.neighbours), origin]

    numbers = map(output.number_column, ("confidence", "workspace (estimate)", "neighbours"))
    output.print_table(["guess", *numbers, "from"], map(row, suggestions))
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


def _suggestions_json(
    environment: Environment, problem: Problem, suggestions: list[Suggestion]
) -> dict[str, Any]:
    return output.problem_json(environment, problem) | {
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
