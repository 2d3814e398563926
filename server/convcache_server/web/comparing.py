"""The Compare page."""

import itertools
from typing import Any

import flask

from convcache._core.environment import version_order
from convcache._core.fingerprint import fingerprint
from convcache._display.explanation import block_changes, source_changes
from convcache.v1 import service_pb2 as rpc
from convcache_server.store import EnvironmentInfo
from convcache_server.web.guard import (
    ROWS,
    Pager,
    request_fields,
    services,
    visible_environments,
    visible_namespaces,
)

Pair = tuple[EnvironmentInfo, EnvironmentInfo]

_PROPOSALS = 5
# Checking whether a pair shares problems takes two queries.
_MAX_PAIRS_CHECKED = 200


def diff() -> str:
    """Compares two environments, by id, or two namespaces. With fewer, shows only the form."""
    envs, given = visible_environments(), flask.request.args
    request = rpc.DiffRequest(only_changed_winners=given.get("winners") == "on", every_change=True)
    names = list(dict.fromkeys(env.key.namespace for env in sorted(envs, key=_age)))
    names += (each for each in visible_namespaces() if each not in names)
    origins = {x.key.namespace: "" for x in envs if x.frozen}
    origins = {
        name: services().catalog.origin_of(name) for name in list(origins)[:_MAX_PAIRS_CHECKED]
    }
    facts: dict[str, Any] = {"envs": envs, "namespaces": names, "asked": request}
    if "before_namespace" in given:
        sides = given["before_namespace"], given.get("after_namespace")
        if not {*sides} <= {*names, None}:
            flask.abort(404)
        request.before.namespace = sides[0]
        request.after.namespace = sides[1] or (
            origins[sides[0]] if origins.get(sides[0]) in names else names[-1]
        )
        is_complete = "after_namespace" in given
    else:
        by_number = {str(env.id): env for env in envs}
        before, after, member = (
            (by_number.get(given[side]) or flask.abort(404)) if side in given else None
            for side in ("before", "after", "with")
        )
        pairs = [(before, after)] if before and after else _by_likeness(envs, member, origins)
        if not (is_complete := bool(before and after)):
            sharing = (p for p in pairs[:_MAX_PAIRS_CHECKED] if services().catalog.overlap(*p))
            facts["proposals"] = list(itertools.islice(sharing, _PROPOSALS))
        for pair in (facts.get("proposals") or pairs)[:1]:
            facts |= {"pair": pair, "blocks": [services().catalog.blocks(env.key) for env in pair]}
            first, second = (rpc.DiffRequest.Side(**request_fields(env)) for env in pair)
            request.MergeFrom(rpc.DiffRequest(before=first, after=second))
    if is_complete:
        facts |= _compare(envs, request)
    return flask.render_template("diff.html", **facts)


def _compare(envs: list[EnvironmentInfo], request: rpc.DiffRequest) -> dict[str, Any]:
    pager, by_key = Pager.requested(), {env.key: env for env in envs}
    comparison = services().comparisons.compare(request, pager.offset + ROWS)
    problems = comparison.problems(pager.offset, pager.offset + ROWS)
    differences = services().comparisons.describe(problems)
    rows = [
        (row, fingerprint(row.problem), by_key.get(pair.before), by_key.get(pair.after))
        for (pair, _), row in zip(problems, differences, strict=True)
        if row
    ]
    changed_blocks = [
        change
        for pair in comparison.pairs
        if all(side in by_key for side in pair)
        for change in block_changes(pair.after.environment, *map(services().catalog.blocks, pair))
    ]
    counts = comparison.counts
    pager = pager._replace(total=counts.total)
    sides = (
        services().catalog.blocked_sources(x.namespace) for x in (request.before, request.after)
    )
    return {
        "changed_sources": source_changes(*sides),
        "counts": counts,
        "rows": rows,
        "changed_blocks": changed_blocks,
        "pager": pager,
    }


def _by_likeness(
    envs: list[EnvironmentInfo], member: EnvironmentInfo | None, origins: dict[str, str]
) -> list[Pair]:
    """Returns pairs to compare, each with the older first. Consecutive versions come first."""

    def likeness(pair: Pair) -> tuple[bool, ...]:
        (one_name, one), (other_name, other) = (env.key for env in pair)
        same_library = one.library == other.library
        same_device = same_library and one.device == other.device
        return (
            same_device,
            same_library,
            one.tags == other.tags,
            one_name == other_name,
            one == other,
            origins.get(one_name) == other_name,
        )

    in_order = sorted(envs, key=_age)
    if member:
        older, newer = in_order[: in_order.index(member)], in_order[in_order.index(member) + 1 :]
        pairs = [(each, member) for each in reversed(older)] + [(member, each) for each in newer]
    else:
        in_order.sort(key=lambda env: (env.key.environment.library, env.key.environment.device))
        pairs = [
            (in_order[later - gap], in_order[later])
            for gap in range(1, min(len(envs), 20))
            for later in reversed(range(gap, len(envs)))
        ]
    return sorted(pairs, key=likeness, reverse=True)


def _age(env: EnvironmentInfo) -> tuple[bool, list[str | int]]:
    """Returns a sort key that puts older environments first. Frozen ones count as older."""
    return not env.frozen, version_order(env.key.environment.version)
