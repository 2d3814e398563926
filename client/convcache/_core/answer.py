"""Chooses the candidate that a look-up serves, and reads the answers in a reply."""

from collections.abc import Callable, Sequence

from convcache._core.columns_pb2 import ConfigColumn, ResultColumns
from convcache._core.summary import NO_ALGO_ID
from convcache._core.tuning_limits import wants_tuning
from convcache._core.withholding import is_failing, withhold
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import dnn_pb2 as dnn
from convcache.v1 import service_pb2 as rpc

_parse_config = dnn.AlgorithmConfigProto.FromString


class Answer:
    """The algorithm that a look-up returns. Immutable, hashable and picklable."""

    # A batch creates thousands of answers and most callers read one field, so parsing is lazy.
    __slots__ = ("_config", "_parsed", "_serialized", "_wants_tuning")

    def __init__(self, serialized: bytes, config: bytes, wants_tuning: bool = False) -> None:
        self._serialized = serialized
        self._config = config
        self._wants_tuning = wants_tuning
        self._parsed: pb.Answer | None = None

    @property
    def config(self) -> dnn.AlgorithmConfigProto:
        """The algorithm, its workspace and a fallback that needs none. Each read is a copy."""
        return _parse_config(self._config)

    @property
    def name(self) -> str:
        """The algorithm's name, or an empty string if it has none."""
        return self._message().name

    @property
    def seconds(self) -> float | None:
        """The algorithm's median time, or None if it was never timed."""
        return self._message().seconds or None

    @property
    def workspace(self) -> int | None:
        """The workspace that the algorithm needs, in bytes, or None if that is unknown."""
        return scratch_size_of(self._message())

    @property
    def native(self) -> bytes:
        """The framework's own record of the algorithm, as passed to `Measurement`."""
        return self._message().native

    @property
    def pinned(self) -> bool:
        """Whether the algorithm is served because of a pin."""
        return self._message().pinned

    def __eq__(self, other: object) -> bool:
        # Compares parsed messages, since the knobs may be serialized in any order.
        return self._message() == other._message() if isinstance(other, Answer) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._message().SerializeToString(deterministic=True))

    def __repr__(self) -> str:
        fields = ("name", "seconds", "workspace", "native", "pinned")
        return f"Answer({', '.join(f'{field}={getattr(self, field)!r}' for field in fields)})"

    def __reduce__(self) -> tuple[object, ...]:
        return Answer, (self._serialized, self._config)

    def _message(self) -> pb.Answer:
        if self._parsed is None:
            self._parsed = pb.Answer.FromString(self._serialized)
        return self._parsed


def is_provisional(answer: Answer) -> bool:
    """Returns whether the answer's problem still wanted tuning when it was served."""
    return answer._wants_tuning


def answer_in(result: rpc.LookupResult) -> Answer | None:
    """Returns the answer in a look-up's result, or None on a miss."""
    if not result.HasField("answer"):
        return None
    answer = result.answer
    return Answer(
        answer.SerializeToString(), answer.config.SerializeToString(), result.wants_tuning
    )


def look_up(entry: pb.Entry, max_workspace: int | None = None) -> rpc.LookupResult:
    """Returns what an entry serves under a workspace limit, and whether it wants tuning."""
    served = served_candidate(entry, max_workspace)
    result = rpc.LookupResult(tuning_seconds=entry.tuning_seconds)
    if served is None:
        result.miss = _why_missed(entry)
        is_untuned = wants_tuning(entry, max_workspace, has_answer=False)
        result.wants_tuning = is_untuned or has_new_block(entry, max_workspace)
        return result

    # No tuning could displace a pin.
    result.wants_tuning = not served.pinned and wants_tuning(entry, max_workspace, has_answer=True)
    answer = result.answer
    answer.name, answer.native = served.name, served.native
    answer.seconds, answer.pinned = served.seconds, served.pinned
    answer.pin_reason = served.pin_reason
    _fill(answer.config.algorithm, served)
    if served.HasField("workspace"):
        answer.config.scratch_size = served.workspace
    if fallback := served_candidate(entry, max_workspace=0):
        _fill(answer.config.algorithm_no_scratch, fallback)
    return result


def look_up_serialized(
    entry: bytes, blocks: Sequence[pb.Selector], max_workspace: int | None
) -> rpc.LookupResult:
    """Returns what a server with these blocks would serve from a serialized entry."""
    parsed = pb.Entry.FromString(entry)
    withhold(parsed, blocks)
    return look_up(parsed, max_workspace)


def served_candidate(entry: pb.Entry, max_workspace: int | None = None) -> pb.Candidate | None:
    """Returns the pinned or else best candidate among those that fit and are not withheld."""
    first = None
    for candidate in entry.candidates[:]:
        could_win = first is None or candidate.pinned
        if could_win and not candidate.withheld and fits(candidate, max_workspace):
            first = candidate
    return first


def has_new_block(entry: pb.Entry, max_workspace: int | None = None) -> bool:
    """Returns whether a candidate that fits is blocked, and nobody has tuned the problem since."""
    blocked = (c for c in entry.candidates[:] if c.withheld == pb.WITHHELD_BLOCKED)
    return any(fits(c, max_workspace) and not c.tuned_since_block for c in blocked)


def without_blocks(
    entry: pb.Entry, is_lifted: Callable[[pb.Candidate], object]
) -> pb.Candidate | None:
    """Returns the candidate that an entry would serve if the blocks on some were lifted."""
    usable = (
        c for c in entry.candidates[:] if not c.withheld or (is_lifted(c) and not is_failing(c))
    )
    return max(usable, key=lambda candidate: candidate.pinned, default=None)


def is_overridden(entry: pb.Entry) -> bool:
    """Returns whether a pin, a block or failures keep the first candidate from being served."""
    candidates = entry.candidates[:]
    return bool(candidates) and served_candidate(entry) != candidates[0]


def fits(candidate: pb.Candidate, max_workspace: int | None) -> bool:
    """Returns whether a candidate is within the limit. An unknown workspace fits no limit."""
    if max_workspace is None:
        return True
    return candidate.HasField("workspace") and candidate.workspace <= max_workspace


def workspace_of(owner: pb.Candidate | pb.Measurement | pb.Sample) -> int | None:
    return owner.workspace if owner.HasField("workspace") else None


def scratch_size_of(answer: pb.Answer) -> int | None:
    return answer.config.scratch_size if answer.config.HasField("scratch_size") else None


def _why_missed(entry: pb.Entry) -> rpc.Miss.ValueType:
    if entry.candidates and all(candidate.withheld for candidate in entry.candidates):
        return rpc.MISS_ALL_WITHHELD
    if entry.candidates or entry.HasField("tuned_under"):
        return rpc.MISS_NOTHING_FITS
    return rpc.MISS_NOT_TUNED


def _fill(algorithm: dnn.AlgorithmProto, candidate: pb.Candidate) -> None:
    if candidate.HasField("algorithm"):
        algorithm.CopyFrom(candidate.algorithm)
    else:
        algorithm.algo_id = NO_ALGO_ID
    if candidate.HasField("workspace"):
        algorithm.workspace_size.value = candidate.workspace


def as_reply(result: rpc.LookupResult) -> bytes:
    """Returns a serialized response with one result. Concatenated, these form one response."""
    return rpc.LookupResponse(results=[result]).SerializeToString()


class Reply:
    """A LookupResponse whose fields are parsed as columns, which is faster for large batches."""

    def __init__(self, serialized: bytes) -> None:
        self._serialized = serialized
        self._columns = columns = ResultColumns.FromString(serialized).results
        self.is_all_hits = not (columns.misses or columns.errors or columns.wants_tuning)
        """Whether every result is an answer that wants no tuning, as in a warm job."""

    def results(self) -> list[rpc.LookupResult]:
        return rpc.LookupResponse.FromString(self._serialized).results[:]

    def answers(self) -> list[Answer | None]:
        if self.is_all_hits:
            answers = self._columns.answers[:]
            configs = ConfigColumn.FromString(self._serialized).results.answers.configs[:]
            if len(configs) == len(answers):  # Otherwise they would be misaligned.
                return list(map(Answer, answers, configs))
        return list(map(answer_in, self.results()))

    def tuning_seconds(self) -> float:
        """Returns the sum of `tuning_seconds` over all results."""
        return sum(self._columns.tuning_seconds[:])
