"""A serialized LookupResponse, read with no step for each result where that is possible."""

from convcache._core.answer import Answer, answer_in
from convcache._core.columns_pb2 import ConfigColumn, ResultColumns
from convcache.v1 import service_pb2 as rpc


def as_reply(result: rpc.LookupResult) -> bytes:
    """A reply with this one result. Joined end to end, such replies are a reply with them all."""
    return rpc.LookupResponse(results=[result]).SerializeToString()


class Reply:
    def __init__(self, serialized: bytes) -> None:
        self._serialized = serialized
        self._columns = columns = ResultColumns.FromString(serialized).results
        self.is_all_hits = not (columns.misses or columns.errors or columns.wants_tuning)
        """Each result is an answer that wants no tuning, as in any warm job."""

    def results(self) -> list[rpc.LookupResult]:
        return rpc.LookupResponse.FromString(self._serialized).results[:]

    def answers(self) -> list[Answer | None]:
        if self.is_all_hits:
            answers = self._columns.answers[:]
            configs = ConfigColumn.FromString(self._serialized).results.answers.configs[:]
            if len(configs) == len(answers):  # Or each would get another's.
                return list(map(Answer, answers, configs))
        return list(map(answer_in, self.results()))

    def tuning_seconds(self) -> float:
        """Of all the results together."""
        return sum(self._columns.tuning_seconds[:])
