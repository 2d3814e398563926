"""Reads a serialized LookupResponse, without a Python step per result where possible."""

from convcache._core.answer import Answer, answer_in
from convcache._core.columns_pb2 import ConfigColumn, ResultColumns
from convcache.v1 import service_pb2 as rpc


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
