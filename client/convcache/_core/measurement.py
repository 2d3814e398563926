"""What a tuner reports: measurements, or a bare config that is converted to measurements."""

from dataclasses import KW_ONLY, dataclass, field

from convcache._core import checks, limits
from convcache._core.checks import InvalidInputError
from convcache._core.fingerprint import normalize_problem
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn
from convcache.v1.service_pb2 import RecordItem

Identity = str | bytes | tuple[object, ...]


@dataclass(frozen=True)
class Measurement:
    """The result of running one algorithm on one problem.

    The algorithm is identified by `name` if that is set, else by `algorithm`, else by `native`.

    Raises:
        ValueError: All three are missing, or a field is invalid.
    """

    algorithm: dnn.AlgorithmProto | None = field(default=None, hash=False)
    """An `AlgorithmProto`, from `convcache.v1.dnn_pb2` or from TensorFlow."""
    _: KW_ONLY
    name: str = ""
    """The algorithm's name, such as that of a MIOpen solver."""
    seconds: float | None = None
    """The time of one run. None or 0 if it was not timed."""
    workspace: int | None = None
    """Bytes of workspace. None means `algorithm.workspace_size`, or else unknown (not zero)."""
    failed: bool = False
    """Whether it crashed or gave a wrong result. Leave out a run that ran out of memory."""
    native: bytes = b""
    """The framework's own record of the algorithm, returned unchanged as `Answer.native`."""

    def __post_init__(self) -> None:
        if self.algorithm is not None:
            # Tuners reuse one message in a loop, changing it as they go.
            own = checks.copy_of("algorithm", self.algorithm, dnn.AlgorithmProto)
            object.__setattr__(self, "algorithm", own)
        normalize_measurement(measurement_to_proto(self))


def measurement_to_proto(measurement: Measurement) -> pb.Measurement:
    seconds, workspace = measurement.seconds, measurement.workspace
    return pb.Measurement(
        algorithm=measurement.algorithm,
        name=checks.text("name", measurement.name),
        native=checks.instance("native", measurement.native, bytes),
        seconds=0 if seconds is None else checks.duration("seconds", seconds),
        workspace=None if workspace is None else checks.integer("workspace", workspace),
        outcome=pb.OUTCOME_FAILED if measurement.failed else pb.OUTCOME_OK,
    )


def as_candidate(run: pb.Measurement) -> pb.Candidate:
    """Returns the candidate that a run has timed, without its native bytes."""
    algorithm = run.algorithm if run.HasField("algorithm") else None
    return pb.Candidate(name=run.name, algorithm=algorithm, seconds=run.seconds)


def identity(candidate: pb.Measurement | pb.Candidate) -> Identity:
    """Returns the key under which reports of the same candidate are merged."""
    return candidate.name or algorithm_identity(candidate) or candidate.native


def algorithm_identity(owner: pb.Measurement | pb.Candidate | pb.Selector) -> Identity | None:
    if not owner.HasField("algorithm"):
        return None
    algorithm = owner.algorithm
    knobs = sorted(algorithm.tuning_knobs.items())
    return (algorithm.algo_id, algorithm.math_type, algorithm.is_cudnn_frontend, *knobs)


def normalize_item(item: RecordItem) -> None:
    """Checks an item in place, and turns its config, if any, into measurements."""
    checks.at_most("item", item.ByteSize(), limits.ENTRY_BYTES, "bytes")
    item.DiscardUnknownFields()
    with checks.within("problem"):
        normalize_problem(item.problem)

    checks.at_most("measurements", len(item.measurements), limits.CANDIDATES)
    checks.each("measurements", item.measurements[:], normalize_measurement)

    if item.HasField("config"):
        if item.measurements:
            raise InvalidInputError("config cannot be given together with measurements")
        with checks.within("config"):
            item.measurements.extend(_config_as_measurements(item.config))
        item.ClearField("config")


def normalize_measurement(measurement: pb.Measurement) -> None:
    """Checks a measurement in place, and moves `algorithm.workspace_size` to `workspace`."""
    check_description(measurement)
    check_run(measurement)
    algorithm = measurement.algorithm
    if algorithm.HasField("workspace_size"):
        size = checks.integer("algorithm.workspace_size", algorithm.workspace_size.value)
        if measurement.HasField("workspace") and measurement.workspace != size:
            raise InvalidInputError(
                f"algorithm.workspace_size is {size},"
                f" but the size given beside it is {measurement.workspace}"
            )
        measurement.workspace = size
        algorithm.ClearField("workspace_size")


def check_description(candidate: pb.Measurement | pb.Candidate) -> None:
    """Checks the fields that identify a candidate."""
    if not (candidate.name or candidate.HasField("algorithm") or candidate.native):
        raise InvalidInputError("algorithm, name or native is required")
    checks.text("name", candidate.name)
    checks.at_most("native", len(candidate.native), limits.NATIVE_BYTES, "bytes")
    checks.at_most("algorithm.tuning_knobs", len(candidate.algorithm.tuning_knobs), limits.KNOBS)


def check_run(run: pb.Measurement | pb.Sample) -> None:
    """Checks a run's time, workspace and outcome, and defaults the outcome to OK."""
    run.seconds = checks.duration("seconds", run.seconds)
    checks.integer("workspace", run.workspace)
    run.outcome = run.outcome or pb.OUTCOME_OK
    if run.outcome not in (pb.OUTCOME_OK, pb.OUTCOME_FAILED, pb.OUTCOME_OUT_OF_MEMORY):
        raise InvalidInputError(f"outcome {run.outcome} is not known")


def _config_as_measurements(config: dnn.AlgorithmConfigProto) -> list[pb.Measurement]:
    size = None
    if config.HasField("scratch_size"):
        size = checks.integer("scratch_size", config.scratch_size)
    if not config.HasField("algorithm") and (size or not config.HasField("algorithm_no_scratch")):
        raise InvalidInputError("algorithm is required")
    if config.algorithm_no_scratch.workspace_size.value:
        raise InvalidInputError("algorithm_no_scratch.workspace_size must be 0")

    measurements = []
    if config.HasField("algorithm"):
        measurements.append(pb.Measurement(algorithm=config.algorithm, workspace=size))
    if config.HasField("algorithm_no_scratch"):
        measurements.append(pb.Measurement(algorithm=config.algorithm_no_scratch, workspace=0))
    for measurement in measurements:
        normalize_measurement(measurement)

    first, *fallbacks = measurements
    if first.workspace and identity(first) in map(identity, fallbacks):
        raise InvalidInputError(
            f"algorithm_no_scratch is the same as algorithm, which needs {first.workspace} bytes"
        )
    return measurements
