"""Converts XLA's entries to record items, and stored entries back to XLA's.

A candidate's native bytes are XLA's entry without its key, time and failure, so fields that this
release does not know are preserved.
"""

from collections.abc import Callable
from typing import TypeVar

from google.protobuf.message import DecodeError

from convcache._core import checks
from convcache._core.answer import served_candidate
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._formats.xla import environments, keys
from convcache._xla import autotuning_pb2 as xla
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn
from convcache.v1.service_pb2 import RecordItem

LegacyEntry = xla.AutotuneResults.Entry
NewEntry = xla.AutotuneEntry
XlaEntry = LegacyEntry | NewEntry
ToMeasurement = Callable[[XlaEntry], pb.Measurement]
E = TypeVar("E", LegacyEntry, NewEntry)

_LONGEST_DURATION = 315_576_000_000


def to_item(theirs: XlaEntry, *, keeps_version: bool = False) -> tuple[Environment, RecordItem]:
    """Returns the environment of one of XLA's entries, and the item to record there.

    With `keeps_version`, the backend's version stays in the native bytes, for another environment.
    """
    native = type(theirs).FromString(theirs.SerializeToString())
    if isinstance(native, LegacyEntry):
        environment, problem, measurement = _take_legacy_key(native)
    else:
        environment, problem, measurement = _take_new_key(native)
        native.value.optimal_backend_version = environment.version if keeps_version else ""

    if (algorithm := algorithm_in(native)) is not None:
        if algorithm.HasField("workspace_size"):
            size = checks.integer("workspace_size", algorithm.workspace_size.value)
            measurement.workspace = max(size, measurement.workspace)
        # A cuDNN fusion's number is that of a plan, which a block on an engine must not match.
        # The new format does not say which is which.
        if isinstance(native, NewEntry) or keys.is_convolution(problem.variant):
            measurement.algorithm.CopyFrom(algorithm)
            measurement.algorithm.ClearField("workspace_size")
    measurement.native = native.SerializeToString(deterministic=True)
    return environment, RecordItem(problem=problem, measurements=[measurement])


def to_legacy(environment: Environment, entry: pb.Entry) -> LegacyEntry | None:
    """Returns the legacy entry for the served candidate, or None if XLA cannot express it."""
    served = served_candidate(entry)
    blank = LegacyEntry(result=xla.AutotuneResult(algorithm=dnn.AlgorithmProto()))
    theirs = _restore(entry, served, blank, keys.is_convolution(entry.problem.variant))
    if served is None or theirs is None:
        return None
    theirs.device, theirs.hlo = environments.device_string(environment), entry.problem.variant
    theirs.version = environments.entry_version(environment)
    if served.seconds:
        theirs.result.run_time.FromNanoseconds(round(min(served.seconds, _LONGEST_DURATION) * 1e9))
    if theirs.result.scratch_bytes:
        theirs.result.scratch_bytes = served.workspace
    return theirs


def to_new(environment: Environment, entry: pb.Entry) -> NewEntry | None:
    """Returns the new-format entry for the served candidate, or None if XLA cannot express it."""
    if " " in entry.problem.variant:
        return None  # It is HLO text, where XLA would look for a hash.
    blank = new_entry(xla.CUDNN, dnn.AlgorithmProto())
    may_be_convolution = not any(candidate.native for candidate in entry.candidates)
    theirs = _restore(entry, served_candidate(entry), blank, may_be_convolution)
    if theirs is not None:
        set_new_key(theirs, environment, entry.problem.variant)
    return theirs


def new_entry(backend: xla.Backend.ValueType, algorithm: dnn.AlgorithmProto) -> NewEntry:
    config = xla.Config(backend=backend, backend_config=xla.BackendConfig(algorithm=algorithm))
    return NewEntry(value=xla.AutotuneValue(optimal_config=config))


def set_new_key(theirs: NewEntry, environment: Environment, hlo_fingerprint: str) -> None:
    target = theirs.key.target
    target.device, target.hlo_fingerprint = environments.target(environment), hlo_fingerprint
    target.explicit_version = environments.explicit(environment)
    value = theirs.value
    value.optimal_backend_version = value.optimal_backend_version or environment.version


def algorithm_in(theirs: XlaEntry) -> dnn.AlgorithmProto | None:
    if isinstance(theirs, NewEntry):
        config = theirs.value.optimal_config.backend_config
        return config.algorithm if config.HasField("algorithm") else None
    if theirs.result.HasField("algorithm"):
        return theirs.result.algorithm
    # On ROCm the algorithm is packed in an Any.
    packed = theirs.result.other.config
    if packed.type_url.endswith(".AlgorithmProto"):
        return _parse(dnn.AlgorithmProto, packed.value)
    return None


def _take_legacy_key(native: LegacyEntry) -> tuple[Environment, pb.Problem, pb.Measurement]:
    if not (native.device and native.hlo and native.HasField("result")):
        raise InvalidInputError("an entry needs a device, an hlo and a result")
    environment = environments.legacy(native.device, checks.integer("version", native.version))
    problem, result = keys.parse_key(native.hlo), native.result
    measurement = pb.Measurement(
        seconds=result.run_time.seconds + result.run_time.nanos / 1e9,
        workspace=result.scratch_bytes or None,
        outcome=pb.OUTCOME_FAILED if result.HasField("failure") else pb.OUTCOME_OK,
    )
    native.device, native.hlo, native.version = "", "", 0
    result.ClearField("run_time")
    result.ClearField("failure")
    return environment, problem, measurement


def _take_new_key(native: NewEntry) -> tuple[Environment, pb.Problem, pb.Measurement]:
    target, value = native.key.target, native.value
    if not (target.device and target.hlo_fingerprint and value.HasField("optimal_config")):
        raise InvalidInputError("an entry needs a device, an hlo_fingerprint and an optimal_config")
    version = value.optimal_backend_version
    environment = environments.new(target.device, version, target.explicit_version)
    problem = pb.Problem(variant=target.hlo_fingerprint)
    target.device = target.explicit_version = target.hlo_fingerprint = ""
    return environment, problem, pb.Measurement()


def _restore(
    entry: pb.Entry, served: pb.Candidate | None, blank: E, may_be_blank: bool
) -> E | None:
    """Returns XLA's entry for the served candidate, without its key."""
    if served is None or not entry.problem.variant:
        return None
    if served.native:
        theirs = _parse(type(blank), served.native)
        algorithm = None if theirs is None else algorithm_in(theirs)
    else:
        # A pin added it. XLA would run it with no workspace if that were unknown.
        if not (served.HasField("algorithm") and served.HasField("workspace")):
            return None
        siblings = (_parse(type(blank), candidate.native) for candidate in entry.candidates)
        numbered = (s for s in siblings if s is not None and algorithm_in(s) is not None)
        theirs = next(numbered, blank if may_be_blank else None)
        algorithm = checks.copy_of("algorithm", served.algorithm, dnn.AlgorithmProto)

    if theirs is not None and algorithm is not None:
        if served.HasField("workspace"):
            algorithm.workspace_size.value = served.workspace
        _set_algorithm(theirs, algorithm)
    return theirs


def _set_algorithm(theirs: XlaEntry, algorithm: dnn.AlgorithmProto) -> None:
    if (slot := algorithm_in(theirs)) is None:
        return
    # Until May 2025, XLA needed this flag to read the number as an engine. No command sets it.
    algorithm.is_cudnn_frontend |= slot.is_cudnn_frontend
    serialized = algorithm.SerializeToString(deterministic=True)
    if isinstance(theirs, LegacyEntry) and theirs.result.HasField("other"):
        theirs.result.other.config.value = serialized
    else:
        slot.ParseFromString(serialized)


def _parse(kind: type[checks.M], serialized: bytes) -> checks.M | None:
    """Returns the parsed message, or None: any client can record any native bytes."""
    try:
        return kind.FromString(serialized)
    except DecodeError:
        return None
