"""Checks the SDK's arguments, so that bad input raises even when the server is down."""

from collections.abc import Iterable, Mapping, Sequence

from google.protobuf.message import Message

from convcache._core import checks
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._core.measurement import Measurement, measurement_to_proto, normalize_item
from convcache._core.problem import Problem
from convcache._core.summary import DTYPES, KINDS, OPAQUE
from convcache._core.withholding import check_selector
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn
from convcache.v1 import service_pb2 as rpc

Results = Iterable[Measurement] | Message
"""Measurements, or one bare `AlgorithmConfigProto`."""


def check_env_and_limit(environment: Environment, max_workspace: int | None) -> int | None:
    """Checks both arguments, and returns the workspace limit as a plain int or None."""
    if type(environment) is not Environment:  # Saves a call when the answer is in memory.
        checks.instance("env", environment, Environment)
    return None if max_workspace is None else checks.integer("max_workspace", max_workspace)


def problem_list(problems: Iterable[Problem]) -> list[Problem]:
    """Returns `problems` as a list, after checking the type of each."""
    if not isinstance(problems, Iterable):
        raise InvalidInputError(f"problems must be a list, not {type(problems).__name__}")
    return [p if type(p) is Problem else checks.instance("problem", p, Problem) for p in problems]


def record_items(
    pairs: Iterable[tuple[Problem, Results]],
) -> tuple[list[tuple[bytes, rpc.RecordItem]], InvalidInputError | None]:
    """Returns the fingerprint and item of each valid pair, and the first invalid pair's error."""
    if isinstance(pairs, Mapping) or not isinstance(pairs, Iterable):
        raise InvalidInputError("pairs must be a list of (problem, results)")
    items, errors = [], []
    for index, pair in enumerate(pairs):
        try:
            if not (isinstance(pair, Sequence) and len(pair) == 2):
                raise InvalidInputError("each of pairs must be (problem, results)")
            item = record_item(*pair)
            items.append((pair[0].fingerprint, item))
        except InvalidInputError as error:
            errors.append(InvalidInputError(f"{error} (pair {index})") if index else error)
    return items, errors[0] if errors else None


def entry_filter(
    kind: str, dtype: str, algorithm: str, fingerprint_prefix: str, pinned: bool, source: str
) -> rpc.EntryFilter:
    """Checks the filters of `Client.entries`, which take any spelling that `Problem` does."""
    if checks.text("kind", kind) not in ("", OPAQUE):
        kind = KINDS.name(KINDS.parse("kind", kind))
    if checks.text("dtype", dtype):
        dtype = DTYPES.name(DTYPES.parse("dtype", dtype))
    return rpc.EntryFilter(
        kind=kind,
        dtype=dtype,
        algorithm=checks.text("algorithm", algorithm),
        fingerprint_prefix=checks.text("fingerprint_prefix", fingerprint_prefix),
        pinned=bool(pinned),
        source=checks.text("source", source),
    )


def selector(algorithm: str | Message, reason: str = "") -> pb.Selector:
    """Returns a checked `Selector` for a name, an `AlgorithmProto` or a `Selector`."""
    if isinstance(algorithm, str):
        chosen = pb.Selector(name=checks.required_text("algorithm", algorithm))
    elif isinstance(algorithm, pb.Selector):
        chosen = checks.copy_of("algorithm", algorithm, pb.Selector)
    else:
        chosen = pb.Selector(algorithm=checks.copy_of("algorithm", algorithm, dnn.AlgorithmProto))
    chosen.reason = checks.text("reason", reason) or chosen.reason
    check_selector(chosen)
    return chosen


def record_item(problem: Problem, results: Results) -> rpc.RecordItem:
    """Returns a checked and normalized `RecordItem` for one problem's results."""
    item = rpc.RecordItem(problem=checks.instance("problem", problem, Problem).to_proto())
    if isinstance(results, Message):
        item.config.CopyFrom(checks.copy_of("results", results, dnn.AlgorithmConfigProto))
    elif isinstance(results, Iterable):
        for result in results:
            measurement = checks.instance("each of results", result, Measurement)
            item.measurements.append(measurement_to_proto(measurement))
    else:
        raise InvalidInputError(
            "results must be a list of Measurement, or an AlgorithmConfigProto,"
            f" not {type(results).__name__}"
        )
    normalize_item(item)
    return item
