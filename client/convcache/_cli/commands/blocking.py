"""`convcache block` and `unblock`."""

import difflib
from dataclasses import replace
from typing import Any

import click

from convcache import Client, Environment
from convcache._cli import output
from convcache._cli.connecting import open_cache
from convcache._cli.options import (
    AlgorithmArgument,
    EnvironmentFilter,
    algorithm_or_source_options,
    as_options,
    environment_options,
    reason_option,
)
from convcache._core.checks import InvalidInputError
from convcache._core.summary import describe_selector
from convcache._core.withholding import as_block, check_numbered, covering, holds_everywhere
from convcache._display.explanation import describe_block, describe_scope
from convcache._display.jobs import describe_hosts, describe_state
from convcache._display.units import plural
from convcache._formats.miopen.names import LIBRARY as MIOPEN
from convcache._formats.miopen.solvers import SOLVER_IDS
from convcache._session import Session
from convcache.v1 import cache_pb2 as pb
from convcache.v1.service_pb2 import BlockResponse

# People write "cuDNN", and a block on that library would match nothing.
_LIBRARIES = "cudnn", "miopen", "xla"
_COUNTS = "matching_entries", "serving_entries", "entries_with_no_alternative"

_everywhere_option = click.option(
    "--everywhere",
    is_flag=True,
    help="In every namespace, frozen ones too, and in environments that do not exist yet. It needs"
    " --library, and takes --device and --version.",
)


@click.command()
@algorithm_or_source_options
@_everywhere_option
@reason_option
@click.option("--dry-run", is_flag=True, help="Only say what the block would affect.")
@environment_options
@output.json_option
def block(
    where: EnvironmentFilter,
    algorithm: AlgorithmArgument | None,
    source: str,
    everywhere: bool,
    reason: str,
    dry_run: bool,
) -> None:
    """Stop an algorithm from running, in one environment or everywhere, and say what that affects.

    It matches by name, or by number together with any knobs that you give. With --source, it
    removes that source's samples from the whole namespace, and keeps them out.
    """
    cache = open_cache()
    if algorithm is None:
        _refuse_with_source(where, everywhere or bool(reason))
        removal = (
            cache.forget_source(source, dry_run=True) if dry_run else cache.block_source(source)
        )
        if not removal.samples:
            output.warn(f"{source!r} had no samples; `convcache sources` lists those that do.")
        lead = "Would remove" if dry_run else f"Blocked the source {source!r}, and removed"
        output.report_removal(lead, removal)
        return
    check_numbered(given := algorithm.selector(reason))
    environment = None if everywhere else where.one_or_new(cache)
    selector = _scoped(given, where, everywhere)
    if given.algorithm.math_type or "#TC" in given.name:
        output.warn(
            f"A block ignores the math type, so this blocks {describe_selector(selector)} both with"
            " and without tensor ops. To avoid only one of them, report it with `record --failed`."
        )
    found = Session.of(cache).block(environment, selector, dry_run=dry_run)
    if not found.matching_entries:
        _warn_of_no_match(selector, environment, found, dry_run)
        if everywhere:
            _warn_of_empty_scope(selector, cache.environments())
    if output.wants_json():
        output.print_json(_impact_json(found) | {"dry_run": dry_run})
        return
    output.say(
        f"{'Would block' if dry_run else 'Blocked'} {_describe(selector, environment)}. It is a"
        f" candidate in {output.entries(found.matching_entries)} and the answer in"
        f" {found.serving_entries:,}, and leaves {found.entries_with_no_alternative:,} with no"
        " alternative."
    )
    _print_frozen_copies(found, everywhere)
    if found.jobs:
        output.say(
            "These jobs have run it in the last 7 days. A running one keeps it until it restarts:"
        )
        headers = "job", "namespace", "state", output.fixed_column("last heard (UTC)"), "on"
        output.print_table(headers, map(_job_row, found.jobs))


@click.command()
@algorithm_or_source_options
@_everywhere_option
@environment_options
@output.json_option
def unblock(
    where: EnvironmentFilter, algorithm: AlgorithmArgument | None, source: str, everywhere: bool
) -> None:
    """Lift a block. Give the options that made it; `convcache environments` lists the blocks."""
    cache = open_cache()
    if algorithm is None:
        _refuse_with_source(where, everywhere)
        _unblock_source(cache, source)
        return
    environment = None if everywhere else where.one(cache)
    selector, session = _scoped(algorithm.selector(), where, everywhere), Session.of(cache)
    if not session.unblock(environment, selector):
        bulk = session.bulk()
        blocks = bulk.obeyed_blocks(environment) if environment else bulk.blocked_everywhere
        is_wider = not everywhere and any(map(holds_everywhere, blocks))
        advice = ". To lift one that holds everywhere, add --everywhere" if is_wider else ""
        raise InvalidInputError(
            f"there is no block on {_describe(selector, environment)}."
            f" The blocks there: {', '.join(map(describe_block, blocks)) or 'none'}{advice}"
        )
    output.report(f"Unblocked {_describe(selector, environment)}.", {"was_blocked": True})


def _scoped(given: pb.Selector, where: EnvironmentFilter, everywhere: bool) -> pb.Selector:
    if everywhere:
        if not where.library or where.tags:
            raise click.UsageError("--everywhere needs --library, and takes no --tag")
        library = where.library.lower() if where.library.lower() in _LIBRARIES else where.library
        scope = pb.Selector.Everywhere(library=library, device=where.device, version=where.version)
        given.everywhere.CopyFrom(scope)
    return as_block(given)


def _describe(selector: pb.Selector, environment: Environment | None) -> str:
    place = f"in {environment}" if environment else describe_scope(selector)
    return f"{describe_selector(selector)} {place}"


def _warn_of_no_match(
    selector: pb.Selector, environment: Environment | None, found: BlockResponse, dry_run: bool
) -> None:
    library = environment.library if environment else selector.everywhere.library
    if library == MIOPEN and selector.name not in SOLVER_IDS and not found.near:
        found.near.extend(difflib.get_close_matches(selector.name, SOLVER_IDS))
    near = f" Did you mean {' or '.join(found.near)}?" if found.near else ""
    stands = "" if dry_run else " The block stands for later entries; `convcache unblock` lifts it."
    place = environment or describe_scope(selector).removeprefix("everywhere in ")
    output.warn(f"No entry has {describe_selector(selector)} in {place}.{near}{stands}")


def _warn_of_empty_scope(selector: pb.Selector, known: list[Environment]) -> None:
    if known and not any(covering([selector], each) for each in known):
        alike = [each for each in known if each.library == selector.everywhere.library] or known
        names = dict.fromkeys(as_options(replace(each, tags={})) for each in alike[:20])
        output.warn(
            f"The block covers no environment of this namespace, which has: {'; '.join(names)}"
        )


def _print_frozen_copies(found: BlockResponse, everywhere: bool) -> None:
    listed = ", ".join(
        f"{x.namespace!r} ({output.entries(x.entries)})" for x in found.frozen_copies
    )
    copies = plural(len(found.frozen_copies), "frozen namespace")
    if listed and everywhere:
        output.say(f"The block overrides {copies}: {listed}.")
    elif listed:
        output.say(
            f"It is still served in {copies}: {listed}. --everywhere stops that too.", "yellow"
        )


def _job_row(job: pb.Job) -> list[output.Cell]:
    heard = f"{job.run.heard.ToDatetime():%Y-%m-%d %H:%M}"
    return [job.name, job.namespace, describe_state(job.run), heard, describe_hosts(job.run)]


def _impact_json(found: BlockResponse) -> dict[str, Any]:
    jobs = (
        {
            "name": x.name,
            "namespace": x.namespace,
            "state": describe_state(x.run),
            "hosts": x.run.hosts[:],
        }
        for x in found.jobs
    )
    return {name: getattr(found, name) for name in _COUNTS} | {
        "frozen_copies": {each.namespace: each.entries for each in found.frozen_copies},
        "jobs": list(jobs),
        "near": found.near[:],
    }


def _unblock_source(cache: Client, name: str) -> None:
    if not cache.unblock_source(name):
        blocked = ", ".join(Session.of(cache).bulk().blocked_sources) or "none"
        raise InvalidInputError(f"the source {name!r} is not blocked. Those that are: {blocked}")
    output.report(f"Unblocked the source {name!r}.", {"was_blocked": True})


def _refuse_with_source(where: EnvironmentFilter, has_more: bool) -> None:
    if has_more or not where.is_empty:
        raise click.UsageError(
            "--source covers the whole namespace, so it takes no environment, --everywhere or"
            " --reason"
        )
