"""The commands that change the cache by hand: they record, override, freeze or delete."""

import difflib
from datetime import timedelta

import click

from convcache import Client
from convcache._arguments import record_item
from convcache._cli import output
from convcache._cli.connecting import open_cache
from convcache._cli.options import (
    AlgorithmArgument,
    EnvironmentFilter,
    ProblemArgument,
    age_type,
    algorithm_options,
    count_entries,
    environment_options,
    find_entry,
    optional_problem_options,
    problem_command,
    problem_options,
    reason_option,
    seconds_type,
    size_type,
)
from convcache._client import default_source
from convcache._core.answer import served_candidate
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._core.measurement import Measurement
from convcache._core.pins import matching
from convcache._core.spellings import number_in, read_selector
from convcache._core.summary import describe_algorithm, describe_candidate, describe_selector
from convcache._display.explanation import describe_removal
from convcache._display.units import plural, printable
from convcache._errors import refusals
from convcache._formats.miopen.names import LIBRARY as MIOPEN
from convcache._formats.xla.environments import LIBRARY as XLA
from convcache._session import Session
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import Removal

# Older than any entry, and still within what a timedelta holds.
_MAX_AGE = timedelta(days=10**8)

# It has no short form, since a driver line has a -y of its own.
_yes_option = click.option("--yes", is_flag=True, help="Do not ask.")


@problem_command()
@algorithm_options
@click.option("--time", "seconds", metavar="TIME", type=seconds_type, help="For example 41us.")
@click.option("--workspace", metavar="SIZE", type=size_type, help="For example 25MiB, or 0.")
@click.option(
    "--failed",
    is_flag=True,
    help="It gave a wrong result, or crashed. It is withheld until `clear-reports`.",
)
@click.option(
    "--max-workspace", metavar="SIZE", type=size_type, help="The limit that it was tuned under."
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
) -> None:
    """Record one run of one algorithm or, with --failed, report that it failed."""
    cache = open_cache()
    environment = where.one_or_new(cache)
    problem = named.one(cache, environment)
    algorithm = _as_recorded(
        algorithm, environment, before := find_entry(cache, environment, problem)
    )
    run = Measurement(
        algorithm.numbered, name=algorithm.name, seconds=seconds, workspace=workspace, failed=failed
    )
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
    if failed and entry:
        text = _describe_report(before, entry, f"{problem} in {environment}")
        text += f" Jobs now get {served or 'nothing'}."
    if best and environment.library == MIOPEN and not best.HasField("workspace"):
        output.warn(f"MIOpen cannot be given {served} until you record it with its --workspace.")
    if failed and not best and environment.library == XLA:
        output.warn("XLA will tune it again, and may pick the same engine. Block that engine too.")
    output.report(text, facts)


@problem_command()
@algorithm_options
@click.option(
    "--workspace", metavar="SIZE", type=size_type, help="To pin an --algo-id that the entry lacks."
)
@reason_option
@problem_options
def pin(
    named: ProblemArgument,
    where: EnvironmentFilter,
    algorithm: AlgorithmArgument,
    workspace: int | None,
    reason: str,
) -> None:
    """Serve one candidate ahead of the others, wherever it fits and is not withheld."""
    cache = open_cache()
    environment = where.one_or_new(cache)
    selector = algorithm.selector(reason)
    if workspace is not None:
        if (numbered := number_in(selector.name)) is not None:
            selector.algorithm.CopyFrom(numbered)
        if selector.name:
            raise click.UsageError("--workspace needs --algo-id; to add a name, record it first")
        selector.algorithm.workspace_size.value = workspace
    problem = named.one(cache, environment)
    answer = cache.pin(environment, problem, selector)
    served = answer and (answer.name or describe_algorithm(answer.config.algorithm))
    pin_is_served = bool(answer and answer.pinned)
    text = f"Pinned {served if pin_is_served else describe_selector(selector)} for {problem}."
    if not pin_is_served:
        text += f" It is withheld, so {served or 'nothing'} is served."
    output.report(text, {"served": served, "pin_is_served": pin_is_served})


@problem_command()
@problem_options
def unpin(named: ProblemArgument, where: EnvironmentFilter) -> None:
    """Remove an entry's pin."""
    cache = open_cache()
    environment = where.one(cache)
    problem = named.one(cache, environment)
    was = cache.unpin(environment, problem)
    text = f"Unpinned {problem}." if was else f"{problem} had no pin."
    output.report(text, {"was_pinned": was})


@problem_command("clear-reports")
@problem_options
def clear_reports(named: ProblemArgument, where: EnvironmentFilter) -> None:
    """Take back the reports of wrong results on an entry, so that it may serve those again."""
    cache = open_cache()
    environment = where.one(cache)
    count = cache.clear_reports(environment, problem := named.one(cache, environment))
    output.report(f"Cleared {plural(count, 'report')} on {problem}.", {"reports": count})


@click.command()
@click.argument("name")
@output.json_option
def freeze(name: str) -> None:
    """Copy the namespace into a new one, NAME, that never changes."""
    cache = open_cache()
    count = cache.freeze(name)
    output.report(
        f"Froze {output.entries(count)} of {cache.namespace!r} as {name!r}.",
        {"namespace": name, "entries": count},
    )


@problem_command()
@click.option("--all", "everything", is_flag=True, help="In place of a PROBLEM.")
@click.option(
    "--source", help="In place of a PROBLEM: only this source's samples, wherever they are."
)
@click.option("--dry-run", is_flag=True, help="Only count.")
@_yes_option
@optional_problem_options
def forget(
    named: ProblemArgument | None,
    everything: bool,
    source: str | None,
    dry_run: bool,
    where: EnvironmentFilter,
    yes: bool,
) -> None:
    """Delete one entry, or all of an environment's, so that they are tuned again. Blocks stay.

    With --source it removes that source's samples from every matching environment, and ranks again.
    """
    cache = open_cache()
    # An unset shell variable must not turn one entry into all.
    if everything + (named is not None) + (source is not None) != 1:
        raise click.UsageError("give either a PROBLEM or --all or --source")
    if source is not None:
        _forget_source(cache, where, source, dry_run, yes)
        return
    environment = where.one(cache)
    if named:
        problems = named.all(cache, environment)
        stored = [p for p in problems if find_entry(cache, environment, p)]
        count = len(stored)
    else:
        stored, count = None, count_entries(cache, [environment])
    if dry_run:
        output.report(f"Would delete {output.entries(count)}.", {"entries": count})
        return
    if count:
        _confirm(f"Delete {'' if named else 'all '}{output.entries(count)} of {environment}?", yes)
    count = cache.forget(environment, stored) if count or not named else 0
    output.report(f"Deleted {output.entries(count)}.", {"entries": count})


@click.command()
@click.option(
    "--unused-for",
    "seconds",
    metavar="AGE",
    type=age_type,
    required=True,
    help="For example 90d or 12h.",
)
@click.option("--dry-run", is_flag=True, help="Only count.")
@environment_options
@_yes_option
@output.json_option
def prune(where: EnvironmentFilter, seconds: float, dry_run: bool, yes: bool) -> None:
    """Delete the entries that were not looked up or changed recently.

    It covers every matching environment of this namespace. An entry stays if it has a pin, or a
    report of a wrong result.
    """
    cache = open_cache()
    environments = cache.environments() if where.is_empty else where.all(cache)
    if not environments:  # It is no error, since a scheduled prune may come before the first job.
        output.warn(f"The namespace {cache.namespace!r} is empty.")
    age = timedelta(seconds=min(seconds, _MAX_AGE.total_seconds()))
    count = sum(cache.prune(age, env=each, dry_run=True) for each in environments)
    if count and not dry_run:
        _confirm(f"Delete {output.entries(count)} of {cache.namespace!r}?", yes)
        count = sum(cache.prune(age, env=each) for each in environments)
    text = f"{'Would delete' if dry_run else 'Deleted'} {output.entries(count)}."
    output.report(text, {"entries": count, "dry_run": dry_run})


@click.command("delete-namespace")
@click.argument("name")
@_yes_option
@output.json_option
def delete_namespace(name: str, yes: bool) -> None:
    """Delete the namespace NAME with all that it holds, even if it is frozen."""
    cache = open_cache()
    found = next((info for info in cache.namespaces() if info.name == name), None)
    if found is None:
        raise InvalidInputError(
            f"there is no namespace {name!r}; `convcache namespaces` lists them"
        )
    kind = "frozen namespace" if found.frozen else "namespace"
    _confirm(f"Delete the {kind} {name!r} and its {output.entries(found.entries)}?", yes)
    count = cache.delete_namespace(name)
    output.report(f"Deleted {name!r} and {output.entries(count)}.", {"entries": count})


def _forget_source(
    cache: Client, where: EnvironmentFilter, name: str, dry_run: bool, yes: bool
) -> None:
    environments = [None] if where.is_empty else where.all(cache)

    def remove(*, dry_run: bool) -> Removal:
        parts = [cache.forget_source(name, env=each, dry_run=dry_run) for each in environments]
        return Removal(**{count: sum(getattr(p, count) for p in parts) for count in output.REMOVED})

    removal = remove(dry_run=True)
    if not removal.samples:
        output.warn(f"{name!r} has no samples; `convcache sources` lists those that do.")
    elif not dry_run:
        _confirm(f"Remove {describe_removal(removal)}?", yes)
        removal = remove(dry_run=False)
    output.report_removal("Would remove" if dry_run else "Removed", removal, dry_run=dry_run)


def _describe_report(before: pb.Entry | None, entry: pb.Entry, place: str) -> str:
    """Says what the reports of wrong results withhold, and warns if this one may be a typo."""
    known = [describe_candidate(each) for each in (before.candidates if before else ())]
    withheld = [describe_candidate(each) for each in entry.candidates if each.wrong_result_from]
    for name in (each for each in withheld if known and each not in known):
        near = difflib.get_close_matches(name, known, 1, cutoff=0)
        output.warn(
            f"{name} was no candidate of this entry. Did you mean {near[0]}?"
            " `convcache clear-reports` takes the report back."
        )
    return f"Withheld {', '.join(withheld)} for {place}." if withheld else f"Recorded {place}."


def _as_recorded(
    given: AlgorithmArgument, environment: Environment, entry: pb.Entry | None
) -> AlgorithmArgument:
    """Reads a name as the entry's one candidate that it spells, or else as an engine's number."""
    if given.numbered is not None:
        return given
    spelled = read_selector(given.name)
    found = matching(entry, pb.Selector(name=given.name)) if entry else []
    if len(found) == 1:
        return AlgorithmArgument(found[0].name, None if found[0].name else found[0].algorithm)
    if spelled.name or not (found or environment.library in ("cudnn", "xla")):
        return given
    return AlgorithmArgument("", spelled.algorithm)


def _confirm(question: str, yes: bool) -> None:
    try:
        if yes or click.confirm(printable(question), err=True):
            return
    except click.Abort:
        click.echo(err=True)
    raise click.ClickException("nothing was deleted. To delete without being asked, add --yes")
