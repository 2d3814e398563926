"""The Suggest RPC. Suggestions are neither stored nor counted as look-ups."""

import operator
from collections.abc import Iterable
from itertools import takewhile

from convcache._core import checks, limits
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment, environment_to_proto, version_order
from convcache._core.guessing import Guesser
from convcache._core.position import position
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc
from convcache_server.service.requests import env_key_of, key_of, limit_of, refusal
from convcache_server.store import EnvironmentKey, Store

_MAX_VERSIONS = 4


def suggest(store: Store, request: rpc.SuggestRequest) -> rpc.SuggestResponse:
    checks.at_most("problems", len(request.problems), limits.SUGGEST_ITEMS)
    env_key, limit = env_key_of(request), limit_of(request)
    with store.read() as tables:
        others = other_versions(env_key.environment, tables.environments.versions(env_key))
    env_keys = [env_key, *(env_key._replace(environment=e) for e in others[:_MAX_VERSIONS])]
    results = (_result(store, problem, env_keys, limit) for problem in request.problems)
    fitting = next(limits.batches(results, rpc.SuggestResult.ByteSize), ())
    return rpc.SuggestResponse(results=fitting)


def _result(
    store: Store, problem: pb.Problem, env_keys: list[EnvironmentKey], limit: int | None
) -> rpc.SuggestResult:
    """Consults the requested environment, which comes first, and then its other versions."""
    try:
        key = key_of(problem)
    except InvalidInputError as error:
        return rpc.SuggestResult(error=refusal(error))
    if (where := position(problem)) is None:
        return rpc.SuggestResult()

    guesser = Guesser(problem, limit)
    found: list[pb.Suggestion] = []
    for env_key in env_keys:
        is_same = env_key == env_keys[0]
        with store.reading(env_key) as contents:
            guesser.blocks += (b for b in contents.obeyed_blocks if is_same or b.name)
            # Load its own entry too: many with equal shapes could push it off the list.
            guesser.rule_out(contents.entries.load([key]).values())
            nearest = contents.aggregates.nearest(where)
        for suggestion in guesser.guess(nearest, same_version=is_same):
            suggestion.environment.CopyFrom(environment_to_proto(env_key.environment))
            found.append(suggestion)
        if found and nearest and not is_same:  # Further versions would mostly repeat this one.
            break
    return rpc.SuggestResult(suggestions=found[: limits.SUGGESTIONS])


def other_versions(environment: Environment, known: Iterable[Environment]) -> list[Environment]:
    """Returns the environments that differ from this one only in version, closest first.

    A longer common version prefix is closer. After that, fewer versions in between is closer.
    """
    siblings = {other for other in known if other.tags == environment.tags} | {environment}
    in_order = sorted(siblings, key=lambda each: (version_order(each.version), each.version))
    places, ours = {each: n for n, each in enumerate(in_order)}, version_order(environment.version)

    def remoteness(other: Environment) -> tuple[int, int]:
        shared = takewhile(bool, map(operator.eq, ours, version_order(other.version)))
        return -sum(shared), abs(places[other] - places[environment])

    return sorted((other for other in in_order if other != environment), key=remoteness)
