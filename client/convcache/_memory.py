"""The answers that a client has given, so that a job never changes algorithm by surprise."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence

from convcache._core.answer import Answer
from convcache._core.environment import Environment

CAPACITY = 100_000

Key = tuple[Environment, bytes]
Fetch = Callable[[list[bytes]], Mapping[bytes, Answer]]


class Memory:
    """Answers by problem and limit. When full, drops the problem least lately used. Thread-safe."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._capacity = capacity
        self._size = 0
        self._lock = threading.Lock()
        self._answers: OrderedDict[Key, dict[int | None, Answer]] = OrderedDict()
        # What each fetch under way may still remember. A write that ends meanwhile strikes its
        # problems out, since the fetched answer may predate it.
        self._awaited: dict[int, set[Key]] = {}

    def answers(
        self,
        environment: Environment,
        fingerprints: Sequence[bytes],
        limit: int | None,
        fetch: Fetch,
    ) -> list[Answer | None]:
        """The remembered answer for each fingerprint or, failing that, what `fetch` finds."""
        with self._lock:
            found = {key: self._get((environment, key), limit) for key in fingerprints}
            missing = [key for key, answer in found.items() if answer is None]
            if not missing:
                return [found[key] for key in fingerprints]
            awaited = {(environment, key) for key in missing}
            self._awaited[id(awaited)] = awaited
        try:
            fetched = fetch(missing)
            with self._lock:
                for key, answer in fetched.items():
                    fresh = (environment, key) in awaited
                    found[key] = self._keep((environment, key), limit, answer) if fresh else answer
        finally:
            with self._lock:
                del self._awaited[id(awaited)]
        return [found[key] for key in fingerprints]

    def drop(self, environment: Environment, fingerprints: Iterable[bytes]) -> None:
        keys = {(environment, key) for key in fingerprints}
        with self._lock:
            for awaited in self._awaited.values():
                awaited -= keys
            for key in keys:
                self._size -= len(self._answers.pop(key, ()))

    def clear(self) -> None:
        with self._lock:
            for awaited in self._awaited.values():
                awaited.clear()
            self._answers.clear()
            self._size = 0

    def _get(self, key: Key, limit: int | None) -> Answer | None:
        if key not in self._answers:
            return None
        self._answers.move_to_end(key)
        return self._answers[key].get(limit)

    def _keep(self, key: Key, limit: int | None, answer: Answer) -> Answer:
        """Returns the answer to give: if another thread got one first, that one."""
        by_limit = self._answers.setdefault(key, {})
        self._size += limit not in by_limit
        answer = by_limit.setdefault(limit, answer)
        while self._size > self._capacity:
            self._size -= len(self._answers.popitem(last=False)[1])
        return answer
