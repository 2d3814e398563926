"""`convcache jobs`."""

import itertools
import time
from collections import Counter
from typing import Any

import click

from convcache._cli import output
from convcache._cli.connecting import open_cache
from convcache._cli.options import age_type, find_job
from convcache._cli.output import fixed_column, number_column
from convcache._core.counts import as_dict
from convcache._core.environment import environment_from_proto
from convcache._core.fingerprint import ID_DIGITS
from convcache._core.summary import describe_candidate
from convcache._display.jobs import (
    describe_counts,
    describe_hosts,
    describe_seconds,
    describe_state,
    duration_or_nothing,
    outcomes_in,
)
from convcache._display.units import format_seconds, plural
from convcache._session import Session
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import GetJobResponse

_RUNS_SHOWN = 10


@click.command()
@click.argument("name", required=False)
@click.option(
    "--since", metavar="AGE", type=age_type, help="Only what ran in this time, as in 12h or 7d."
)
@output.limit_option(table_rows=20)
@output.json_option
def jobs(name: str | None, since: float | None, limit: int) -> None:
    """List the jobs that ran under `convcache run`, with what each gained.

    With a NAME, it shows that job's runs, why they missed, and its problems, the slowest first.
    """
    cache = open_cache()
    if since == 0:
        raise click.UsageError("--since must be above 0")
    if name is not None:
        _show(find_job(cache, name, limit or None), since)
        return
    found = Session.of(cache).bulk().jobs(since)
    shown = itertools.islice(found, limit or None)
    if output.wants_json():
        output.print_json_rows(map(_job_json, shown))
    elif rows := list(shown):
        outcomes = outcomes_in(job.run.counts for job in rows)
        headers = ["job", number_column("runs"), *_run_headers("last heard (UTC)", outcomes)]
        cells = ([job.name, job.runs, *_run_row(job.run, "heard", outcomes)] for job in rows)
        output.print_table(headers, cells)
        output.say("The counts are those of one run: a running one, or else the newest.", "dim")
        if next(found, None):
            output.warn(f"These are the latest {limit:,}. --limit 0 lists all.")
    else:
        output.say(f"No job has run in the namespace {cache.namespace!r}{' lately' * bool(since)}.")


def _show(found: GetJobResponse, since: float | None) -> None:
    job, oldest = found.job, time.time() - since if since else 0
    runs = [run for run in found.runs if run.heard.seconds >= oldest]
    if output.wants_json():
        problems = [_problem_json(found, each) for each in found.problems]
        output.print_json(
            _job_json(job) | {"history": list(map(_run_json, runs)), "problems": problems}
        )
        return
    worth = describe_seconds(job.counts)
    output.say(job.name, "bold")
    output.say(
        f"In {plural(job.runs, 'run')}: {describe_counts(job.counts)}{worth and f'; {worth}'}."
    )
    for run in runs:
        if run.state == pb.Run.STATE_NEEDS_RESTART:
            stale = ", ".join(run.stale_algorithms)
            output.say(f"Restart the run on {describe_hosts(run)}: it still runs {stale}.", "red")
    if shown := runs[:_RUNS_SHOWN]:
        outcomes = outcomes_in(run.counts for run in shown)
        rows = ([*_run_row(run, "began", outcomes), describe_hosts(run)] for run in shown)
        click.echo()
        output.print_table([*_run_headers("began (UTC)", outcomes), "on"], rows)
    if causes := sum((Counter(dict(run.causes)) for run in shown), Counter[str]()):
        click.echo()
        output.print_table(
            ["why these runs missed", number_column("problems")], causes.most_common()
        )
    _print_problems(found)


def _print_problems(found: GetJobResponse) -> None:
    for index, environment in enumerate(map(environment_from_proto, found.environments)):
        if uses := [each.use for each in found.problems if each.environment == index]:
            click.echo()
            output.say(str(environment), "bold")
            headers = fixed_column("id"), "problem", "last use", "algorithm", number_column("time")
            output.print_table(headers, map(_problem_row, uses))
    if len(found.problems) < found.total_problems:
        count = f"{len(found.problems):,} of {found.total_problems:,}"
        output.warn(f"These are the slowest {count} problems. --limit 0 lists all.")


def _problem_row(use: pb.ProblemUse) -> list[output.Cell]:
    if not use.fingerprint:
        return ["", "all of them", "pulled into a file"]
    row: list[output.Cell] = [use.fingerprint.hex()[:ID_DIGITS], use.problem, use.outcome]
    if use.HasField("algorithm"):
        row += describe_candidate(use.algorithm), format_seconds(use.algorithm.seconds)
    return row


def _run_headers(when: str, outcomes: list[str]) -> list[output.Header]:
    numbers = map(number_column, ("hosts", *outcomes, "saved", "searching", "waiting"))
    return [fixed_column(when), "state", *numbers]


def _run_row(run: pb.Run, when: str, outcomes: list[str]) -> list[output.Cell]:
    counts = run.counts
    seconds = counts.seconds_saved, counts.seconds_searching, counts.seconds_waiting
    return [
        f"{getattr(run, when).ToDatetime():%Y-%m-%d %H:%M}",
        describe_state(run),
        run.host_count,
        *(getattr(counts, each) for each in outcomes),
        *map(duration_or_nothing, seconds),
    ]


def _job_json(job: pb.Job) -> dict[str, Any]:
    run = _run_json(job.run)
    del run["hosts"], run["environments"]
    return {"name": job.name, "runs": job.runs, **as_dict(job.counts), "run": run}


def _run_json(run: pb.Run) -> dict[str, Any]:
    return {
        "state": describe_state(run),
        "began": run.began.ToJsonString(),
        "heard": run.heard.ToJsonString(),
        "hosts": run.hosts[:],
        "host_count": run.host_count,
        "launchers": run.launchers,
        **as_dict(run.counts),
        "causes": dict(Counter(dict(run.causes)).most_common()),
        "stale_algorithms": run.stale_algorithms[:],
        "environments": [
            output.environment_json(environment_from_proto(each.environment)) | as_dict(each.counts)
            for each in run.environments
        ],
    }


def _problem_json(found: GetJobResponse, problem: GetJobResponse.Problem) -> dict[str, Any]:
    environment, use = environment_from_proto(found.environments[problem.environment]), problem.use
    return {
        "environment": output.environment_json(environment),
        "problem": use.problem or None,
        "fingerprint": use.fingerprint.hex() or None,
        "outcome": use.outcome or "pulled",
        "algorithm": describe_candidate(use.algorithm) if use.HasField("algorithm") else None,
        "seconds": use.algorithm.seconds or None,
        "cause": use.cause or None,
    }
